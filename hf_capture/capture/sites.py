"""What each module of a model has to do for capture, worked out once from the registry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..compat.decorators import has_stock_capture
from ..compat.modules import eager_attention_of, named_parameters_of
from .registry import Match, Tap, declared_points, extra_points, match_modules

# The arguments whose effect on the weights `attention.py` reproduces.
_REPRODUCED = ("attention_mask", "dropout", "scaling", "is_causal", "position_bias")


@dataclass
class Layout:
    """The layer number of each value that a point is expected to give, in order."""

    numbers: list[int] = field(default_factory=list)
    depth: int = 0


@dataclass
class Site:
    """Kept on a module as `_capture_site`. It holds no layer number, so that equal layers can share a graph."""

    taps: tuple[Tap, ...] = ()
    # On a model: the points that its forward collects.
    layouts: dict[str, Layout] = field(default_factory=dict)
    # On the outermost model: the registered points, which it collects from every depth.
    extra_layouts: dict[str, Layout] = field(default_factory=dict)
    # On the outermost model: whether nothing below it is collected, because outputs are passed up by hand.
    threads_by_hand: bool = False
    # On an attention module: the points that its weights feed, and when only its own eager function is exact.
    weight_points: tuple[str, ...] = ()
    eager_attention: Callable[..., Any] | None = None
    eager_keywords: tuple[str, ...] = ()


def find_sites(model: nn.Module, stock_class: Callable[[nn.Module], type[nn.Module]]) -> dict[nn.Module, Site]:
    matches = list(match_modules(model))
    sites = {match.module: Site(taps=tuple(match.taps)) for match in matches}

    scopes = [module for module in sites if has_stock_capture(stock_class(module))]
    for scope in scopes:
        inside = _collected_by(scope, matches, scopes)
        sites[scope].layouts = {point: _layout(point, inside) for point in declared_points(inside[0].models[-1])}
    sites[model].threads_by_hand = not scopes
    extras = [point for match in matches if match.module is match.models[-1] for point in extra_points(match.module)]
    sites[model].extra_layouts = {point: _layout(point, matches) for point in extras}

    for match in matches:
        points = tuple(tap.point for tap in match.taps if tap.point.endswith("attentions"))
        for module in match.module.modules() if points else ():
            if hasattr(module, "config") and (eager := eager_attention_of(module)) is not None:
                site = sites[module]
                site.weight_points += points
                site.eager_attention = eager
                site.eager_keywords = tuple(name for name in named_parameters_of(eager)[5:] if name not in _REPRODUCED)
    return sites


def _collected_by(scope: nn.Module, matches: list[Match], scopes: list[nn.Module]) -> list[Match]:
    """The scope's own match, then those of the modules that have no other scope in between."""
    top = next(match for match in matches if match.module is scope)
    inside = [match for match in matches if match is top or _is_below(match, top)]
    nested = [match for match in inside[1:] if match.module in scopes]
    return [match for match in inside if not any(_is_below(match, inner) for inner in nested)]


def _layout(point: str, matches: list[Match]) -> Layout:
    sources = [(match, tap) for match in matches for tap in match.taps if tap.point == point]
    if point == "hidden_states":
        count = len(sources) + bool(sources and sources[0][1].starts_with_input)
        return Layout(list(range(count)), count)
    blocks = [match for match in matches if any(tap.point == "hidden_states" for tap in match.taps)]
    numbers = [
        number
        for source, _ in sources
        for number, block in enumerate(blocks)
        if source is block or _is_below(source, block)
    ]
    if len(numbers) != len(sources):
        return Layout(list(range(len(sources))), len(sources))
    return Layout(numbers, len(blocks))


def _is_below(match: Match, ancestor: Match) -> bool:
    return match.path.startswith(f"{ancestor.path}.")
