"""Which positions a token selection covers while the length of the text is still unknown."""

import sys

from torch import Tensor

from ..trace.joining import last_positions

_ENDLESS = sys.maxsize // 2


def possible_positions(tokens: str | slice, prompt_mask: Tensor) -> range:
    """Every position that may turn out to be selected."""
    prompt_length = prompt_mask.shape[1]
    if isinstance(tokens, slice):
        start, stop = tokens.start or 0, _ENDLESS if tokens.stop is None or tokens.stop < 0 else tokens.stop
        if start < 0:
            return range(max(0, prompt_length + start), stop)
        if start >= stop:
            raise IndexError(f"tokens={tokens} selects nothing.")
        return range(start, stop, tokens.step or 1)
    if tokens in ("last", "last_prompt"):
        lasts = last_positions(prompt_mask)
        return range(int(lasts.min()), _ENDLESS if tokens == "last" else int(lasts.max()) + 1)
    return {"all": range(_ENDLESS), "prompt": range(prompt_length), "generated": range(prompt_length, _ENDLESS)}[tokens]


def counted_from_end(tokens: str | slice) -> int | None:
    """How many of the latest positions can still be selected, if earlier ones cannot."""
    if isinstance(tokens, slice):
        return -tokens.start if (tokens.start or 0) < 0 else None
    return 1 if tokens == "last" else None


def overlap(selected: range, read: range) -> range:
    """
    >>> list(overlap(range(1, 100, 3), range(5, 12)))
    [7, 10]
    """
    first, last = (max(0, -((selected.start - bound) // selected.step)) for bound in (read.start, read.stop))
    return selected[first:last]


def as_columns(positions: range, read: range) -> slice | None:
    """Where the positions are among those that a pass read. `None` is all of them."""
    if len(positions) == len(read):
        return None
    return slice(read.index(positions[0]), read.index(positions[-1]) + 1, positions.step // read.step)
