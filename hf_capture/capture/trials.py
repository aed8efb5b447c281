"""Proving what a module's output is, by short passes of the model, where one value's shape cannot tell.

The passes skip the caller's hooks, and draw from a copy of the random state. Their findings are kept in the table.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch, modules
from ..compat.compiler import at_trace_time_on_model
from ..compat.outputs import leaves_of
from ..points.model import Model
from ..points.paths import module_at, modules_by_path, pattern_of
from .collector import Collector, Shared
from .context import this_thread

# The batch, and the tokens of the decoder and of the encoder. No number occurs twice.
_SIZES = ((2, 3, 7), (1, 5, 4))


@at_trace_time_on_model
def follows_tokens(model: Model, path: str) -> bool | None:
    """Whether the second axis of the module's output is the tokens. None if the model does not run on ids alone."""
    found, point = model._capture_table.proved, model._capture_table.points[path]
    if ("follows tokens", path) not in found:
        siblings = [other for other in model._capture_table.points if pattern_of(other) == pattern_of(path)]
        trials = [_Trial(model, siblings) for _ in _SIZES]
        has_run = all(trial.run(*sizes) is not None for trial, sizes in zip(trials, _SIZES, strict=True))
        for sibling in siblings:
            shapes = [trial.shapes.get(sibling) for trial in trials]
            tokens = [(sizes[2 if point.side == "encoder" else 1],) for sizes in _SIZES]
            is_known = has_run and None not in shapes
            found["follows tokens", sibling] = [(one or ())[1:2] for one in shapes] == tokens if is_known else None
    return found["follows tokens", path]


@at_trace_time_on_model
def is_discarded(model: Model, path: str) -> bool:
    """Whether the model's result stays the same when the first of the module's outputs is scrambled."""
    found = model._capture_table.proved
    if ("is discarded", path) not in found:
        trials = [_Trial(model, [path], scrambles=scrambles) for scrambles in (False, True)]
        plain, scrambled = (trial.run(*_SIZES[0]) for trial in trials)
        is_known = plain is not None and scrambled is not None and path in trials[1].shapes
        found["is discarded", path] = is_known and all(map(torch.equal, plain or (), scrambled or ()))
    return bool(found["is discarded", path])


class _Trial:
    def __init__(self, model: Model, paths: list[str], *, scrambles: bool = False) -> None:
        self._model, self._paths, self._scrambles = model, {module_at(model, path): path for path in paths}, scrambles
        self.shapes: dict[str, tuple[int, ...]] = {}

    def run(self, batch: int, tokens: int, encoder_tokens: int) -> list[Tensor] | None:
        model, context = self._model, this_thread()
        lengths = {"input_ids": tokens}
        if "decoder_input_ids" in model._capture_parameters:
            lengths = {"input_ids": encoder_tokens, "decoder_input_ids": tokens}
        hooked = [path for path, module in modules_by_path(model).items() if modules.has_user_hooks(module)]
        untap = model._capture_tap((*self._paths.values(), *hooked))
        outer, context.collector = context.collector, Collector({}, {}, Shared({}, {}, None, self))
        try:
            devices = [] if model.device.type != "cuda" else [model.device]
            with dispatch.listening(None), torch.no_grad(), torch.random.fork_rng(devices):
                ids = {name: 3 + torch.arange(batch * count).view(batch, count) % 5 for name, count in lengths.items()}
                outputs = type(model)._capture_forward(model, **{name: ids[name].to(model.device) for name in ids})
            return leaves_of(outputs)[0]
        except Exception:
            return None
        finally:
            context.collector = outer
            untap()

    def surrounds(self, model: nn.Module) -> bool:
        return model is not self._model

    def call(self, module: nn.Module, stock_call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        output = (module.forward if modules.has_user_hooks(module) else stock_call)(*args, **kwargs)
        if module in self._paths and (tensors := leaves_of(output)[0]):
            self.shapes[self._paths[module]] = tuple(tensors[0].shape)
            if self._scrambles:
                items = [
                    tensors[0].flip(-1) * 3 + 1 if tensors[0].is_floating_point() else tensors[0].flip(0),
                    *output[1:],
                ]
                return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
        return output
