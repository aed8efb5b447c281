"""A compiled function that is replayed for as long as Dynamo's guards keep choosing the same graph."""

from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

from .compiling import identifying_run, repeating_run
from .graphs import Graphed


class GuardedReplay:
    """A replay runs no guards, so it would miss new weights or a changed attribute.

    After `distrust`, calls go through the guards until two in a row run the same graph on the same memory. A function
    that changes its own Python state on every call is therefore never replayed. Where there are no CUDA graphs, a
    replay is Dynamo's own code without its guards.
    """

    def __init__(self, graphed: Graphed[..., Any]) -> None:
        self._graphed = graphed
        self._identity: list[Hashable] = []
        self._is_trusted = self._keeps_guards = False

    def distrust(self, *, keep_guards: bool = False) -> None:
        """With `keep_guards`, only a CUDA graph is worth going without them."""
        self._is_trusted, self._keeps_guards = False, keep_guards

    def __call__(self, *args: Any) -> Any:
        if self._is_trusted:
            return self._graphed(*args)
        with identifying_run() as identity:
            result = self._graphed.unrecorded(*args)
        if identity and identity == self._identity:
            self._is_trusted = True
            self._graphed.repeat_latest_within(nullcontext if self._keeps_guards else partial(repeating_run, identity))
        else:
            self._graphed.drop_recordings()
        self._identity = identity
        return result
