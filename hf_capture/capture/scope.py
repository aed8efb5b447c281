"""The wrapper that stands where stock's `capture_outputs` stood: it opens channels, and returns what they gathered."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..compat.decorators import with_own_code
from ..compat.modules import POINTS_ASKED_WITH_ATTENTIONS, attention_implementation
from .collector import Channel, Channels, current_collector
from .plan import Layers, parse_layers, pick
from .sites import Layout


def collecting(forward: Callable[..., Any], tie_last_by_default: bool) -> Callable[..., Any]:
    @wraps(forward)
    def collect(self: Any, *args: Any, **kwargs: Any) -> Any:
        return_dict = kwargs.pop("return_dict", getattr(self.config, "return_dict", True))
        tie_last = kwargs.pop("tie_last_hidden_states", None)
        channels = _open_channels(self, kwargs)

        collector = current_collector()
        outer = collector.own
        collector.own = channels
        try:
            outputs = forward(self, *args, **kwargs)
        finally:
            collector.own = outer

        for point, channel in channels.items():
            values = drain(self, point, channel, self._capture_site.layouts[point])
            if point == "hidden_states":
                if tie_last is None:
                    tie_last = getattr(self.config, "tie_last_hidden_states", None)
                if tie_last_by_default if tie_last is None else tie_last:
                    values = _ending_with_final_state(values, outputs)
            outputs[point] = values
        return outputs.to_tuple() if return_dict is False else outputs

    return with_own_code(collect)


def open_channel(point: str, layers: Layers, layout: Layout) -> Channel:
    if layers is True or not layout.numbers:
        return Channel(None)
    return Channel(pick(point, layers, layout.numbers, layout.depth))


def drain(model: Any, point: str, channel: Channel, layout: Layout) -> tuple[Any, ...]:
    """The channel's values, unless some are missing: a short tuple would put layers at the wrong indices."""
    implementation = attention_implementation(model.config)
    if point.endswith("attentions") and channel.has_gap and implementation != "eager":
        remedy = "eager" if implementation == "sdpa" else "sdpa"
        raise ValueError(
            f"{type(model).__name__} gives no attention weights with {implementation!r} attention. "
            f"Call model.set_attn_implementation({remedy!r}) first."
        )
    if not channel.is_complete():
        raise ValueError(
            f"{type(model).__name__} did not give the {len(layout.numbers)} values of {point} that its modules "
            f"suggest, so indices cannot be matched to layers. Pass output_{point}=True and index the result."
        )
    return channel.values()


def _open_channels(model: Any, kwargs: dict[str, Any]) -> Channels:
    channels = {}
    for point, layout in model._capture_site.layouts.items():
        asked_as = "attentions" if point in POINTS_ASKED_WITH_ATTENTIONS else point
        keyword = f"output_{asked_as}"
        layers = parse_layers(asked_as, kwargs.get(keyword, getattr(model.config, keyword, None)))
        if layers is not None:
            channels[point] = open_channel(point, layers, layout)
    return channels


def _ending_with_final_state(hidden_states: tuple[Any, ...], outputs: Any) -> tuple[Any, ...]:
    """The last hidden state is the one after the final norm, not the last layer's output."""
    if hidden_states and hidden_states[-1] is not None:
        for name in ("vision_hidden_states", "last_hidden_state"):
            if hasattr(outputs, name):
                return (*hidden_states[:-1], getattr(outputs, name))
    return hidden_states
