"""Turning Dynamo's events into entries that point at the user's line, in plain words and with a remedy."""

import inspect
import os
import re
from collections.abc import Iterator, Sequence

import torch
import transformers

from ..compat.compile_events import Break, LimitReached, Place, Recompile
from .report import Finding, Kind

_TORCH, _TRANSFORMERS = (os.path.dirname(package.__file__ or "") + os.sep for package in (torch, transformers))
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

# For text in Dynamo's description of a break: our reason, and the remedy.
_BREAKS = {
    "Could not guard on data-dependent": (
        "a branch or a size depends on the value of a tensor",
        "Use torch.where, or decide outside the compiled function.",
    ),
    "Data-dependent branching": (
        "a branch depends on the value of a tensor",
        "Use torch.where, or decide outside the compiled function.",
    ),
    "Tensor.item()": (
        "a tensor is read into a Python number",
        "Keep the value as a tensor, or read it outside the compiled function.",
    ),
    "operator `print`": ("print() cannot be compiled", "Return the value, and print it outside the compiled function."),
    "Dynamic shape operator": (
        "the shape of a result depends on the values in a tensor",
        "Keep the shape fixed, with a mask and torch.where.",
    ),
    "torch._dynamo.graph_break()": ("torch._dynamo.graph_break() was called", "Remove the call."),
    "torch._dynamo.skip_frame()": ("torch._dynamo.skip_frame() was called", "Remove the call."),
    "torch.compiler.disable": (
        "the function called here is marked with torch.compiler.disable",
        "Remove the mark, or call the function outside the compiled one.",
    ),
}
_SKIPS = {
    "graph break in loop": ("is inside a loop", "Remove the break, or compile the body of the loop on its own."),
    "GenericContextWrappingVariable": (
        "is inside a context manager",
        "Remove the break, or enter the context manager outside the compiled function.",
    ),
}
_GUARDS = {
    r"tensor '(.+)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)": (
        r"size of `\1` at index \2 was \3 and is now \4",
        "Compile with dynamic=True, or pad to a few fixed sizes.",
    ),
    r"tensor '(.+)' (dtype|rank) mismatch\. expected (\w+), actual (\w+)": (r"\2 of `\1` was \3 and is now \4", None),
    r"(?:___as_tensor\((.+)\)\.item\(\)|([\w.\[\]']+)) == (-?[\d.]+(?:e-?\d+)?)(?: +#.*)?$": (
        r"`\1\2` was \3 and has changed",
        "Pass numbers that change through hf_capture.dynamic_scalars.",
    ),
}
_LIMIT_REMEDY = "Remove the cause of its recompiles, or raise torch._dynamo.config.recompile_limit."


def findings_in(event: Break | Recompile | LimitReached) -> Iterator[tuple[Kind, Finding]]:
    if isinstance(event, Recompile):
        yield "recompiles", recompile_finding(event)
    elif isinstance(event, LimitReached):
        reason = f"it reached the limit of {event.limit} compiles, so new kinds of input run uncompiled"
        yield "skipped_frames", Finding(*event.frame, reason, _LIMIT_REMEDY)
    else:
        yield from _break_findings(event)


def recompile_finding(event: Recompile) -> Finding:
    guards = {entry: _guard_in_words(guard) for entry, guard in event.rejected.items()}
    rejected = "; ".join(f"{entry}, {text}" for entry, (text, _) in guards.items())
    remedy = next((remedy for _, remedy in guards.values() if remedy), None)
    return Finding(*event.frame, f"compile {event.compile_id} rejected {rejected}", remedy)


def break_finding(place: Place, kind: str, explanation: str) -> Finding:
    known = (words for sign, words in _BREAKS.items() if sign in f"{kind} {explanation}")
    return Finding(*place, *next(known, (f"{kind}: {explanation}".rstrip(": ."), None)))


def users_line(stack: Sequence[Place]) -> Place | None:
    """The innermost line of model or user code."""
    return next((place for place in reversed(stack) if not place.file.startswith((_TORCH, _OURS))), None)


def calling_line() -> Place:
    """The line from which the user's program called into these libraries."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and frame.f_code.co_filename.startswith((_TORCH, _TRANSFORMERS, _OURS)):
        frame = frame.f_back
    return Place.of(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)


def _break_findings(event: Break) -> Iterator[tuple[Kind, Finding]]:
    cause = break_finding(users_line(event.stack) or event.frame, *event.causes[0])
    own_lines = [place for place in event.stack if place[:2] == event.frame[:2]]
    place = own_lines[-1] if own_lines else event.frame
    is_asked_skip = "skip_frame" in event.causes[0][0] and place[:2] == (cause.function, cause.file)
    if not is_asked_skip:
        yield "graph_breaks", cause
    # Wrappers and decorators compute nothing, so skipping them costs nothing.
    if not event.skips_frame or place.file.startswith((_TORCH, _OURS, f"{_TRANSFORMERS}utils{os.sep}")):
        return
    if is_asked_skip:
        yield "skipped_frames", cause
        return
    known = (words for sign, words in _SKIPS.items() if sign in event.causes[-1][0])
    where, remedy = next(known, ("is at a point from which Dynamo cannot resume", "Remove the break."))
    yield "skipped_frames", Finding(*place, f"the graph break at {cause.file}:{cause.line} {where}", remedy)


def _guard_in_words(guard: str) -> tuple[str, str | None]:
    guard = re.sub(r"\._modules\['(\d+)'\]", r"[\1]", guard)
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    for pattern, (words, remedy) in _GUARDS.items():
        if match := re.match(pattern, guard):
            return match.expand(words), remedy
    return re.sub(r"\s+#.*", "", guard).strip(), None
