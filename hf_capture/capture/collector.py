"""Where captured tensors wait until their forward pass returns.

This code runs eagerly, inside graphs and across graph breaks, and behaves the same in each. Two rules keep it so:

- Writes go to plain objects. Dynamo silently loses a write to a subclass of `threading.local`.
- Sequences are linked nodes. Dynamo guards on a list's length, so layers compiled one by one could not share a graph.
"""

import threading
from typing import Any

from torch import Tensor

from ..compat.compiler import inlined_only
from .editing import Change
from .views import View


class _Turn:
    """One expected arrival."""

    @inlined_only
    def __init__(self, wanted: bool, following: "_Turn | None") -> None:
        self.wanted = wanted
        self.following = following


class Channel:
    """The values of one point in one call, in order of arrival."""

    @inlined_only
    def __init__(self, wanted: tuple[bool, ...] | None, view: View | None = None, is_registered: bool = False) -> None:
        """`wanted` has a flag for each expected arrival. With `None`, everything that arrives is kept."""
        self.wanted, self.view, self.is_registered = wanted, view, is_registered
        self.started = False
        self.has_gap = False
        # Attention computes the selected part alone, and leaves it here to stand for its module's next value.
        self.prepared: Tensor | None = None
        self._kept: Any = None
        # The turn after the end absorbs any surplus, so that it shows as a miscount.
        self._end = turn = _Turn(False, _Turn(False, None))
        for flag in reversed(wanted or ()):
            turn = _Turn(flag, turn)
        self._turn = None if wanted is None else turn

    @inlined_only
    def wants_next(self) -> bool:
        return self._turn is None or self._turn.wanted

    @inlined_only
    def add(self, value: Any) -> None:
        self.started = True
        if self.wants_next():
            if self.prepared is not None:
                self._kept, self.prepared = (self.prepared, self._kept), None
            elif value is None:
                self.has_gap = True
            else:
                self._kept = (value if self.view is None else self.view.apply(value), self._kept)
        if self._turn is not None and self._turn.following is not None:
            self._turn = self._turn.following

    def replace_last(self, value: Any) -> None:
        if self._kept is not None and (self.wanted is None or self.wanted[-1]):
            self._kept = (value if self.view is None else self.view.apply(value), self._kept[1])

    def fork(self) -> "Channel":
        """An empty channel that wants the same from here on."""
        fork = Channel(None, self.view, self.is_registered)
        fork._turn, fork.started = self._turn, self.started
        return fork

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


class Open:
    """The channels that are open at one place in a call, and the call's edits.

    Attributes:
        own: What the innermost model gives its caller, as stock's capture would.
        routed: What it gives straight to the outermost call, so that a selection never changes what models see.
        shared: All of the outermost call's channels. Registered points and module paths reach them from any depth.
        slot: Over a static cache, where this token's key and value are.
    """

    @inlined_only
    def __init__(
        self, own: Channels, routed: Channels, shared: Channels, changes: dict[str, Change], slot: Tensor | None
    ) -> None:
        self.own, self.routed, self.shared, self.changes, self.slot = own, routed, shared, changes, slot

    @inlined_only
    def channels(self, point: str) -> list[Channel]:
        return [group[point] for group in (self.own, self.routed) if point in group]

    @inlined_only
    def receivers(self, point: str) -> list[Channel]:
        """Also the channel of a registered point, which takes values from every inner model."""
        is_registered = point in self.shared and self.shared[point].is_registered
        return self.channels(point) + ([self.shared[point]] if is_registered else [])

    def fork(self) -> "Open":
        groups = (self.own, self.routed, self.shared)
        own, routed, shared = ({point: channel.fork() for point, channel in group.items()} for group in groups)
        return Open(own, routed, shared, self.changes, self.slot)


class Collector:
    """One thread's state. `open` is `None` wherever nothing is being captured."""

    @inlined_only
    def __init__(self) -> None:
        self.open: Open | None = None


class _PerThread(threading.local):
    @inlined_only
    def __init__(self) -> None:
        self.collector = Collector()


_per_thread = _PerThread()


@inlined_only
def current_collector() -> Collector:
    return _per_thread.collector
