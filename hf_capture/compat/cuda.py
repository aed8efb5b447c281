"""The private parts of torch's CUDA support that hf_capture uses."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C

# Held for a capture, and for whatever of ours waits for the whole device, which would invalidate one.
capture_lock = threading.RLock()


def clear_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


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
