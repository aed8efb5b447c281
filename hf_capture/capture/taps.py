"""The subclasses that submodules are given, so that they report to the collector."""

import threading
from typing import Any

from torch import nn

from ..compat.decorators import forward_owners, needs_rebuilding, rebuild, with_own_code
from .collector import current_collector
from .scope import collecting

_twins: dict[tuple[Any, ...], type[nn.Module]] = {}
_twins_lock = threading.RLock()


class Tapped:
    """Taps `__call__`, not a hook, so that the value is the one that the next module gets, after every user hook."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)  # type: ignore[misc]
        collector = current_collector()
        for point, element, starts_with_input in self._capture_site.taps:  # type: ignore[attr-defined]
            channel = collector.channel(point)
            if channel is not None:
                if starts_with_input and not channel.started:
                    channel.add(args[0] if args else kwargs["hidden_states"])
                channel.add(output[element] if isinstance(output, tuple) else output)
        return output


def needs_rebuilt_forward(stock: type[nn.Module]) -> bool:
    return any(needs_rebuilding(owner.forward) for owner in forward_owners(stock))


def twin_of(stock: type[nn.Module], mixin: type, rebuilt: bool) -> type[nn.Module]:
    """A subclass with the stock class's name and module, by which Transformers and PEFT look things up."""
    recipe = (stock, mixin, rebuilt)
    with _twins_lock:
        if recipe not in _twins:
            members = {"__reduce_ex__": _reduce_twin, "_capture_recipe": recipe}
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
