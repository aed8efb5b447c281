"""Compiled steps over the model's own cache, for what static buffers cannot stand in for."""

from typing import Any

from torch import Tensor

from ..capture.edit_plan import StepTerms
from ..capture.gathering import Found
from ..capture.plan import Plan
from ..compat.caches import cache_in, growing_states
from ..compat.compiler import let_vary
from ..runtime.compiling import CompileOptions
from .decoder import Decoder, Variant, edits_variant, let_terms_vary
from .inputs import InputNames
from .step import decode_over_own_cache


def step_over_own_cache(
    model: Any,
    decoder: Decoder,
    options: CompileOptions,
    kwargs: dict[str, Any],
    plan: Plan,
    edits: tuple[StepTerms, ...],
) -> tuple[Any, Found]:
    batch, tokens = InputNames.of(model).shape_in(kwargs) or (1, 1)
    # Dynamo would find out which sizes vary by itself, at the price of a compile for each.
    for states in growing_states(cache_in(kwargs)):
        let_vary(states, 0, states.ndim - 2)
    for value in kwargs.values():
        if isinstance(value, Tensor) and value.ndim >= 2 and not value.is_floating_point():
            let_vary(value, value.ndim - 2, value.ndim - 1)
    let_terms_vary(edits)
    variant: Variant = {
        "the batch size": "above 1" if batch > 1 else 1,
        "the number of tokens in a step": "above 1" if tokens > 1 else 1,
        "the list of inputs": tuple(sorted(name for name, value in kwargs.items() if value is not None)),
        **edits_variant(edits),
    }
    compiled = decoder.compiled_step(decode_over_own_cache, plan, variant, options, options.dynamic or None)
    return compiled(model, plan, kwargs, edits)
