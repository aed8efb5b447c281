"""Compiling one function as one graph, and telling a failure to compile from a failure to run."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakMethod

import torch
from torch import fx

from ..compat import compiler
from ..compat.compile_events import Place, Recompile, causes_in, current_compile_id, current_recompile, traced_stack
from ..compat.decorators import with_own_code
from .blocks import compile_by_blocks
from .findings import break_finding, calling_line, recompile_finding, users_line
from .graphs import addresses
from .lowering import product_formula, rewrite
from .notices import announce_compiling
from .one_query import attention_formula
from .report import Finding
from .watching import Journal

_CUDA_GRAPHS = "triton.cudagraphs"
_graph_numbers = itertools.count()
_function_numbers = itertools.count()


class CannotCompile(Exception):
    """Nothing ran. The message says where and why, and reads well after "because"."""

    def __init__(self, reason: str, graph_break: Finding | None = None) -> None:
        super().__init__(reason)
        self.graph_break = graph_break


@dataclass(frozen=True)
class CompileOptions:
    backend: str | compiler.Backend
    inductor: tuple[tuple[str, Any], ...]
    dynamic: bool | None
    cuda_graphs: bool

    @classmethod
    def resolve(
        cls, backend: str | compiler.Backend, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None
    ) -> "CompileOptions":
        """Check `torch.compile`'s arguments now, so that a misspelt one is an error and not a fallback."""
        if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
            raise ValueError(
                f"Unknown compile backend {backend!r}. Use 'inductor', 'aot_eager', 'eager' or a callable."
            )
        try:
            inductor = compiler.inductor_options(mode) | (options or {})
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        # We record the graphs ourselves.
        cuda_graphs = bool(inductor.pop(_CUDA_GRAPHS, False))
        return cls(backend, tuple(inductor.items()), dynamic, cuda_graphs)


class _LastRun(threading.local):
    graph: int | None = None
    identity: list[Hashable] | None = None
    # The graph that the next call runs without asking the guards.
    repeated: Hashable = None
    is_in_call = False


_last_run = _LastRun()


@compiler.at_trace_time
def is_for_our_backend() -> bool:
    """Whether the code that Dynamo is tracing will go to a `CompiledFunction`'s backend, which knows our operators."""
    return _last_run.is_in_call


class CompiledFunction:
    """`fn` compiled with no graph break allowed. Once it has failed to compile, it does not try again."""

    def __init__(
        self,
        fn: Callable[..., Any],
        options: CompileOptions,
        journal: Journal,
        dynamic: bool | None,
        rejected: dict[str, str],
    ) -> None:
        """`rejected` says why each of the owner's earlier graphs would not do, by its compile id."""
        self.failure: tuple[str, Finding | None] | None = None
        self.compile_ids: list[str] = []
        self._journal, self._rejected, self._place = journal, rejected, Place.of_code(fn.__code__)
        # A name of its own too: Dynamo shares its guesses about which sizes vary between functions of one name.
        self._own = with_own_code(fn, name=f"{fn.__name__}#{next(_function_numbers)}")
        backend = _backend(options, WeakMethod(self._note_graph))
        self._call = torch.compile(self._own, backend=backend, fullgraph=True, dynamic=dynamic)
        self._compile_id_of: dict[Hashable, str] = {}
        self._unguarded: dict[Hashable, Callable[..., Any]] = {}

    def _note_graph(self, number: int) -> None:
        compile_id = self._compile_id_of[number] = current_compile_id()
        if compile_id in self.compile_ids:
            return
        self._journal.count_graph()
        recompile = current_recompile() if self.compile_ids else Recompile(self._place, compile_id, self._rejected)
        self.compile_ids.append(compile_id)
        if recompile is not None and recompile.rejected:
            self._journal.add("recompiles", recompile_finding(recompile))

    def __call__(self, *args: Any) -> Any:
        if self.failure is not None:
            raise CannotCompile(*self.failure)
        _last_run.graph, _last_run.is_in_call = None, True
        try:
            return self._entry_point(_last_run.repeated)(*args)
        except Exception as error:
            if _last_run.graph is not None:
                raise
            self.failure = _explain(error)
            raise CannotCompile(*self.failure) from error
        finally:
            _last_run.is_in_call = False

    def _entry_point(self, graph: Hashable) -> Callable[..., Any]:
        if graph not in self._compile_id_of:
            return self._call
        if graph not in self._unguarded:
            self._unguarded[graph] = compiler.without_guards(self._own, self._compile_id_of[graph]) or self._call
        return self._unguarded[graph]


@contextmanager
def identifying_run() -> Iterator[list[Hashable]]:
    """Yields a list that gets the graph which the guards chose, and the addresses and numbers that it read.

    While these stay the same, a recording of the call is still good.
    """
    identity: list[Hashable] = []
    _last_run.identity = identity
    try:
        yield identity
    finally:
        _last_run.identity = None


@contextmanager
def repeating_run(identity: list[Hashable]) -> Iterator[None]:
    """Run the graph of an identified call again, without its guards. They take a tenth of a small model's step."""
    _last_run.repeated = identity[0]
    try:
        yield
    finally:
        _last_run.repeated = None


def _compile(options: CompileOptions, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    # Dynamo's guards have already checked every input's size.
    settings = {"size_asserts": False, **dict(options.inductor), _CUDA_GRAPHS: False}

    def compile_piece(piece: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Checkpointing and other higher-order operators have graphs of their own inside.
        for part in piece.modules():
            if isinstance(part, fx.GraphModule):
                rewrite(part, attention_formula)
        if options.backend != "inductor":
            backend = compiler.named_backend(options.backend) if isinstance(options.backend, str) else options.backend
            return backend(piece, inputs)
        rewrite(piece, product_formula)
        return compiler.compile_with_inductor(piece, inputs, settings)

    # Any other backend may count on getting the whole step.
    if options.backend not in ("inductor", "aot_eager") or compiler.folds_weights(settings):
        return compile_piece(graph, example_inputs)
    return compile_by_blocks(graph, example_inputs, compile_piece)


def _backend(options: CompileOptions, on_compiled: Callable[[], Any]) -> compiler.Backend:
    def hf_capture_backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        announce_compiling()
        compiled = _compile(options, graph, example_inputs)
        number = next(_graph_numbers)
        if (note_graph := on_compiled()) is not None:
            note_graph(number)

        def run(*inputs: Any) -> Any:
            _last_run.graph = number
            if _last_run.identity is not None:
                tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
                numbers = [value for value in inputs if isinstance(value, int | float)]
                _last_run.identity += (number, addresses(tensors), *numbers)
            return compiled(*inputs)

        return run

    return hf_capture_backend


def _explain(error: Exception) -> tuple[str, Finding | None]:
    if compiler.is_missing_compiler(error):
        return "Inductor found no working C++ compiler. Install g++ or clang++, or name one in CXX.", None
    if compiler.is_recompile_limit(error):
        return "the step reached Dynamo's recompile limit. model.compile_report() lists what kept changing.", None
    cause = compiler.root_cause(error)
    summary = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    if compiler.is_backend_failure(error):
        return (
            f"the compiler failed ({summary}). If its cache is damaged or not writable, delete "
            f"{compiler.compile_cache_folder()} or set TORCHINDUCTOR_CACHE_DIR to another folder."
        ), None
    if (place := users_line(traced_stack(error))) is None:
        place = calling_line()
    finding = break_finding(place, *next(iter(causes_in(str(cause))), (summary, "")))
    return f"torch.compile could not trace {place.function} ({place.file}:{place.line}): {finding.reason}.", finding
