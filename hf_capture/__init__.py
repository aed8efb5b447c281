"""Look inside a Transformers model at compiled speed.

The names in `__all__` are the public interface, and every subpackage is private. They load on first use, so
`import hf_capture` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capture.edits import Ablate, Patch, Steer
    from .capture.registry import register_points
    from .capture.select import Select
    from .generation.streaming import Step
    from .harvesting.harvest import harvest
    from .harvesting.reading import Harvest, open_harvest
    from .model.loading import CaptureModel
    from .model.mixin import CaptureMixin
    from .runtime.graphs import graphed
    from .runtime.notices import FallbackError, FallbackWarning
    from .runtime.report import CompileReport
    from .runtime.scalars import dynamic_scalars
    from .runtime.watching import watch_compile
    from .trace.trace import Trace

__version__ = "0.1.0"
__all__ = [
    "Ablate",
    "CaptureMixin",
    "CaptureModel",
    "CompileReport",
    "FallbackError",
    "FallbackWarning",
    "Harvest",
    "Patch",
    "Select",
    "Steer",
    "Step",
    "Trace",
    "dynamic_scalars",
    "graphed",
    "harvest",
    "open_harvest",
    "register_points",
    "watch_compile",
]

_MODULE_OF = {
    "Ablate": ".capture.edits",
    "CaptureMixin": ".model.mixin",
    "CaptureModel": ".model.loading",
    "CompileReport": ".runtime.report",
    "FallbackError": ".runtime.notices",
    "FallbackWarning": ".runtime.notices",
    "Harvest": ".harvesting.reading",
    "Patch": ".capture.edits",
    "Select": ".capture.select",
    "Steer": ".capture.edits",
    "Step": ".generation.streaming",
    "Trace": ".trace.trace",
    "dynamic_scalars": ".runtime.scalars",
    "graphed": ".runtime.graphs",
    "harvest": ".harvesting.harvest",
    "open_harvest": ".harvesting.reading",
    "register_points": ".capture.registry",
    "watch_compile": ".runtime.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .compat.startup import prepare

    prepare()
    return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
