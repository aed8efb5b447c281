"""Our own CPU kernel for `linear` on a few rows, built on first use from `tiled.cpp`."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compat.compiler import compile_cache_folder
from ..compat.dispatch import run_kernel
from ..compat.processor import processor_name

_SOURCE = Path(__file__).with_name("tiled.cpp")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", "-std=c++17")


def has_tiled(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.bfloat16) and _built() is not None


def tiled_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if rows.shape[-1] != weight.shape[1] or not has_tiled(weight.dtype):
        raise ValueError(f"The tiled kernel cannot multiply {rows.shape} by {weight.dtype} {weight.shape}.")
    product = rows.new_empty(*rows.shape[:-1], len(weight), dtype=torch.float32)
    run_kernel(_tiled_product, rows.float().contiguous(), weight.contiguous(), product)
    return (product if bias is None else product + bias).type_as(rows)


def _tiled_product(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    outputs, width = weight.shape
    sizes = (rows.shape[:-1].numel(), width, outputs, torch.get_num_threads(), weight.dtype == torch.bfloat16)
    _built()(rows.data_ptr(), weight.data_ptr(), out.data_ptr(), *sizes)


@cache
def _built() -> Any:
    """The kernel, or `None` where it cannot be built. torch's kernels then have one rival fewer."""
    # Elsewhere torch and the compiler bring different OpenMP libraries, which cannot share a process.
    if sys.platform != "linux":
        return None
    command = (os.environ.get("CXX", "g++"), *_FLAGS)
    name = hashlib.sha256(repr((processor_name(), command, _SOURCE.read_bytes())).encode()).hexdigest()[:32]
    library = Path(compile_cache_folder(), "hf_capture", f"{name}.so")
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                subprocess.run([*command, _SOURCE, "-o", Path(folder, name)], check=True, capture_output=True)
                Path(folder, name).replace(library)
        kernel = ctypes.CDLL(str(library.resolve())).tiled_product
    except (OSError, subprocess.CalledProcessError):
        return None
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 3 + [ctypes.c_longlong] * 5, None
    return kernel
