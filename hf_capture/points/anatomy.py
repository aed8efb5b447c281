"""What a trial pass has shown of one model: where each layer's named points are, or why it lacks them."""

from dataclasses import dataclass, field

from torch import nn

from ..compat.modules import is_experts, named_parameters_of
from ..trace.source import Side
from .flow import Flow
from .model import Model
from .paths import module_at
from .point import INPUT, OUTPUT, Point, Site
from .sublayers import Dissection, Spot, Spots, carries_one_stream
from .unembedding import Unembedding


@dataclass
class Stack:
    """The blocks of a decoder, or of a model that has one stack."""

    depth: int
    last: str  # the last block's path
    points: dict[str, dict[int, Point | str]] = field(default_factory=dict)


@dataclass
class Anatomy:
    """Each string is a reason, which reads well after "because"."""

    stack: Stack | str
    unembedding: Unembedding | str
    # The module whose output is the last hidden state, if that is known.
    final: str | None = None
    # By an attention module's path and a slot: why that cannot be read or edited exactly.
    obstacles: dict[tuple[str, str], str] = field(default_factory=dict)
    # For each layer of the cache, whether it holds a recurrent state.
    is_recurrent: tuple[bool, ...] = ()


def stack_in(model: Model, flow: Flow, side: Side, shape: tuple[int, int] | None) -> Stack | str:
    """`shape` is the trial's batch and tokens, if its inputs show them."""
    table = model._capture_table
    paths = [path for path in table.blocks if path in flow.calls and table.points[path].side == side]
    if not paths:
        return "it has no list of blocks that run in turn"
    lists = {path.rpartition(".")[0] for path in paths}
    if len(lists) > 1 or any(len(flow.calls[path]) > 1 or not path.rpartition(".")[2].isdecimal() for path in paths):
        return "its layers are not one list of blocks that each run once"
    calls = sorted((flow.calls[path][0] for path in paths), key=lambda call: call.start)
    stack = Stack(len(module_at(model, lists.pop())), calls[-1].path)
    for call, following in zip(calls, [*calls[1:], None], strict=True):
        if call.input is None or call.output is None or call.input.tensor.shape != call.output.tensor.shape:
            return "its blocks do not take and give one tensor of the same shape"
        if call.input.tensor.ndim != 3 or shape not in (None, call.input.tensor.shape[:2]):
            return "what its blocks hand on is not one vector for each token"
        parts = Dissection(flow, call.path, lambda path: _attends(model, path), lambda path: _routes(model, path))
        if parts.stream is None and not carries_one_stream(call, following):
            return "its blocks hand on the stream in several parts"
        spots: Spots = {"resid_pre": Spot(call.path, INPUT), "resid_post": Spot(call.path, OUTPUT)}
        spots |= parts.spots(has_encoder=model.config.is_encoder_decoder)
        layer = int(call.path.rpartition(".")[2])
        for name, spot in spots.items():
            found = spot if isinstance(spot, str) else Point(*spot[:2], layer, side, None, False, spot.scale, name)
            stack.points.setdefault(name, {})[layer] = found
    return stack


def _attends(model: Model, path: str) -> bool:
    """Whether the module carries information between tokens. A recurrent layer counts."""
    module: nn.Module = module_at(model, path)
    site: Site = vars(module).get("_capture_site") or Site()
    takes_cache = any("cache" in name or "past" in name for name in named_parameters_of(type(module).forward))
    is_named = any(word in type(module).__name__ for word in ("Attention", "Attn"))
    return bool(site.weight_points) or takes_cache or is_named or any("attentions" in one.point for one in site.taps)


def _routes(model: Model, path: str) -> bool:
    module = module_at(model, path)
    return is_experts(module) or any(word in type(module).__name__.lower() for word in ("expert", "router"))
