"""`watch_compile`, and the log that feeds a model's own report."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..compat.compile_events import Event, GraphCompiled, Place, listening
from .findings import calling_line, findings_in
from .notices import FallbackError, FallbackWarning
from .report import CompileReport, Finding, Kind, add_finding, count_graph

_watching: list[CompileReport] = []


@contextmanager
def watch_compile() -> Iterator[CompileReport]:
    """Report what `torch.compile` does inside the block, in any thread. Nothing is reset, so code that is already
    compiled adds nothing.

    >>> import torch
    >>> with watch_compile() as report:
    ...     _ = torch.compile(lambda x: x.sin() + 1, backend="eager")(torch.ones(2))
    >>> print(report)
    1 graph, 0 graph breaks, 0 skipped frames, 0 recompiles, 0 fallbacks
    """
    report = CompileReport()

    def note(event: Event) -> None:
        if isinstance(event, GraphCompiled):
            count_graph(report)
        else:
            for kind, finding in findings_in(event):
                add_finding(report, kind, finding)

    _watching.append(report)
    try:
        with listening(note):
            yield report
    finally:
        _watching.remove(report)


class CompileLog:
    """What happened to one owner's compiled work. Its entries also reach every open `watch_compile`.

    It does not listen to torch's log, which would slow every compile: the owner's backend reports to it.
    """

    def __init__(self) -> None:
        self._report = CompileReport()
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def snapshot(self) -> CompileReport:
        return copy.deepcopy(self._report)

    def count_graph(self) -> None:
        for report in (self._report, *_watching):
            count_graph(report)

    def add(self, kind: Kind, finding: Finding) -> None:
        for report in (self._report, *_watching):
            add_finding(report, kind, finding)

    def fall_back(self, outcome: str, reason: str, *, strict: bool = False, place: Place | None = None) -> None:
        """Warn once for each reason, or raise if `strict`."""
        self.add("fallbacks", Finding(*(place or calling_line()), f"{outcome}, because {reason}"))
        if strict:
            raise FallbackError(f"fullgraph=True does not allow {outcome}, which is needed because {reason}")
        message = f"hf_capture is {outcome}, because {reason}"
        with self._lock:
            is_new = message not in self._warned
            self._warned.add(message)
        if is_new:
            caller = calling_line()
            warnings.warn_explicit(message, FallbackWarning, caller.file, caller.line)
