"""The private parts of Dynamo and Inductor that hf_capture uses."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo.eval_frame import set_code_exec_strategy

F = TypeVar("F", bound=Callable[..., Any])
Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# Dynamo runs a function with this mark once, for real, and takes its result as a constant.
at_trace_time = torch.compiler.assume_constant_result


def named_backend(name: str) -> Backend:
    return torch._dynamo.lookup_backend(name)  # type: ignore[return-value]


def inductor_options(mode: str | None) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode or "default"))


def compile_with_inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    from torch._inductor import compile as inductor_compile

    return inductor_compile(graph, list(inputs), options)


def folds_weights(options: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(options.get("freezing", config.freezing))


@cache
def preparing_cpp() -> threading.Thread:
    """Inductor probes the processor and precompiles its headers before a first kernel. That can run beside Dynamo."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def compile_nothing() -> None:
        # The real compile meets the same fault, and reports it.
        with suppress(Exception):
            source = '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel(float* unused) {}'
            CppPythonBindingsCodeCache.load_pybinding(["float*"], source)

    thread = threading.Thread(target=compile_nothing, name="hf_capture prepares the C++ compiler")
    thread.start()
    return thread


def without_guards(function: Any, compile_id: str) -> Callable[..., Any] | None:
    """The code that Dynamo made of the function in that compile, which its guards would otherwise have to choose."""
    for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__):
        if str(entry.compile_id) == compile_id:
            return FunctionType(entry.code, function.__globals__, closure=function.__closure__)
    return None


def compile_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()


def let_vary(tensor: torch.Tensor, *dims: int) -> None:
    """Ask for one graph over all sizes of these dimensions. A size of 1 still gets a graph of its own."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def assume_equal(size: int, other: int) -> None:
    """Tell the tracer that two varying sizes are one, which keeps its symbolic reasoning short."""
    torch._check(size == other)


def inlined_only(function: F) -> F:
    """Dynamo still traces it as part of a caller, but never compiles it, or what it calls, as a graph of its own.

    After a graph break it would, for no gain, and a report would be full of our bookkeeping's recompiles.
    """
    skip = torch._dynamo.types.FrameAction.SKIP
    set_code_exec_strategy(function.__code__, torch._dynamo.types.FrameExecStrategy(skip, skip))
    return function


def recompile_allowance(modules: int) -> AbstractContextManager[Any]:
    """Modules of one class share a recompile limit, and with a cache each layer needs a graph for its own index."""
    config = torch._dynamo.config
    # Where the setting is not the thread's own, changing it would reach other threads, and might never be undone.
    if modules < 2 or not hasattr(torch.utils._config_module, "ContextVar"):
        return nullcontext()
    return config.patch(recompile_limit=config.recompile_limit * modules)


def example_value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def module_paths(node: fx.Node) -> list[str]:
    """The modules that were running when the node was traced, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def size_hint(sizes: Sequence[Any]) -> int:
    """The product of the sizes as they were when traced. Asking adds no guard."""
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def root_cause(error: BaseException) -> BaseException:
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def is_missing_compiler(error: BaseException) -> bool:
    return type(root_cause(error)).__name__ == "InvalidCxxCompiler"


def is_recompile_limit(error: BaseException) -> bool:
    return type(error).__name__ == "FailOnRecompileLimitHit"


def is_backend_failure(error: BaseException) -> bool:
    return root_cause(error) is not error
