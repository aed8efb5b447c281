"""How the passes of `generate` call a model's blocks: watched in the prompt, and compiled in a step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..cache.adapters import Sliding
from ..cache.lease import Lease
from ..cache.one_layer import NONE, WHOLE, one_layer, watching_layers
from ..capture.collector import Collector
from ..capture.context import this_thread
from ..capture.editing import expect_to_fire, require_fired
from ..capture.offers import Offers
from ..compat import modules
from ..compat.compiler import let_vary
from ..compat.dispatch import unseen_by_dynamo
from ..compiler.blocks import CompiledBlocks, StepCompiles, Variant
from ..compiler.function import CannotCompile
from ..points.blocks import Block
from ..points.model import Model
from ..points.paths import module_at
from ..replay.nested import is_constant
from ..replay.tape import between_stretches, never_replay

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
MASK_NAMES = ("attention_mask", "causal_mask", "mask")


class Habits(NamedTuple):
    """What a block did while the prompt was read."""

    cache_layer: int
    # Whether it takes one tensor by position and returns one, so that its hooks see no mask, cache or weights.
    is_plain: bool
    # Whether it calls a module that is named or hooked, and that belongs to another part of the model.
    borrows: bool = False


class _Caller:
    def __init__(self, model: Model) -> None:
        self._model = model

    def surrounds(self, model: nn.Module) -> bool:
        return model is not self._model and model in self._model.modules()


class PromptWatcher(_Caller):
    def __init__(self, model: Model, habits: dict[nn.Module, Habits], cache: Any, hooked: tuple[str, ...]) -> None:
        super().__init__(model)
        self._paths, self._hooked = {module_at(model, path): path for path in model._capture_table.blocks}, hooked
        self._habits, self._cache = habits, cache
        self._called: list[Any] = []

    def call(self, module: Any, stock_call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if not module._capture_site.is_block:
            self._called.append(module)
            return stock_call(*args, **kwargs)
        self._called = []
        with watching_layers(self._cache) as used:
            output = stock_call(*args, **kwargs)
        used |= {self._habits[module].cache_layer} if module in self._habits else set()
        used.discard(NONE)
        layer = NONE if not used else used.pop() if len(used) == 1 else WHOLE
        shared, inside = this_thread().collector.shared, f"{self._paths.get(module)}."
        named = {key.partition(":")[0] for key in (*shared.channels, *shared.changes)}
        paths = [one._capture_path or inside for one in self._called]
        borrows = any(
            not path.startswith(inside) and (path in named or (modules.has_user_hooks(one) and path in self._hooked))
            for one, path in zip(self._called, paths, strict=True)
        )
        self._habits[module] = Habits(layer, len(args) <= 1 and isinstance(output, Tensor), borrows)
        return output


class Step(NamedTuple):
    """What the blocks of one step have in common."""

    model: Model
    blocks: dict[nn.Module, Block]
    habits: dict[nn.Module, Habits]
    # Those with a hook inside, or with a `__call__` of their own.
    uncompiled: set[nn.Module]
    compiled: CompiledBlocks
    compiles: StepCompiles
    on_failure: Callable[[CannotCompile], None]
    shape: tuple[int, int]
    # The sizes that differ between calls: of the keys, and of an encoder's output.
    lengths: tuple[int, ...]
    cache: Any
    lease: Lease | None
    avoids_grouped_products: bool


class StepCaller(_Caller):
    def __init__(self, step: Step) -> None:
        super().__init__(step.model)
        self._step = step
        self._windowed: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def call(self, module: Any, stock_call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if module not in self._step.blocks:
            has_hooks = modules.has_user_hooks(module) and modules.call_is_forward(module)
            if not has_hooks and modules.has_user_hooks(module):
                never_replay(f"a {type(module).__name__} has a hook, and a way of its own to call it.")
            return (
                self._call_with_hooks(module, module.forward, args, kwargs)
                if has_hooks
                else stock_call(*args, **kwargs)
            )
        if module in self._step.uncompiled:
            return self._call_block(module, stock_call, *args, **kwargs)
        return self._call_with_hooks(module, partial(self._call_block, module, None), args, kwargs)

    def _call_with_hooks(self, module: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """As `nn.Module.__call__`, with the hooks between two stretches of a replay."""
        if not modules.has_user_hooks(module):
            return forward(*args, **kwargs)
        # A step whose hooks take keywords is never recorded.
        if modules.has_hooks_with_keywords(module):
            args, kwargs = modules.after_pre_hooks(module, args, kwargs)
            return modules.after_hooks(module, args, kwargs, forward(*args, **kwargs))
        if module._forward_pre_hooks:
            args = between_stretches(lambda *given: modules.after_pre_hooks(module, given, {})[0], *args)
        output = forward(*args, **kwargs)
        if not module._forward_hooks:
            return output
        return between_stretches(lambda given, made: modules.after_hooks(module, given, {}, made), args, output)

    def _call_block(self, module: nn.Module, stock_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compiled, unless there is a `stock_call`. What the block offers goes to the pass's collector."""
        step, collector = self._step, this_thread().collector
        block, layer = step.blocks[module], step.habits[module].cache_layer
        kwargs = {name: value for name, value in kwargs.items() if name not in block.idle_keywords}
        args, kwargs = self._within_window(block, layer, args, kwargs)
        if step.habits[module].borrows:
            reason = f"{block.path} calls a module of another part of the model, which is named or has a hook."
            step.on_failure(CannotCompile(reason))
            never_replay(reason)
            return (stock_call or module.forward)(*args, **kwargs)
        call = _BlockCall(step, module, block, layer, collector)
        if stock_call is None:
            try:
                output, offered = call.compiled(args, kwargs)
            except CannotCompile as failure:
                step.on_failure(failure)
                stock_call = module.forward
        if stock_call is not None:
            output, offered = call.uncompiled(stock_call, args, kwargs)
        for key, value in offered:
            collector.record(block.path + key if key.startswith(".") else key, value)
        return output

    def _within_window(self, block: Block, layer: int, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        lease = self._step.lease
        adapter = None if lease is None or layer < 0 else lease.adapters[layer]
        if lease is None or not isinstance(adapter, Sliding) or lease.capacity <= adapter.window:
            return args, kwargs
        name = next(name for name in MASK_NAMES if name in block.parameters)
        index = block.parameters.index(name)
        mask = args[index] if index < len(args) else kwargs[name]
        if (id(mask), adapter.window) not in self._windowed:
            self._windowed[id(mask), adapter.window] = mask, adapter.within_window(mask, lease.position)
        mask = self._windowed[id(mask), adapter.window][1]
        return (
            ((*args[:index], mask, *args[index + 1 :]), kwargs) if index < len(args) else (args, {**kwargs, name: mask})
        )


class _BlockCall:
    """Each way of running gives the block's output, and the list of what it offers."""

    def __init__(self, step: Step, module: nn.Module, block: Block, layer: int, collector: Collector) -> None:
        self._step, self._module, self._block, self._layer = step, module, block, layer
        self._shared = shared = collector.shared
        inside = f"{block.path}."
        asked = [key.removeprefix(block.path) for key in shared.channels if key.startswith(inside)]
        self._captured = tuple(sorted(key for key in asked if not module_at(module, key[1:])._capture_site.is_offered))
        self._edited = tuple(sorted(key.removeprefix(block.path) for key in shared.changes if key.startswith(inside)))
        # For several tokens, the weights are not next to nothing.
        self._with_weights = step.shape[1] == 1 or bool(collector.wanting(block.weight_points))
        self._autocast = _current_autocast(step.model.device.type)

    def compiled(self, args: Args, kwargs: Kwargs) -> tuple[Any, list[tuple[str, Any]]]:
        step = self._step
        batch, tokens = step.shape
        varies = step.compiles.options.dynamic is not False or step.lease is None
        variant: Variant = (
            ("the batch size", "above 1" if varies and batch > 1 else batch),
            ("the number of tokens in a step", "above 1" if tokens > 1 else 1),
            ("the cache length", "growing" if step.lease is None else "any" if varies else step.lengths),
            ("what is captured", " + ".join(key[1:] for key in self._captured) or "nothing"),
            ("what is edited", " + ".join(key[1:] for key in self._edited) or "nothing"),
        )

        def run(*args: Any, **kwargs: Any) -> Any:
            with unseen_by_dynamo():
                for value in (*args, *kwargs.values()) if varies else ():
                    self._let_vary(value)
            return step.compiled.call(step.compiles, self._module, variant, args, kwargs)

        if (self._edited or self._autocast) and not step.compiles.options.shows_its_kernels:
            # Such a graph cannot run without what is around it here.
            return self.uncompiled(run, args, kwargs)
        return self._offering(run, step.cache, args, kwargs)

    def uncompiled(self, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Any, list[tuple[str, Any]]]:
        step = self._step
        if not all(value is step.cache or _is_plain(value) for value in (*args, *kwargs.values())):
            never_replay(f"{self._block.path} runs uncompiled, and takes an object that a replay cannot refresh.")
            return between_stretches(partial(self._offering, run, step.cache, args, kwargs))

        def each_step(args: Args, kwargs: Kwargs) -> Any:
            changes = {key: self._shared.changes[key] for key in (self._block.path + key for key in self._edited)}
            untap = self._shared.tap() if self._shared.tap else lambda: None
            try:
                cache = step.lease.cache_for_step() if step.lease else step.cache
                expect_to_fire(changes)
                result = self._offering(run, cache, args, kwargs)
                require_fired(changes)
                return result
            finally:
                untap()

        return between_stretches(each_step, args, kwargs)

    def _offering(self, run: Callable[..., Any], cache: Any, args: Args, kwargs: Kwargs) -> Any:
        whole, view = self._step.cache, None if cache is None else one_layer(cache, self._layer)
        if whole is not None:
            args = tuple(view if value is whole else value for value in args)
            kwargs = {name: view if value is whole else value for name, value in kwargs.items()}
        avoids = self._step.avoids_grouped_products
        offers = Offers(self._captured, self._edited, self._edit, self._shared.slot, self._with_weights, avoids)
        context = this_thread()
        outer, context.collector = context.collector, offers
        try:
            output = run(*args, **kwargs)
        finally:
            context.collector = outer
        if type(output) is tuple and view is not None:
            output = tuple(whole if value is view else value for value in output)
        return output, offers.offered

    def _edit(self, key: str, value: Tensor) -> Tensor:
        change = self._shared.changes[self._block.path + key]
        if self._autocast is None:
            return change.apply(value)
        # A compiled graph turns it off.
        with torch.autocast(value.device.type, self._autocast):
            return change.apply(value)

    def _let_vary(self, value: Any) -> None:
        """Dynamo would find these out by itself, at the price of a compile for each. A wrong guess costs nothing."""
        if isinstance(value, tuple):
            for item in value:
                self._let_vary(item)
        elif isinstance(value, Tensor) and value.ndim > 1:
            batch, tokens = self._step.shape
            is_rows = [size > 1 and size in (batch, tokens, *self._step.lengths) for size in value.shape]
            # The last axis of a float with three is its width.
            is_rows[-1] &= value.ndim != 3 or not value.is_floating_point()
            let_vary(value, *[dim for dim, varies in enumerate(is_rows) if varies])


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, Tensor) or is_constant(value)


def _current_autocast(kind: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None
