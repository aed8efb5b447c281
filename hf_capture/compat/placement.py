"""Accelerate's hooks, with which a `device_map` moves inputs and offloaded weights. Dynamo may not trace them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .modules import has_device_hook, has_replaced_forward

_HOOKED = ("forward", "_old_forward", "_hf_hook")


def stays_in_place(module: nn.Module) -> bool:
    """Whether the module has no hook, or one that only moves its inputs to where its weights are."""
    if not has_device_hook(module):
        return True
    hook: Any = module._hf_hook
    return type(hook).__name__ == "AlignDevicesHook" and not (hook.offload or has_replaced_forward(module))


def call_on_its_device(block: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives `run` the block without its hooks, and the arguments on its device."""
    if not has_device_hook(block) or len({weight.device for weight in block.parameters()}) > 1:
        return run(block, args, kwargs)
    args, kwargs = block._hf_hook.pre_forward(block, *args, **kwargs)
    bare = {module: _bare(module) for module in block.modules()}
    for module, like in bare.items():
        like._modules = {name: child if child is None else bare[child] for name, child in module._modules.items()}
    output = run(bare[block], args, kwargs)
    # A module may set its own attributes as it runs.
    for module, like in bare.items():
        vars(module).update(vars(like), _modules=module._modules)
    return block._hf_hook.post_forward(block, output)


def _bare(module: nn.Module) -> nn.Module:
    like = object.__new__(type(module))
    vars(like).update({name: value for name, value in vars(module).items() if name not in _HOOKED})
    return like
