"""Noticing, in a fraction of a step's time, that a model is no longer what it was."""

import operator
from collections.abc import Iterable
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..compat.dispatch import write_count
from ..compat.modules import HOOK_TABLES, global_hook_tables
from .nested import is_constant

# How far to follow the attributes of objects that are not modules, such as a config and its parts.
_DEPTH = 3
_NOT_FOLLOWED = frozenset(
    [name for name in vars(nn.Module()) if name.endswith(("_hooks", "_kwargs", "_called", "_set"))]
    + ["_capture_site", "_capture_table", "_capture_state"]
)
_END = object()
_PLAIN = frozenset({type(None), bool, int, float, str})


class Snapshot:
    """The identity of all that a model's Python can reach: attributes, hooks, weights, methods and their globals."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._tables: list[Any] = list(global_hook_tables())
        self._sequences: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[Any] = []
        self._tensors: list[Tensor] = []
        self._seen = set(map(id, self._modules))
        for module in self._modules:
            self._tables.append(attributes := vars(module))
            # What a hook does is its own affair, since it runs at every step.
            self._tables += [attributes[name] for name in HOOK_TABLES]
            self._follow([value for name, value in attributes.items() if name not in _NOT_FOLLOWED], _DEPTH)
        for kind in {base for own in set(map(type, self._modules)) for base in own.__mro__[:-1]}:
            self._tables.append(vars(kind))
            self._follow([vars(kind).get("forward")], _DEPTH)
        # A replay reads weights where they are. Other tensors may be state that a step updates.
        self._counted = [one for one in self._tensors if not (one.is_inference() or isinstance(one, nn.Parameter))]
        self._filled = [table.values() for table in self._tables if table]
        self._empty = [table for table in self._tables if not table]
        self._objects, self._numbers = [*self._read_objects(), _END], self._read_numbers()

    def has_changed(self) -> bool:
        is_same = all(map(operator.is_, chain(self._read_objects(), [_END]), self._objects))
        return not is_same or any(self._empty) or self._read_numbers() != self._numbers

    def _read_objects(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(self._filled),
            chain.from_iterable(self._sequences),
            map(type, self._modules),
            [table.get(name) for table, name in self._globals],
            [cell.cell_contents for cell in self._cells],
        )

    def _read_numbers(self) -> list[int]:
        return [*map(len, self._sequences), *map(Tensor.data_ptr, self._tensors), *map(write_count, self._counted)]

    def _follow(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in _PLAIN or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, dict):
                self._tables.append(value)
                self._follow(value.values(), depth)
            elif isinstance(value, Tensor):
                self._tensors.append(value)
                # A quantized weight keeps its numbers in attributes.
                self._follow([] if type(value) in (Tensor, nn.Parameter) else [vars(value)], depth)
            elif isinstance(value, list | set | tuple):
                self._sequences += [] if isinstance(value, tuple) else [value]
                self._follow(value, depth)
            elif isinstance(value, FunctionType):
                self._follow_function(value, depth)
            elif isinstance(value, MethodType):
                self._follow([value.__func__], depth)
            elif depth and hasattr(value, "__dict__") and not is_constant(value) and not isinstance(value, ModuleType):
                self._follow([vars(value)], depth - 1)

    def _follow_function(self, function: FunctionType, depth: int) -> None:
        """Of what a function refers to, only other functions are followed."""
        names = [name for name in function.__code__.co_names if name in function.__globals__]
        cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
        self._globals += [(function.__globals__, name) for name in names]
        if function.__globals__.get("__name__", "").startswith("transformers.models."):
            # Some of a model's functions hide in wrappers. A script's globals would change at every step.
            self._tables += [] if id(function.__globals__) in self._seen else [function.__globals__]
            self._seen.add(id(function.__globals__))
        self._cells += cells
        referred = [*map(function.__globals__.get, names), *(cell.cell_contents for cell in cells)]
        self._follow([one for one in referred if isinstance(one, FunctionType)], depth)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
