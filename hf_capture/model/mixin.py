"""`CaptureMixin`: capture and compiled decoding, as a base class."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from ..capture.call import call_with_capture
from ..capture.paths import capture_points
from ..capture.scope import collecting
from ..capture.sites import RootSite
from ..capture.taps import Root, named_as
from ..compat.compiler import inlined_only, recompile_allowance
from ..compat.decorators import rebuild, sealed, with_own_code
from ..compat.modules import STOCK_COMPILED_STATE, named_parameters_of, set_class
from ..generation.decoding import running_decoding
from ..runtime.report import CompileReport
from .decoding_mixin import DecodingMixin, announcing_inputs, calling_past_users_compile, capturing_generate
from .state import STATE, state_of

Method = Callable[..., Any]

WRAPPED_METHODS = ("forward", "generate", "prepare_inputs_for_generation")


class CaptureMixin(DecodingMixin, Root):
    """Put it before a Transformers model class: `class Mine(CaptureMixin, LlamaForCausalLM)`.

    `CaptureModel` does this for you. Use the mixin when you are writing a subclass anyway.
    """

    _capture_site: RootSite
    _capture_parameters: tuple[str, ...]
    _capture_replaced: dict[str, Method]
    _capture_forward: Method
    _capture_inherited_forward: Method

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, PreTrainedModel):
            return
        if cls.__mro__.index(CaptureMixin) > cls.__mro__.index(PreTrainedModel):
            raise TypeError(f"CaptureMixin must come first: class {cls.__name__}(CaptureMixin, YourModel).")
        model_class: Any = cls
        model_class._capture_replaced = {name: vars(cls).get(name) for name in WRAPPED_METHODS}
        inherited = rebuild(super(CaptureMixin, model_class).forward, collecting)  # type: ignore[misc]
        model_class._capture_inherited_forward = inherited
        # Transformers and Trainer read these methods' signatures, so each class gets wrappers that show its own.
        if "forward" in vars(cls) or model_class.forward is CaptureMixin.forward:
            own = rebuild(model_class.forward, collecting) if "forward" in vars(cls) else inherited
            model_class._capture_forward = own
            model_class._capture_parameters = tuple(named_parameters_of(own)[1:])
            model_class.forward = _capturing_forward(own)
        if issubclass(cls, GenerationMixin):
            model_class.__call__ = calling_past_users_compile(model_class.__call__)
            model_class.generate = capturing_generate(model_class.generate)
            model_class.prepare_inputs_for_generation = announcing_inputs(model_class.prepare_inputs_for_generation)
        model_class.__init__ = _installing_init(model_class.__init__)

    @classmethod
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """Transformers converts old checkpoint keys for its own classes alone, so load under the stock class's name."""
        stock = next(base for base in cls.__mro__ if base.__module__.startswith("transformers."))
        # Transformers guards a custom `_init_weights` from overwriting loaded weights, but not a stock one.
        if stock is cls or cls._init_weights is not stock._init_weights:
            return super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        loaded = named_as(stock, [cls]).from_pretrained(*args, **kwargs)
        set_class(loaded[0] if kwargs.get("output_loading_info") else loaded, cls)
        return loaded

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Reached through `super().forward` from a subclass's own `forward`."""
        return self._capture_inherited_forward(*args, **kwargs)

    def capture_points(self) -> list[str]:
        """Every name that `capture=` takes: the named points, then the patterns, then each module's path."""
        state_of(self).keep_installed(self)
        return capture_points(self)

    def compile_report(self) -> CompileReport:
        """What the compiler has done for this model's `generate` calls so far.

        For your own uses of `torch.compile`, use `hf_capture.watch_compile`.
        """
        return state_of(self).decoder.journal.snapshot()

    def __getstate__(self) -> dict[str, Any]:
        dropped = (STATE, *STOCK_COMPILED_STATE)
        return {name: value for name, value in super().__getstate__().items() if name not in dropped}  # type: ignore[attr-defined]


def _installing_init(init: Method) -> Method:
    @wraps(init)
    def init_and_install(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        state_of(self).keep_installed(self)

    return init_and_install


@inlined_only
def _prepared(model: Any, *, is_step: bool) -> AbstractContextManager[Any]:
    """A step of `generate` skips the look at every module, which its first pass has taken."""
    state = state_of(model)
    if not is_step:
        state.keep_installed(model)
    return recompile_allowance(state.compiled_modules)


def _capturing_forward(inner: Method) -> Method:
    @wraps(inner)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass's `forward` is calling this one, and has already opened the call.
        if type(self)._capture_forward is not inner:
            return inner(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return call_with_capture(self, inner, args, kwargs)
        decoding = running_decoding(self)
        with _prepared(self, is_step=decoding is not None and decoding.length is not None):
            if decoding is not None and decoding.expects_pass() and not args:
                return decoding.forward(kwargs)
            return call_with_capture(self, inner, args, kwargs)

    return sealed(with_own_code(forward))
