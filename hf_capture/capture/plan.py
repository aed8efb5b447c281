"""A request, checked against one model and resolved into the things to gather."""

from typing import Any, Literal, NamedTuple

from ..compat.compiler import inlined_only
from ..trace.source import Series, Side
from ..trace.trace import MEMBERS
from .fields import Field
from .keywords import STANDARD_POINTS, STATE_POINTS, Asked, Request, pick
from .paths import tap_paths
from .select import Select
from .views import checked_heads

EVERYTHING = Select()


class Want(NamedTuple):
    series: Series
    point: str
    select: Select
    # "stock": the model returns all of it, untouched. "late": the same, and then the selection is made.
    # "channel": the selection is made as each value arrives, and the model sees nothing of it.
    route: Literal["stock", "late", "channel"]
    wanted: tuple[bool, ...] | None = None
    # For estimating memory.
    heads: int | None = None
    width: int | None = None
    needs_every_logit: bool = False
    is_registered: bool = False

    @property
    def key(self) -> str:
        return self.series.key


Plan = tuple[Want, ...]


@inlined_only
def resolve(model: Any, request: Request, *, generating: bool) -> Plan:
    site = model._capture_site
    plan: list[Want] = []
    for name, asked in [*request.outputs.items(), *request.captures.items()]:
        select = EVERYTHING if asked is True else asked
        fields = {key: field for key, field in site.fields.items() if field.point == name}
        if select.tokens == "generated" and not generating:
            raise ValueError("tokens='generated' selects nothing in a forward pass. Use 'all', 'last' or a slice.")
        if select.heads is not None and not (name.endswith("attentions") or name in STATE_POINTS):
            raise ValueError(f"{name} has no heads. Heads can be selected in attentions, {', '.join(STATE_POINTS)}.")
        if name in STANDARD_POINTS and not fields:
            plan += _undeclared(model, name, asked, generating)
        elif fields:
            plan += _declared(fields, name, asked, in_output=name in request.outputs, generating=generating)
        elif name in STATE_POINTS:
            raise ValueError(
                f"{type(model).__name__} does not pass its {name} through Transformers' attention interface. "
                "Capture its projection modules by path: model.capture_points() lists them."
            )
        else:
            plan += [
                _module_want(path, side, width, select) for path, side, width in tap_paths(model, name, select.layers)
            ]
    for want in plan if generating else ():
        if want.series.side is None:
            raise ValueError(f"{want.key} is not part of the decoder or the encoder. Capture it in a forward pass.")
    return _without_repeats(plan)


def series_for(key: str, side: Side | None, select: Select, layers: tuple[int, ...] | None, in_output: bool) -> Series:
    member = key.removeprefix("decoder_")
    if member not in MEMBERS:
        member = "captured"
    tokens = "all" if side == "encoder" else select.tokens
    is_attention = key.endswith("attentions") and layers is not None
    return Series(key, member, layers, side, is_attention, select.heads, tokens, select.reduce is not None, in_output)


def _declared(fields: dict[str, Field], point: str, asked: Asked, *, in_output: bool, generating: bool) -> list[Want]:
    select = EVERYTHING if asked is True else asked
    # While generating, the model would compute its load-balancing loss from router logits that it saw.
    is_stock = asked is True and point in STANDARD_POINTS and not (generating and point == "router_logits")
    is_registered = any(field.is_registered for field in fields.values())
    is_routed = all(field.is_routed for field in fields.values())
    route: Any = "stock" if is_stock and not is_registered else "channel" if is_routed else "late"
    wants = []
    for key, field in fields.items():
        layout, wanted = field.layout, None
        if route == "channel" and select.layers is not None and layout.numbers:
            wanted = pick(key, select.layers, layout.numbers, layout.depth)
        series = series_for(key, field.side, select, layout.numbers, in_output)
        if select.heads is not None and field.heads is not None:
            series = series._replace(heads=tuple(checked_heads(key, select.heads, field.heads)))
        wants.append(Want(series, point, select, route, wanted, field.heads, field.width, False, is_registered))
    return wants


def _undeclared(model: Any, point: str, asked: Asked, generating: bool) -> list[Want]:
    """The model passes its outputs up by hand, or has several parts that could be meant."""
    select, config = EVERYTHING if asked is True else asked, model.config
    sizes = model._capture_site.sizes
    if generating and model._capture_site.has_stacks:
        raise ValueError(f"{type(model).__name__} has no {point}. model.capture_points() lists what it has.")
    if generating and not config.is_encoder_decoder and select.layers is not None and sizes.depth is not None:
        depth = sizes.depth + (point == "hidden_states")
        pick(point, select.layers, range(depth), depth)
    sides: dict[str, Side] = {point: "decoder", f"decoder_{point}": "decoder", f"encoder_{point}": "encoder"}
    if point == "attentions":
        sides["cross_attentions"] = "decoder"
    route: Any = "stock" if asked is True else "late"
    layers = tuple(range(sizes.depth or 0))
    return [
        Want(series_for(key, side, select, layers, True), point, select, route, None, sizes.heads, sizes.width)
        for key, side in sides.items()
        if not generating or config.is_encoder_decoder != (key == point)
    ]


def _module_want(path: str, place: str, width: int, select: Select) -> Want:
    side: Any = "decoder" if place == "head" else place or None
    if side is None and select.tokens != "all":
        raise ValueError(f"{path} does not read the text's tokens, so it takes only tokens='all'.")
    series = series_for(path, side, select, None, False)._replace(member="captured")
    return Want(series, path, select, "channel", None, None, width or None, place == "head")


def _without_repeats(plan: list[Want]) -> Plan:
    unique: dict[str, Want] = {}
    for want in plan:
        other = unique.get(want.key, want)
        if other is not want and (other.series, other.select.storing) != (want.series, want.select.storing):
            raise ValueError(f"Two patterns select {want.key} in different ways. Keep one of them.")
        unique[want.key] = want
    return tuple(unique.values())
