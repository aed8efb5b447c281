"""One run of one of Transformers' decoding loops. The loop chooses the tokens, and its forward passes come here."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from ..capture.edit_plan import (
    EditPlan,
    StepTerms,
    checked_changes,
    is_alike_at_each_step,
    require_inputs_fit,
    step_terms,
)
from ..capture.editing import Text
from ..capture.gathering import Found, Reading, run_pass
from ..capture.plan import Plan
from ..compat.caches import cache_in, is_callers, past_length, windows_of
from ..compat.compiler import inlined_only
from ..compat.generation import dropped_mask_length
from ..trace.joining import last_positions
from .decoder import Decoder
from .inputs import InputNames
from .limits import Limits
from .obstacles import calls_back
from .staging import Staging
from .stepper import Stepper
from .transcript import Transcript


class _Running(threading.local):
    decoding: "Decoding | None" = None


_running = _Running()


@inlined_only
def running_decoding(model: object) -> "Decoding | None":
    decoding = _running.decoding
    return decoding if decoding is not None and decoding.model is model else None


class Decoding:
    def __init__(
        self,
        model: Any,
        decoder: Decoder,
        plan: Plan,
        edits: EditPlan,
        prompt: Tensor,
        kwargs: dict[str, Any],
        *,
        has_drafts: bool,
        after_token: Callable[["Decoding", Tensor], None] | None,
    ) -> None:
        """With `has_drafts`, a pass reads guessed tokens, and the next pass shows how many were accepted."""
        self.model, self._kwargs, self._has_drafts = model, kwargs, has_drafts
        self._config: GenerationConfig = kwargs["generation_config"]
        self._names = InputNames.of(model)
        self._staging = Staging(model, kwargs, wants_weights=any(want.series.is_attention for want in plan))
        self._limits = Limits(model, self._staging.capacity)
        not_static = "assisted decoding reads several tokens in a step." if has_drafts else None
        runs_users_code = after_token is not None or calls_back(model, kwargs)
        self._stepper = Stepper(model, decoder, self._config, not_static, runs_users_code=runs_users_code)
        rows_are_final = not has_drafts and (self._config.num_beams or 1) == 1
        self.transcript = Transcript(model, plan, self._prompt_mask(prompt), rows_are_final=rows_are_final)
        if after_token is not None or (plan and rows_are_final and len(prompt) > 1):
            listener = None if after_token is None else partial(after_token, self)
            kwargs["stopping_criteria"] = _NotingFinishes(
                kwargs["stopping_criteria"], self.transcript.finished, listener
            )
        self._edits = tuple(one for one in edits if one.side != "encoder")
        # Between steps, a user's code may change a vector in place.
        self._terms_are_steady = not (runs_users_code or has_drafts) and is_alike_at_each_step(self._edits)
        self._steady_terms: tuple[StepTerms, ...] = ()
        if self._edits:
            mask = self.transcript.prompt_mask
            most_read = mask.shape[1] + (self._config.max_length or 0) - prompt.shape[1] - 1
            self._text = Text(0, mask.shape[1], last_positions(mask), most_read)
            require_inputs_fit(self._edits, None, self._text, mask.shape[1])
        # How many tokens have been read, or none before the first pass.
        self.length: int | None = None
        self.prompt_is_aligned = True
        self._draft: tuple[Found, range, list[int | None]] | None = None
        self._is_prefilling = self._pass_is_next = False

    def run(self, loop: Callable[..., Any]) -> Any:
        outer, _running.decoding = _running.decoding, self
        try:
            result = loop(**self._staging.kwargs_for_loop(self._kwargs))
        finally:
            _running.decoding = outer
            # The criteria may refer back to this object.
            self._kwargs.pop("stopping_criteria", None)
            is_kept = bool(self._config.return_dict_in_generate) or is_callers(cache_in(self._kwargs))
            self._stepper.end(keep_cache=is_kept)
        return self._staging.give_back(result)

    def prefill(self, stock_prefill: Callable[[], Any]) -> Any:
        self._is_prefilling = True
        outputs = stock_prefill()
        self._is_prefilling = False
        self.transcript.join_prompt()
        self.prompt_is_aligned = self.length == self.transcript.prompt_mask.shape[1]
        return outputs

    def expect_pass(self) -> None:
        self._pass_is_next = True

    def expects_pass(self) -> bool:
        """True between the loop's preparing its inputs and passing them. Other calls are ordinary forwards."""
        return self._pass_is_next

    def forward(self, kwargs: dict[str, Any]) -> Any:
        self._pass_is_next = False
        beyond_limit = self._limits.check(kwargs)
        is_first = self.length is None
        read = self._positions_read(kwargs)
        if is_first:
            self.transcript.require_room_for(read, max(0, (self._config.min_new_tokens or 0) - 1))
        else:
            self._stepper.stop_compiling(beyond_limit)
        self.length = read.stop

        if "logits_to_keep" in kwargs and any(one.side == "head" for one in self._edits):
            kwargs = {**kwargs, "logits_to_keep": 0}

        if self._has_drafts:
            self.accept_drafts(read.start)
            plan = self.transcript.step_plan(read)
            if is_first:
                outputs, found = self._uncompiled(kwargs, read, plan, Reading(self._names.shape_in(kwargs)))
            else:
                outputs, found = self._step(kwargs, read, plan)
            self._draft = (found, read, windows_of(cache_in(kwargs)))
        elif is_first or self._is_prefilling:
            outputs, found = self._uncompiled(kwargs, read, *self.transcript.prompt_pass(read))
            self.transcript.add_prompt(found, read)
        else:
            outputs, found = self._step(kwargs, read, self.transcript.step_plan(read[-1:]))
            self.transcript.add_step(found, read, read)
        return outputs

    def accept_drafts(self, end: int) -> None:
        """Keep the last pass's tokens up to `end`, as the steps that plain decoding would have taken."""
        if self._draft is not None:
            (found, read, windows), self._draft = self._draft, None
            first_end = max(read.start + 1, self.transcript.prompt_mask.shape[1])
            for stop in range(first_end, end + 1):
                self.transcript.add_step(
                    found, read, range(read.start if stop == first_end else stop - 1, stop), windows
                )

    def _uncompiled(self, kwargs: dict[str, Any], read: range, plan: Plan, reading: Reading) -> tuple[Any, Found]:
        if self._edits:
            reading.changes = checked_changes(self._edits, reading.shape, self._text._replace(start=read.start), Text())
        with self._stepper.kernels_for_prompt():
            return run_pass(self.model, kwargs, plan, reading)

    def _step(self, kwargs: dict[str, Any], read: range, plan: Plan) -> tuple[Any, Found]:
        if not self._edits:
            return self._stepper.step(kwargs, plan, ())
        mask, text = self.transcript.prompt_mask, self._text._replace(start=read.start)
        terms = self._steady_terms or step_terms(self._edits, text, len(mask), len(read), self.model.device)
        if self._terms_are_steady and read.start >= mask.shape[1]:
            self._steady_terms = terms
        return self._stepper.step(kwargs, plan, terms)

    def _positions_read(self, kwargs: dict[str, Any]) -> range:
        tokens = (self._names.shape_in(kwargs) or (0, 1))[1]
        if self.length is None or self._has_drafts:
            start = int(past_length(cache_in(kwargs)))
        else:
            start = self.length if self._is_prefilling else self.length + 1 - tokens
        return range(start, start + tokens)

    def _prompt_mask(self, prompt: Tensor) -> Tensor:
        mask, embeds = self._kwargs.get(self._names.mask), self._kwargs.get(self._names.embeds)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return mask.clone()
        length = dropped_mask_length(self._config) or (prompt if embeds is None else embeds).shape[1]
        return torch.ones(len(prompt), length, dtype=torch.bool, device=prompt.device)


class _NotingFinishes(StoppingCriteriaList):
    """The tokens do not show where a row ended: any criterion may stop it, and its padding may be a real token."""

    def __init__(self, criteria: Any, finished: list[Tensor], listener: Callable[[Tensor], None] | None) -> None:
        super().__init__(criteria)
        self._finished, self._listener = finished, listener

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        is_done = super().__call__(input_ids, *args, **kwargs)
        self._finished.append(is_done | self._finished[-1] if self._finished else is_done.clone())
        if self._listener is not None:
            self._listener(input_ids)
        return is_done
