"""Reading the keywords that ask for tensors."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ..compat.compiler import inlined_only
from ..points.point import STANDARD_POINTS
from ..trace.indices import as_indices
from .select import Select

Asked = Literal[True] | Select
_CHOICES = "True, False, an index, a list of indices or a Select"


class Request:
    """`outputs` is what the `output_*` keywords ask for, and `captures` is the rest of `capture=`."""

    def __init__(self, outputs: dict[str, Asked], captures: dict[str, Asked]) -> None:
        self.outputs, self.captures = outputs, captures

    def is_empty(self) -> bool:
        return not self.outputs and not self.captures


@inlined_only
def read_request(keywords: Mapping[str, Any], extra_points: Iterable[str]) -> Request:
    outputs: dict[str, Asked] = {}
    captures: dict[str, Asked] = {}
    for point in (*STANDARD_POINTS, *extra_points):
        if (asked := parse(f"output_{point}", keywords.get(f"output_{point}"))) is not None:
            outputs[point] = asked
    for name, value in _as_mapping(keywords.get("capture")).items():
        if not isinstance(name, str):
            raise TypeError(f"A key of capture is a module path or the name of a point, not {name!r}.")
        if (asked := parse(f"capture[{name!r}]", value)) is not None:
            if name in outputs:
                raise ValueError(f"{name} is asked for by both output_{name} and capture. Use one of them.")
            (outputs if name in STANDARD_POINTS else captures)[name] = asked
    return Request(outputs, captures)


def parse(name: str, value: Any) -> Asked | None:
    if value is None or isinstance(value, bool):
        return True if value else None
    return value if isinstance(value, Select) else Select(layers=as_indices(value, name, _CHOICES))


def parse_layers(point: str, value: Any) -> Literal[True] | tuple[int, ...] | None:
    """For a call that one model makes to another, which can name layers but not a `Select`."""
    if value is None or isinstance(value, bool):
        return True if value else None
    return as_indices(value, f"output_{point} of an inner model", "True, False, an index or a list of indices")


def _as_mapping(capture: Any) -> Mapping[Any, Any]:
    if capture is None or isinstance(capture, Mapping):
        return capture or {}
    if isinstance(capture, str | list | tuple):
        return dict.fromkeys([capture] if isinstance(capture, str) else capture, True)
    raise TypeError(f"capture takes a dict such as {{'model.layers.*.mlp': True}}, not {capture!r}.")
