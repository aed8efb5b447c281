"""A model's compiled steps and cache pool, and the path of one token through them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.caches import CACHE
from ..compat.compiler import let_vary
from ..runtime.compiling import CompiledFunction, CompileOptions
from ..runtime.graphs import Graphed
from ..runtime.notices import Fallbacks
from ..runtime.replay import GuardedReplay
from .lease import Lease
from .pool import CachePool, StaticBuffers
from .step import Stacked, decode_one_token, unstack

MAX_COMPILED_STEPS = 32
MAX_REPLAYS_PER_CACHE = 4

Forward = Callable[[Any, dict[str, Any]], Any]


class Decoder:
    """What one model keeps between `generate` calls."""

    def __init__(self) -> None:
        self.pool = CachePool()
        self.fallbacks = Fallbacks()
        self._steps: OrderedDict[Hashable, CompiledFunction] = OrderedDict()
        self._lock = threading.Lock()

    def compiled_step(self, variant: Hashable, options: CompileOptions) -> CompiledFunction:
        """Each variant has a code object of its own, so that variants never add up to Dynamo's recompile limit."""
        backend = options.backend if isinstance(options.backend, str) else _identity(options.backend)
        key = (variant, backend, repr(options.inductor), options.dynamic)
        with self._lock:
            if key not in self._steps:
                self._steps[key] = CompiledFunction(decode_one_token, options)
                if len(self._steps) > MAX_COMPILED_STEPS:
                    self._steps.popitem(last=False)
            self._steps.move_to_end(key)
            return self._steps[key]


class Stepper:
    """Runs the steps of one `generate` call."""

    def __init__(self, model: nn.Module, forward: Forward, decoder: Decoder, options: CompileOptions, strict: bool):
        self._model, self._forward, self._decoder = model, forward, decoder
        self._options, self._strict = options, strict
        self._replay: GuardedReplay | None = None
        self._replay_is_for: Hashable = None

    def step(self, lease: Lease, kwargs: dict[str, Any]) -> Any:
        """Stands in for `forward(**kwargs)` on one token, and gives the output that stock would."""
        lease.make_room()
        position, tensors, constants = _step_inputs(lease, kwargs)
        purpose = (lease.buffers, tuple(tensors), tuple(constants.items()))
        if self._replay is None or self._replay_is_for != purpose:
            self._replay, self._replay_is_for = self._replay_over(lease.buffers, tuple(tensors), constants), purpose
            # The model may have changed since the last call.
            self._replay.distrust()
        output_class, fields = self._replay(position, tensors)
        lease.length += 1
        for name, value in fields.items():
            fields[name] = _without_cache_padding(value, lease) if name == "attentions" else unstack(value)
        return output_class(**fields, **{CACHE: lease.cache})

    def _replay_over(self, buffers: StaticBuffers, names: tuple[str, ...], constants: dict[str, Any]) -> GuardedReplay:
        varying = self._options.dynamic is not False
        batch = buffers.specs[0].batch
        for buffer in buffers.tensors if varying else ():
            let_vary(buffer, 0, 2)
        sizes = batch > 1 if varying else (batch, buffers.capacity)
        layout = tuple(spec[1:] for spec in buffers.specs)
        compiled = self._decoder.compiled_step((sizes, layout, names, tuple(constants.items())), self._options)

        key = (compiled, self._options.cuda_graphs, self._strict)
        replay = buffers.replays.pop(key, None) or GuardedReplay(
            Graphed(
                partial(_call_step, compiled, self._forward, self._model, buffers.tensors, constants, varying),
                state=buffers.tensors,
                fallbacks=self._decoder.fallbacks,
                record=self._options.cuda_graphs,
                strict=self._strict,
            )
        )
        buffers.replays[key] = replay
        if len(buffers.replays) > MAX_REPLAYS_PER_CACHE:
            del buffers.replays[next(iter(buffers.replays))]
        return replay


def _identity(backend: Any) -> Hashable:
    """A bound method is a new object each time that it is looked up."""
    return id(getattr(backend, "__self__", None)), id(getattr(backend, "__func__", backend))


def _step_inputs(lease: Lease, kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor], dict[str, Any]]:
    """The same names and shapes at every step, with or without padding, so that one graph serves."""
    ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
    full_mask = torch.zeros(len(ids), lease.buffers.capacity, dtype=torch.long, device=ids.device)
    full_mask[:, : lease.length + 1] = 1 if mask is None else mask
    tensors, constants = {"attention_mask": full_mask}, {}
    for name, value in sorted(kwargs.items()):
        if name in (CACHE, "attention_mask"):
            continue
        if isinstance(value, Tensor):
            tensors[name] = value.expand(*value.shape[:-2], len(ids), 1)
        else:
            constants[name] = value
    return torch.full((), lease.length, device=ids.device), tensors, constants


def _call_step(
    compiled: CompiledFunction,
    forward: Forward,
    model: nn.Module,
    buffers: list[Tensor],
    constants: dict[str, Any],
    varying: bool,
    position: Tensor,
    tensors: dict[str, Tensor],
) -> Any:
    if varying:
        for tensor in tensors.values():
            let_vary(tensor, tensor.ndim - 2, tensor.ndim - 1)
    return compiled(forward, model, buffers, position, tensors, constants)


def _without_cache_padding(attentions: Any, lease: Lease) -> tuple[Tensor | None, ...]:
    """Keep the keys that stock's dynamic cache would have held: the filled part, or the latest window of it."""
    end = lease.length
    starts = [0 if window is None else max(0, end - window) for window in lease.windows]
    if isinstance(attentions, Stacked) and len(set(starts)) == 1:
        return unstack(attentions._replace(tensor=attentions.tensor[..., starts[0] : end].contiguous()))
    layers = unstack(attentions)
    return tuple(
        None if weights is None else weights[..., start:end].contiguous()
        for weights, start in zip(layers, starts if any(starts) else [0] * len(layers), strict=True)
    )
