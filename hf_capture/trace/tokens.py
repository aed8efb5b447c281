"""What `tokens=` means. Captures, edits and traces all read it here."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .indices import NONE, PerRow, as_indices, is_per_row, repeat_rows

TOKEN_WORDS = ("all", "prompt", "generated", "last_prompt", "last")
_CHOICES = f"positions, a slice, a boolean mask, or some of {', '.join(map(repr, TOKEN_WORDS))}"

# A tuple holds columns, in the order that they are wanted, or else words and columns, and means all of them.
Tokens = str | slice | tuple[int | str, ...] | PerRow
# The same columns of every row, or each row's own as [batch or 1, n], with `NONE` where a row has fewer.
Chosen = slice | Tensor


class Text(NamedTuple):
    """What is known of the caller's tokens."""

    # None in a forward pass, where all of them are the prompt.
    prompt_length: int | None = None
    # The prompt's, or the whole text's once that is known.
    mask: Tensor | None = None
    is_whole: bool = True


def read_tokens(tokens: Any, name: str = "tokens") -> Tokens:
    if isinstance(tokens, slice):
        if not all(bound is None or isinstance(bound, int) for bound in (tokens.start, tokens.stop, tokens.step)):
            raise TypeError(f"A slice of {name} takes integers, not {tokens!r}.")
        if tokens.step is not None and tokens.step < 1:
            raise ValueError(f"A slice of {name} must step forwards, unlike {tokens!r}.")
        return tokens
    if isinstance(tokens, str):
        if tokens not in TOKEN_WORDS:
            raise ValueError(f"{name} takes {_CHOICES}, not {tokens!r}.")
        return tokens
    if is_per_row(tokens):
        return tokens if isinstance(tokens, PerRow) else PerRow(tokens, name)
    if getattr(tokens, "ndim", 0) == 1 and len(tokens) > 1:
        raise ValueError(
            f"{name} has one axis, which could mean two things. Pass {name}[:, None] for one position in each row, "
            f"or {name}.tolist() for the same positions in every row."
        )
    listed = tokens if isinstance(tokens, list | tuple) else ()
    words = tuple(str(read_tokens(one, name)) for one in listed if isinstance(one, str))
    if not words:
        return as_indices(tokens, name, _CHOICES)
    columns = [one for one in listed if not isinstance(one, str)]
    return words[0] if len(listed) == 1 else (*words, *(as_indices(columns, name, _CHOICES) if columns else ()))


def parts_of(tokens: Tokens) -> tuple[Any, ...]:
    return tokens if isinstance(tokens, tuple) else (tokens,)


def chosen_by(tokens: Tokens, text: Text, length: int | None = None) -> Chosen:
    """A negative number counts back from `length`, the whole text's. By default that is the mask's."""
    prompt, mask = text.prompt_length, text.mask
    if isinstance(tokens, slice):
        return tokens
    if isinstance(tokens, PerRow):
        return tokens.index if mask is None else repeat_rows(tokens.index, len(mask))
    if isinstance(tokens, tuple):
        return _listed(tokens, text, length or (0 if mask is None else mask.shape[1]))
    if tokens == "last" and (mask is None or not text.is_whole):
        return slice(-1, None)
    if tokens in ("last", "last_prompt") and mask is not None:
        return last_positions(mask if tokens == "last" else mask[:, :prompt])
    if tokens == "last_prompt":
        return slice(-1, None) if prompt is None else slice(prompt - 1, prompt)
    if tokens == "generated":
        return slice(0) if prompt is None else slice(prompt, None)
    return slice(prompt if tokens == "prompt" else None)


def is_everything(chosen: Chosen) -> bool:
    return isinstance(chosen, slice) and chosen.start is None and chosen.stop is None and chosen.step is None


def counts_from_end(tokens: Tokens) -> bool:
    """If so, `generate` knows which tokens are meant only once it has ended."""
    if isinstance(tokens, slice):
        return min(tokens.start or 0, tokens.stop or 0) < 0
    return any(one < 0 if isinstance(one, int) else one == "last" for one in parts_of(tokens))


def require_tokens_fit(tokens: Tokens, name: str, rows: int | None, length: int, prompt: int | None = None) -> None:
    """`length` is the most tokens that the call can read. `prompt` is the prompt's, if the call generates."""
    if isinstance(tokens, PerRow):
        is_open = prompt is not None and tokens.width is not None
        tokens.require_fit(name, rows, prompt if is_open else length, may_be_wider=is_open)
    for column in parts_of(tokens):
        if isinstance(column, int) and not -length <= column < length:
            raise IndexError(f"{name} holds the position {column}, and this call reads positions 0 to {length - 1}.")


def last_positions(mask: Tensor) -> Tensor:
    """Each row's last unmasked column, as `[batch, 1]`."""
    return (mask.bool() * torch.arange(mask.shape[1], device=mask.device)).argmax(1, keepdim=True)


def _listed(tokens: tuple[int | str, ...], text: Text, length: int) -> Chosen:
    columns = [one + length if one < 0 else one for one in tokens if isinstance(one, int)]
    if len(columns) == len(tokens):
        # Without a length, a negative column is left for torch's indexing to count.
        return torch.tensor([[max(column, NONE) if length else column for column in columns]])
    parts = [
        chosen_by(one, text) for one in tokens if isinstance(one, str) and (one != "generated" or text.prompt_length)
    ]
    if any(map(is_everything, parts)) or ("prompt" in tokens and "generated" in tokens):
        return slice(None)
    if text.prompt_length is None and not columns:
        # A forward pass has only its last token left.
        return parts[0] if parts else slice(0)
    marks = torch.zeros(1 if text.mask is None else len(text.mask), length, dtype=torch.bool)
    marks[:, [column for column in columns if 0 <= column < length]] = True
    for part in parts:
        if isinstance(part, slice):
            marks[:, part] = True
        else:
            marks.scatter_(1, part.cpu(), True)
    return PerRow(marks, "tokens").index if marks.any() else torch.tensor([[NONE]])
