"""Compiling one function as one graph, and telling a failure to compile from a failure to run."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..compat import compiler
from ..compat.decorators import with_own_code
from .graphs import addresses
from .matvec import rewrite_one_row_linears
from .notices import announce_compiling

_CUDA_GRAPHS = "triton.cudagraphs"
_graph_numbers = itertools.count()


class CannotCompile(Exception):
    """Nothing ran. The message says where and why, and reads well after "because"."""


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


_last_run = _LastRun()


class CompiledFunction:
    """`fn` compiled with no graph break allowed. Once it has failed to compile, it does not try again."""

    def __init__(self, fn: Callable[..., Any], options: CompileOptions) -> None:
        self.failure: str | None = None
        # Sizes vary only where they are marked: Dynamo's guesses are shared between all copies of a function.
        dynamic = bool(options.dynamic)
        self._call = torch.compile(with_own_code(fn), backend=_backend(options), fullgraph=True, dynamic=dynamic)

    def __call__(self, *args: Any) -> Any:
        if self.failure is not None:
            raise CannotCompile(self.failure)
        _last_run.graph = None
        try:
            return self._call(*args)
        except Exception as error:
            if _last_run.graph is not None:
                raise
            self.failure = _explain(error)
            raise CannotCompile(self.failure) from error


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


def _backend(options: CompileOptions) -> compiler.Backend:
    def hf_capture_backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        announce_compiling()
        if options.backend == "inductor":
            rewrite_one_row_linears(graph)
            # Dynamo's guards have already checked every input's size.
            settings = {"size_asserts": False, **dict(options.inductor), _CUDA_GRAPHS: False}
            compiled = compiler.compile_with_inductor(graph, example_inputs, settings)
        elif isinstance(options.backend, str):
            compiled = compiler.named_backend(options.backend)(graph, example_inputs)
        else:
            compiled = options.backend(graph, example_inputs)
        number = next(_graph_numbers)

        def run(*inputs: Any) -> Any:
            _last_run.graph = number
            if _last_run.identity is not None:
                tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
                numbers = [value for value in inputs if isinstance(value, int | float)]
                _last_run.identity += (number, addresses(tensors), *numbers)
            return compiled(*inputs)

        return run

    return hf_capture_backend


def _explain(error: Exception) -> str:
    if compiler.is_missing_compiler(error):
        return "Inductor found no working C++ compiler. Install g++ or clang++, or name one in CXX."
    cause = compiler.root_cause(error)
    summary = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    if compiler.is_backend_failure(error):
        return (
            f"the compiler failed ({summary}). If its cache is damaged or not writable, delete "
            f"{compiler.compile_cache_folder()} or set TORCHINDUCTOR_CACHE_DIR to another folder."
        )
    line = compiler.traced_line(error)
    return f"torch.compile could not trace {line or 'the step'} ({summary})."
