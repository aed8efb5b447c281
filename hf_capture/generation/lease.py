"""Moving a stock dynamic cache into pooled buffers for the length of a call, and back."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from ..compat.caches import held_states, self_attention_part, set_states, window_of
from .pool import BufferSpec, CachePool


class Lease:
    """While it lasts, the cache's layers are stand-ins, so the decoding loop can still measure and reorder it."""

    def __init__(self, cache: Any, pool: CachePool, encoder_states: torch.Tensor | None = None) -> None:
        self.cache, self._pool = cache, pool
        self._own, self._cross = self_attention_part(cache), getattr(cache, "cross_attention_cache", None)
        self._layers, self._cross_layers = self._own.layers, [] if self._cross is None else self._cross.layers
        self.length: int = cache.get_seq_length()
        self.windows = [window_of(layer) for layer in self._layers]
        states = [tensor for layer in self._layers for tensor in held_states(layer)]
        fixed = [] if encoder_states is None else [encoder_states]
        fixed += [tensor for layer in self._cross_layers for tensor in held_states(layer)]
        self.buffers = pool.take(tuple(map(BufferSpec.of, states)), self.length + 1, fixed)
        self.buffers.fill(states, self.length, fixed)
        self._own.layers = [_StandInLayer(self, index) for index in range(len(self._layers))]
        for layer in self._layers:
            layer.keys = layer.values = None
        if self._cross is not None:
            # The beams of one prompt share these, so there is nothing to reorder.
            self._cross.layers = []

    def make_room(self) -> None:
        """Move to the next bucket when this one is full."""
        if self.length == self.buffers.capacity:
            larger = self._pool.take(self.buffers.specs, self.length + 1, self.buffers.fixed)
            larger.fill(self.buffers.tensors, self.length, self.buffers.fixed)
            full, self.buffers = self.buffers, larger
            self._pool.give_back(full)

    def states(self, layer: int) -> list[torch.Tensor]:
        return [buffer[:, :, : self.length] for buffer in self.buffers.tensors[2 * layer : 2 * layer + 2]]

    def end(self, *, keep_contents: bool) -> None:
        self._own.layers = self._layers
        if self._cross is not None:
            self._cross.layers = self._cross_layers
        try:
            for index, layer in enumerate(self._layers if keep_contents else ()):
                keys, values = self.states(index)
                set_states(layer, keys, values, self.length)
        finally:
            self._pool.give_back(self.buffers)


class _StandInLayer(CacheLayerMixin):
    def __init__(self, lease: Lease, index: int) -> None:
        super().__init__()
        self._lease, self._index = lease, index
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._lease.length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._lease.length + query_length, 0

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for states in self._lease.states(self._index):
            states.copy_(states.index_select(0, beam_idx.to(states.device)))

    def crop(self, tokens_to_remove: int) -> None:
        if self._index == 0:
            self._lease.length -= abs(tokens_to_remove)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("This cache is in use by a running `generate` call. Pass disable_compile=True to share it.")

    lazy_initialization = update
