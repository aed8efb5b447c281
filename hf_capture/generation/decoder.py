"""What a model keeps between `generate` calls: its compiled steps, its cache pool and its journal."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from ..capture.edit_plan import StepTerms
from ..capture.paths import pattern_of
from ..capture.plan import Plan
from ..compat.compiler import let_vary
from ..runtime.compiling import CompiledFunction, CompileOptions
from ..runtime.watching import Journal
from .pool import CachePool

MAX_COMPILED_STEPS = 32

# Everything that a step is compiled for, under the words that a compile report uses for it.
Variant = dict[str, Hashable]


class Decoder:
    def __init__(self) -> None:
        self.pool = CachePool()
        self.journal = Journal()
        self._steps: OrderedDict[Any, CompiledFunction] = OrderedDict()
        self._lock = threading.Lock()

    def compiled_step(
        self, step: Callable[..., Any], plan: Plan, variant: Variant, options: CompileOptions, dynamic: bool | None
    ) -> CompiledFunction:
        """Each variant has a code object of its own, so that variants never add up to Dynamo's recompile limit."""
        backend = options.backend if isinstance(options.backend, str) else _identity(options.backend)
        settings = (backend, options.inductor, options.dynamic)
        variant = {
            "the step": step.__name__,
            "the request": _in_words(plan),
            **variant,
            "compile_config": repr(settings),
        }
        key = (plan, tuple(variant.items()))
        with self._lock:
            if key not in self._steps:
                rejected = {
                    compiled.compile_ids[-1]: _difference(dict(earlier), variant)
                    for (_, earlier), compiled in self._steps.items()
                    if compiled.compile_ids
                }
                self._steps[key] = CompiledFunction(step, options, self.journal, dynamic, rejected)
                if len(self._steps) > MAX_COMPILED_STEPS:
                    self._steps.popitem(last=False)
            self._steps.move_to_end(key)
            return self._steps[key]


def edits_variant(edits: tuple[StepTerms, ...]) -> Variant:
    places = [
        f"{'heads of ' * bool(heads)}{pattern_of(paths.split()[0])} ({shift.shape[-1]} wide, {shift.dtype})"
        for paths, heads, _, shift in edits
    ]
    return {"what is edited": " + ".join(places) or "nothing", "the edited layers": tuple(one.paths for one in edits)}


def let_terms_vary(edits: tuple[StepTerms, ...]) -> None:
    for one in edits:
        let_vary(one.keep, 1, 2)
        let_vary(one.shift, 1, 2)


def _identity(backend: Any) -> Hashable:
    """A bound method is a new object each time that it is looked up."""
    return id(getattr(backend, "__self__", None)), id(getattr(backend, "__func__", backend))


def _in_words(plan: Plan) -> str:
    words = []
    for want in plan:
        layers = [layer for layer, keep in zip(want.series.layers or (), want.wanted or (), strict=False) if keep]
        is_part = want.wanted is not None and not all(want.wanted)
        heads = "" if want.select.heads is None else f" heads {list(want.select.heads)}"
        words.append(f"{want.key}{layers if is_part else ''}{heads}")
    return " + ".join(words) or "nothing"


def _difference(earlier: Variant, variant: Variant) -> str:
    changed = (name for name in variant if earlier.get(name) != variant[name])
    name = next(changed, None)
    return (
        "the request is made in another way"
        if name is None
        else f"{name} was {earlier.get(name)} and is now {variant[name]}"
    )
