"""Module paths: matching patterns, and tapping the modules that they name."""

import difflib
import threading
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..compat.compiler import at_trace_time
from ..compat.modules import is_compiled_wrapper, plain_path
from .fields import part_of
from .keywords import STANDARD_POINTS, pick
from .taps import PATH, Root, tap_calls

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_tapping_lock = threading.Lock()


def modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    """Every module that can be called, and so captured."""
    named = ((plain_path(f".{path}")[1:], module) for path, module in model.named_modules() if path)
    return {
        path: module for path, module in named if not (isinstance(module, _CONTAINERS) or is_compiled_wrapper(module))
    }


def pattern_of(path: str) -> str:
    return ".".join("*" if segment.isdecimal() else segment for segment in path.split("."))


def named_points(model: Any) -> list[str]:
    site = model._capture_site
    declared = [field.point for field in site.fields.values()]
    # A model that passes its outputs up by hand declares nothing.
    return list(dict.fromkeys([*(declared if site.has_stacks else [*STANDARD_POINTS[:2], *declared])]))


def capture_points(model: Any) -> list[str]:
    paths = list(modules_by_path(model))
    return list(dict.fromkeys([*named_points(model), *map(pattern_of, paths), *paths]))


@at_trace_time
def tap_paths(model: Any, pattern: str, layers: tuple[int, ...] | None) -> tuple[tuple[str, str, int], ...]:
    """Tap the modules that match. Gives each one's path, the tokens that it follows, and its width if that is known."""
    modules = modules_by_path(model)
    paths = tap_matching(model, modules, pattern, layers)
    return tuple((path, side_of(model, path, modules), getattr(modules[path], "out_features", 0)) for path in paths)


def tap_matching(model: Any, modules: dict[str, nn.Module], pattern: str, layers: tuple[int, ...] | None) -> list[str]:
    paths = [path for path in modules if _matches(pattern, path)]
    if not paths:
        raise ValueError(
            f"{type(model).__name__} has no module or point {pattern!r}. The nearest are {_nearest(model, pattern)}. "
            "In a pattern, * stands for one segment, and model.capture_points() lists them all."
        )
    if layers is not None:
        paths = _in_layers(pattern, paths, layers, modules)
    with _tapping_lock:
        # A new class makes compiled code stale, so all modules of a kind change together.
        kinds = {type(modules[path]) for path in paths}
        tap_calls(
            model, [module for module in modules.values() if type(module) in kinds and not isinstance(module, Root)]
        )
        for path in paths:
            vars(modules[path])[PATH] = path
    return paths


def _matches(pattern: str, path: str) -> bool:
    if pattern.count(".") != path.count("."):
        return False
    wanted, segments = pattern.split("."), path.split(".")
    return all(one in ("*", other) for one, other in zip(wanted, segments, strict=True))


def _in_layers(pattern: str, paths: list[str], layers: tuple[int, ...], everything: Iterable[str]) -> list[str]:
    """A module's layer is the first number in its path."""
    places = [_split_at_number(path) for path in paths]
    if "*" not in pattern or None in places:
        raise ValueError(
            f"layers selects among the blocks that a * matches, and {pattern!r} has no such *. Drop layers."
        )
    stacks = {place[0] for place in places if place}
    depth = 1 + max(place[1] for place in map(_split_at_number, everything) if place and place[0] in stacks)
    wanted = pick(pattern, layers, [place[1] for place in places if place], depth)
    return [path for path, keep in zip(paths, wanted, strict=True) if keep]


def _split_at_number(path: str) -> tuple[str, int] | None:
    segments = path.split(".")
    index = next((index for index, segment in enumerate(segments) if segment.isdecimal()), None)
    return None if index is None else (".".join(segments[:index]), int(segments[index]))


def side_of(model: Any, path: str, modules: dict[str, nn.Module]) -> str:
    """Gives "head" for the output layer, and "" for a module that follows no tokens, such as one in a vision tower."""
    if modules[path] is model.get_output_embeddings():
        return "head"
    if model.config.is_encoder_decoder and "decoder_input_ids" in model._capture_parameters:
        encoder = part_of(model, "get_encoder")
        if encoder is not model and modules[path] in encoder.modules():
            return "encoder"
    site = model._capture_site
    for side, stack in site.stack_paths.items():
        if not stack or f".{path}.".startswith(plain_path(f".{stack}.")):
            return side
    return "" if site.has_towers else "decoder"


def _nearest(model: Any, pattern: str) -> str:
    choices = capture_points(model)
    general = [choice for choice in choices if choice == pattern_of(choice)]
    shape = pattern_of(pattern)
    if shape in general and shape != pattern:
        paths = [choice for choice in choices if choice != shape and pattern_of(choice) == shape]
        return f"{shape!r}, which is {paths[0]!r} to {paths[-1]!r}"
    endings = [choice for choice in general if choice.endswith(f".{shape}")]
    return ", ".join(map(repr, list(dict.fromkeys(endings + difflib.get_close_matches(shape, general, 3, 0)))[:3]))
