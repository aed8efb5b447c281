"""One call of `generate`: its plan, its encoder pass, its decoding loops, and the result that is put together."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput

from ..capture.budget import require_room_for_encoder
from ..capture.edit_plan import EditPlan, checked_changes, encoder_text
from ..capture.editing import Text
from ..capture.gathering import Found, Reading, gather, missing, select_late, stock_keywords
from ..capture.keywords import Request
from ..capture.plan import Plan, resolve
from ..trace.outputs import with_trace
from ..trace.source import Source
from .decoder import Decoder
from .decoding import Decoding
from .streaming import Listener, Step

# Stock's loops gather these two themselves, if the config says so.
LOOP_POINTS = ("attentions", "hidden_states")


class _Current(threading.local):
    call: "GenerateCall | None" = None


_current = _Current()


def current_call(model: object) -> "GenerateCall | None":
    call = _current.call
    return call if call is not None and call.model is model else None


class GenerateCall:
    def __init__(
        self,
        model: Any,
        decoder: Decoder,
        plan: Plan = (),
        edits: EditPlan = (),
        tokenizer: Any = None,
        listener: Listener | None = None,
    ) -> None:
        """With a `listener`, each step is handed to it and not kept."""
        self.model, self.plan, self.edits, self.listener = model, plan, edits, listener
        self._decoder, self._tokenizer = decoder, tokenizer
        self.loops = 0
        self.has_inner_call = False
        self._has_encoded = False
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
        if inputs.ndim == 2 and not inputs.is_floating_point():
            require_room_for_encoder(self.model, plan, inputs)
        asking = _asking(config, stock_keywords(plan))
        edits = tuple(one for one in self.edits if one.side == "encoder")
        reading = Reading(None).with_changes(checked_changes(edits, None, Text(), encoder_text(mask)))
        kwargs, self._encoded = gather(self.model, lambda: stock_encode(asking), plan, reading)
        self._has_encoded = True
        given = {"encoder_token_ids": None if inputs.is_floating_point() else inputs, "encoder_mask": mask}
        self._encoder_tokens = {
            key: one.clone() for key, one in given.items() if plan and one is not None and one.ndim == 2
        }
        return kwargs

    def decode(self, loop: Callable[..., Any], prompt: Tensor, kwargs: dict[str, Any], *, has_drafts: bool) -> Any:
        plan = self._plan_with(kwargs["generation_config"])
        self.loops += 1
        if not self._has_encoded and any(one.side == "encoder" for one in self.edits):
            raise ValueError("The encoder does not run when encoder_outputs is given, so it cannot be edited.")
        if self.loops > 1 and self.listener is None:
            self._require_no_selection("decodes more than once in this call")
        # The loop gathers nothing itself: it cannot follow chunks, drafts or unselected layers.
        kwargs = {name: value for name, value in kwargs.items() if name.removeprefix("output_") not in LOOP_POINTS}
        kwargs["generation_config"] = _asking(kwargs["generation_config"], {})
        after_token = None if self.listener is None else partial(self._hand_over, plan, kwargs.get("encoder_outputs"))
        decoding = Decoding(
            self.model, self._decoder, plan, self.edits, prompt, kwargs, has_drafts=has_drafts, after_token=after_token
        )
        result = decoding.run(lambda **given: loop(prompt, **given))
        if not plan or self.listener is not None or not isinstance(result, ModelOutput):
            return result

        values, source = self._gathered(plan, decoding, result, result["sequences"].shape[1] - prompt.shape[1], kwargs)
        fields = {want.key: values[want.key] for want in plan if want.key in values and want.series.in_output}
        source.tensors["values"] = {key: value for key, value in values.items() if key not in fields}
        self._latest = result["sequences"], fields, source
        # A model's own `generate` may go on to take this apart, and knows only stock's fields.
        plain = {want.key: fields[want.key] for want in plan if want.route == "stock" and want.key in fields}
        return type(result)(**{**result, **{key: plain[key] for key in plain if key.endswith(LOOP_POINTS)}})

    def finish(self, result: Any) -> Any:
        if not self.loops and (self.edits or self.listener is not None):
            raise ValueError(
                f"{type(self.model).__name__}.generate brings its own decoding loop, so it cannot edit or stream."
            )
        if self.listener is not None:
            return None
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

    def _hand_over(self, plan: Plan, encoder_outputs: Any, decoding: Decoding, sequences: Tensor) -> None:
        assert self.listener is not None
        transcript = decoding.transcript
        index = len(transcript.finished) - 1
        values: dict[str, Any]
        values, spans = transcript.take_latest()
        tensors = {"values": values, "token_ids": sequences[:, :-1], "mask": transcript.final_mask(index + 1, None)}
        if index == 0:
            values |= self._encoder_values(plan, encoder_outputs)
            self._encoded = {}
        # After the prompt, a step's one token is its last.
        series = [want.series._replace(in_output=False) for want in plan if want.key in values]
        series = [one._replace(tokens="all") if index else one for one in series]
        source = Source(
            tuple(series), tensors | self._encoder_tokens, spans, transcript.prompt_mask.shape[1], self._tokenizer
        )
        steps = [Step(index, sequences[:, -1].clone(), transcript.finished[-1].clone(), source)]
        # The loop waits in the listener, and must not keep the step alive meanwhile.
        del values, tensors, source
        self.listener(steps)

    def _encoder_values(self, plan: Plan, encoder_outputs: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for want in (want for want in plan if want.series.side == "encoder"):
            encoded = self._encoded.get(want.key) or encoder_outputs.get(want.point)
            if encoded and want.route != "stock" and want.key not in self._encoded:
                encoded = select_late(want, encoded, Reading(None).view(want))
            values |= {want.key: encoded} if encoded else {}
        return values

    def _gathered(
        self, plan: Plan, decoding: Decoding, result: Any, new_tokens: int, kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], Source]:
        transcript, beam_indices = decoding.transcript, result.get("beam_indices")
        prompt_length = transcript.prompt_mask.shape[1]
        decoding.accept_drafts(prompt_length + new_tokens - 1)
        mask = transcript.final_mask(new_tokens, beam_indices)
        steps, spans = transcript.close(mask)
        values = self._encoder_values(plan, kwargs.get("encoder_outputs"))
        for want in (want for want in plan if want.series.side == "decoder"):
            if want.series.tokens != "all" or any(one is not None for step in steps[want.key] for one in step):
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
