"""Where a pass is among the caller's tokens, and so which of its tokens and keys an edit selects."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.compiler import inlined_only
from ..points.point import Point
from ..request.edits import Edit
from ..request.placing import EditPlan
from ..trace.indices import PerRow, numbered, repeat_rows
from ..trace.tokens import Chosen, Text, Tokens, chosen_by, is_everything, require_tokens_fit


class Selection(NamedTuple):
    marks: Tensor  # [batch or 1, tokens]
    # Each token's number among all that its row selects, and how many those can be.
    numbers: Tensor
    total: int


class Cursor:
    """`generate` moves one along."""

    def __init__(self, text: Text | None = None, shape: tuple[int, int] | None = None, length: int | None = None):
        """`shape` is the pass's batch and tokens, and `length` is the most tokens that `generate` can read."""
        self.text, self.shape, self.length = Text() if text is None else text, shape, length
        # Negative for tokens that the model reads ahead of the caller's.
        self.start = 0
        # How many keys the pass's last token has, counting those that a window has dropped.
        self.end: Any = None
        # Whether a cache pads the keys beyond that.
        self.has_padded_keys = length is not None
        # In a forward pass over a cache, the keys are more than its tokens.
        self.key_text = self.text
        # Whether nothing can change an edit between two steps.
        self.is_steady = False
        self._passes = 0
        self._chosen: dict[int, tuple[Tokens, Chosen, Any]] = {}
        self._remembered: dict[Hashable, tuple[int, Hashable, Any]] = {}

    def move_to(self, read: range, offset: int, shape: tuple[int, int] | None) -> None:
        """`offset` is how many tokens the model reads ahead of the caller's."""
        self.start, self.end, self.shape, self._passes = read.start - offset, read.stop, shape, self._passes + 1

    def chosen(self, tokens: Tokens, count: int) -> Chosen:
        """`count` is the number of tokens in the pass."""
        return chosen_by(tokens, self.text, count) if self.length is None else self._known(tokens)[1]

    def select(self, edit: Edit, count: int, device: torch.device) -> Selection:
        if self.length is None and not torch.compiler.is_dynamo_compiling():
            # An encoder's or an image's tokens are counted only now.
            require_tokens_fit(edit.tokens, "An edit's tokens", None, count)
        length = count if self.length is None else self.length
        return self._selection(edit, self.chosen(edit.tokens, count), self.start, count, length, device)

    def select_keys(self, edit: Edit, count: int, device: torch.device) -> Tensor:
        """`[batch or 1, count]`"""
        assert edit.keys is not None
        held = self.keys_among(count)
        if self.length is None:
            return self._selection(
                edit, chosen_by(edit.keys, self.key_text, held.stop), held.start, count, held.stop, device
            ).marks
        assert self.shape is not None
        start = held.start + self.start + self.shape[1] - self.end
        return self._selection(edit, self.chosen(edit.keys, count), start, count, self.length, device).marks

    def keys_among(self, count: int) -> range:
        """The positions of the real keys, which are the first of the `count` that attention is given."""
        end = count if self.end is None else int(self.end)
        if count > end and not self.has_padded_keys:
            raise ValueError(f"Attention has {count} keys for {end} tokens, so an edit cannot be lined up with them.")
        return range(max(0, end - count), end)

    def remembered(self, point: Point, edits: tuple[Edit, ...], key: Hashable, work: Callable[[], Any]) -> Any:
        """Layers share a step's work, and most steps share the one before's."""
        if self.length is None or self.shape is None or self.shape[1] != 1:
            return work()
        key = (*map(id, edits), point.has_keys and point.slot, key)
        step, old_purpose, value = self._remembered.get(key, (None, None, None))
        if step != self._passes:
            purpose = (
                self._purpose_of(edits, point.has_heads) if self.is_steady and not point.has_keys else self._passes
            )
            value = value if purpose == old_purpose else work()
            self._remembered[key] = self._passes, purpose, value
        return value

    def _purpose_of(self, edits: tuple[Edit, ...], has_heads: bool) -> Hashable:
        """Equal for two steps that are edited alike, and found without asking the device."""
        purpose = []
        for edit in edits:
            selected, values = self._known(edit.tokens)[2], edit.tensors(has_heads).get("values")
            is_alike = isinstance(selected, range) and (values is None or values.shape[1] == 1)
            purpose.append((self.start in selected or edit.tokens == "all") and (is_alike or (self.start,)))
        return tuple(purpose)

    def _known(self, tokens: Tokens) -> tuple[Tokens, Chosen, Any]:
        if id(tokens) not in self._chosen:
            chosen = chosen_by(tokens, self.text, self.length)
            every = range(self.length or 0)[chosen] if isinstance(chosen, slice) else set(chosen.flatten().tolist())
            self._chosen[id(tokens)] = tokens, chosen, every
        return self._chosen[id(tokens)]

    def _selection(self, edit: Edit, chosen: Chosen, start: int, count: int, length: int, device: Any) -> Selection:
        if isinstance(chosen, Tensor):
            index = repeat_rows(chosen, len(chosen) if self.shape is None else self.shape[0]).to(device)
            numbers = numbered(torch.where(index >= 0, index - start, index), count)
            return Selection(numbers >= 0, numbers, index.shape[1])
        positions = torch.arange(count, device=device)[None] + start
        if is_everything(chosen):
            return Selection(torch.ones_like(positions, dtype=torch.bool), positions, length)
        selected = range(length)[chosen]
        if not selected and (chosen is edit.tokens or chosen is edit.keys):
            raise IndexError(f"{edit} selects nothing: this call reads positions 0 to {length - 1}.")
        offsets = positions - selected.start
        marks = (offsets >= 0) & (positions < selected.stop) & (offsets % selected.step == 0)
        return Selection(marks, offsets // selected.step, len(selected))

    def holds_selected_only(self, edit: Edit, held: int, total: int, count: int) -> bool:
        """Of values for `held` tokens. If not, they are indexed by position, and cover the prompt or the whole text."""
        prompt_length = count if self.text.prompt_length is None else self.text.prompt_length
        chosen = self.chosen(edit.tokens, count)
        is_whole = held == (count if self.length is None else self.length)
        if not is_whole and held == prompt_length:
            stop = int(chosen.max()) + 1 if isinstance(chosen, Tensor) else chosen.stop
            is_whole = stop is not None and stop <= prompt_length
        is_either = held == total and is_whole and isinstance(chosen, Tensor)
        if is_either and not ((chosen < 0) | (chosen == torch.arange(total, device=chosen.device))).all():  # type: ignore
            raise ValueError(
                f"{edit} has values for {held} tokens, which could be the selected ones or the whole input's. "
                "Select fewer tokens than the input has in every row, or use two edits."
            )
        if held == total or is_whole:
            return held == total
        raise ValueError(
            f"{edit} has values for {held} tokens, and selects {total}. Give one for each selected token, or one "
            f"for each of the input's {prompt_length} with a selection inside it, such as tokens='prompt'."
        )


@inlined_only
def require_positions_fit(plan: EditPlan, cursor: Cursor, count: int) -> None:
    """`count` is the number of tokens in the input."""
    is_traced, length = torch.compiler.is_dynamo_compiling(), count if cursor.length is None else cursor.length
    edits = [(edit, one.point) for one in plan if one.point.side == "decoder" for edit in one.edits]
    for edit, point in edits if is_traced else {id(edit): (edit, point) for edit, point in edits}.values():
        if not is_traced or not isinstance(edit.tokens, PerRow):
            require_tokens_fit(
                edit.tokens, "tokens" if is_traced else f"tokens in {edit}", None, length, cursor.text.prompt_length
            )
        if edit.keys is not None and not is_traced:
            keys = int(cursor.end or count) if cursor.length is None else length
            require_tokens_fit(edit.keys, f"keys in {edit}", None, keys, cursor.text.prompt_length)
        selection, given = cursor.select(edit, count, torch.device("cpu")), edit.tensors(point.has_heads)
        if "values" in given and given["values"].shape[1] > 1:
            cursor.holds_selected_only(edit, given["values"].shape[1], selection.total, count)
        if not is_traced and cursor.text.mask is not None and not is_everything(cursor.chosen(edit.tokens, count)):
            _warn_of_padding(edit, cursor, selection.marks, count)


def _warn_of_padding(edit: Edit, cursor: Cursor, marks: Tensor, count: int) -> None:
    mask, chosen = cursor.text.mask, cursor.chosen(edit.tokens, count)
    if mask is None or mask.is_meta or mask.shape[1] != count:
        return
    later = (
        (chosen.cpu() >= count).any(1)
        if isinstance(chosen, Tensor)
        else max(range(cursor.length or 0)[chosen][-1:], default=0) >= count
    )
    marks = repeat_rows(marks, len(mask))
    is_idle = marks.any(1) & ~(marks & mask.bool().cpu()).any(1) & ~torch.as_tensor(later)
    if rows := is_idle.nonzero()[:, 0].tolist():
        warnings.warn(
            f"{edit} reaches only padding in row {', '.join(map(str, rows))}, and changes nothing there. Positions "
            "count padded columns: give each row its own, as a [batch, n] tensor.",
            stacklevel=2,
        )
