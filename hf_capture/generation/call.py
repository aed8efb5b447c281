"""One call of `generate`: its plan, its encoder pass, its decoding loops, and the result that is put together."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput

from ..capture.gathering import Found, Reading, gather, missing, select_late, stock_keywords
from ..capture.keywords import Request
from ..capture.plan import Plan, resolve
from ..trace.outputs import with_trace
from ..trace.source import Source
from .decoder import Decoder
from .decoding import Decoding

# Stock's loops gather these two themselves, if the config says so.
LOOP_POINTS = ("attentions", "hidden_states")


class _Current(threading.local):
    call: "GenerateCall | None" = None


_current = _Current()


def current_call(model: object) -> "GenerateCall | None":
    call = _current.call
    return call if call is not None and call.model is model else None


class GenerateCall:
    def __init__(self, model: Any, decoder: Decoder, plan: Plan, tokenizer: Any = None) -> None:
        self.model, self.plan = model, plan
        self._decoder, self._tokenizer = decoder, tokenizer
        self.loops = 0
        self.has_inner_call = False
        self._encoded: Found = {}
        self._encoder_tokens: dict[str, Tensor] = {}
        self._latest: tuple[Tensor, dict[str, Any], Source] | None = None

    @contextmanager
    def as_current(self) -> Iterator[None]:
        outer, _current.call = _current.call, self
        if outer is not None:
            outer.has_inner_call = True
        try:
            yield
        finally:
            _current.call = outer

    def encode(self, stock_encode: Callable[[Any], Any], inputs: Tensor, mask: Any, config: Any) -> Any:
        """`stock_encode` runs the encoder, asking it for what the config that it is given says."""
        plan = tuple(want for want in self._plan_with(config) if want.series.side == "encoder")
        channels = tuple(want for want in plan if want.route == "channel")
        asking = _asking(config, stock_keywords(plan))
        kwargs, self._encoded = gather(self.model, lambda: stock_encode(asking), channels, Reading(None))
        given = {"encoder_token_ids": None if inputs.is_floating_point() else inputs, "encoder_mask": mask}
        self._encoder_tokens = {
            key: one.clone() for key, one in given.items() if plan and one is not None and one.ndim == 2
        }
        return kwargs

    def decode(self, loop: Callable[..., Any], prompt: Tensor, kwargs: dict[str, Any], *, has_drafts: bool) -> Any:
        plan = self._plan_with(kwargs["generation_config"])
        self.loops += 1
        if self.loops > 1:
            self._require_no_selection("decodes more than once in this call")
        # The loop gathers nothing itself: it cannot follow chunks, drafts or unselected layers.
        kwargs = {name: value for name, value in kwargs.items() if name.removeprefix("output_") not in LOOP_POINTS}
        kwargs["generation_config"] = _asking(kwargs["generation_config"], {})
        decoding = Decoding(self.model, self._decoder, plan, prompt, kwargs, has_drafts=has_drafts)
        result = decoding.run(lambda **given: loop(prompt, **given))
        if not plan or not isinstance(result, ModelOutput):
            return result

        values, source = self._gathered(plan, decoding, result, result["sequences"].shape[1] - prompt.shape[1], kwargs)
        fields = {want.key: values[want.key] for want in plan if want.key in values and want.series.in_output}
        source.tensors["values"] = {key: value for key, value in values.items() if key not in fields}
        self._latest = result["sequences"], fields, source
        # A model's own `generate` may go on to take this apart, and knows only stock's fields.
        plain = {want.key: fields[want.key] for want in plan if want.route == "stock" and want.key in fields}
        return type(result)(**{**result, **{key: plain[key] for key in plain if key.endswith(LOOP_POINTS)}})

    def finish(self, result: Any) -> Any:
        if self._latest is not None and self.loops == 1 and isinstance(result, ModelOutput):
            sequences, fields, source = self._latest
            if result.get("sequences") is not None and result["sequences"].equal(sequences):
                # What the model's own `generate` made of a field stays. The trace reads the original.
                remade = {key for key in fields if result.get(key) is not None and result[key] is not fields[key]}
                source.tensors["values"] |= {key: fields.pop(key) for key in remade}
                source.series = tuple(one._replace(in_output=one.key in fields) for one in source.series)
                return with_trace(result, fields, source)
        self._require_no_selection("builds its result in a way of its own")
        return result

    def _plan_with(self, config: Any) -> Plan:
        """A model's own `generate` may need more than the caller asked for, as Whisper's does for timestamps."""
        needed = [
            point for point in LOOP_POINTS if getattr(config, f"output_{point}") and config.return_dict_in_generate
        ]
        for want in self.plan:
            if want.point in needed and want.route != "stock" and not want.is_registered:
                raise ValueError(f"This call needs all {want.point} itself. Pass output_{want.point}=True.")
        more: Any = {point: True for point in needed if all(want.point != point for want in self.plan)}
        return self.plan + (resolve(self.model, Request(more, {}), generating=True) if more else ())

    def _require_no_selection(self, reason: str) -> None:
        if any(want.route != "stock" for want in self.plan):
            raise ValueError(
                f"{type(self.model).__name__}.generate {reason}, so it takes only output_attentions=True and "
                "output_hidden_states=True. Make selections in a forward pass over the tokens that it returns."
            )

    def _gathered(
        self, plan: Plan, decoding: Decoding, result: Any, new_tokens: int, kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], Source]:
        transcript, beam_indices = decoding.transcript, result.get("beam_indices")
        prompt_length = transcript.prompt_mask.shape[1]
        decoding.accept_drafts(prompt_length + new_tokens - 1)
        mask = transcript.final_mask(new_tokens, beam_indices)
        steps, spans = transcript.close(mask)
        values: dict[str, Any] = {}
        for want in plan:
            if want.series.side == "encoder":
                encoded = self._encoded.get(want.key) or kwargs["encoder_outputs"].get(want.point)
                if encoded and want.route != "stock" and want.key not in self._encoded:
                    encoded = select_late(want, encoded, Reading(None).view(want))
                values |= {want.key: encoded} if encoded else {}
            elif want.series.tokens != "all" or any(one is not None for step in steps[want.key] for one in step):
                values[want.key] = steps[want.key]
        for want in plan:
            if not any(other.point == want.point and other.key in values for other in plan):
                raise missing(self.model, want.point)

        tensors: dict[str, Any] = {"token_ids": result["sequences"][:, :-1], "mask": mask, **self._encoder_tokens}
        if beam_indices is not None:
            tensors |= {"rows": beam_indices.clamp(min=0).long(), "beams": len(transcript.prompt_mask)}
        series = tuple(want.series for want in plan if want.key in values)
        source = Source(series, tensors, spans, prompt_length, self._tokenizer)
        if not decoding.prompt_is_aligned:
            source.problem = f"{type(self.model).__name__} read other tokens than its prompt"
            if any(want.series.tokens != "all" for want in plan):
                raise ValueError(f"{source.problem}, so it takes only tokens='all'.")
        return values, source


def _asking(config: Any, keywords: dict[str, Any]) -> Any:
    config = copy.copy(config)
    for point in LOOP_POINTS:
        setattr(config, f"output_{point}", keywords.get(f"output_{point}", False))
    return config
