"""`Steer`, `Ablate`, `Patch` and `Apply`: changes to a value inside the model, for one call."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..points.point import HEAD_POINTS, SCORES, WEIGHTS
from ..trace.indices import Indices, as_indices, read_indices
from ..trace.tokens import Tokens, read_tokens


class Edit:
    """What every edit takes.

    Args:
        path: A point, such as "resid_post", or a module's path, in which `*` is one segment.
        layers: As in `Select`. By default, every layer that has the point.
        heads: Some heads, or each row's own as integers `[batch, n]` or a boolean mask. With a path, the module is
            attention, and the edit comes before its output projection.
        tokens: As in `Select`.
    """

    heads: Indices | None
    tokens: Tokens
    # A pickle of an earlier release lacks these.
    layers: tuple[int, ...] | None = None
    features: Indices | None = None
    keys: Tokens | None = None
    direction: Tensor | None = None

    def __init__(self, path: str, layers: Any, heads: Any, tokens: Any) -> None:
        if not isinstance(path, str):
            raise TypeError(
                f"{type(self).__name__} takes a point or a module's path, such as 'model.layers.3', not {path!r}."
            )
        self.path, self.layers, self.heads, self.tokens = path, layers, heads, tokens

    def __setattr__(self, name: str, value: Any) -> None:
        """A sweep may assign these between calls."""
        if name == "tokens" or (name == "keys" and value is not None):
            value = read_tokens(value, name)
        elif name in ("heads", "features"):
            value = read_indices(value, name)
        elif name == "layers" and value is not None:
            value = as_indices(value, name, "an index or a list of indices")
        object.__setattr__(self, name, value)

    def tensors(self, has_heads: bool = False) -> dict[str, Tensor]:
        """Its numbers by name, as `[rows, tokens, width]`, with an axis for heads before the last if there are any."""
        return {}

    def at_layer(self, layer: int | None) -> "Edit":
        return self

    def __repr__(self) -> str:
        named = {name: getattr(self, name) for name in ("layers", "heads", "features", "keys", "tokens")}
        shown = {name: list(one) if isinstance(one, tuple) else one for name, one in named.items() if one is not None}
        parts = [repr(self.path), *["direction=..."] * (self.direction is not None)]
        return f"{type(self).__name__}({', '.join(parts + [f'{name}={one!r}' for name, one in shown.items()])})"


class Steer(Edit):
    """Add `strength * vector`.

    Args:
        vector: `[width]`, or `[batch, width]` for one in each row. Where there are heads, each gets it, unless it is
            `[batch or 1, heads, dim]`. Gradients reach it.
        strength: A number, or one for each row.
    """

    def __init__(
        self,
        path: str,
        vector: Tensor,
        *,
        strength: float | Sequence[float] | Tensor = 1.0,
        layers: Any = None,
        heads: Any = None,
        tokens: Any = "all",
    ) -> None:
        super().__init__(path, layers, heads, tokens)
        self.vector, self.strength = _as_tensor("vector", vector), _as_tensor("strength", strength)
        is_by_head = self.vector.ndim == 3 and _may_have_heads(self)
        if self.vector.ndim not in (1, 2) and self.vector.shape[1:-1] != (1,) and not is_by_head:
            raise ValueError(f"vector must be [width] or [batch, width], not {list(self.vector.shape)}.")
        if self.strength.ndim > 1:
            raise ValueError(f"strength must be a number or one for each row, not {list(self.strength.shape)}.")

    def tensors(self, has_heads: bool = False) -> dict[str, Tensor]:
        # A number may have been assigned since.
        strength = self.strength if isinstance(self.strength, Tensor) else _as_tensor("strength", self.strength)
        heads = [self.vector.shape[1] if self.vector.ndim == 3 else 1] if has_heads else []
        vector = self.vector.reshape(-1, 1, *heads, self.vector.shape[-1])
        return {"vector": vector, "strength": strength.reshape(-1, *[1] * (vector.ndim - 1))}


class Ablate(Edit):
    """Zero a value, or with one of these arguments, a part of it.

    Args:
        direction: `[width]` to project out, `[n, width]` for the span of several, or `[batch, n, width]` for each row's
            own. Their lengths do not matter.
        features: Neurons or other entries of the last axis, written like `heads`.
        keys: For "attentions" or "attn_scores": the keys to knock out before the softmax, written like `tokens`.
    """

    def __init__(
        self,
        path: str,
        *,
        direction: Any = None,
        features: Any = None,
        keys: Any = None,
        layers: Any = None,
        heads: Any = None,
        tokens: Any = "all",
    ) -> None:
        super().__init__(path, layers, heads, tokens)
        if sum(one is not None for one in (direction, features, keys)) > 1:
            raise ValueError("Ablate takes one of direction, features and keys. Use a second Ablate for the other.")
        if keys is not None and path not in (SCORES, WEIGHTS):
            raise ValueError(f"keys are knocked out of 'attentions', not of {path!r}. Choose its layers with layers=.")
        self.features, self.keys = features, keys
        if direction is not None:
            is_listed = isinstance(direction, list | tuple) and direction and isinstance(direction[0], Tensor)
            self.direction = _as_tensor("direction", torch.stack(direction) if is_listed else direction)
            if not 1 <= self.direction.ndim <= 3:
                raise ValueError(f"direction must be [width] or [n, width], not {list(self.direction.shape)}.")
            can_read = not (torch.compiler.is_dynamo_compiling() or self.direction.is_meta)
            if can_read and not (self.direction.any() and self.direction.isfinite().all()):
                raise ValueError("direction is zero, or holds NaN or infinity, so there is nothing to project out.")

    def tensors(self, has_heads: bool = False) -> dict[str, Tensor]:
        """The directions stand in place of the tokens."""
        return {} if self.direction is None else {"direction": self.direction[(None,) * (3 - self.direction.ndim)]}


class Patch(Edit):
    """Replace a value.

    Args:
        values: In the shape that a trace holds them in, with either the given heads or all. The tokens are the
            selected ones, or the whole input's. An axis of 1 is repeated for rows, tokens and heads, and leading axes
            may be left out. For several layers, it may be a dict from layer to tensor, as a trace holds a point.
        features: Only these entries of the last axis. `values` holds those, or all, or one number for all.
    """

    def __init__(
        self,
        path: str,
        values: Any,
        *,
        features: Any = None,
        layers: Any = None,
        heads: Any = None,
        tokens: Any = "all",
    ) -> None:
        is_by_layer = isinstance(values, Mapping)
        super().__init__(path, list(values) if is_by_layer and layers is None else layers, heads, tokens)
        self.features = features
        self.values: Any = {key: self._checked(values[key]) for key in values} if is_by_layer else self._checked(values)

    def tensors(self, has_heads: bool = False) -> dict[str, Tensor]:
        values = self.values[(None,) * (3 + has_heads - self.values.ndim)]
        return {"values": values.transpose(1, 2) if has_heads and self.path in (SCORES, WEIGHTS) else values}

    def at_layer(self, layer: int | None) -> "Patch":
        if isinstance(self.values, Tensor):
            return self
        if layer not in self.values:
            raise ValueError(f"{self} has values for layers {list(self.values)}, and none for layer {layer}.")
        single = copy.copy(self)
        single.values = self.values[layer]
        return single

    def _checked(self, given: Any) -> Tensor:
        values = _as_tensor("values", given)
        if not (self.features is None) <= values.ndim <= 3 + _may_have_heads(self):
            axes = "[batch, tokens, heads, dim]" if _may_have_heads(self) else "[batch, tokens, width]"
            raise ValueError(f"values must be {axes}, not {list(values.shape)}.")
        return values


class Apply(Edit):
    """Replace a value with `fn(value)` at the selected tokens.

    Args:
        fn: Plain Python, which is never compiled. In every pass it gets the whole value, with only the chosen heads,
            and returns that shape. If it has a parameter `layer`, it gets the layer's number.
    """

    def __init__(
        self, path: str, fn: Callable[..., Tensor], *, layers: Any = None, heads: Any = None, tokens: Any = "all"
    ) -> None:
        super().__init__(path, layers, heads, tokens)
        if not callable(fn):
            raise TypeError(f"Apply takes a function of a tensor, such as lambda x: x.clamp(max=5), not {fn!r}.")
        self.fn = fn
        try:
            self.takes_layer = "layer" in inspect.signature(getattr(fn, "forward", fn)).parameters
        except ValueError:
            # torch's own functions have no signature.
            self.takes_layer = False


def _may_have_heads(edit: Edit) -> bool:
    return edit.heads is not None or edit.path in HEAD_POINTS


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        tensor = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} takes a tensor or numbers, not {value!r}.") from None
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty.")
    return tensor
