"""Sending a model's matrix products to the fastest kernel: as operators in a graph, and by a mode outside one."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch
from ..compat.modules import is_compiled_in_place, is_compiled_wrapper
from ..compat.processor import is_grouped_product
from .kernels import KERNELS, kernel_for

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def operands_of(function: Any, args: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The rows, the weight and the bias of `linear` or `addmm`, as `linear` takes them."""
    if function is torch.addmm:
        return args[1], args[2].t(), args[0]
    return args[0], args[1], args[2] if len(args) > 2 else None


def is_plain_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_shaped = weight.ndim == 2 <= rows.ndim and (bias is None or bias.shape == weight.shape[:1])
    return is_shaped and _are_plain(weight, rows, bias)


def _are_plain(weight: Tensor, *others: Tensor | None) -> bool:
    """Autocast, quantized weights and other devices have rules of their own."""
    given = [one for one in (weight, *others) if one is not None]
    is_alike = all(one.is_cpu and one.dtype == weight.dtype and one.layout == torch.strided for one in given)
    return is_alike and weight.dtype in DTYPES and not hasattr(weight, "__tensor_flatten__")


def _fastest_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with dispatch.resumed():
        return kernel_for(rows.shape[:-1].numel(), weight)(rows, weight, bias).contiguous()


# A graph serves every batch size, so it leaves the choice to this operator.
torch.library.define("hf_capture::linear", "(Tensor rows, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("hf_capture::linear", "cpu", _fastest_linear)
torch.library.register_fake(
    "hf_capture::linear", lambda rows, weight, bias: rows.new_empty(*rows.shape[:-1], len(weight))
)
fastest_linear = torch.ops.hf_capture.linear.default


def grouped_operands(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any] | None:
    """Of a product with experts: the rows, the weights as [experts, inputs, outputs], and where each one's rows end."""
    if not is_grouped_product(function):
        return None
    given = [*args, *(value for name, value in kwargs.items() if name == "offs")]
    is_more_asked = any(value is not None for name, value in kwargs.items() if name != "offs")
    return None if is_more_asked or len(given) != 3 or given[2] is None else (given[0], given[1], given[2])


def is_plain_grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> bool:
    is_shaped = (rows.ndim, weights.ndim, ends.ndim) == (2, 3, 1) and 0 < len(weights) == len(ends)
    return is_shaped and rows.shape[1] == weights.shape[1] and _are_plain(weights, rows)


def _fastest_grouped(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    with dispatch.resumed():
        out = rows.new_empty(len(rows), weights.shape[2])
    # Each step uses other experts, so a replay has to run the loop and not what the loop once did.
    dispatch.run_kernel(_multiply_each_group, rows, weights, ends, out)
    return out


def _multiply_each_group(rows: Tensor, weights: Tensor, ends: Tensor, out: Tensor) -> None:
    with nullcontext() if dispatch.listener() is None else dispatch.listening(None):
        # Each product flushes the caches, which makes the Python between two of them slow.
        start, kernels = 0, {}
        for expert, end in enumerate(ends.tolist()):
            if (count := end - start) > 0:
                weight = weights[expert].t()
                if count not in kernels:
                    kernels[count] = kernel_for(count, weight)
                out[start:end] = kernels[count](rows[start:end], weight, None)
            start = end
        if start < out.shape[0]:
            out[start:] = 0


torch.library.define("hf_capture::grouped_product", "(Tensor rows, Tensor weights, Tensor ends) -> Tensor")
torch.library.impl("hf_capture::grouped_product", "cpu", _fastest_grouped)
torch.library.register_fake(
    "hf_capture::grouped_product", lambda rows, weights, ends: rows.new_empty(rows.shape[0], weights.shape[2])
)
fastest_grouped = torch.ops.hf_capture.grouped_product.default


def fastest_linears(model: Any) -> AbstractContextManager[Any]:
    """Sends this thread's uncompiled `linear` calls to the fastest kernel."""
    # A part that the user has compiled would be compiled again under the mode.
    has_compiled_part = any(is_compiled_in_place(one) or is_compiled_wrapper(one) for one in model.modules())
    return _FastestLinears() if model.device.type == "cpu" and not has_compiled_part else nullcontext()


class _FastestLinears(dispatch.FunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is nn.functional.linear or function is torch.addmm) and not kwargs and _may_choose(args):
            rows, weight, bias = operands_of(function, args)
            if is_plain_product(rows, weight, bias) and rows.shape[-1] == weight.shape[1]:
                kernel = kernel_for(rows.shape[:-1].numel(), weight)
                if kernel is not KERNELS["default"]:
                    return kernel(rows, weight, bias)
        grouped = grouped_operands(function, args, kwargs or {})
        if grouped and _may_choose(grouped) and is_plain_grouped_product(*grouped):
            return fastest_grouped(*grouped)
        return function(*args, **(kwargs or {}))


def _may_choose(args: tuple[Any, ...]) -> bool:
    return not (
        torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    ) and all(one is None or type(one) in (Tensor, nn.Parameter) for one in args)
