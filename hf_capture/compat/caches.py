"""Reading and writing Transformers' key-value caches."""

import dataclasses
from typing import Any

import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

# The name of the forward keyword and of the output field changed within the supported range.
CACHE = "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
STATIC_IMPLEMENTATIONS = ("static", "sliding_window", "hybrid_chunked")

_DYNAMIC_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_STATIC_LAYERS = (StaticLayer, StaticSlidingWindowLayer)


def is_plain_dynamic(cache: Any) -> bool:
    """Whether the cache is keys and values alone, so that static buffers can stand in for it."""
    return type(cache) is DynamicCache and _has_only(cache, _DYNAMIC_LAYERS)


def is_plain_static(cache: Any) -> bool:
    return type(cache) is StaticCache and _has_only(cache, _STATIC_LAYERS)


def window_of(layer: Any) -> int | None:
    """The most keys that a dynamic layer shows to one query, if it slides."""
    return layer.sliding_window if layer.is_sliding else None


def capacity_of(cache: Any) -> int | None:
    """The most tokens that a static cache can take. Layers that hold a whole window never run out."""
    return min((layer.max_cache_len for layer in cache.layers if not layer.is_sliding), default=None)


def held_states(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values of the latest tokens: all of them, or fewer past a sliding window."""
    length = int(layer.get_seq_length())
    return layer.keys[:, :, :length], layer.values[:, :, :length]


def set_states(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    """Give a layer its own copy of the latest keys and values of a text of `length` tokens."""
    if isinstance(layer, StaticLayer):
        forgotten = (0, 0, length - keys.shape[2], 0)
        layer.reset()
        layer.update(torch.nn.functional.pad(keys, forgotten), torch.nn.functional.pad(values, forgotten))
        return
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    start = 0
    if layer.is_sliding:
        start = max(0, keys.shape[2] - layer.sliding_window + 1)
        layer.cumulative_length = length
    layer.keys = keys[:, :, start:].clone(memory_format=torch.contiguous_format)
    layer.values = values[:, :, start:].clone(memory_format=torch.contiguous_format)


def is_callers(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def _has_only(cache: Any, kinds: tuple[type, ...]) -> bool:
    return not cache.offloading and all(type(layer) in kinds for layer in cache.layers)
