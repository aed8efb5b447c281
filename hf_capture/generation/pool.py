"""Static key-value buffers, kept between calls so that their addresses, and the recordings over them, stay good."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

SMALLEST_BUCKET = 128
MAX_IDLE_CACHES = 16
MAX_IDLE_BYTES = 256 * 2**20


class BufferSpec(NamedTuple):
    batch: int
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, states: torch.Tensor) -> "BufferSpec":
        return cls(states.shape[0], states.shape[1], states.shape[3], states.dtype, states.device)


def bucket_for(length: int) -> int:
    """Multiples of 128 up to 1,024, then four sizes for each doubling, so a long cache is at least 80% full.

    >>> [bucket_for(length) for length in (1, 128, 129, 1025, 2049)]
    [128, 128, 256, 1280, 2560]
    """
    stride = max(SMALLEST_BUCKET, 1 << max(0, length.bit_length() - 3))
    return -(-length // stride) * stride


class StaticBuffers:
    """Each layer's keys, then its values, as `[batch, heads, capacity, width]`, at absolute positions.

    `fixed` holds what an encoder left, which no step changes. Its shapes are exact, so it needs no mask of ours.
    """

    def __init__(self, specs: tuple[BufferSpec, ...], capacity: int, fixed: Sequence[torch.Tensor] = ()) -> None:
        self.specs, self.capacity = specs, capacity
        # Tensors made under inference mode could not be updated by a later call outside it.
        with torch.inference_mode(False):
            self.tensors = [
                torch.empty(spec.batch, spec.heads, capacity, spec.width, dtype=spec.dtype, device=spec.device)
                for spec in specs
            ]
            self.fixed = [torch.empty(like.shape, dtype=like.dtype, device=like.device) for like in fixed]
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors + self.fixed)
        # Recordings read these addresses, so they live and die with the buffers.
        self.replays: dict[Hashable, Any] = {}

    def fill(self, states: Sequence[torch.Tensor], length: int, fixed: Sequence[torch.Tensor] = ()) -> None:
        """Write states that end at `length`, and zero the rest: a masked NaN would still spread."""
        for buffer, held in zip(self.tensors, states, strict=True):
            buffer.zero_()
            buffer[:, :, length - held.shape[2] : length] = held
        for buffer, held in zip(self.fixed, fixed, strict=True):
            buffer.copy_(held)


class CachePool:
    """Lends each set of buffers to one call at a time."""

    def __init__(self) -> None:
        self._idle: list[StaticBuffers] = []
        self._lock = threading.Lock()

    def take(self, specs: tuple[BufferSpec, ...], length: int, fixed: Sequence[torch.Tensor] = ()) -> StaticBuffers:
        """Always the smallest bucket that fits, because a step attends over the whole of it."""
        capacity = bucket_for(length)
        with self._lock:
            for buffers in reversed(self._idle):
                if buffers.capacity == capacity and buffers.specs == specs and _kinds(buffers.fixed) == _kinds(fixed):
                    self._idle.remove(buffers)
                    return buffers
        return StaticBuffers(specs, capacity, fixed)

    def give_back(self, buffers: StaticBuffers) -> None:
        with self._lock:
            self._idle.append(buffers)
            while len(self._idle) > MAX_IDLE_CACHES or sum(old.nbytes for old in self._idle[:-1]) > MAX_IDLE_BYTES:
                del self._idle[0]


def _kinds(tensors: Sequence[torch.Tensor]) -> list[Hashable]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
