"""Which positions a token selection covers while the length of the text is still unknown."""

import sys

from torch import Tensor

from ..trace.tokens import Text, chosen_by

ENDLESS = sys.maxsize // 2


def possible_positions(tokens: str | slice, prompt_mask: Tensor) -> range:
    """Every position that may turn out to be selected."""
    prompt_length = prompt_mask.shape[1]
    chosen = chosen_by(tokens, Text(prompt_length, prompt_mask, is_whole=False))
    if isinstance(chosen, Tensor):
        return range(int(chosen.min()), int(chosen.max()) + 1)
    start, stop = chosen.start or 0, ENDLESS if chosen.stop is None or chosen.stop < 0 else chosen.stop
    if start < 0:
        # The text may end with the prompt.
        at_once = chosen_by(tokens, Text(prompt_length, prompt_mask))
        return range(int(at_once.min()) if isinstance(at_once, Tensor) else max(0, prompt_length + start), stop)
    if start >= stop:
        raise IndexError(f"tokens={tokens} selects nothing.")
    return range(start, stop, chosen.step or 1)


def counted_from_end(tokens: str | slice) -> int | None:
    """How many of the latest positions can still be selected, if earlier ones cannot."""
    chosen = chosen_by(tokens, Text(1, None, is_whole=False))
    return -chosen.start if isinstance(chosen, slice) and (chosen.start or 0) < 0 else None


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
