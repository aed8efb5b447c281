"""Choosing a CPU's kernel for `linear`, by a short measurement that is remembered.

torch's default takes several times as long as a rival on some processors, and is the fastest on others.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch
from ..compat.compiler import compile_cache_folder
from ..compat.processor import has_onednn, onednn_linear, processor_name
from .tiled import SOURCE, has_tiled, tiled_linear

Kernel = Callable[..., Any]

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
    weights = torch.ones(16, 1024, 1024, dtype=dtype, device="cpu")
    given = torch.ones(rows, 1024, dtype=dtype, device="cpu")
    seconds = dict.fromkeys(names, float("inf"))
    # A model reads its weights from memory, so no kernel may find one that its rival has just cached.
    for name, weight in zip(names * 16, cycle(weights.mT if is_transposed else weights)):
        start = time.perf_counter()
        KERNELS[name](given, weight, None)
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds
