"""What each module of a model has to do for capture, worked out once from the registry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..compat.decorators import has_stock_capture
from ..compat.modules import eager_attention_of, named_parameters_of
from ..trace.source import Side
from .fields import Field, Layout, fields_of, find_stacks, text_sizes
from .keywords import STANDARD_POINTS
from .registry import Match, Tap, declared_points, extra_points, match_modules

# The arguments whose effect on the weights `attention.py` reproduces.
_REPRODUCED = ("attention_mask", "dropout", "scaling", "is_causal", "position_bias")

# The point of attention modules whose weights go up to the output by hand. Its channel only says that they are wanted.
PASSED_BY_HAND = "attentions passed by hand"


class Sizes(NamedTuple):
    """What the config says of the text model, for a model that declares no points."""

    depth: int | None = None
    heads: int | None = None
    width: int | None = None


@dataclass
class Site:
    """Kept on a module as `_capture_site`. It holds no layer number, so that equal layers can share a graph."""

    taps: tuple[Tap, ...] = ()
    # On a model: the points that its forward collects.
    layouts: dict[str, Layout] = field(default_factory=dict)
    # On a model: for each point that it gives straight to the outermost call, the key of that call's channel.
    routes: dict[str, str] = field(default_factory=dict)
    # On an attention module: the points that its weights feed, and when only its own eager function is exact.
    weight_points: tuple[str, ...] = ()
    eager_attention: Callable[..., Any] | None = None
    eager_keywords: tuple[str, ...] = ()


@dataclass
class RootSite(Site):
    """The outermost model's."""

    fields: dict[str, Field] = field(default_factory=dict)
    extra_points: tuple[str, ...] = ()
    # Where the encoder and the decoder are, and whether there are other inner models.
    stack_paths: dict[Side, str] = field(default_factory=dict)
    has_towers: bool = False
    sizes: Sizes = field(default_factory=Sizes)

    @property
    def has_stacks(self) -> bool:
        return bool(self.stack_paths)


def find_sites(
    model: Any, stock_class: Callable[[nn.Module], type[nn.Module]], *, can_route: bool
) -> dict[nn.Module, Site]:
    matches = list(match_modules(model))
    sites = {match.module: Site(taps=tuple(match.taps)) for match in matches}
    root = sites[model] = RootSite(taps=sites[model].taps, sizes=Sizes(*text_sizes(model.config)))

    scopes = [module for module in sites if has_stock_capture(stock_class(module))]
    for scope in scopes:
        inside = _collected_by(scope, matches, scopes)
        sites[scope].layouts = {point: _layout(point, inside) for point in declared_points(inside[0].models[-1])}
    _mark_attention(matches, sites)

    with_layers = [scope for scope in scopes if any(layout.numbers for layout in sites[scope].layouts.values())]
    stacks = find_stacks(model, with_layers)
    paths = {module: path for path, module in model.named_modules()}
    for side, stack in stacks.items():
        site = sites[stack]
        attending = sum("attentions" in sites[module].weight_points for module in stack.modules())
        has_states = 0 < attending == len(site.layouts.get("attentions", Layout()).numbers)
        for point, (key, found) in fields_of(stack, side, len(stacks) > 1, site.layouts, has_states).items():
            found.is_routed &= can_route
            site.routes[point], root.fields[key] = key, found
        root.stack_paths[side] = paths[stack]
    for point in STANDARD_POINTS[:2] if len(stacks) > 1 else ():
        # One of the two stacks may pass this point up by hand.
        for side in stacks:
            root.fields.setdefault(f"{side}_{point}", Field(point, side, Layout(), is_routed=False))
    root.has_towers = len(with_layers) > len(stacks) > 0

    extras = [point for match in matches if match.module is match.models[-1] for point in extra_points(match.module)]
    root.extra_points = tuple(point for point in dict.fromkeys(extras) if point not in STANDARD_POINTS)
    for point in extras:
        root.fields[point] = Field(point, "decoder", _layout(point, matches), is_registered=True)
    return sites


def _mark_attention(matches: list[Match], sites: dict[nn.Module, Site]) -> None:
    for match in matches:
        points = tuple(tap.point for tap in match.taps if tap.point.endswith("attentions"))
        is_declared = any(name.endswith("attentions") for name in declared_points(match.models[-1]))
        inside = match.module.modules() if points else () if is_declared else (match.module,)
        points = points or (PASSED_BY_HAND,)
        for module in inside:
            if hasattr(module, "config") and (eager := eager_attention_of(module)) is not None:
                site = sites[module]
                site.weight_points += points
                site.eager_attention = eager
                site.eager_keywords = tuple(name for name in named_parameters_of(eager)[5:] if name not in _REPRODUCED)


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
        return Layout(tuple(range(count)), count)
    blocks = [match for match in matches if any(tap.point == "hidden_states" for tap in match.taps)]
    numbers = [
        number
        for source, _ in sources
        for number, block in enumerate(blocks)
        if source is block or _is_below(source, block)
    ]
    if not len(numbers) == len(set(numbers)) == len(sources):
        return Layout(tuple(range(len(sources))), len(sources))
    return Layout(tuple(numbers), len(blocks))


def _is_below(match: Match, ancestor: Match) -> bool:
    return match.path.startswith(f"{ancestor.path}.")
