"""Adding capture to the submodules of one model, and taking it off. Only those instances change."""

from weakref import ref

from torch import nn

from ..compat import modules
from ..compat.decorators import has_stock_capture, uses_hub_kernels
from . import attention
from .registry import registry_revision
from .sites import Site, find_sites
from .taps import Tapped, needs_rebuilt_forward, stock_class, twin_of


def install(model: nn.Module) -> None:
    """Safe to repeat, also while other threads run the model."""
    sites = find_sites(model, stock_class)
    for module in sites:
        if module is model or has_stock_capture(stock_class(module)):
            _require_class_forward(module)
    for module, site in sites.items():
        modules.remove_stock_capture(module)
        if module is model or isinstance(module, Root):
            vars(module)["_capture_site"] = site
        else:
            _install_site(module, site)
    for module in sites:
        modules.refresh_compiled_wrapper(module)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        modules.set_class(module, stock_class(module))
        vars(module).pop("_capture_site", None)
        if isinstance(config := vars(module).get("config"), modules.RenamedSdpa):
            vars(module)["config"] = config.viewed
    for module in model.modules():
        modules.refresh_compiled_wrapper(module)


def installed_for(model: nn.Module) -> object:
    """Changes when `install` has to run again: a layer was added, removed or replaced, or a point registered."""
    return registry_revision(), tuple((ref(module), type(module)) for module in model.modules())


class Root:
    """Marks a model whose class already wraps `forward` for capture, as the outermost model's does."""


def _install_site(module: nn.Module, site: Site) -> None:
    stock = stock_class(module)
    rebuilt = needs_rebuilt_forward(stock) and not uses_hub_kernels(module)
    if site != Site() or rebuilt or stock is not type(module):
        vars(module)["_capture_site"] = site
    if site.taps or rebuilt:
        modules.set_class(module, twin_of(stock, Tapped, rebuilt))
    config = vars(module).get("config")
    if site.weight_points and config is not None and not isinstance(config, modules.RenamedSdpa):
        vars(module)["config"] = modules.RenamedSdpa(config, attention.NAME)


def _require_class_forward(module: nn.Module) -> None:
    if "_capture_site" not in vars(module) and modules.has_replaced_forward(module):
        raise ValueError(
            f"This {type(module).__name__} has had its `forward` replaced, which would bypass capture. "
            "Call CaptureModel.wrap(model) first, and compile or prepare the model afterwards."
        )
