"""The `output_*` keywords of a call, checked and frozen."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

STANDARD_POINTS = ("attentions", "hidden_states", "router_logits")

# Truthy, unlike the index 0, so it survives the `if output_attentions:` of model code on its way down.
Layers = Literal[True] | tuple[int, ...]


def parse_layers(point: str, value: Any) -> Layers | None:
    """`True` for every layer, a tuple of indices, or `None` when the point is not asked for."""
    if value is None or isinstance(value, bool):
        return True if value else None
    indices = tuple(value) if isinstance(value, list | tuple | range) else (value,)
    if not all(isinstance(index, Integral) and not isinstance(index, bool) for index in indices):
        raise TypeError(f"output_{point} takes True, False, an index or a list of indices, not {value!r}.")
    if not indices:
        raise ValueError(f"output_{point}={value!r} selects nothing. Pass True, False, an index or a list of indices.")
    return tuple(int(index) for index in indices)


def parse_keywords(keywords: dict[str, Any], points: Sequence[str]) -> dict[str, Layers]:
    """The points that the keywords ask for, with their layers."""
    parsed = {point: parse_layers(point, keywords.get(f"output_{point}")) for point in points}
    return {point: layers for point, layers in parsed.items() if layers is not None}


def pick(point: str, layers: tuple[int, ...], numbers: Sequence[int], depth: int) -> tuple[bool, ...]:
    """Which of a point's values to keep. `numbers` gives each value's layer, and negatives count back from `depth`."""
    chosen = [index + depth if index < 0 else index for index in layers]
    for index, number in zip(layers, chosen, strict=True):
        if not 0 <= number < depth:
            raise IndexError(
                f"output_{point} asks for index {index}, but this model has 0 to {depth - 1} (or -{depth} to -1)."
            )
        if number not in numbers:
            raise ValueError(f"Layer {number} has no {point}. The layers that do are {sorted(set(numbers))}.")
    return tuple(number in chosen for number in numbers)
