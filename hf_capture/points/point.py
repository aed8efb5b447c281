"""`Point`: one place in a model, for reading and for editing alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..trace.source import Side

OUTPUT = "output"
STANDARD_POINTS = ("attentions", "hidden_states", "router_logits")
CACHED_POINTS = ("keys", "values")
# What attention modules report from inside, as [batch, tokens, heads, dim].
STATE_POINTS = ("queries", *CACHED_POINTS, "head_outputs")
# The point of attention modules whose weights go up to the output by hand. Its channel only says that they are wanted.
PASSED_BY_HAND = "attentions passed by hand"


class Point(NamedTuple):
    module: str  # its path
    slot: str  # `OUTPUT`, or the name of a value from inside, such as "keys"
    layer: int | None
    side: Side | None  # whose tokens it follows; none for a part such as a vision tower
    heads: int | None = None  # if its axes are [batch, tokens, heads, dim]
    is_logits: bool = False

    @property
    def key(self) -> str:
        return key_of(self.module, self.slot)


def key_of(module: str, slot: str) -> str:
    return module if slot == OUTPUT else f"{module}:{slot}"


class Tap(NamedTuple):
    """One value to take from each call of a module, for a named point."""

    point: str
    element: int
    # Hidden states begin with the first layer's input.
    starts_with_input: bool


@dataclass
class Layout:
    """The layer number of each value that a named point is expected to give, in order."""

    numbers: tuple[int, ...] = ()
    depth: int = 0


@dataclass
class Named:
    """A point that every layer has, such as "attentions"."""

    name: str  # the keyword or the name that asks for it
    side: Side | None
    layout: Layout
    heads: int | None = None
    width: int | None = None
    # If not, the model returns every value in the stock way, and the selection is made afterwards.
    is_routed: bool = True
    is_registered: bool = False


@dataclass
class Site:
    """What one module does for capture. It holds no layer number, so that equal layers can share a graph."""

    taps: tuple[Tap, ...] = ()
    is_block: bool = False
    # Inside a block: its path from there, and whether a compiled block always offers its output.
    inner_path: str | None = None
    is_offered: bool = False
    # On a model: the points that its forward collects.
    layouts: dict[str, Layout] | None = None
    # On a model: for each point that it gives straight to the outermost call, the key of that call's channel.
    routes: dict[str, str] | None = None
    # On an attention module: the points that its weights feed, and when only its own eager function is exact.
    weight_points: tuple[str, ...] = ()
    eager_attention: Callable[..., Any] | None = None
    eager_keywords: tuple[str, ...] = ()
