"""Look inside a Transformers model at compiled speed.

The names in `__all__` are the public interface, and every subpackage is private. They load on first use, so
`import hf_capture` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capture.registry import register_points
    from .model.loading import CaptureModel
    from .model.mixin import CaptureMixin
    from .runtime.graphs import graphed
    from .runtime.notices import FallbackError, FallbackWarning

__version__ = "0.1.0"
__all__ = ["CaptureMixin", "CaptureModel", "FallbackError", "FallbackWarning", "graphed", "register_points"]

_MODULE_OF = {
    "CaptureMixin": ".model.mixin",
    "CaptureModel": ".model.loading",
    "FallbackError": ".runtime.notices",
    "FallbackWarning": ".runtime.notices",
    "graphed": ".runtime.graphs",
    "register_points": ".capture.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .compat.startup import import_compiler

    import_compiler()
    return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
