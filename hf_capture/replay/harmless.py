"""Running a model once more than stock would, so that nothing shows afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch
from .tape import is_random

_STATE = (Tensor, int, float, tuple)


class WouldShow(Exception):
    """The message says what the model does, and reads well after its name."""


@contextmanager
def without_effects(model: nn.Module) -> Iterator[None]:
    """Raises `WouldShow` if the model draws random numbers or changes itself, and leaves it as it was."""
    tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
    before = [_state_in(table) for table in tables]
    held = (value for state in before for value in state.values() if type(value) is Tensor)
    try:
        with dispatch.under(_Guard({dispatch.memory_of(one) for one in held if one.layout == torch.strided})):
            yield
    finally:
        changed = [(table, state) for table, state in zip(tables, before, strict=True) if _differs(table, state)]
        for table, state in changed:
            for name in _state_in(table).keys() - state.keys():
                del table[name]
            table.update(state)
    if changed:
        raise WouldShow("keeps state in its modules")


def _state_in(table: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in table.items()
        if (value is None or isinstance(value, _STATE)) and not name.startswith("_capture")
    }


def _differs(table: dict[str, Any], before: dict[str, Any]) -> bool:
    now = _state_in(table)
    return now.keys() != before.keys() or not all(_is_same(now[name], value) for name, value in before.items())


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in (int, float) and type(other) is type(one) and one == other)


class _Guard(dispatch.OperatorMode):
    """Stops what could not be undone."""

    def __init__(self, held: set[int]) -> None:
        super().__init__()
        self._held = held

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_random(operator, args, kwargs):
            raise WouldShow("draws random numbers in a step")
        if dispatch.writes_in_place(operator):
            written = dispatch.written_by(operator, args, kwargs)
            if any(type(one) is Tensor and dispatch.memory_of(one) in self._held for one in written):
                raise WouldShow("keeps state in its modules")
        return operator(*args, **kwargs)
