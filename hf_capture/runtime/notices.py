"""What hf_capture says when it compiles, and when it cannot."""

import logging
import threading
import warnings

from ..compat.compiler import compile_cache_folder

logger = logging.getLogger("hf_capture")
_compile_notice = threading.Lock()


class FallbackWarning(UserWarning):
    """Work is running without compilation or without CUDA graphs. The results are still right."""


class FallbackError(RuntimeError):
    """Raised in place of a `FallbackWarning` under `CompileConfig(fullgraph=True)`."""


class Fallbacks:
    """Reports each fallback of one owner once."""

    def __init__(self) -> None:
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def report(self, outcome: str, reason: str, *, strict: bool = False) -> None:
        if strict:
            raise FallbackError(f"fullgraph=True does not allow {outcome}, which is needed because {reason}")
        message = f"hf_capture is {outcome}, because {reason}"
        with self._lock:
            is_new = message not in self._reported
            self._reported.add(message)
        if is_new:
            warnings.warn(message, FallbackWarning, stacklevel=2)


def announce_compiling() -> None:
    """Explain the wait, once in a process."""
    # The lock is never released: only the first caller gets it.
    if _compile_notice.acquire(blocking=False):
        # At WARNING, because logging shows nothing lower until it is configured.
        logger.warning(
            "hf_capture: compiling the decode step, which can take a minute or two on a first call. "
            "The result is cached for later calls, and in %s for later runs.",
            compile_cache_folder(),
        )
