"""Capturing CUDA graphs.

This uses `torch.cuda.CUDAGraph` directly, because Inductor's graph trees share one generation counter between threads.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from ..compat.cuda import abandon_capture, capture_lock, clear_cublas_workspaces, spare_generator_state


class Recorder(Protocol):
    """Its graphs share their temporary memory, so they must not run at the same time."""

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        """The kernels that `run` launches, as one launch. They need not have run when this returns."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # A pool lasts only as long as some graph of it does.
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with capture_lock, torch.cuda.device(self._device), torch.cuda.stream(self._stream), _own_workspace():
            # While a generator's state is in a capture, no other thread can sample from it. If the capture fails, none
            # ever can again: https://github.com/pytorch/pytorch/issues/171263
            with spare_generator_state(self._device):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            except BaseException:
                abandon_capture(graph, self._device, self._pool)
                self._pool = torch.cuda.graph_pool_handle()
                raise
            graph.capture_end()
        self._latest = graph
        return graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


def require_same(what: str, replayed: list[Tensor], expected: list[Tensor]) -> None:
    pairs = [(one, other) for one, other in zip(replayed, expected, strict=True) if not one.is_meta]
    try:
        # The kernels are the same, so only the order of atomic additions may differ.
        for one, other in (pair for pair in pairs if not torch.equal(*pair)):
            torch.testing.assert_close(one, other, equal_nan=True)
    except AssertionError as difference:
        raise RuntimeError(f"its first replay and an unrecorded run gave different {what}") from difference


@contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS then takes its workspace from the graph's own pool, which lasts as long as the graph.

    Any other would be freed under it by the end of some other graph: https://github.com/pytorch/pytorch/issues/193402
    """
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()
