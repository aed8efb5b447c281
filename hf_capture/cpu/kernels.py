"""Choosing a CPU's kernel for `linear`, by a short measurement that is remembered.

torch's default takes several times as long as a rival on some processors, and is the fastest on others.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch
from ..compat.compiler import compile_cache_folder
from ..compat.modules import is_compiled_in_place, is_compiled_wrapper
from ..compat.processor import has_onednn, onednn_linear, processor_name
from .tiled import SOURCE, has_tiled, tiled_linear

Kernel = Callable[..., Any]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A smaller weight is done before another kernel has been set up.
SMALLEST_WEIGHT = 2**16
# Timings are noisy, so a near tie goes to the default.
NEEDED_GAIN = 1.15


def _transposed_product(rows: Any, weight: Any, bias: Any) -> Any:
    product = (weight @ rows.flatten(0, -2).t()).t().contiguous().unflatten(0, rows.shape[:-1])
    return product if bias is None else product + bias


KERNELS: dict[str, Kernel] = {
    "default": nn.functional.linear,
    "onednn": onednn_linear,
    "transposed": _transposed_product,
    "tiled": tiled_linear,
}


def operands_of(function: Any, args: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The rows, the weight and the bias of `linear` or `addmm`, as `linear` takes them."""
    if function is torch.addmm:
        return args[1], args[2].t(), args[0]
    return args[0], args[1], args[2] if len(args) > 2 else None


def is_plain_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Autocast, quantized weights and other devices have rules of their own for `linear`."""
    return (
        all(
            one.is_cpu and one.dtype == weight.dtype and one.layout == torch.strided
            for one in (rows, weight, bias)
            if one is not None
        )
        and weight.dtype in DTYPES
        and not hasattr(weight, "__tensor_flatten__")
        and weight.ndim == 2 <= rows.ndim
        and (bias is None or bias.shape == weight.shape[:1])
    )


def kernel_for(rows: int, weight: Tensor) -> Kernel:
    is_dense = weight.is_contiguous() or weight.stride() == (1, len(weight))
    if weight.numel() < SMALLEST_WEIGHT or not is_dense or not rows:
        return KERNELS["default"]
    like_rows = next((count for count in (1, 4, 8, 32) if rows <= count), 128)
    is_unfit = {
        "onednn": not has_onednn(weight.dtype),
        "tiled": not has_tiled(weight.dtype),
    }
    names = tuple(name for name in KERNELS if not is_unfit.get(name))
    return KERNELS[_fastest(names, like_rows, weight.dtype, not weight.is_contiguous(), torch.get_num_threads())]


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
        return function(*args, **(kwargs or {}))


def _may_choose(args: tuple[Any, ...]) -> bool:
    return not (
        torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    ) and all(one is None or type(one) in (Tensor, nn.Parameter) for one in args)


@cache
def _fastest(names: tuple[str, ...], rows: int, dtype: torch.dtype, is_transposed: bool, threads: int) -> str:
    case = repr((processor_name(), torch.__version__, SOURCE.read_bytes(), names, rows, dtype, is_transposed, threads))
    note = Path(compile_cache_folder(), "hf_capture", hashlib.sha256(case.encode()).hexdigest()[:32])
    with suppress(OSError, UnicodeError):
        if (remembered := note.read_text()) in names:
            return remembered
    with dispatch.listening(None):
        seconds = _measure(names, rows, dtype, is_transposed)
    fastest = min(names, key=lambda name: seconds[name] * (1 if name == "default" else NEEDED_GAIN))
    # Without the note, the next process only measures again.
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(fastest)
    return fastest


def _measure(names: tuple[str, ...], rows: int, dtype: torch.dtype, is_transposed: bool) -> dict[str, float]:
    # Not random numbers: drawing them would change what the caller samples next.
    weights = torch.ones(4, 1024, 1024, dtype=dtype, device="cpu")
    given = torch.ones(rows, 1024, dtype=dtype, device="cpu")
    seconds = dict.fromkeys(names, float("inf"))
    for weight in [*(weights.mT if is_transposed else weights)] * 4:
        for name in names:
            start = time.perf_counter()
            KERNELS[name](given, weight, None)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds
