"""The functions that are compiled: one step through the model, over static buffers or over its own cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, EncoderDecoderCache

from ..capture.edit_plan import StepTerms, given_changes
from ..capture.gathering import Found, Reading, run_pass
from ..capture.plan import Plan
from ..compat.caches import CACHE
from ..compat.compiler import assume_equal
from .inputs import InputNames


class Stacked(NamedTuple):
    """A per-layer tuple as one tensor, so that a step copies out a few tensors and not one for each layer."""

    tensor: Tensor  # [present layers, ...]
    # A letter for each layer, in one string because every step looks through each constant in its outputs.
    present: str


def decode_one_token(
    model: Any,
    plan: Plan,
    buffers: list[Tensor],  # keys, values, keys, ...: [batch, kv_heads, capacity, dim]
    fixed: list[Tensor],  # with an encoder: its output, then the keys and values of cross-attention
    position: Tensor,  # []: the number of tokens already in the buffers
    tensors: dict[str, Tensor],  # [batch, 1], and the attention mask as [batch, capacity]
    edits: tuple[StepTerms, ...],
    constants: dict[str, Any],
) -> tuple[type, dict[str, Any], dict[str, Any]]:
    names = InputNames.of(model)
    batch, capacity = tensors[names.mask].shape
    assume_equal(tensors[names.ids].shape[0], batch)
    for buffer in buffers:
        assume_equal(buffer.shape[0], batch)
        assume_equal(buffer.shape[2], capacity)

    kwargs = {**tensors, **constants, CACHE: _cache_over(buffers, position)}
    if fixed:
        for states in fixed[1:]:
            assume_equal(states.shape[0], batch)
            assume_equal(states.shape[2], fixed[1].shape[2])
        kwargs[CACHE] = EncoderDecoderCache(kwargs[CACHE], _cache_over(fixed[1:], fixed[1].shape[2]))
        kwargs["encoder_outputs"] = constants["encoder_outputs"](last_hidden_state=fixed[0])
    outputs, found = run_pass(
        model, kwargs, plan, Reading((batch, 1), None, position).with_changes(given_changes(edits, (batch, 1)))
    )
    kept = [name for name in outputs if name != CACHE and name not in found and not name.startswith("encoder_")]
    return type(outputs), {name: _stack(outputs[name]) for name in kept}, {key: _stack(found[key]) for key in found}


def decode_over_own_cache(
    model: Any, plan: Plan, kwargs: dict[str, Any], edits: tuple[StepTerms, ...]
) -> tuple[Any, Found]:
    """The model sees what it sees in stock, so this is right for any kind of cache. Its sizes change at every step."""
    shape = InputNames.of(model).shape_in(kwargs)
    return run_pass(model, kwargs, plan, Reading(shape).with_changes(given_changes(edits, shape)))


def _cache_over(buffers: list[Tensor], length: Any) -> Cache:
    return Cache(layers=[_BufferLayer(buffers[i], buffers[i + 1], length) for i in range(0, len(buffers), 2)])


def unstack(value: Any) -> Any:
    if not isinstance(value, Stacked):
        return value
    rows = iter(value.tensor.unbind())
    return tuple(next(rows) if present == "y" else None for present in value.present)


def _stack(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    present = [entry for entry in value if entry is not None]
    if present and all(isinstance(entry, Tensor) and _is_like(entry, present[0]) for entry in present):
        return Stacked(torch.stack(present), "".join(["n" if entry is None else "y" for entry in value]))
    return value


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return tensor.dtype == other.dtype and tensor.shape == other.shape


class _BufferLayer(CacheLayerMixin):
    """Sliding layers use it too: every token keeps its position, and the model's mask applies the window."""

    is_compileable = True
    is_sliding = False

    def __init__(self, keys: Tensor, values: Tensor, position: Any) -> None:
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
