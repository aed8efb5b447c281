"""Separating the tensors in nested containers from everything else.

torch's pytrees treat an unregistered dataclass or dict subclass as an opaque leaf, and a recording would then keep
reading the tensors that the leaf first held. Here an object is opened, known to be a constant, or refused.
"""

import dataclasses
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, type, enum.Enum, type(Ellipsis))
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, BuiltinFunctionType)


@dataclasses.dataclass(frozen=True)
class _Constant:
    value: Any = dataclasses.field(compare=False)
    # Not the value itself: 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is not equal to itself.
    identity: Any


class _Container(NamedTuple):
    kind: type
    keys: tuple[_Constant, ...]
    items: tuple["Structure", ...]
    attributes: tuple[tuple[str, "Structure"], ...]


# Hashable, and equal when two values differ in their tensors alone. `None` marks the place of a tensor.
Structure = _Constant | _Container | None


def is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS + _TORCH_CONSTANTS)


def flatten(value: Any, *, held: Container[int] = (), path: str = "value") -> tuple[list[torch.Tensor], Structure]:
    """Split a value into its tensors and its structure. Objects whose `id` is in `held` stay in the structure."""
    tensors: list[torch.Tensor] = []
    return tensors, _flatten(value, tensors, held, path)


def unflatten(structure: Structure, tensors: Iterable[torch.Tensor]) -> Any:
    return _unflatten(structure, iter(tensors))


def reachable(value: Any) -> Iterator[Any]:
    """The value and everything inside it, through containers and through the attributes of any object."""
    seen: set[int] = set()
    stack = [value]
    while stack:
        item = stack.pop()
        if is_constant(item):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item, torch.Tensor | FunctionType | ModuleType):
                continue
            if isinstance(item, Mapping):
                stack.extend(item.values())
            elif isinstance(item, list | tuple):
                stack.extend(item)
            stack.extend(_attributes(item).values())


def _flatten(value: Any, tensors: list[torch.Tensor], held: Container[int], path: str) -> Structure:
    if is_constant(value):
        return _Constant(value, (type(value), repr(value) if isinstance(value, float | complex) else value))
    if id(value) in held:
        return _Constant(value, id(value))
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return None

    entries: Iterable[tuple[Any, Any]] = ()
    keys: tuple[Any, ...] = ()
    if isinstance(value, dict):
        entries = value.items()
        keys = tuple(_Constant(key, (type(key), key)) for key in value)
    elif isinstance(value, list | tuple):
        entries = enumerate(value)
    elif isinstance(value, slice):
        entries = enumerate((value.start, value.stop, value.step))
    elif not dataclasses.is_dataclass(value):
        raise TypeError(
            f"{path} is a {type(value).__name__}, which could change or hold tensors without a replay noticing. Use "
            "tensors, numbers and strings in dicts, lists, tuples or dataclasses, or name the object in `state`."
        )
    items = tuple(_flatten(item, tensors, held, f"{path}[{key!r}]") for key, item in entries)
    attributes = tuple(
        (name, _flatten(item, tensors, held, f"{path}.{name}")) for name, item in _attributes(value).items()
    )
    if isinstance(value, defaultdict):
        attributes += (("default_factory", _Constant(value.default_factory, value.default_factory)),)
    return _Container(type(value), keys, items, attributes)


def _unflatten(structure: Structure, tensors: Iterator[torch.Tensor]) -> Any:
    if structure is None:
        return next(tensors)
    if isinstance(structure, _Constant):
        return structure.value
    items = [_unflatten(item, tensors) for item in structure.items]
    value = _container(structure.kind, [key.value for key in structure.keys], items)
    for name, attribute in structure.attributes:
        object.__setattr__(value, name, _unflatten(attribute, tensors))
    return value


def _container(kind: Any, keys: list[Any], items: list[Any]) -> Any:
    """Constructors are bypassed: a `__post_init__` has already done its work on these values."""
    if kind is slice:
        return slice(*items)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    value = kind.__new__(kind)
    if issubclass(kind, list):
        list.extend(value, items)
    elif issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(value, key, item)
    return value


def _attributes(value: Any) -> dict[str, Any]:
    if type(value) in (dict, list, tuple):
        return {}
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
