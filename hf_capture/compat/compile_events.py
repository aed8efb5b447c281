"""What Dynamo does, read from torch's structured trace log: the stream that `TORCH_TRACE` writes to a file.

That log is always on and never propagates, so a handler is all that it takes to listen.
"""

import inspect
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

import torch

# In the name of each function that hf_capture compiles. Its owner reports on those.
OWN_MARK = "#"

_STACK_LINE = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
# The first line of Dynamo's message names the kind of break, and an explanation follows it.
_BREAK = re.compile(r"^(\S.*)\n  Explanation: (.*)", re.MULTILINE)
_SKIP_SIGNS = ("Skipping the function", "results in a skip", "skipping the rest of the function")


class Place(NamedTuple):
    function: str
    file: str
    line: int

    @classmethod
    def of(cls, function: str, file: str, line: int | str | None) -> "Place":
        while resumed := _RESUMED.fullmatch(function):
            function = resumed[1]
        return cls(function.partition(OWN_MARK)[0], file, int(line or 0))

    @classmethod
    def of_code(cls, code: CodeType) -> "Place":
        return cls.of(code.co_name, code.co_filename, code.co_firstlineno)


class GraphCompiled(NamedTuple):
    pass


class Break(NamedTuple):
    frame: Place
    stack: list[Place]  # outermost first
    causes: list[tuple[str, str]]  # kind and explanation: of the break, then of each failure to resume from it
    skips_frame: bool


class Recompile(NamedTuple):
    frame: Place
    compile_id: str
    rejected: dict[str, str]  # for each earlier entry's id, the guard that failed


class LimitReached(NamedTuple):
    frame: Place
    limit: int


Event = GraphCompiled | Break | Recompile | LimitReached


@contextmanager
def listening(listener: Callable[[Event], None]) -> Iterator[None]:
    log, handler = logging.getLogger("torch.__trace"), _Handler(listener)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def current_compile_id() -> str:
    return str(torch._guards.CompileContext.current_compile_id())


def current_recompile() -> Recompile | None:
    """For a backend to call: why the function that it is compiling was not served by an earlier graph."""
    code, compile_id = _code_being_compiled(), current_compile_id()
    # Copies of one function are equal as keys, so they share this list.
    reasons = torch._dynamo.utils.guard_failures.get(code, ())
    own = [reason for reason in reasons if reason.partition("/")[0] == compile_id.partition("/")[0]]
    return Recompile(Place.of_code(code), compile_id, _rejected(own)) if own and code is not None else None


def causes_in(message: str) -> list[tuple[str, str]]:
    return [(kind.removeprefix("Graph Break Reason: "), text.strip()) for kind, text in _BREAK.findall(message)]


def traced_stack(error: BaseException) -> list[Place]:
    """What Dynamo was tracing when it gave up, outermost first."""
    return [Place.of(frame.name, frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]


class _Handler(logging.Handler):
    def __init__(self, listener: Callable[[Event], None]) -> None:
        super().__init__()
        self._listener = listener

    def emit(self, record: Any) -> None:
        if (event := _event(getattr(record, "metadata", {}), getattr(record, "payload", None))) is not None:
            self._listener(event)


def _event(metadata: dict[str, Any], payload: Any) -> Event | None:
    artifact, metrics = metadata.get("artifact", {}).get("name"), metadata.get("compilation_metrics")
    if artifact not in ("dynamo_graph_break_reason", "recompile_reasons") and metrics is None:
        return None
    if (code := _code_being_compiled()) is None or OWN_MARK in code.co_name:
        return None
    frame = Place.of_code(code)
    if artifact == "recompile_reasons":
        reasons = json.loads(payload) if payload.startswith("[") else [payload]
        return Recompile(frame, current_compile_id(), _rejected(reasons))
    if metrics is None:
        # torch's own traceback follows the user's.
        message = re.split(r"\nTraceback \(most recent call last\)|\nNoneType: None", payload)[0]
        stack = _STACK_LINE.findall(message.rpartition("User code traceback:")[2])
        places = [Place.of(function, file, line) for file, line, function in stack]
        causes = causes_in(message) or [(message.partition("Graph Break Reason: ")[2].partition("\n")[0], "")]
        return Break(frame, places, causes, any(sign in message for sign in _SKIP_SIGNS))
    if metrics.get("graph_op_count") and metrics.get("has_guarded_code"):
        return GraphCompiled()
    if "recompile limit exceeded" in (metrics.get("fail_reason") or ""):
        return LimitReached(frame, torch._dynamo.config.recompile_limit)
    return None


def _rejected(reasons: list[str]) -> dict[str, str]:
    parts = (reason.partition(": ") for reason in reasons)
    return dict(sorted((entry, guard.partition("\n")[0]) for entry, _, guard in parts))


def _code_being_compiled() -> Any:
    """The log does not name the function in every record, but it is written from inside the compile."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_compile" and frame.f_globals["__name__"] == "torch._dynamo.convert_frame":
            return frame.f_locals["code"]
        frame = frame.f_back
    return None
