"""The function that is compiled: one token through the model, over static buffers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from ..compat.caches import CACHE
from ..compat.compiler import assume_equal


class Stacked(NamedTuple):
    """A per-layer tuple as one tensor, so that a step copies out a few tensors and not one for each layer."""

    tensor: Tensor  # [present layers, ...]
    present: tuple[bool, ...]


def decode_one_token(
    forward: Callable[..., Any],
    model: Any,
    buffers: list[Tensor],  # keys, values, keys, ...: [batch, kv_heads, capacity, dim]
    position: Tensor,  # []: the number of tokens already in the buffers
    tensors: dict[str, Tensor],  # [batch, 1], and the attention mask as [batch, capacity]
    constants: dict[str, Any],
) -> tuple[type, dict[str, Any]]:
    batch, capacity = tensors["attention_mask"].shape
    assume_equal(tensors["input_ids"].shape[0], batch)
    for buffer in buffers:
        assume_equal(buffer.shape[0], batch)
        assume_equal(buffer.shape[2], capacity)

    cache = Cache(layers=[_BufferLayer(buffers[i], buffers[i + 1], position) for i in range(0, len(buffers), 2)])
    outputs = forward(model, {**tensors, **constants, CACHE: cache})
    return type(outputs), {name: _stack(value) for name, value in outputs.items() if name != CACHE}


def unstack(value: Any) -> Any:
    if not isinstance(value, Stacked):
        return value
    rows = iter(value.tensor.unbind())
    return tuple(next(rows) if present else None for present in value.present)


def _stack(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    present = [entry for entry in value if entry is not None]
    if present and all(isinstance(entry, Tensor) and _is_like(entry, present[0]) for entry in present):
        return Stacked(torch.stack(present), tuple(entry is not None for entry in value))
    return value


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return tensor.dtype == other.dtype and tensor.shape == other.shape


class _BufferLayer(CacheLayerMixin):
    """Sliding layers use it too: every token keeps its position, and the model's mask applies the window."""

    is_compileable = True
    is_sliding = False

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        self.keys: Tensor = keys
        self.values: Tensor = values
        self.is_initialized = True
        self._length = position

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slot = self._length.reshape(1)
        self.keys.index_copy_(2, slot, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, slot, value_states.to(self.values.dtype))
        self._length = self._length + 1
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers come from the pool, ready for use."""
