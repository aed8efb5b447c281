"""One call of the outermost model: its request is checked on the way in, and its result on the way out."""

from collections.abc import Callable, Mapping
from typing import Any

from .collector import current_collector
from .plan import STANDARD_POINTS, Layers, parse_keywords, pick
from .scope import drain, open_channel


def call_with_capture(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    site = model._capture_site
    request = parse_keywords(kwargs, (*STANDARD_POINTS, *site.extra_layouts))
    kwargs = {name: value for name, value in kwargs.items() if name.removeprefix("output_") not in site.extra_layouts}
    shared = {}
    for point, layers in request.items():
        if point in site.extra_layouts:
            shared[point] = open_channel(point, layers, site.extra_layouts[point])
        else:
            kwargs[f"output_{point}"] = True if site.threads_by_hand else layers

    # A call made from inside another, by a hook for instance, must not add to the outer call's channels.
    collector = current_collector()
    outer_own, outer_shared = collector.own, collector.shared
    collector.own, collector.shared = None, shared
    try:
        outputs = forward(model, *args, **kwargs)
    finally:
        collector.own, collector.shared = outer_own, outer_shared

    for point, layers in request.items():
        if point in shared:
            _require_dict(model, outputs, point)
            outputs[point] = drain(model, point, shared[point], site.extra_layouts[point])
        elif site.threads_by_hand and layers is not True:
            _require_dict(model, outputs, point)
            _keep_only(outputs, point, layers)
        if isinstance(outputs, Mapping) and not _holds(outputs, point):
            raise ValueError(
                f"output_{point} was asked for, but {type(model).__name__} produced no {point}. "
                "If it has modules that compute them, name these with hf_capture.register_points."
            )
    return outputs


def _require_dict(model: Any, outputs: Any, point: str) -> None:
    if not isinstance(outputs, dict):
        raise TypeError(
            f"{type(model).__name__} returned a {type(outputs).__name__}, which has no place for the {point} that "
            "you asked for. Use return_dict=True, with a forward that returns a ModelOutput or a dict."
        )


def _keep_only(outputs: Any, point: str, layers: Layers) -> None:
    for name, values in list(outputs.items()):
        if layers is not True and name.endswith(point) and isinstance(values, tuple | list) and values:
            wanted = pick(point, layers, range(len(values)), len(values))
            outputs[name] = tuple(value if keep else None for value, keep in zip(values, wanted, strict=True))


def _holds(outputs: Mapping[str, Any], point: str) -> bool:
    for name, value in outputs.items():
        if isinstance(value, Mapping):
            if _holds(value, point):
                return True
        elif point in name:
            entries = value if isinstance(value, tuple | list) else (value,)
            if any(entry is not None for entry in entries):
                return True
    return False
