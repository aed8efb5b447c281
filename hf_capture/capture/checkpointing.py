"""Gradient checkpointing: a recomputation must take the path that the first run took, and capture nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..compat.modules import CHECKPOINT_FUNCTION
from .collector import current_collector


def _checkpoint(stock_checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    opened = current_collector().open
    if opened is None:
        return stock_checkpoint(function, *args, **kwargs)
    # A compiled checkpoint may have no side effects, and capturing is one.
    return _checkpoint_capturing(stock_checkpoint, function, args, kwargs)


@torch.compiler.disable
def _checkpoint_capturing(stock_checkpoint: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    opened = current_collector().open
    assert opened is not None
    at_start, has_run = opened.fork(), False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*args, **kwargs)
        # The backward pass may run in another thread.
        collector = current_collector()
        outer, collector.open = collector.open, at_start.fork()
        try:
            return function(*args, **kwargs)
        finally:
            collector.open = outer

    return stock_checkpoint(run, *args, **kwargs)


def _get(module: Any) -> Callable[..., Any]:
    if CHECKPOINT_FUNCTION not in module.__dict__:
        raise AttributeError(CHECKPOINT_FUNCTION)
    return partial(_checkpoint, module.__dict__[CHECKPOINT_FUNCTION])


def _set(module: Any, function: Callable[..., Any]) -> None:
    vars(module)[CHECKPOINT_FUNCTION] = function


checkpoint_property = property(_get, _set)
