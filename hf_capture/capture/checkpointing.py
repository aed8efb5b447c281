"""Gradient checkpointing: a recomputation must take the path that the first run took, and capture nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..compat.modules import CHECKPOINT_FUNCTION
from .context import this_thread

# torch 2.11 traces `module.__dict__[name]` as `module.name`, so the property reads a copy under another name.
CHECKPOINT_COPY = "_capture_checkpoint"


def _checkpoint(stock_checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    opened = this_thread().collector
    if opened is None:
        return stock_checkpoint(function, *args, **kwargs)
    # A compiled checkpoint may have no side effects, and capturing is one.
    return _checkpoint_capturing(stock_checkpoint, function, args, kwargs)


@torch.compiler.disable
def _checkpoint_capturing(stock_checkpoint: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    opened = this_thread().collector
    assert opened is not None
    if opened.shared.gradients is not None:
        # The other kind runs without a graph, and then supports `backward` alone.
        kwargs = {**kwargs, "use_reentrant": False}
    at_start, has_run = opened.fork(), False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*args, **kwargs)
        # The backward pass may run in another thread.
        context = this_thread()
        untap = at_start.shared.tap and at_start.shared.tap()
        outer, context.collector = context.collector, at_start.fork()
        try:
            return function(*args, **kwargs)
        finally:
            context.collector = outer
            if untap:
                untap()

    return stock_checkpoint(run, *args, **kwargs)


def _get(module: Any) -> Callable[..., Any]:
    if CHECKPOINT_FUNCTION not in module.__dict__:
        raise AttributeError(CHECKPOINT_FUNCTION)
    name = CHECKPOINT_COPY if CHECKPOINT_COPY in module.__dict__ else CHECKPOINT_FUNCTION
    return partial(_checkpoint, module.__dict__[name])


def _set(module: Any, function: Callable[..., Any]) -> None:
    vars(module)[CHECKPOINT_FUNCTION] = vars(module)[CHECKPOINT_COPY] = function


def adopt_checkpoint(module: Any) -> None:
    """For checkpointing that was turned on before the module had its twin."""
    if CHECKPOINT_FUNCTION in vars(module):
        _set(module, vars(module)[CHECKPOINT_FUNCTION])


checkpoint_property = property(_get, _set)
