"""The twin of a PEFT wrapper. Its `stream` goes through PEFT's `generate`, where some adapters do their work."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor

from ..compat.adapted import model_inside
from ..generation.streaming import Step
from .decoding_mixin import stream_of
from .twins import named_as

_STOCK = "_capture_wrapper_class"


def add_stream(wrapper: Any) -> None:
    wrapper.__class__ = _twin_of(_stock_class(wrapper))


def remove_stream(wrapper: Any) -> None:
    wrapper.__class__ = _stock_class(wrapper)


def _stock_class(wrapper: Any) -> type:
    return vars(type(wrapper)).get(_STOCK, type(wrapper))


@cache
def _twin_of(stock: type) -> type:
    return named_as(stock, [stock], stream=_stream, __reduce_ex__=_reduce, **{_STOCK: stock})


def _stream(self: Any, inputs: Tensor | None = None, **kwargs: Any) -> Iterator[Step]:
    """The `stream` of the model inside, with its adapters."""
    return stream_of(model_inside(self), self.generate, inputs, kwargs)


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle would look the class up by name and find the stock one."""
    return _new_twin, (_stock_class(self),), self.__getstate__()


def _new_twin(stock: type) -> Any:
    return object.__new__(_twin_of(stock))
