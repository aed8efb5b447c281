"""Reading the nodes of a graph from Dynamo, and the fake tensors and symbolic sizes that stand for their values."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def is_plain(value: Any) -> bool:
    """A size that varies, or a dense tensor of no subclass."""
    if type(value) is FakeTensor:
        return value.layout == torch.strided and not value.is_conj() and not value.is_neg()
    return isinstance(value, torch.SymInt)


def symbol_of(value: Any) -> Any:
    return value.node.expr if is_symbolic(value) else None


def symbols_in(value: Any) -> list[Any]:
    return sorted(free_symbols(value), key=str) if is_plain(value) else []


def depends_on_values(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(depends_on_values, value))
    return (is_symbolic(value) or is_plain(value)) and bool(free_unbacked_symbols(value))


def memory_of(value: Any) -> Hashable:
    """Equal for tensors that are views of each other."""
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else object()


def describe(value: Any, *, as_contiguous: bool) -> Hashable:
    if not isinstance(value, Tensor):
        return str(value)
    return value.dtype, value.device, str(value.shape), None if as_contiguous else str(value.stride())


def fresh(value: Any, *, as_contiguous: bool) -> Any:
    """A value like this one, for a backend to trace with."""
    if not isinstance(value, Tensor):
        return value
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        if as_contiguous:
            return torch.empty(value.shape, dtype=value.dtype, device=value.device)
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def switches_mode(node: fx.Node) -> bool:
    """Dynamo gives an example to each node that has a value. The others change grad mode, autocast, streams or such."""
    if node.op != "call_function" or node.meta.get("example_value") is not None:
        return False
    return node.target not in (operator.setitem, torch.ops.aten._assert_scalar.default)


def does_nothing(node: fx.Node) -> bool:
    if node.target is torch.ops.aten._assert_scalar.default and isinstance(check := node.args[0], fx.Node):
        return check.target is operator.eq and check.args[0] is check.args[1]
    return node.target is torch._C._log_api_usage_once
