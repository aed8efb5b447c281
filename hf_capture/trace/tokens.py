"""What `tokens=` means. Captures, edits and traces all read it here."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

TOKEN_WORDS = ("all", "prompt", "generated", "last_prompt", "last")

# The same columns of every row, or each row's own as [batch, n].
Chosen = slice | Tensor


class Text(NamedTuple):
    """What is known of the caller's tokens."""

    # None in a forward pass, where all of them are the prompt.
    prompt_length: int | None = None
    # The prompt's, or the whole text's once that is known.
    mask: Tensor | None = None
    is_whole: bool = True


def check_tokens(tokens: Any) -> None:
    if isinstance(tokens, slice):
        if not all(bound is None or isinstance(bound, int) for bound in (tokens.start, tokens.stop, tokens.step)):
            raise TypeError(f"A slice of tokens takes integers, not {tokens!r}.")
        if tokens.step is not None and tokens.step < 1:
            raise ValueError(f"A slice of tokens must step forwards, unlike {tokens!r}.")
    elif not isinstance(tokens, str) or tokens not in TOKEN_WORDS:
        error = ValueError if isinstance(tokens, str) else TypeError
        raise error(f"tokens takes a slice or one of {', '.join(map(repr, TOKEN_WORDS))}, not {tokens!r}.")


def chosen_by(tokens: str | slice, text: Text) -> Chosen:
    """A negative bound counts from the end of the whole text."""
    if isinstance(tokens, slice):
        return tokens
    prompt, mask = text.prompt_length, text.mask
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


def counts_from_end(tokens: str | slice) -> bool:
    """If so, `generate` knows which tokens are meant only once it has ended."""
    chosen = chosen_by(tokens, Text(1, None, False))
    return isinstance(chosen, slice) and min(chosen.start or 0, chosen.stop or 0) < 0


def last_positions(mask: Tensor) -> Tensor:
    """Each row's last unmasked column, as `[batch, 1]`."""
    return (mask.bool() * torch.arange(mask.shape[1], device=mask.device)).argmax(1, keepdim=True)
