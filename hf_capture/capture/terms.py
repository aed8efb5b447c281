"""Any run of `Steer`, `Ablate` and `Patch` at one point comes down to `where(keep, value, 0) + shift`.

Those two tensors are inputs of a replay, so no strength, vector, head or position needs a recording of its own.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..compat.compiler import inlined_only
from ..points.point import Point
from ..request.edits import Edit, Steer
from ..request.placing import EditPlan, wrong_rows
from ..trace.tokens import Text, chosen_by, is_everything


class Cursor:
    """Where the current pass is among the caller's tokens. `generate` moves one along."""

    def __init__(self, text: Text | None = None, shape: tuple[int, int] | None = None, length: int | None = None):
        """`shape` is the pass's batch and tokens, and `length` is the most tokens that the call can read."""
        self.text, self.shape, self.length = Text() if text is None else text, shape, length
        # Negative for tokens that the model reads ahead of the caller's.
        self.start = 0
        # Whether nothing can change an edit between two steps.
        self.is_steady = False
        self._selected: dict[int, range | set[int]] = {}

    def purpose_of(self, edits: tuple[Edit, ...]) -> Hashable:
        """Equal for two steps whose terms are equal, and found without asking the device. None if unknown."""
        if not self.is_steady or self.shape is None or self.shape[1] != 1:
            return None
        purpose = []
        for edit in edits:
            if id(edit) not in self._selected:
                chosen = chosen_by(edit.tokens, self.text)
                is_slice = isinstance(chosen, slice)
                self._selected[id(edit)] = range(self.length)[chosen] if is_slice else set(chosen.flatten().tolist())  # type: ignore
            selected = self._selected[id(edit)]
            is_alike = isinstance(selected, range) and all(one.shape[1] == 1 for one in edit.tensors().values())
            purpose.append(self.start in selected and (is_alike or (self.start,)))
        return tuple(purpose)


def terms(
    point: Point, edits: tuple[Edit, ...], cursor: Cursor, batch: int, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`keep` and `shift`, as `[batch, tokens, 1 or width]`, or with an axis for heads before the last."""
    positions = torch.arange(tokens, device=device)[None] + cursor.start
    shape = (batch, tokens, 1) if point.heads is None else (batch, tokens, point.heads, 1)
    keep, shift = torch.ones(shape, dtype=torch.bool, device=device), torch.zeros(shape, device=device)
    for edit in edits:
        given = {name: _for_rows(edit, name, tensor, batch).to(device) for name, tensor in edit.tensors().items()}
        is_selected, ordinals, count = selection(edit, cursor, tokens, device)
        where = is_selected[..., None]
        if isinstance(edit, Steer):
            vector = given["vector"].to(torch.promote_types(given["vector"].dtype, torch.float32))
            shift = shift + torch.where(where, given["strength"].to(vector.dtype) * vector, 0)
            continue
        values = given.get("values")
        if values is not None and values.shape[1] > 1:
            index = ordinals if _holds_selected_only(edit, values.shape[1], count, cursor, tokens) else positions
            rows = torch.arange(len(values), device=device)[:, None]
            values = values[rows, index.clamp(0, values.shape[1] - 1)]
        if point.heads is not None:
            heads = [head % point.heads for head in edit.heads or ()]
            where = where[..., None] & _marks(heads, point.heads, device)[:, None]
            if values is not None and values.shape[2] == len(heads):
                values = values[:, :, [heads.index(head) if head in heads else 0 for head in range(point.heads)]]
        keep, shift = keep & ~where, torch.where(where, 0 if values is None else values, shift)
    return keep, shift


@inlined_only
def require_positions_fit(plan: EditPlan, cursor: Cursor, tokens: int) -> None:
    for edit in (edit for one in plan if one.point.side == "decoder" for edit in one.edits):
        given, count = edit.tensors(), selection(edit, cursor, tokens, torch.device("cpu"))[2]
        if "values" in given and given["values"].shape[1] > 1:
            _holds_selected_only(edit, given["values"].shape[1], count, cursor, tokens)


def selection(edit: Edit, cursor: Cursor, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Which of the pass's tokens are selected, each one's number among all that are, and how many those can be."""
    positions = torch.arange(tokens, device=device)[None] + cursor.start
    length = tokens if cursor.length is None else cursor.length
    chosen = chosen_by(edit.tokens, cursor.text)
    if isinstance(chosen, Tensor):
        return positions == chosen.to(device), torch.zeros_like(positions), 1
    if is_everything(chosen):
        return torch.ones_like(positions, dtype=torch.bool), positions, length
    selected = range(length)[chosen]
    if not selected and isinstance(edit.tokens, slice):
        raise IndexError(f"{edit} selects nothing: this call reads positions 0 to {length - 1}.")
    offsets = positions - selected.start
    is_selected = (offsets >= 0) & (positions < selected.stop) & (offsets % selected.step == 0)
    return is_selected, offsets // selected.step, len(selected)


def _holds_selected_only(edit: Edit, held: int, count: int, cursor: Cursor, tokens: int) -> bool:
    """If not, the values are indexed by position, and cover the prompt or the whole text."""
    prompt_length = tokens if cursor.text.prompt_length is None else cursor.text.prompt_length
    chosen = chosen_by(edit.tokens, cursor.text)
    is_in_prompt = isinstance(chosen, Tensor) or (chosen.stop is not None and chosen.stop <= prompt_length)
    if held == count:
        return True
    if held == (tokens if cursor.length is None else cursor.length) or (is_in_prompt and held == prompt_length):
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


def _marks(heads: list[int], count: int, device: torch.device) -> Tensor:
    return torch.tensor([head in heads for head in range(count)], device=device)
