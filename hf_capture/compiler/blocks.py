"""A model's compiled blocks. Layers of one kind share a graph, since Dynamo takes their weights as inputs."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..compat.compile_events import Place, Recompile
from .findings import recompile_finding
from .function import CannotCompile, CompiledFunction, LimitReached
from .notices import announce_compiling
from .options import CompileOptions
from .watching import CompileLog

MAX_VARIANTS = 64

# What a block is compiled for, besides its class, under the words that a compile report uses for it.
Variant = tuple[tuple[str, Hashable], ...]


def run_block(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return block.forward(*args, **kwargs)


class _Graphs:
    """One variant of one class. Where layers defeat sharing, its graphs can outnumber Dynamo's limit for a function."""

    def __init__(self, options: CompileOptions) -> None:
        self.newest = CompiledFunction(run_block, options)
        self.serving: WeakKeyDictionary[nn.Module, CompiledFunction] = WeakKeyDictionary()
        self.untraceable: WeakKeyDictionary[nn.Module, tuple[Any, ...]] = WeakKeyDictionary()
        self.compiler_failure: str | None = None


class CompiledBlocks:
    def __init__(self) -> None:
        self.log = CompileLog()
        self._graphs: OrderedDict[tuple[type, Variant], _Graphs] = OrderedDict()
        self._lock = threading.Lock()

    def forget(self, *, graphs_too: bool) -> None:
        """The model has changed, so a block that could not be traced gets another try."""
        with self._lock:
            for graphs in self._graphs.values():
                graphs.untraceable.clear()
            if graphs_too:
                self._graphs.clear()

    def call(self, step: "StepCompiles", block: nn.Module, variant: Variant, *inputs: Any) -> Any:
        """Raises `CannotCompile`, at once if it has before."""
        key = (type(block), (*variant, ("compile_config", step.options_identity)))
        with self._lock:
            graphs = self._graphs[key] = self._graphs.get(key) or _Graphs(step.options)
            self._graphs.move_to_end(key)
            if len(self._graphs) > MAX_VARIANTS:
                self._graphs.popitem(last=False)
        if graphs.compiler_failure is not None:
            raise CannotCompile(graphs.compiler_failure)
        if block in graphs.untraceable:
            raise CannotCompile(*graphs.untraceable[block])
        while True:
            function = graphs.serving.setdefault(block, graphs.newest)
            try:
                return function(_BlockCompile(self, step, key), block, *inputs)
            except LimitReached:
                graphs.serving.pop(block, None)
                if function is graphs.newest:
                    graphs.newest = CompiledFunction(run_block, step.options)
                    if not function.compile_ids:
                        raise CannotCompile("torch._dynamo.config.recompile_limit allows no compile.") from None
            except CannotCompile as failure:
                if failure.graph_break is None:
                    graphs.compiler_failure = str(failure)
                else:
                    graphs.untraceable[block] = (str(failure), failure.graph_break)
                raise

    def differences(self, kind: type, variant: Variant) -> dict[str, str]:
        """Why each earlier variant of the class would not do, by its compile id."""
        with self._lock:
            others = [(key[1], one.newest.compile_ids) for key, one in self._graphs.items() if key[0] is kind]
        return {
            ids[-1]: next(f"{name} was {old} and is now {new}" for (name, old), (_, new) in pairs if old != new)
            for other, ids in others
            if ids and other != variant
            for pairs in [zip(other, variant, strict=True)]
        }


class StepCompiles:
    """What one step compiles. A report counts all of it as one graph."""

    def __init__(self, options: CompileOptions) -> None:
        self.options, self.options_identity = options, options.identity
        self.compile_ids: set[str] = set()
        self.announced: set[Hashable] = set()


class _BlockCompile:
    def __init__(self, blocks: CompiledBlocks, step: StepCompiles, key: tuple[type, Variant]) -> None:
        self._blocks, self._step, self._key = blocks, step, key

    def compile_begins(self) -> None:
        if self._key not in self._step.announced:
            self._step.announced.add(self._key)
            kind, variant = self._key
            details = [f"{name} is {value}" for name, value in variant[:-1] if value not in (1, "nothing", "any")]
            announce_compiling(kind.__name__, details)

    def compile_ends(self, compile_id: str, recompile: Recompile | None) -> None:
        step, log = self._step, self._blocks.log
        if not step.compile_ids:
            log.count_graph()
        rejected = self._blocks.differences(*self._key) if recompile is None else recompile.rejected
        rejected = {entry: why for entry, why in rejected.items() if entry not in step.compile_ids}
        if rejected and not step.compile_ids:
            log.add("recompiles", recompile_finding(Recompile(Place.of_code(run_block.__code__), compile_id, rejected)))
        step.compile_ids.add(compile_id)
