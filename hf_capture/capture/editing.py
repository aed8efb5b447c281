"""Applying edits: one function for each point, the same in `forward`, in a prompt and in a step."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import dispatch
from ..compat.compiler import inlined_only
from ..points.model import Model
from ..points.point import OUTPUT, Point
from ..replay.tape import before_each_step, between_stretches
from ..request.edits import Apply, Edit
from ..request.placing import EditPlan, require_width
from ..trace.tokens import chosen_by, is_everything
from .context import outside_any_pass
from .terms import Cursor, selection, terms
from .trials import follows_tokens, is_discarded
from .views import lines_up


@inlined_only
def changes_for(model: Model, plan: EditPlan, cursor: Cursor, encoder_cursor: Cursor) -> dict[str, "Change"]:
    cursors = {"decoder": cursor, "encoder": encoder_cursor, None: Cursor()}
    return {one.point.key: Change(model, one.point, one.edits, cursors[one.point.side]) for one in plan}


@inlined_only
def expect_to_fire(changes: dict[str, "Change"]) -> None:
    for change in changes.values():
        change.has_fired = False


@inlined_only
def require_fired(changes: dict[str, "Change"]) -> None:
    for key, change in changes.items():
        if not change.has_fired:
            raise ValueError(f"{key} did not run in this pass, so its edit had no effect. Name a module that does.")


class Change:
    """All that one call does at one point."""

    def __init__(self, model: Model, point: Point, edits: tuple[Edit, ...], cursor: Cursor) -> None:
        self._model, self.point, self._edits, self._cursor = model, point, edits, cursor
        self.has_fired = False
        self._latest_terms: dict[int, tuple[Hashable, tuple[Tensor, Tensor]]] = {}

    def apply(self, output: Tensor) -> Tensor:
        self.has_fired = True
        shape = self._cursor.shape
        # Mixtures of experts work on the tokens of all rows as one list.
        is_flat = shape is not None and output.ndim == 2 and len(output) == shape[0] * shape[1]
        value = output.reshape(*shape, output.shape[1]) if is_flat and shape else output
        batch, tokens = self._checked_shape(value)
        for number, run in enumerate(_runs(self._edits)):
            if isinstance(run[0], Apply):
                value = _call_untraced(self, run[0], value.expand(batch, *value.shape[1:]))
            else:
                keep, shift = before_each_step(partial(self._terms, number, run, batch, tokens, value.device))
                value = torch.where(keep, value, 0) + shift.to(value.dtype)
        return value.reshape(output.shape) if is_flat else value

    def is_discarded(self) -> bool:
        return is_discarded(self._model, self.point.module)

    def _checked_shape(self, value: Tensor) -> tuple[int, int]:
        batch, tokens = self._cursor.shape or (*value.shape, 1, 1)[:2]
        may_prove = self.point.slot == OUTPUT and self._cursor.shape is not None
        prove = partial(follows_tokens, self._model, self.point.module) if may_prove else None
        is_aligned = value.ndim == (3 if self.point.heads is None else 4) and lines_up(value, (batch, tokens), prove)
        if not is_aligned or self.point.heads not in (None, value.shape[2]):
            raise ValueError(
                f"{self.point.key} gives shape {list(value.shape)}, and an edit needs [batch, tokens, width]. "
                "Name a module that gives one vector for each token."
            )
        for edit in self._edits:
            require_width(edit, {value.shape[-1]})
        return batch, tokens

    def _terms(self, number: int, run: tuple[Edit, ...], *sizes: Any) -> tuple[Tensor, Tensor]:
        """Most steps have the same terms as the one before."""
        if (purpose := self._cursor.purpose_of(run)) is None:
            return terms(self.point, run, self._cursor, *sizes)
        if self._latest_terms.get(number, (None,))[0] != purpose:
            self._latest_terms[number] = purpose, terms(self.point, run, self._cursor, *sizes)
        return self._latest_terms[number][1]

    def call_function(self, edit: Apply, value: Tensor) -> Tensor:
        """`value` is a copy, which the function may keep or change."""
        heads = None if edit.heads is None else [head % value.shape[2] for head in edit.heads]
        is_whole = is_everything(chosen_by(edit.tokens, self._cursor.text))
        given = value[:, :, heads] if heads else value if is_whole else value.clone()
        place = f"{edit} at {self.point.key}" + ("" if self.point.layer is None else f" (layer {self.point.layer})")
        shape = given.shape
        try:
            result = outside_any_pass(edit.fn, given, **{"layer": self.point.layer} if edit.takes_layer else {})
        except Exception as error:
            _say_where(error, f"The function of {place} raised")
            raise
        if not isinstance(result, Tensor) or result.shape != shape:
            got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise ValueError(f"The function of {place} got shape {list(shape)} and gave {got}. Return that same shape.")
        result = result.to(value)
        if heads:
            result = value.index_copy(2, torch.tensor(heads, device=value.device), result)
        if is_whole:
            return result
        is_selected = selection(edit, self._cursor, value.shape[1], value.device)[0]
        return torch.where(is_selected.reshape(*is_selected.shape, *[1] * (value.ndim - 2)), result, value)


@torch.compiler.disable
def _call_untraced(change: Change, edit: Apply, value: Tensor) -> Tensor:
    return between_stretches(partial(change.call_function, edit), value if dispatch.listener() else value.clone())


def _runs(edits: tuple[Edit, ...]) -> list[tuple[Edit, ...]]:
    """Each function alone, and the other edits together with their neighbours."""
    runs: list[tuple[Edit, ...]] = []
    for edit in edits:
        if runs and not isinstance(edit, Apply) and not isinstance(runs[-1][0], Apply):
            runs[-1] = (*runs[-1], edit)
        else:
            runs.append((edit,))
    return runs


def _say_where(error: Exception, place: str) -> None:
    """The error keeps its class, so that the caller's `except` still catches it."""
    if len(error.args) <= 1 and str(error) == "".join(map(str, error.args)):
        error.args = (f"{place}: {error}",)
    else:
        error.add_note(f"{place} this error.")
