"""The path of one token through the compiled step, over pooled buffers that a CUDA graph can replay."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..capture.edit_plan import StepTerms
from ..capture.gathering import Found
from ..capture.plan import Plan, Want
from ..compat.caches import CACHE
from ..compat.compiler import let_vary
from ..runtime.compiling import CompiledFunction, CompileOptions
from ..runtime.graphs import Graphed
from ..runtime.replay import GuardedReplay
from ..runtime.scalars import scalar_tensor
from .decoder import Decoder, Variant, edits_variant, let_terms_vary
from .inputs import InputNames
from .lease import Lease
from .step import Stacked, decode_one_token, unstack

MAX_REPLAYS_PER_CACHE = 4


class StaticSteps:
    """Runs the steps of one `generate` call."""

    def __init__(
        self,
        model: Any,
        decoder: Decoder,
        options: CompileOptions,
        strict: bool,
        kwargs: dict[str, Any],
        *,
        keep_guards: bool,
    ):
        self._keep_guards = keep_guards
        self._model, self._decoder, self._options, self._strict = model, decoder, options, strict
        encoded = kwargs["encoder_outputs"].last_hidden_state if model.config.is_encoder_decoder else None
        self.lease = Lease(kwargs[CACHE], decoder.pool, encoded)
        self._replay: GuardedReplay | None = None
        self._replay_is_for: object = None

    def step(self, kwargs: dict[str, Any], plan: Plan, edits: tuple[StepTerms, ...]) -> tuple[Any, Found]:
        """Stands in for a forward pass on one token, and gives what it would."""
        lease = self.lease
        lease.make_room()
        position, tensors, constants = _step_inputs(InputNames.of(self._model), lease, kwargs)
        purpose = (lease.buffers, plan, tuple(tensors), tuple(constants.items()))
        if self._replay is None or self._replay_is_for != purpose:
            self._replay, self._replay_is_for = self._replay_for(plan, tuple(tensors), constants, edits), purpose
            # The model may have changed since the last call.
            self._replay.distrust(keep_guards=self._keep_guards)
        output_class, fields, stacked = self._replay(position, tensors, edits)
        lease.length += 1
        found = {
            want.key: _without_cache_padding(want, stacked[want.key], lease)
            if want.series.key_side == "decoder"
            else unstack(stacked[want.key])
            for want in plan
            if want.key in stacked
        }
        return output_class(**{name: unstack(value) for name, value in fields.items()}, **{CACHE: lease.cache}), found

    def _replay_for(
        self, plan: Plan, names: tuple[str, ...], constants: dict[str, Any], edits: tuple[StepTerms, ...]
    ) -> GuardedReplay:
        buffers, options = self.lease.buffers, self._options
        varying = options.dynamic is not False
        for buffer in buffers.tensors + buffers.fixed if varying else ():
            let_vary(buffer, 0, buffer.ndim - 2)
        batch = buffers.specs[0].batch
        variant: Variant = {
            "the batch size": "above 1" if varying and batch > 1 else batch,
            "the cache length": "any" if varying else (buffers.capacity, *(one.shape for one in buffers.fixed[:1])),
            "the cache's layout": tuple(dict.fromkeys(spec[1:] for spec in buffers.specs)),
            "the list of inputs": names + tuple(constants.items()),
            **edits_variant(edits),
        }
        compiled = self._decoder.compiled_step(decode_one_token, plan, variant, options, bool(options.dynamic))

        key = (compiled, options.cuda_graphs, self._strict)
        replay = buffers.replays.pop(key, None) or GuardedReplay(
            Graphed(
                partial(_call_step, compiled, self._model, plan, buffers.tensors, buffers.fixed, constants, varying),
                state=buffers.tensors,
                state_is_fixed=True,
                journal=self._decoder.journal,
                record=options.cuda_graphs,
                strict=self._strict,
            )
        )
        buffers.replays[key] = replay
        if len(buffers.replays) > MAX_REPLAYS_PER_CACHE:
            del buffers.replays[next(iter(buffers.replays))]
        return replay


def _step_inputs(
    names: InputNames, lease: Lease, kwargs: dict[str, Any]
) -> tuple[Tensor, dict[str, Tensor], dict[str, Any]]:
    """The same names and shapes at every step, with or without padding, so that one graph serves."""
    ids, mask = kwargs[names.ids], kwargs.get(names.mask)
    full_mask = torch.zeros(len(ids), lease.buffers.capacity, dtype=torch.long, device=ids.device)
    full_mask[:, : lease.length + 1] = 1 if mask is None else mask
    tensors: dict[str, Tensor] = {names.mask: full_mask}
    constants: dict[str, Any] = {}
    for name, value in sorted(kwargs.items()):
        if name == "encoder_outputs":
            constants[name] = type(value)
        elif name in (CACHE, names.mask):
            continue
        elif isinstance(value, Tensor):
            # With an encoder, `attention_mask` covers the encoder's input.
            tensors[name] = value if name == "attention_mask" else value.expand(*value.shape[:-2], len(ids), 1)
        else:
            constants[name] = value
    return scalar_tensor(lease.length, ids.device), tensors, constants


def _call_step(
    compiled: CompiledFunction,
    model: Any,
    plan: Plan,
    buffers: list[Tensor],
    fixed: list[Tensor],
    constants: dict[str, Any],
    varying: bool,
    position: Tensor,
    tensors: dict[str, Tensor],
    edits: tuple[StepTerms, ...],
) -> Any:
    if varying:
        for tensor in tensors.values():
            let_vary(tensor, tensor.ndim - 2, tensor.ndim - 1)
        let_terms_vary(edits)
    return compiled(model, plan, buffers, fixed, position, tensors, edits, constants)


def _without_cache_padding(want: Want, attentions: Any, lease: Lease) -> tuple[Tensor | None, ...]:
    """Keep the keys that stock's dynamic cache would have held: the filled part, or the latest window of it."""
    end = lease.length
    starts = [0 if window is None else max(0, end - window) for window in lease.windows]
    if isinstance(attentions, Stacked) and len(set(starts)) == 1:
        return unstack(attentions._replace(tensor=attentions.tensor[..., starts[0] : end].contiguous()))
    layers = unstack(attentions)
    return tuple(
        None if weights is None else weights[..., starts[number] if any(starts) else 0 : end].contiguous()
        for weights, number in zip(layers, want.series.numbers_for(layers), strict=True)
    )
