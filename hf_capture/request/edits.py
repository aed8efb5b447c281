"""`Steer`, `Ablate`, `Patch` and `Apply`: changes to a module's output, for one call."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .select import Select


class Edit:
    """`path` is a module path, in which `*` is one segment. `tokens` and `heads` are as in `Select`."""

    def __init__(self, path: str, heads: Any, tokens: str | slice) -> None:
        if not isinstance(path, str):
            raise TypeError(f"{type(self).__name__} takes a module's path, such as 'model.layers.3', not {path!r}.")
        select = Select(heads=heads, tokens=tokens)
        self.path, self.heads, self.tokens = path, select.heads, select.tokens

    def tensors(self) -> dict[str, Tensor]:
        """Its numbers by name, each with an axis for rows and one for tokens in front."""
        return {}

    def __repr__(self) -> str:
        heads = "" if self.heads is None else f", heads={list(self.heads)}"
        return f"{type(self).__name__}({self.path!r}{heads}, tokens={self.tokens!r})"


class Steer(Edit):
    """Add `strength * vector` to a module's output.

    Args:
        vector: `[width]`, or `[batch, width]` for one in each row. Gradients reach it.
        strength: A number, or one for each row.
    """

    def __init__(
        self,
        path: str,
        vector: Tensor,
        *,
        strength: float | Sequence[float] | Tensor = 1.0,
        tokens: str | slice = "all",
    ) -> None:
        super().__init__(path, None, tokens)
        self.vector, self.strength = _as_tensor("vector", vector), _as_tensor("strength", strength)
        if self.vector.ndim not in (1, 2) and self.vector.shape[1:-1] != (1,):
            raise ValueError(f"vector must be [width] or [batch, width], not {list(self.vector.shape)}.")
        if self.strength.ndim > 1:
            raise ValueError(f"strength must be a number or one for each row, not {list(self.strength.shape)}.")

    def tensors(self) -> dict[str, Tensor]:
        # A number may have been assigned since.
        strength = self.strength if isinstance(self.strength, Tensor) else _as_tensor("strength", self.strength)
        return {"vector": self.vector.reshape(-1, 1, self.vector.shape[-1]), "strength": strength.reshape(-1, 1, 1)}


class Ablate(Edit):
    """Zero a module's output, or some heads of an attention module before its output projection."""

    def __init__(self, path: str, *, heads: Any = None, tokens: str | slice = "all") -> None:
        super().__init__(path, heads, tokens)


class Patch(Edit):
    """Replace a module's output, or some heads of an attention module before its output projection.

    Args:
        values: `[batch, tokens, width]`, as a trace holds a module's output. With `heads`, `[batch, tokens, heads,
            dim]`, as it holds "head_outputs", with either the given heads or all. The tokens are the selected ones, or
            the whole input's. A batch or token axis of 1 is repeated, and leading axes may be left out.
    """

    def __init__(self, path: str, values: Tensor, *, heads: Any = None, tokens: str | slice = "all") -> None:
        super().__init__(path, heads, tokens)
        self.values = _as_tensor("values", values)
        if not 1 <= self.values.ndim <= self._axes():
            axes = "[batch, tokens, width]" if heads is None else "[batch, tokens, heads, dim]"
            raise ValueError(f"values must be {axes}, not {list(self.values.shape)}.")

    def tensors(self) -> dict[str, Tensor]:
        return {"values": self.values[(None,) * (self._axes() - self.values.ndim)]}

    def _axes(self) -> int:
        return 3 if self.heads is None else 4


class Apply(Edit):
    """Replace a value with `fn(value)` at the selected tokens.

    Args:
        fn: Plain Python, which is never compiled. In every pass it gets the whole value, with only the chosen heads,
            and returns that shape. If it has a parameter `layer`, it gets the layer's number.
    """

    def __init__(self, path: str, fn: Callable[..., Tensor], *, heads: Any = None, tokens: str | slice = "all") -> None:
        super().__init__(path, heads, tokens)
        if not callable(fn):
            raise TypeError(f"Apply takes a function of a tensor, such as lambda x: x.clamp(max=5), not {fn!r}.")
        self.fn = fn
        try:
            self.takes_layer = "layer" in inspect.signature(getattr(fn, "forward", fn)).parameters
        except ValueError:
            # torch's own functions have no signature.
            self.takes_layer = False


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        tensor = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} takes a tensor or numbers, not {value!r}.") from None
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty.")
    return tensor
