"""`dynamic_scalars`: numbers as inputs of a graph, so that a new value is not a new compile."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from ..compat.compiler import plain_tensor_rules

P = ParamSpec("P")
R = TypeVar("R")

_SCALED_BY_ALPHA = ("add", "add_", "sub", "sub_")


def dynamic_scalars(fn: Callable[P, R], *, ints: str | Iterable[str] = ()) -> Callable[P, R]:
    """Pass Python floats, and the ints named in `ints`, to a compiled function as 0-d tensors.

    They promote as Python numbers do, so results keep eager's values and dtypes. Floats inside lists, tuples and dicts
    and the parameters' defaults are converted too. A number that `fn` branches on or uses as a size must stay a number.

    >>> steer = dynamic_scalars(torch.compile(lambda x, a, n: x * torch.add(a, n), backend="eager"), ints="n")
    >>> steer(torch.ones(2), 0.5, 2)
    tensor([2.5000, 2.5000])
    """
    if not callable(fn):
        raise TypeError(f"dynamic_scalars() takes a function or a module, not a {type(fn).__name__}.")
    names = {ints} if isinstance(ints, str) else set(ints)
    signature = inspect.signature(getattr(fn, "_orig_mod", fn).forward if isinstance(fn, nn.Module) else fn)
    parameters = signature.parameters
    keywords = next((name for name, one in parameters.items() if one.kind is one.VAR_KEYWORD), None)
    if keywords is None and (unknown := sorted(names - set(parameters), key=str)):
        raise ValueError(f"ints names {unknown}, but the function's parameters are {list(parameters)}.")

    @wraps(fn, updated=())
    def with_scalar_tensors(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            return fn(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if name == keywords:
                bound.arguments[name] = {
                    key: _converted(item, bool({key, name} & names)) for key, item in value.items()
                }
            else:
                bound.arguments[name] = _converted(value, name in names)
        return _numbers_again(fn(*bound.args, **bound.kwargs))

    return with_scalar_tensors


def scalar_tensor(number: float, device: torch.device | None = None) -> Tensor:
    """The number at its full precision."""
    return torch.full((), number, dtype=torch.float64 if isinstance(number, float) else torch.int64, device=device)


class _Number(Tensor):
    """A plain 0-d tensor would either lose the number's precision, or turn results into float64."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name in _SCALED_BY_ALPHA and isinstance(kwargs.get("alpha"), _Number) and len(args) == 2:
            # `alpha` takes only a Python number.
            return func(args[0], args[1] * kwargs.pop("alpha"), **kwargs)
        with plain_tensor_rules():
            tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and type(one) is not cls]
            if tensors or func is getattr(torch, name, None):
                operands = [_promoted(value, tensors) for value in args]
                return func(*operands, **{key: _promoted(value, tensors) for key, value in kwargs.items()})
            # Python's own operators on numbers give numbers, in double precision.
            result = func(*([args[0].double(), *args[1:]] if _gives_float(name, args) else args), **kwargs)
            return result.as_subclass(cls) if isinstance(result, Tensor) and result.ndim == 0 else result


def _gives_float(operator: str, operands: Any) -> bool:
    is_true_division = "div" in operator and "floor" not in operator
    return isinstance(operands[0], Tensor) and (is_true_division or any(type(one) is float for one in operands))


def _promoted(value: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(value, _Number):
        return value
    peers = [tensor for tensor in tensors if tensor.is_floating_point() == value.is_floating_point()]
    # A tensor with dimensions already outranks a 0-d one of its kind.
    if any(peer.ndim > 0 for peer in peers) or any(tensor.is_complex() for tensor in tensors):
        return value
    if peers and peers[0].dtype != torch.bool:
        return value.to(peers[0].dtype)
    return value.to(torch.get_default_dtype()) if value.is_floating_point() else value


def _converted(value: Any, with_ints: bool) -> Any:
    def convert(leaf: Any) -> Any:
        is_number = isinstance(leaf, float) or (with_ints and type(leaf) is int)
        return scalar_tensor(leaf).as_subclass(_Number) if is_number else leaf

    return _mapped(convert, value)


def _numbers_again(result: Any) -> Any:
    return _mapped(lambda leaf: leaf.item() if isinstance(leaf, _Number) else leaf, result)


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """A container with nothing to convert stays the same object, in case `fn` changes it."""
    if type(value) not in (list, tuple, dict):
        return convert(value)
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_mapped(convert, item) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
