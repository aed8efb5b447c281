"""Our own CPU kernel for `linear`, built on first use from `tiled.cpp`."""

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

SOURCE = Path(__file__).with_name("tiled.cpp")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", "-std=c++17")


def has_tiled(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.bfloat16) and _built() is not None


def tiled_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, width), dtype = weight.shape, weight.dtype
    fits = rows.shape[-1] == width > 0 and rows.dtype == dtype
    if not (fits and has_tiled(dtype) and (bias is None or (bias.shape, bias.dtype) == ((outputs,), dtype))):
        raise ValueError(f"The tiled kernel cannot multiply {rows.dtype} {rows.shape} by {dtype} {weight.shape}.")
    is_transposed = not weight.is_contiguous()
    stored = weight.t().contiguous() if is_transposed else weight
    out = rows.new_empty(*rows.shape[:-1], outputs)
    sizes = (rows.numel() // width, width, outputs, dtype == torch.bfloat16, is_transposed)
    run_kernel(_tiled_product, rows.contiguous(), stored, None if bias is None else bias.contiguous(), out, *sizes)
    return out


def _tiled_product(rows: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, *sizes: int) -> None:
    added = None if bias is None else bias.data_ptr()
    _built()(rows.data_ptr(), weight.data_ptr(), added, out.data_ptr(), torch.get_num_threads(), *sizes)


@cache
def _built() -> Any:
    """The kernel, or `None` where it cannot be built. torch's kernels then have one rival fewer."""
    # Elsewhere torch and the compiler bring different OpenMP libraries, which cannot share a process.
    if sys.platform != "linux":
        return None
    command = (os.environ.get("CXX", "g++"), *_FLAGS)
    name = hashlib.sha256(repr((processor_name(), command, SOURCE.read_bytes())).encode()).hexdigest()[:32]
    library = Path(compile_cache_folder(), "hf_capture", f"{name}.so")
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                subprocess.run([*command, SOURCE, "-o", Path(folder, name)], check=True, capture_output=True)
                Path(folder, name).replace(library)
        kernel = ctypes.CDLL(str(library.resolve())).tiled_product
    except (OSError, subprocess.CalledProcessError):
        return None
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_longlong] * 6, None
    return kernel
