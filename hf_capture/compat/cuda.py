"""The private parts of torch's CUDA support that hf_capture uses."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

_C: Any = torch._C

# Held for a capture, and for whatever of ours waits for the whole device, which would invalidate one.
capture_lock = threading.RLock()


@cache
def keep_fake_device_guard() -> None:
    """With no GPU, a CUDA build of torch 2.11 keeps its stand-in for one in the first thread that compiles.

    Once that thread ends, as a stream's does, the next compile crashes: https://github.com/pytorch/pytorch/pull/178950
    """
    if torch.__version__ >= "2.13" or torch.version.cuda is None or torch.cuda.is_available():
        return
    if threading.current_thread() is threading.main_thread():
        _C._ensureCUDADeviceGuardSet()
        return
    is_set = threading.Event()

    def hold() -> None:
        _C._ensureCUDADeviceGuardSet()
        is_set.set()
        threading.Event().wait()

    threading.Thread(target=hold, name="hf_capture keeps torch's device guard", daemon=True).start()
    is_set.wait()


def clear_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def abandon_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Ending a spoilt capture raises, perhaps before the allocator has been told that it is over."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            _C._cuda_endAllocateToPool(device.index, pool)


def raw_stream() -> int:
    return _C._cuda_getCurrentRawStream(torch.cuda.current_device())


@contextmanager
def spare_generator_state(device: torch.device) -> Iterator[None]:
    """A capture that begins inside takes hold of a copy of the default generator's state, and not of the real one."""
    generator: Any = torch.cuda.default_generators[device.index]
    real = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(real)


def grouped_products_read_the_host(device: torch.device, dtype: torch.dtype) -> bool:
    """`grouped_mm` has a kernel of its own only for bfloat16, from Hopper on. Elsewhere it loops over the groups."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)
    return device.type != "cpu" and (is_old or dtype != torch.bfloat16)


class _CudnnAttention:
    """torch's switch is for the whole process, so the first thread in turns it off, and the last out turns it on."""

    lock = threading.Lock()
    threads = 0
    was_on = False


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN makes a plan for each new length in each thread, which takes far longer than a short prompt."""
    switches, state = torch.backends.cuda, _CudnnAttention
    with state.lock:
        if not state.threads:
            state.was_on = switches.cudnn_sdp_enabled() and switches.mem_efficient_sdp_enabled()
            if state.was_on:
                switches.enable_cudnn_sdp(False)
        state.threads += 1
    try:
        yield
    finally:
        with state.lock:
            state.threads -= 1
            if state.was_on and not state.threads:
                switches.enable_cudnn_sdp(True)
