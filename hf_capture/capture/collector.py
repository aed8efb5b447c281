"""The collector of a pass. Modules bring their values to it, and it edits each and then records it.

This code runs eagerly, inside graphs and across graph breaks, and behaves the same in each.
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..compat.compiler import inlined_only
from ..points.point import key_of
from .channel import Channel

Channels = dict[str, Channel]


class Editor(Protocol):
    def apply(self, value: Tensor) -> Tensor: ...

    def is_discarded(self) -> bool: ...


class Caller(Protocol):
    """Stands between a model and its blocks and hooked modules. `stock_call` is the module's own `__call__`."""

    def call(
        self, module: nn.Module, stock_call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...

    def surrounds(self, model: nn.Module) -> bool:
        """Whether this capturing model is a part of the one whose pass is running."""


class Shared:
    """What all the models inside one call have in common.

    Attributes:
        channels: All of the outermost call's, by key.
        changes: The edits at each point, by its key.
        slot: Over a static cache, where this token's key and value are.
        tap: Makes the modules that were named report, until its result is called.
    """

    @inlined_only
    def __init__(
        self,
        channels: Channels,
        changes: dict[str, Any],
        slot: Tensor | None = None,
        caller: Caller | None = None,
        tap: Callable[[], Callable[[], None]] | None = None,
    ) -> None:
        self.channels, self.changes, self.slot, self.caller, self.tap = channels, changes, slot, caller, tap


class Collector:
    """Attributes:
    own: What the innermost model gives its caller, as stock's capture would.
    routed: What it gives straight to the outermost call, so that a selection never changes what models see.
    """

    # Whether our own backend gets what Dynamo traces, and so knows our operators.
    is_for_our_backend = False
    avoids_grouped_products = False

    @inlined_only
    def __init__(self, own: Channels, routed: Channels, shared: Shared) -> None:
        self.own, self.routed, self.shared = own, routed, shared

    def leave(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """A module has run, and so have its hooks. Gives what its caller gets."""
        if (path := self.path_of(module)) is not None:
            if path in self.shared.changes:
                output = _changed(self.shared.changes[path], module, path, output)
            if self.takes_output(module, path):
                output = self._record_output(path, output)
        for point, element, starts_with_input in module._capture_site.taps:
            for channel in self.receivers(point) if starts_with_input else ():
                if not channel.started:
                    channel.add(args[0] if args else kwargs["hidden_states"])
            if self.takes(point):
                self.record(point, output[element] if isinstance(output, tuple) else output)
        return output

    @inlined_only
    def edit(self, module: Any, slot: str, value: Tensor) -> Tensor:
        """For a value from inside a module."""
        path = self.path_of(module) if self.shared.changes else None
        if path is None or key_of(path, slot) not in self.shared.changes:
            return value
        return self.shared.changes[key_of(path, slot)].apply(value)

    @inlined_only
    def path_of(self, module: Any) -> str | None:
        """Not read without need, because Dynamo would guard on it."""
        return module._capture_path if self.shared.changes or self.shared.channels else None

    @inlined_only
    def takes_output(self, module: Any, path: str) -> bool:
        return path in self.shared.channels

    @inlined_only
    def takes(self, key: str) -> bool:
        return len(self.receivers(key)) > 0

    @inlined_only
    def wanting(self, keys: tuple[str, ...]) -> list[Channel]:
        """The channels that will keep their next value."""
        return [channel for key in keys for channel in self.receivers(key) if channel.wants_next()]

    @inlined_only
    def record(self, key: str, value: Any) -> None:
        for channel in self.receivers(key):
            channel.add(value)

    @inlined_only
    def channels(self, point: str) -> list[Channel]:
        return [group[point] for group in (self.own, self.routed) if point in group]

    @inlined_only
    def receivers(self, key: str) -> list[Channel]:
        """Also the channel of a path or a registered point, which takes values from every inner model."""
        outermost = self.shared.channels
        return self.channels(key) + ([outermost[key]] if key in outermost and outermost[key].from_any_depth else [])

    def fork(self) -> "Collector":
        """One that wants the same from here on, and holds nothing."""
        groups, shared = (self.own, self.routed, self.shared.channels), self.shared
        own, routed, outermost = ({key: channel.fork() for key, channel in group.items()} for group in groups)
        return Collector(own, routed, Shared(outermost, shared.changes, shared.slot, None, shared.tap))

    def _record_output(self, path: str, output: Any) -> Any:
        """Records a copy, because models change some outputs in place."""
        value = output[0] if isinstance(output, tuple | list | ModelOutput) else output
        if not isinstance(value, Tensor):
            self.record(path, value)
            return output
        copy = value.clone()
        self.record(path, copy)
        if not copy.requires_grad or not (output is value or type(output) is tuple):
            return output
        # The model goes on from the copy, so that gradients reach it.
        return copy.clone() if output is value else (copy.clone(), *output[1:])


def _changed(change: Editor, module: Any, path: str, output: Any) -> Any:
    if isinstance(output, Tensor):
        return change.apply(output)
    if not isinstance(output, tuple | list | ModelOutput) or not isinstance(output[0], Tensor):
        raise TypeError(f"{path} gives no tensor to edit. Name one of its parts.")
    if isinstance(output, ModelOutput):
        output[next(iter(output.keys()))] = change.apply(output[0])
        return output
    site = module._capture_site
    has_siblings = any(isinstance(item, Tensor) for item in output[1:]) and not (site.is_block or site.weight_points)
    is_router = any(tap.point == "router_logits" and tap.element == 0 for tap in site.taps)
    if has_siblings and (is_router or change.is_discarded()):
        raise ValueError(
            f"The model does not use the first output of {path}, so an edit of it would have no effect. A router, for "
            "one, has chosen the experts by the time that it returns its logits. Edit what the module reads."
        )
    items = [change.apply(output[0]), *output[1:]]
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
