"""Choosing how the steps of one call run: over static buffers, else over the model's own cache, else uncompiled."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers import CompileConfig, GenerationConfig

from ..capture.edit_plan import StepTerms
from ..capture.gathering import Found
from ..capture.plan import Plan
from ..compat.caches import CACHE
from ..compat.compile_events import Place
from ..compat.compiler import preparing_cpp
from ..runtime import recording
from ..runtime.compiling import CannotCompile, CompileOptions
from ..runtime.kernels import fastest_linears
from ..runtime.report import Finding
from .decoder import Decoder
from .inputs import InputNames
from .obstacles import compile_obstacle, input_obstacle, static_obstacle
from .own_cache_steps import step_over_own_cache
from .static_steps import StaticSteps
from .step import decode_over_own_cache

UNCOMPILED = "decoding without its compiled step"


class Stepper:
    """A call only ever moves down that list."""

    def __init__(
        self, model: Any, decoder: Decoder, config: GenerationConfig, not_static: str | None, *, runs_users_code: bool
    ) -> None:
        """With `runs_users_code`, something between two steps may change the model."""
        self._runs_users_code = runs_users_code
        self._model, self._decoder, self._names = model, decoder, InputNames.of(model)
        asked = config.compile_config or CompileConfig()
        self._strict = bool(asked.fullgraph)
        self._options: CompileOptions | None = None
        self._static: StaticSteps | None = None
        self._not_static = not_static
        self._has_used_own_cache = False
        if not config.disable_compile:
            self._options = CompileOptions.resolve(asked.backend, asked.mode, asked.options, asked.dynamic)
            self.stop_compiling(compile_obstacle(model))
        if self._options is not None and self._options.backend == "inductor" and model.device.type == "cpu":
            preparing_cpp()

    def kernels_for_prompt(self) -> AbstractContextManager[Any]:
        """Whoever turns compiling off, or picks another backend, gets stock's kernels."""
        is_tuned = self._options is not None and self._options.backend == "inductor"
        return fastest_linears(self._model) if is_tuned else nullcontext()

    def step(self, kwargs: dict[str, Any], plan: Plan, edits: tuple[StepTerms, ...]) -> tuple[Any, Found]:
        if self._options is not None and (static := self._static_steps(self._options, kwargs)) is not None:
            try:
                return static.step(kwargs, plan, edits)
            except CannotCompile as failure:
                self._not_static = str(failure)
                self.end()
                if failure.graph_break is None:
                    self.stop_compiling(str(failure))
        if self._options is not None:
            self._note_own_cache(self._options)
            try:
                return step_over_own_cache(self._model, self._decoder, self._options, kwargs, plan, edits)
            except CannotCompile as failure:
                self.stop_compiling(str(failure), failure.graph_break)
        return decode_over_own_cache(self._model, plan, kwargs, edits)

    def stop_compiling(self, reason: str | None, graph_break: Finding | None = None) -> None:
        """If there is a reason, run the rest of this call as stock does."""
        if reason is None or self._options is None:
            return
        self._options, place = None, None
        self.end()
        if graph_break is not None:
            self._decoder.journal.add("graph_breaks", graph_break)
            place = Place(graph_break.function, graph_break.file, graph_break.line)
        self._decoder.journal.fall_back(UNCOMPILED, reason, strict=self._strict, place=place)

    def end(self, *, keep_cache: bool = True) -> None:
        static, self._static = self._static, None
        if static is not None:
            static.lease.end(keep_contents=keep_cache)

    def _static_steps(self, options: CompileOptions, kwargs: dict[str, Any]) -> StaticSteps | None:
        if self._static is not None and kwargs.get(CACHE) is not self._static.lease.cache:
            self.end()
        if self._static is None:
            self._not_static = self._not_static or static_obstacle(self._model, kwargs.get(CACHE))
        self._not_static = self._not_static or input_obstacle(self._names, kwargs)
        if self._not_static is not None:
            self.end()
        elif self._static is None:
            self._static = StaticSteps(
                self._model, self._decoder, options, self._strict, kwargs, keep_guards=self._runs_users_code
            )
        return self._static

    def _note_own_cache(self, options: CompileOptions) -> None:
        """Where there are no CUDA graphs to lose, this is no fallback."""
        if not self._has_used_own_cache and options.cuda_graphs and recording.recorder_for(self._model.device):
            self._decoder.journal.fall_back("running without CUDA graphs", str(self._not_static), strict=self._strict)
        self._has_used_own_cache = True
