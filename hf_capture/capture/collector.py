"""Where captured tensors wait until their forward pass returns.

This code runs eagerly, inside graphs and across graph breaks, and behaves the same in each. Two rules keep it so:

- Writes go to plain objects. Dynamo silently loses a write to a subclass of `threading.local`.
- Sequences are linked nodes. Dynamo guards on a list's length, so layers compiled one by one could not share a graph.
"""

import threading
from typing import Any


class _Turn:
    """One expected arrival."""

    def __init__(self, wanted: bool, following: "_Turn | None") -> None:
        self.wanted = wanted
        self.following = following


class Channel:
    """The values of one point in one call, in order of arrival."""

    def __init__(self, wanted: tuple[bool, ...] | None) -> None:
        """`wanted` has a flag for each expected arrival. With `None`, everything that arrives is kept."""
        self.wanted = wanted
        self.started = False
        self.has_gap = False
        self._kept: Any = None
        # The turn after the end absorbs any surplus, so that it shows as a miscount.
        self._end = turn = _Turn(False, _Turn(False, None))
        for flag in reversed(wanted or ()):
            turn = _Turn(flag, turn)
        self._turn = None if wanted is None else turn

    def wants_next(self) -> bool:
        return self._turn is None or self._turn.wanted

    def add(self, value: Any) -> None:
        self.started = True
        if self.wants_next():
            if value is None:
                self.has_gap = True
            else:
                self._kept = (value, self._kept)
        if self._turn is not None and self._turn.following is not None:
            self._turn = self._turn.following

    def is_complete(self) -> bool:
        return self._turn is None or (self._turn is self._end and not self.has_gap)

    def values(self) -> tuple[Any, ...]:
        """What arrived, with `None` in the places that were not wanted."""
        newest_first = []
        node = self._kept
        while node is not None:
            newest_first.append(node[0])
            node = node[1]
        if self.wanted is None:
            return tuple(reversed(newest_first))
        return tuple(newest_first.pop() if flag else None for flag in self.wanted)


Channels = dict[str, Channel]


class Collector:
    """One thread's open channels: the innermost scope's own, and those that the outermost model shares with it."""

    def __init__(self) -> None:
        self.own: Channels | None = None
        self.shared: Channels | None = None

    def channel(self, point: str) -> Channel | None:
        if self.own is not None and point in self.own:
            return self.own[point]
        if self.shared is not None and point in self.shared:
            return self.shared[point]
        return None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.collector = Collector()


_per_thread = _PerThread()


def current_collector() -> Collector:
    return _per_thread.collector
