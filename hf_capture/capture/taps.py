"""The subclasses that submodules are given, so that they report to the collector."""

import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..compat.decorators import forward_owners, needs_rebuilding, rebuild, with_own_code
from ..compat.modules import CHECKPOINT_FUNCTION, refresh_compiled_wrapper, set_class
from .checkpointing import checkpoint_property
from .collector import Channel, current_collector
from .editing import Change
from .scope import collecting
from .sites import Site

_twins: dict[tuple[Any, ...], type[nn.Module]] = {}
_twins_lock = threading.RLock()


PATH = "_capture_path"


class Checkpointing:
    """A base for any module that may checkpoint its work."""


setattr(Checkpointing, CHECKPOINT_FUNCTION, checkpoint_property)


class Root(Checkpointing):
    """Marks a model whose class already wraps `forward` for capture, as the outermost model's does."""


class Tapped(Checkpointing):
    """Taps `__call__`, not a hook, so that the value is the one that the next module gets, after every user hook."""

    _capture_site = Site()
    _capture_path: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)  # type: ignore[misc]
        opened = current_collector().open
        if opened is None:
            return output
        if opened.changes and self._capture_path in opened.changes:
            output = _changed(opened.changes[self._capture_path], output)
        if opened.shared and self._capture_path in opened.shared:
            output = _report_output(opened.shared[self._capture_path], output)
        for point, element, starts_with_input in self._capture_site.taps:
            for channel in opened.receivers(point):
                if starts_with_input and not channel.started:
                    channel.add(args[0] if args else kwargs["hidden_states"])
                channel.add(output[element] if isinstance(output, tuple) else output)
        return output


def _changed(change: Change, output: Any) -> Any:
    if isinstance(output, Tensor):
        return change.apply(output)
    if not isinstance(output, tuple | list | ModelOutput) or not isinstance(output[0], Tensor):
        raise TypeError(f"{change.target.path} gives no tensor to edit. Name one of its parts.")
    if isinstance(output, ModelOutput):
        output[next(iter(output.keys()))] = change.apply(output[0])
        return output
    items = [change.apply(output[0]), *output[1:]]
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)


def _report_output(channel: Channel, output: Any) -> Any:
    """Reports a copy, because models change some outputs in place."""
    value = output[0] if isinstance(output, tuple | list | ModelOutput) else output
    if not isinstance(value, Tensor):
        channel.add(value)
        return output
    copy = value.clone()
    channel.add(copy)
    if not copy.requires_grad or not (output is value or type(output) is tuple):
        return output
    # The model goes on from the copy, so that gradients reach it.
    return copy.clone() if output is value else (copy.clone(), *output[1:])


def tap_calls(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    untapped = [module for module in modules if not isinstance(module, Tapped)]
    for module in untapped:
        set_class(module, twin_of(type(module), Tapped, False))
    for module in model.modules() if untapped else ():
        refresh_compiled_wrapper(module)


def needs_rebuilt_forward(stock: type[nn.Module]) -> bool:
    return any(needs_rebuilding(owner.forward) for owner in forward_owners(stock))


def twin_of(stock: type[nn.Module], mixin: type, rebuilt: bool) -> type[nn.Module]:
    """A subclass with the stock class's name and module, by which Transformers and PEFT look things up."""
    recipe = (stock, mixin, rebuilt)
    with _twins_lock:
        if recipe not in _twins:
            members: dict[str, Any] = {"__reduce_ex__": _reduce_twin, "_capture_recipe": recipe}
            bases = [mixin, stock]
            if mixin is Tapped:
                members["__call__"] = with_own_code(Tapped.__call__)
            if rebuilt:
                members["forward"] = rebuild(stock.forward, collecting)
            if rebuilt or mixin is not Tapped:
                # Each of these lands just above its base in the method order, where `super().forward` finds it.
                _, *shadowed = forward_owners(stock)
                bases += [named_as(base, [base], forward=rebuild(base.forward, collecting)) for base in shadowed]
            _twins[recipe] = named_as(stock, bases, **members)
        return _twins[recipe]


def named_as(stock: type, bases: list[type], **members: Any) -> Any:
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock.__name__, tuple(bases), names | members)


def stock_class(module: nn.Module) -> type[nn.Module]:
    recipe = vars(type(module)).get("_capture_recipe")
    return type(module) if recipe is None else recipe[0]


def _reduce_twin(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle would look the class up by name and find the stock one."""
    return _new_twin, self._capture_recipe, self.__getstate__()


def _new_twin(stock: type[nn.Module], mixin: type, rebuilt: bool) -> nn.Module:
    return object.__new__(twin_of(stock, mixin, rebuilt))
