"""Applying edits. Any run of them at one place comes down to `where(keep, output, 0) + shift`.

Those two tensors are all that a compiled step sees, so no strength, vector, head or position can cause a compile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .edits import Edit, Steer


class Target(NamedTuple):
    """A module's output, or with `heads` the output of each head of an attention module."""

    path: str
    heads: int | None

    @property
    def key(self) -> str:
        return self.path if self.heads is None else heads_key(self.path)


def heads_key(path: str | None) -> str:
    return f"heads of {path}"


class Text(NamedTuple):
    """Where a pass is in its text. `None` stands for the number of tokens that arrive."""

    start: int = 0
    prompt_length: int | None = None
    # Each row's last unmasked position in the prompt, as [batch, 1].
    lasts: Tensor | None = None
    # The most tokens that the call can read.
    length: int | None = None


class Change:
    """What happens to one target in one pass."""

    def __init__(self, target: Target, shape: tuple[int, int] | None) -> None:
        self.target, self._shape = target, shape
        self.has_fired = False

    def apply(self, output: Tensor) -> Tensor:
        self.has_fired = True
        # Mixtures of experts work on the tokens of all rows as one list.
        is_flat = self._shape is not None and output.ndim == 2 and len(output) == self._shape[0] * self._shape[1]
        value = output.reshape(*self._shape, output.shape[1]) if is_flat and self._shape else output
        terms = self.terms_for(value)
        if terms is None:
            return output
        keep, shift = terms
        changed = torch.where(keep.to(value.device), value, 0) + shift.to(value)
        return changed.reshape(output.shape) if is_flat else changed

    def terms_for(self, value: Tensor) -> tuple[Tensor, Tensor] | None:
        raise NotImplementedError


class CheckedChange(Change):
    """Works out its terms when the value arrives, and checks the edits against its shape."""

    def __init__(self, target: Target, shape: tuple[int, int] | None, edits: tuple[Edit, ...], text: Text) -> None:
        super().__init__(target, shape)
        self._edits, self._text = edits, text

    def terms_for(self, value: Tensor) -> tuple[Tensor, Tensor]:
        batch, tokens = self._shape or value.shape[:2]
        is_aligned = value.ndim == (3 if self.target.heads is None else 4) and value.shape[1] == tokens
        if not is_aligned or len(value) not in (1, batch) or self.target.heads not in (None, value.shape[2]):
            raise ValueError(
                f"{self.target.key} gives shape {list(value.shape)}, and an edit needs [batch, tokens, width]. "
                "Name a module that gives one vector for each token."
            )
        for edit in self._edits:
            require_width(edit, {value.shape[-1]})
        return terms(self.target, self._edits, self._text, batch, tokens, value.device)


class GivenChange(Change):
    """Its terms are inputs of the compiled step."""

    def __init__(self, target: Target, shape: tuple[int, int] | None, keep: Tensor, shift: Tensor) -> None:
        super().__init__(target, shape)
        self._keep, self._shift = keep, shift

    def terms_for(self, value: Tensor) -> tuple[Tensor, Tensor] | None:
        # The prompt's pass has checked every edited module. One that does not fit is only an idle sibling.
        fits = value.ndim == self._keep.ndim and value.shape[1] == self._keep.shape[1]
        fits = fits and self._shift.shape[-1] in (1, value.shape[-1]) and self.target.heads in (None, value.shape[2])
        return (self._keep, self._shift) if fits else None


