"""Running the passes of one decoding loop.

A step is replayed over static buffers if it can be. Else it runs with compiled blocks, over those buffers or over the
model's own cache. Else it runs as in stock. A call only ever moves down that list.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from transformers import CompileConfig, GenerationConfig

from ..cache.lease import Lease
from ..cache.pool import Pool
from ..capture.passes import Pass, Values, run_pass, stock_keywords
from ..compat.caches import CACHE, cache_in, growing_states, past_length
from ..compat.compile_events import Place
from ..compat.compiler import let_vary
from ..compat.cuda import grouped_products_read_the_host, without_cudnn_attention
from ..compat.inductor import preparing_cpp
from ..compiler.blocks import CompiledBlocks, StepCompiles
from ..compiler.function import CannotCompile
from ..compiler.options import CompileOptions
from ..cpu.products import fastest_linears
from ..points.model import Model
from ..replay import cuda
from ..replay.repeating import RepeatedStep
from .blocks import Habits, PromptWatcher, Step, StepCaller
from .inputs import InputNames, StaticInputs
from .obstacles import Survey, input_obstacle, static_obstacle, survey, weights_keyword
from .outputs import copied_out, packed
from .static_trial import Trial, lengths_to_try

# On others, Inductor launches its kernels in ways that a tape does not see.
REPLAYING_DEVICES = ("cpu", "cuda", "meta")
UNCOMPILED = "decoding without its compiled step"


class Resources:
    """What a model keeps between calls."""

    def __init__(self) -> None:
        self.pool, self.blocks = Pool(), CompiledBlocks()


class Runner:
    def __init__(
        self,
        model: Model,
        resources: Resources,
        config: GenerationConfig,
        follow_model: Callable[[], None],
        not_static: str | None,
    ) -> None:
        """`follow_model` brings the model's table up to date. `not_static` is a reason known in advance."""
        self._model, self._resources, self._follow_model = model, resources, follow_model
        self._names, self._max_length = InputNames.of(model), config.max_length or 0
        # Whether the caller's code runs between steps, and so may change the model.
        self.is_interrupted = False
        asked = config.compile_config or CompileConfig()
        self._strict = bool(asked.fullgraph)
        self._options: CompileOptions | None = None
        self._not_static = not_static
        self._habits: dict[nn.Module, Habits] = {}
        self._survey: Survey | None = None
        self._lease: Lease | None = None
        self._inputs: StaticInputs | None = None
        self._repeated: RepeatedStep | None = None
        self._trials_due: set[int] = set()
        self._noted: set[str] = set()
        if not config.disable_compile:
            self._options = CompileOptions.resolve(asked.backend, asked.mode, asked.options, asked.dynamic)
            self.stop_compiling(self._look().compile_obstacle)
        if self._options is not None and (offloaded := self._look().offloaded):
            reason = f"Accelerate moves the weights of {self._look().blocks[offloaded[0]].path} for each call."
            resources.blocks.log.fall_back("running offloaded blocks uncompiled", reason, strict=self._strict)
        # Whoever turns compiling off, or picks another backend, gets stock's kernels.
        is_tuned = self._options is not None and self._options.backend == "inductor" and model.device.type == "cpu"
        self._kernels: AbstractContextManager[Any] = fastest_linears(model) if is_tuned else nullcontext()
        self._builds_cpp = is_tuned

    def prompt(self, kwargs: dict[str, Any], this: Pass) -> tuple[Any, Values]:
        """Uncompiled and over the model's own cache, so that it sees real keys only."""
        if self._options is not None:
            this.hooked = self._look().hooked
            this.caller = PromptWatcher(self._model, self._habits, cache_in(kwargs), this.hooked)
        is_tuned = self._options is not None and self._model.device.type == "cuda"
        with without_cudnn_attention() if is_tuned else nullcontext():
            return self._forward(kwargs, this)

    def step(self, kwargs: dict[str, Any], this: Pass, needed: set[str]) -> tuple[Any, Values]:
        """Gives what a forward pass would. Of the pass's plan, only the `needed` keys have to be in it."""
        repeated = self._repeated
        if repeated is not None and repeated.can_replay() and self._is_as_before(kwargs, repeated):
            assert self._lease is not None and self._inputs is not None
            self._inputs.refresh(kwargs)
            results = repeated.replay()
            if repeated.has_callbacks() and repeated.model_has_changed():
                self._note_change_within_step()
            return copied_out(results, this.plan, needed, self._lease)

        if self._options is not None and (self.is_interrupted or self.has_hooks()):
            self._follow_model()
            self._survey = None
            self.stop_compiling(self._look().compile_obstacle)
        if self._options is not None and not self._habits and self._look().own_cache is None:
            self.stop_compiling(f"{type(self._model).__name__} does not call its blocks as modules.")
        if self._options is None:
            return self._forward(kwargs, this)
        if self._builds_cpp:
            # Not before the prompt, where a compiler on another core would spoil the timing of kernels.
            preparing_cpp()
        this.hooked = self._look().hooked
        if (lease := self._lease_for(kwargs)) is None or not self._prepare_buffers(kwargs, this, lease):
            self._note_unrecorded(str(self._not_static))
            return self._over_own_cache(kwargs, this)
        return copied_out(self._over_buffers(this, lease), this.plan, needed, lease)

    def has_hooks(self) -> bool:
        return self._look().has_hooks

    def stop_compiling(self, reason: str | None) -> None:
        """If there is a reason, run the rest of this call as stock does."""
        if reason is not None and self._options is not None:
            self._options = None
            self.end()
            self._resources.blocks.log.fall_back(UNCOMPILED, reason, strict=self._strict)

    def end(self, *, keep_cache: bool = True) -> None:
        lease, self._lease, self._inputs, self._repeated = self._lease, None, None, None
        if lease is not None:
            lease.end(keep_contents=keep_cache)

    def _forward(self, kwargs: dict[str, Any], this: Pass) -> tuple[Any, Values]:
        model, this.cache = self._model, cache_in(kwargs)
        kwargs = {**kwargs, **stock_keywords(this.plan)}
        needs_every_logit = any(capture.needs_every_logit for capture in this.plan)
        if "logits_to_keep" in kwargs and (needs_every_logit or any(c.point.is_logits for c in this.changes.values())):
            kwargs["logits_to_keep"] = 0
        with self._kernels:
            return run_pass(model, this, partial(type(model)._capture_forward, model, **kwargs))

    def _with_compiled_blocks(self, kwargs: dict[str, Any], this: Pass, keys: int) -> tuple[Any, Values]:
        assert self._options is not None
        model, found = self._model, self._look()
        shape = self._names.shape_in(kwargs) or (1, 1)
        encoded = getattr(kwargs.get("encoder_outputs"), "last_hidden_state", None)
        step = Step(
            model=model,
            blocks={module: block for module, block in found.blocks.items() if module in self._habits},
            habits=self._habits,
            uncompiled=found.uncompiled,
            compiled=self._resources.blocks,
            compiles=StepCompiles(self._options),
            on_failure=self._note_failure,
            shape=shape,
            lengths=(keys,) if encoded is None else (keys, encoded.shape[1]),
            cache=cache_in(kwargs),
            lease=self._lease,
            avoids_grouped_products=self._lease is not None
            and grouped_products_read_the_host(model.device, model.dtype),
        )
        this.caller = StepCaller(step)
        return self._forward({**kwargs, **weights_keyword(self._model, shape[1])}, this)

    def _over_own_cache(self, kwargs: dict[str, Any], this: Pass) -> tuple[Any, Values]:
        """The model sees what it sees in stock, so this is right for any cache and any hook."""
        for states in growing_states(cache_in(kwargs)):
            let_vary(states, 0, states.ndim - 2)
        keys = int(past_length(cache_in(kwargs))) + (self._names.shape_in(kwargs) or (1, 1))[1]
        return self._with_compiled_blocks(kwargs, this, keys)

    def _prepare_buffers(self, kwargs: dict[str, Any], this: Pass, lease: Lease) -> bool:
        """Gives the buffers back if a trial shows that the model would be wrong over them."""
        assert self._options is not None
        lease.make_room()
        if self._inputs is None or not self._inputs.fit(kwargs):
            self._inputs = StaticInputs(self._names, lease, kwargs, varies=self._options.dynamic is not False)
            self._repeated = RepeatedStep(self._model, lease.buffers.recordings, self._inputs.changing, lease.carried())
            self._trials_due = lengths_to_try(self._model, lease)
        self._inputs.refresh(kwargs)
        if lease.length in self._trials_due:
            trial = Trial(self._model, self._look(), self._habits, lease, self._forward)
            self._not_static = trial.obstacle(kwargs, self._inputs.for_forward(), this)
        if self._not_static is not None:
            self.end()
        return self._not_static is None

    def _over_buffers(self, this: Pass, lease: Lease) -> Any:
        assert self._options is not None and self._inputs is not None and self._repeated is not None
        inputs, repeated, this.slot = self._inputs, self._repeated, lease.position

        def step() -> Any:
            return packed(*self._with_compiled_blocks(inputs.for_forward(), this, lease.capacity))

        if not self._options.replays or self._model.device.type not in REPLAYING_DEVICES:
            return step()
        results = repeated.run(step, lease.newest_states)
        if repeated.obstacle is not None:
            self._note_unrecorded(repeated.obstacle)
        return results

    def _is_as_before(self, kwargs: dict[str, Any], repeated: RepeatedStep) -> bool:
        assert self._inputs is not None and self._lease is not None
        fits = self._inputs.fit(kwargs) and self._lease.length not in self._trials_due
        return fits and not (self.is_interrupted and repeated.model_has_changed())

    def _lease_for(self, kwargs: dict[str, Any]) -> Lease | None:
        if self._lease is not None and kwargs.get(CACHE) is not self._lease.cache:
            self.end()
        if self._lease is None:
            self._not_static = self._not_static or static_obstacle(
                self._model, kwargs.get(CACHE), self._look(), self._habits
            )
        self._not_static = (
            self._not_static or self._look().hook_obstacle(self._habits) or input_obstacle(self._names, kwargs)
        )
        if self._not_static is not None:
            self.end()
        elif self._lease is None:
            self._lease = Lease(kwargs[CACHE], self._resources.pool, self._max_length)
        return self._lease

    def _look(self) -> Survey:
        self._survey = self._survey or survey(self._model)
        return self._survey

    def _note_failure(self, failure: CannotCompile) -> None:
        log, found = self._resources.blocks.log, failure.graph_break
        if str(failure) in self._noted:
            return
        self._noted.add(str(failure))
        if found is None:
            log.fall_back(UNCOMPILED, str(failure), strict=self._strict)
        else:
            log.add("graph_breaks", found)
            place = Place(found.function, found.file, found.line)
            log.fall_back("running a block uncompiled", str(failure), strict=self._strict, place=place)

    def _note_unrecorded(self, reason: str) -> None:
        """Where there are no CUDA graphs to lose, this is no fallback, unless a recording has failed."""
        if reason not in self._noted and self._options is not None and self._options.replays:
            self._noted.add(reason)
            has_graphs = cuda.recorder_for(self._model.device) is not None
            if has_graphs or reason.startswith("a recording failed"):
                outcome = "running without CUDA graphs" if has_graphs else "running without a replay"
                self._resources.blocks.log.fall_back(outcome, reason, strict=self._strict)

    def _note_change_within_step(self) -> None:
        self.is_interrupted = True
        self._resources.blocks.log.fall_back(
            "following a change to the model from the next step on",
            "a hook or an edit's function made it in the middle of a replayed step. "
            "Make it between steps, or pass compile_config=CompileConfig(mode='default').",
            strict=self._strict,
        )
