"""Recording a function as a CUDA graph, and proving the recording before it is trusted.

A replay runs no Python and no guards. It reads the tensors that it was recorded with and overwrites its outputs.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch

Tensors = list[torch.Tensor]

# CUDA allows one capture at a time on a stream, and the caching allocator is shared.
_recording_lock = threading.RLock()


@dataclass(frozen=True)
class Recording:
    replay: Callable[[], None]
    outputs: Tensors


class Recorder(Protocol):
    def warm_up(self, run: Callable[[], Tensors]) -> Tensors:
        """Run for real, so that compiling and lazy set-up happen outside the recording."""

    def record(self, run: Callable[[], Tensors]) -> Recording: ...


class CudaRecorder:
    """Uses `torch.cuda.CUDAGraph` directly: Inductor's graph trees share one generation counter between threads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def warm_up(self, run: Callable[[], Tensors]) -> Tensors:
        with _recording_lock, torch.cuda.device(self._device):
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            try:
                with torch.cuda.stream(self._stream):
                    outputs = run()
            finally:
                caller.wait_stream(self._stream)
        for output in outputs:
            if output.is_cuda:
                output.record_stream(caller)
        return outputs

    def record(self, run: Callable[[], Tensors]) -> Recording:
        graph = torch.cuda.CUDAGraph()
        # The outer stream context restores the caller's stream even when ending the capture raises.
        with (
            _recording_lock,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = run()
        if any(output.device != self._device for output in outputs):
            raise RuntimeError(f"an output is not on {self._device}, so a replay would not refresh it")
        return Recording(graph.replay, outputs)


@cache
def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


def record_checked(
    recorder: Recorder, run: Callable[[], Tensors], expected: Tensors, state: Tensors, state_before: Tensors
) -> Recording:
    """Record `run`, which has just given `expected`, and raise unless a replay gives the same outputs and state.

    Either way, the state ends as that one real run left it.
    """
    state_after = [tensor.clone() for tensor in state]
    try:
        overwrite(state, state_before)
        recording = recorder.record(run)
        overwrite(state, state_before)
        recording.replay()
        _require_same("outputs", recording.outputs, expected)
        _require_same("state", state, state_after)
    finally:
        overwrite(state, state_after)
    return recording


def overwrite(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target.is_inference():
            with torch.inference_mode():
                target.copy_(source)
        else:
            target.copy_(source)


def _require_same(what: str, replayed: Tensors, expected: Tensors) -> None:
    try:
        # The kernels are the same, so only the order of atomic additions may differ.
        torch.testing.assert_close(replayed, expected, equal_nan=True)
    except AssertionError as difference:
        raise RuntimeError(f"its first replay and an unrecorded run gave different {what}") from difference