def terms(
    target: Target, edits: tuple[Edit, ...], text: Text, batch: int, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`keep` and `shift`, as `[batch, tokens, 1 or width]`, or with an axis for heads before the last."""
    positions = torch.arange(tokens, device=device)[None] + text.start
    shape = (batch, tokens, 1) if target.heads is None else (batch, tokens, target.heads, 1)
    keep, shift = torch.ones(shape, dtype=torch.bool, device=device), torch.zeros(shape, device=device)
    for edit in edits:
        given = {name: _for_rows(edit, name, tensor, batch).to(device) for name, tensor in edit.tensors().items()}
        is_selected, ordinals, count = _selection(edit, text, positions, tokens)
        where = is_selected[..., None]
        if isinstance(edit, Steer):
            vector = given["vector"].to(torch.promote_types(given["vector"].dtype, torch.float32))
            shift = shift + torch.where(where, given["strength"].to(vector.dtype) * vector, 0)
            continue
        values = given.get("values")
        if values is not None and values.shape[1] > 1:
            index = ordinals if _holds_selected_only(edit, values.shape[1], count, text, tokens) else positions
            rows = torch.arange(len(values), device=device)[:, None]
            values = values[rows, index.clamp(0, values.shape[1] - 1)]
        if target.heads is not None:
            heads = [head % target.heads for head in edit.heads or ()]
            where = where[..., None] & _marks(heads, target.heads, device)[:, None]
            if values is not None and values.shape[2] == len(heads):
                values = values[:, :, [heads.index(head) if head in heads else 0 for head in range(target.heads)]]
        keep, shift = keep & ~where, torch.where(where, 0 if values is None else values, shift)
    return keep, shift


def require_positions(edit: Edit, text: Text, tokens: int) -> None:
    given = edit.tensors()
    count = _selection(edit, text, torch.zeros(1, 1, dtype=torch.long), tokens)[2]
    if "values" in given and given["values"].shape[1] > 1:
        _holds_selected_only(edit, given["values"].shape[1], count, text, tokens)


def require_width(edit: Edit, widths: Any) -> None:
    for name, tensor in edit.tensors().items():
        if name != "strength" and tensor.shape[-1] not in widths:
            expected = " or ".join(map(str, sorted(widths)))
            raise ValueError(
                f"The last axis of {name} in {edit} is {tensor.shape[-1]} wide, and {expected} is expected."
            )


def _selection(edit: Edit, text: Text, positions: Tensor, tokens: int) -> tuple[Tensor, Tensor, int]:
    """Which positions are selected, each one's number among those, and how many there can be."""
    prompt_length = tokens if text.prompt_length is None else text.prompt_length
    length = tokens if text.length is None else text.length
    if edit.tokens in ("last", "last_prompt"):
        lasts = prompt_length - 1 if text.lasts is None else text.lasts.to(positions.device)
        return positions == lasts, torch.zeros_like(positions), 1
    words = {"all": slice(None), "prompt": slice(prompt_length), "generated": slice(prompt_length, None)}
    chosen = edit.tokens if isinstance(edit.tokens, slice) else words[edit.tokens]
    if chosen.start is None and chosen.stop is None and chosen.step is None:
        return positions >= 0, positions, length
    selected = range(length)[chosen]
    if not selected and isinstance(edit.tokens, slice):
        raise IndexError(f"{edit} selects nothing: this call reads positions 0 to {length - 1}.")
    offsets = positions - selected.start
    is_selected = (offsets >= 0) & (positions < selected.stop) & (offsets % selected.step == 0)
    return is_selected, offsets // selected.step, len(selected)


def _holds_selected_only(edit: Edit, held: int, count: int, text: Text, tokens: int) -> bool:
    """If not, the values are indexed by position, and cover the prompt or the whole text."""
    prompt_length = tokens if text.prompt_length is None else text.prompt_length
    is_in_prompt = edit.tokens in ("prompt", "last_prompt", "last") or (
        isinstance(edit.tokens, slice) and edit.tokens.stop is not None and edit.tokens.stop <= prompt_length
    )
    if held == count:
        return True
    if held == (tokens if text.length is None else text.length) or (is_in_prompt and held == prompt_length):
        return False
    raise ValueError(
        f"{edit} has values for {held} tokens, and selects {count}. Give one for each selected token, or one for each "
        f"of the input's {prompt_length} with a selection inside it, such as tokens='prompt'."
    )


def _for_rows(edit: Edit, name: str, tensor: Tensor, batch: int) -> Tensor:
    """Beams and returned sequences repeat each row of the prompt."""
    if len(tensor) in (1, batch):
        return tensor
    if batch % len(tensor):
        raise wrong_rows(edit, name, len(tensor), batch)
    return tensor.repeat_interleave(batch // len(tensor), 0)


def wrong_rows(edit: Edit, name: str, rows: int, batch: int) -> ValueError:
    return ValueError(f"{name} in {edit} has {rows} rows, and the input has {batch}. Give one, or one for each row.")


def _marks(heads: list[int], count: int, device: torch.device) -> Tensor:
    return torch.tensor([head in heads for head in range(count)], device=device)
