"""The overrides of `GenerationMixin`. Its loops stay in charge: these only surround them with a `Decoding`."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from transformers import GenerationConfig, GenerationMixin

from ..capture.call import call_with_capture
from ..capture.plan import parse_layers
from ..compat.caches import STATIC_IMPLEMENTATIONS
from ..generation.decoding import Decoding, report_uncompiled, running_decoding
from ..generation.limits import require_prompt
from .state import state_of

Method = Callable[..., Any]


def _in_decoding(name: str, obstacle: str | None = None) -> Method:
    # `generate` reads a loop's signature to decide what to pass it.
    @wraps(getattr(GenerationMixin, name))
    def loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        state.keep_installed(self)
        decoding = Decoding(self, _uncompiled_forward, state.decoder, kwargs["generation_config"])
        decoding.fall_back(obstacle)
        return decoding.run(partial(getattr(super(DecodingMixin, self), name), *args), kwargs)

    return loop


def _uncompiled_forward(model: Any, kwargs: dict[str, Any]) -> Any:
    return call_with_capture(model, type(model)._capture_forward, (), kwargs)


class DecodingMixin:
    # Transformers' `can_generate` searches the names of a class's bases, so this one must not contain "Generation".

    _sample = _in_decoding("_sample")
    _beam_search = _in_decoding("_beam_search")
    _assisted_decoding = _in_decoding("_assisted_decoding", "assisted decoding reads several tokens in a step.")

    def _prepare_generation_config(self: Any, generation_config: GenerationConfig | None, **kwargs: Any) -> Any:
        sources = [vars(config) for config in (generation_config, self.generation_config) if config is not None]

        def setting(name: str) -> Any:
            return next((source[name] for source in (kwargs, *sources) if source.get(name) is not None), None)

        changes: dict[str, Any] = {}
        for point in ("attentions", "hidden_states"):
            if (layers := parse_layers(point, setting(f"output_{point}"))) is not None:
                # With only ids to return, nothing needs capturing.
                returned = setting("return_dict_in_generate") is not False
                changes |= {f"output_{point}": returned and layers, "return_dict_in_generate": returned}
        if parse_layers("router_logits", kwargs.get("output_router_logits")) is not None:
            raise ValueError(
                "generate does not return router logits. "
                "Call model(out.sequences, output_router_logits=True) on its result."
            )

        if generation_config is None:
            kwargs |= changes
        elif changes:
            # Stock warns when a config and keywords are mixed.
            generation_config = copy.copy(generation_config)
            vars(generation_config).update(changes)
            kwargs = {name: value for name, value in kwargs.items() if name not in changes}
        config, model_kwargs = super()._prepare_generation_config(generation_config, **kwargs)  # type: ignore[misc]
        # Stock deep-copies the config, and a copied backend would be compiled for again on every call.
        config.compile_config = setting("compile_config")
        return config, model_kwargs

    def _prepare_cache_for_generation(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """The pool supplies the static cache. Stock's would pad the weights, and be full when it is returned."""
        if generation_config.cache_implementation in STATIC_IMPLEMENTATIONS:
            generation_config.cache_implementation = None
        return super()._prepare_cache_for_generation(generation_config, *args, **kwargs)  # type: ignore[misc]

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        stock_prefill = partial(super()._prefill, *args, **kwargs)  # type: ignore[misc]
        decoding = running_decoding(self)
        return stock_prefill() if decoding is None else decoding.prefill(stock_prefill)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        """Stock never compiles this model: `forward` sends each step to ours."""
        return False


def checking_generate(generate: Method) -> Method:
    @wraps(generate)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        prompt = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        require_prompt(prompt, kwargs.get("inputs_embeds"))
        if kwargs.get("custom_generate") is not None and not kwargs.get("disable_compile"):
            reason = "custom_generate brings its own decoding loop."
            report_uncompiled(state_of(self).decoder, reason, kwargs.get("compile_config"))
        return generate(self, *args, **kwargs)

    return checked


def announcing_inputs(prepare_inputs: Method) -> Method:
    @wraps(prepare_inputs)
    def announced(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare_inputs(self, *args, **kwargs)
        if (decoding := running_decoding(self)) is not None:
            decoding.expect(inputs)
        return inputs

    return announced
