"""What hf_capture says when it compiles, and when it cannot."""

import logging
import threading

from ..compat.compiler import compile_cache_folder

logger = logging.getLogger("hf_capture")
_compile_notice = threading.Lock()


class FallbackWarning(UserWarning):
    """Work is running without compilation or without CUDA graphs. The results are still right."""


class FallbackError(RuntimeError):
    """Raised in place of a `FallbackWarning` under `CompileConfig(fullgraph=True)`."""


def announce_compiling() -> None:
    """Explain the wait, once in a process."""
    # The lock is never released: only the first caller gets it.
    if _compile_notice.acquire(blocking=False):
        # At WARNING, because logging shows nothing lower until it is configured.
        logger.warning(
            "hf_capture: compiling the decode step, which can take half a minute or more on a first call. "
            "The result is cached for later calls, and in %s for later runs.",
            compile_cache_folder(),
        )
