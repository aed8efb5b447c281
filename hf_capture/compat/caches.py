"""Reading and writing Transformers' key-value caches."""

import dataclasses
from collections.abc import Iterator, Mapping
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


def cache_in(inputs: Mapping[str, Any]) -> Any:
    """The cache among a call's keywords, under any name that it has had."""
    caches = [inputs.get(name) for name in (CACHE, "past_key_values", "cache_params")]
    return next((cache for cache in caches if cache is not None), None)


def self_attention_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def is_static(cache: Any) -> bool:
    return any(hasattr(layer, "max_cache_len") for layer in getattr(self_attention_part(cache), "layers", ()))


def past_length(cache: Any) -> Any:
    """The number of tokens in the cache now, or 0 if it does not count them."""
    try:
        length = cache.get_seq_length()
    except (AttributeError, ValueError):
        return 0
    return length.clone() if isinstance(length, torch.Tensor) else length


def is_plain_dynamic(cache: Any) -> bool:
    """Whether the cache is keys and values alone, so that static buffers can stand in for it."""
    return type(cache) is DynamicCache and _has_only(cache, _DYNAMIC_LAYERS)


def is_plain_static(cache: Any) -> bool:
    return type(cache) is StaticCache and _has_only(cache, _STATIC_LAYERS)


def window_of(layer: Any) -> int | None:
    """The most keys that a dynamic layer shows to one query, if it slides."""
    return layer.sliding_window if getattr(layer, "is_sliding", False) else None


def capacity_of(cache: Any) -> int | None:
    """The most tokens that a static cache can take. Layers that hold a whole window never run out."""
    layers = [layer for layer in self_attention_part(cache).layers if hasattr(layer, "max_cache_len")]
    return min((layer.max_cache_len for layer in layers if not layer.is_sliding), default=None)


def windows_of(cache: Any) -> list[int | None]:
    return [window_of(layer) for layer in getattr(self_attention_part(cache), "layers", ())]


def growing_states(cache: Any) -> list[torch.Tensor]:
    """The keys and values whose length differs between steps or between calls."""
    parts = (self_attention_part(cache), getattr(cache, "cross_attention_cache", None))
    layers = [layer for part in parts for layer in getattr(part, "layers", ()) if isinstance(layer, DynamicLayer)]
    states = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
    return [tensor for tensor in states if isinstance(tensor, torch.Tensor) and tensor.ndim > 2]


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


def contents_of(cache: Any) -> Iterator[tuple[str, torch.Tensor, int | None]]:
    """Each tensor that a cache holds, by name. Keys and values come with the number of tokens that they end at."""
    parts = {"": self_attention_part(cache), "cross_attention_cache.": getattr(cache, "cross_attention_cache", None)}
    for prefix, part in parts.items():
        for index, layer in enumerate(getattr(part, "layers", ())):
            place = f"{prefix}layers[{index}]"
            if isinstance(keys := getattr(layer, "keys", None), torch.Tensor) and keys.ndim == 4:
                for name, states in zip(("keys", "values"), held_states(layer), strict=True):
                    yield f"{place}.{name}", states, int(layer.get_seq_length())
            for name in ("conv_states", "recurrent_states"):
                held = getattr(layer, name, None)
                for number, state in enumerate(held.values() if isinstance(held, dict) else [held]):
                    if isinstance(state, torch.Tensor):
                        yield f"{place}.{name}[{number}]", state, None


def is_callers(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def _has_only(cache: Any, kinds: tuple[type, ...]) -> bool:
    return not cache.offloading and all(type(layer) in kinds for layer in cache.layers)
