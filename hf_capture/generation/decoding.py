"""One run of one of Transformers' decoding loops, with its one-token forwards sent to the compiled step."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from transformers import CompileConfig, GenerationConfig

from ..compat.caches import CACHE, capacity_of, is_callers, is_plain_static
from ..runtime.compiling import CannotCompile, CompileOptions
from .chunks import join_chunks
from .decoder import Decoder, Forward, Stepper
from .lease import Lease
from .limits import Limits
from .obstacles import cache_obstacle, input_obstacle, model_obstacle
from .staging import copy_contents, dynamic_copy


class _Running(threading.local):
    decoding: "Decoding | None" = None


_running = _Running()


def running_decoding(model: object) -> "Decoding | None":
    decoding = _running.decoding
    return decoding if decoding is not None and decoding.model is model else None


def report_uncompiled(decoder: Decoder, reason: str, compile_config: CompileConfig | None) -> None:
    strict = compile_config is not None and compile_config.fullgraph
    decoder.fallbacks.report("decoding without its compiled step", reason, strict=strict)


class Decoding:
    def __init__(self, model: Any, forward: Forward, decoder: Decoder, config: GenerationConfig) -> None:
        self.model = model
        self._forward, self._decoder, self._config = forward, decoder, config
        self._limits: Limits | None = None
        self._lease: Lease | None = None
        self._stepper: Stepper | None = None
        self._chunks: list[dict[str, Any]] | None = None
        self._is_prefilled = False
        self._step_is_next = False
        if not config.disable_compile:
            asked = config.compile_config or CompileConfig()
            options = CompileOptions.resolve(asked.backend, asked.mode, asked.options, asked.dynamic)
            self._stepper = Stepper(model, forward, decoder, options, asked.fullgraph)

    def run(self, loop: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        given = kwargs.get(CACHE)
        is_staged = is_plain_static(given)
        if is_staged:
            kwargs = {**kwargs, CACHE: dynamic_copy(given, self.model.config)}
        elif self._config.output_attentions and _pads_keys(given):
            raise ValueError(
                f"Attention weights over this {type(given).__name__} would be padded to its capacity. "
                "Pass a dynamic cache, or none."
            )
        if not self.model.config.is_encoder_decoder:
            self._limits = Limits(self.model, capacity_of(given) if is_staged else None)
        if self._stepper is not None:
            self.fall_back(model_obstacle(self.model))

        outer, _running.decoding = _running.decoding, self
        try:
            result = loop(**kwargs)
        finally:
            _running.decoding = outer
            self._end_lease(keep_contents=bool(self._config.return_dict_in_generate) or is_callers(given))
        if is_staged:
            copy_contents(kwargs[CACHE], given)
            if isinstance(result, dict):
                result[CACHE] = given
        return result

    def prefill(self, stock_prefill: Callable[[], Any]) -> Any:
        self._chunks = [] if self._config.prefill_chunk_size else None
        outputs = stock_prefill()
        if self._chunks is not None and len(self._chunks) > 1:
            join_chunks(self._chunks, outputs)
        self._chunks, self._is_prefilled = None, True
        return outputs

    def expect(self, inputs: Mapping[str, Any]) -> None:
        """Check the inputs that the loop is about to pass to the model, and decide how they will run."""
        cache = inputs.get(CACHE)
        if self._lease is not None and cache is not self._lease.cache:
            self._end_lease()
        beyond_limit = None if self._limits is None else self._limits.check(dict(inputs))
        if self._is_prefilled and self._stepper is not None:
            self.fall_back(
                beyond_limit
                or (cache_obstacle(self.model, cache) if self._lease is None else None)
                or input_obstacle(dict(inputs), cache.get_seq_length())  # type: ignore[union-attr]
            )
        self._step_is_next = True

    def claims_call(self) -> bool:
        """True once after `expect`. Other calls, such as a logits processor's, are ordinary forwards."""
        claimed, self._step_is_next = self._step_is_next, False
        return claimed

    def forward(self, kwargs: dict[str, Any]) -> Any:
        if self._is_prefilled and self._stepper is not None:
            if self._lease is None:
                self._lease = Lease(kwargs[CACHE], self._decoder.pool)
            try:
                return self._stepper.step(self._lease, kwargs)
            except CannotCompile as failure:
                self.fall_back(str(failure))
        outputs = self._forward(self.model, kwargs)
        if self._chunks is not None:
            self._chunks.append({name: outputs.get(name) for name in ("attentions", "hidden_states")})
        return outputs

    def fall_back(self, reason: str | None) -> None:
        """If there is a reason, run the rest of this call as stock does."""
        if reason is not None and self._stepper is not None:
            self._stepper = None
            self._end_lease()
            report_uncompiled(self._decoder, reason, self._config.compile_config)

    def _end_lease(self, *, keep_contents: bool = True) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.end(keep_contents=keep_contents)


def _pads_keys(cache: Any) -> bool:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return any(hasattr(layer, "max_cache_len") for layer in layers)
