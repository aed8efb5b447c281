"""Comparing two outputs of `forward` or `generate` at real tokens. Values at padding are unspecified."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..compat.caches import contents_of

TOLERANCE = 1e-4


def assert_same_outputs(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    mask: Tensor | None = None,
    *,
    rtol: float = TOLERANCE,
    atol: float = TOLERANCE,
) -> None:
    """Both must have the same fields, nesting, shapes and dtypes. `mask` is the call's `attention_mask`."""

    def compare(ours: Any, theirs: Any, name: str, place: str, mask: Tensor | None) -> None:
        if isinstance(theirs, Cache):
            _require(isinstance(ours, Cache), f"{place} is a {type(ours).__name__}, not a cache")
            for (name, one), (_, other) in zip(*(_states(cache, mask) for cache in (ours, theirs)), strict=True):
                compare(one, other, "", f"{place}.{name}", None)
        elif isinstance(theirs, Mapping):
            _require(isinstance(ours, Mapping), f"{place} is a {type(ours).__name__}, not a {type(theirs).__name__}")
            _require(set(ours) == set(theirs), f"{place} has {sorted(ours)}, and the reference has {sorted(theirs)}")
            for key, value in theirs.items():
                compare(
                    ours[key],
                    value,
                    key,
                    f"{place}.{key}",
                    mask if _reads_prompt(key, theirs) or isinstance(value, Cache) else None,
                )
        elif isinstance(theirs, tuple | list):
            count = len(ours) if isinstance(ours, tuple | list) else 0
            _require(count == len(theirs), f"{place} has {count} entries, and the reference has {len(theirs)}")
            for index, value in enumerate(theirs):
                # In the result of `generate`, only the first step reads the prompt.
                is_later_step = index > 0 and isinstance(value, tuple)
                compare(ours[index], value, name, f"{place}[{index}]", None if is_later_step else mask)
        elif isinstance(theirs, Tensor):
            _require(isinstance(ours, Tensor), f"{place} is {ours!r}, not a tensor")
            _require(ours.shape == theirs.shape, f"{place} has shape {[*ours.shape]}, not {[*theirs.shape]}")
            ours, theirs = (_without_padding(tensor.detach(), name, mask) for tensor in (ours, theirs))
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, msg=lambda text: f"{place}: {text}")

    compare(actual, expected, "", "output", mask)


def _states(cache: Cache, mask: Tensor | None) -> list[tuple[str, Any]]:
    """Keys and values without padding, and any recurrent states. With an encoder, `mask` is the encoder's."""
    has_encoder, states = hasattr(cache, "cross_attention_cache"), []
    for name, value, length in contents_of(cache):
        is_masked = length is not None and has_encoder == name.startswith("cross") and mask is not None
        if is_masked and mask is not None and length and mask.ndim == 2 and len(value) % len(mask) == 0:
            real = torch.nn.functional.pad(mask.bool(), (0, length - mask.shape[1]), value=True)
            real = real[:, length - value.shape[2] :].repeat_interleave(len(value) // len(mask), 0)
            value = value.transpose(1, 2)[real.to(value.device)] if real.shape[1] == value.shape[2] else value
        states.append((name, value))
    return states


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _reads_prompt(name: str, output: Mapping[str, Any]) -> bool:
    """Whether the field has a value for each of the tokens that `attention_mask` covers."""
    if any(key.startswith("encoder_") for key in output):
        return name.startswith("encoder_")
    return not name.startswith(("image_", "vision_", "sequences"))


def _without_padding(tensor: Tensor, name: str, mask: Tensor | None) -> Tensor:
    if mask is None or mask.ndim != 2:
        return tensor
    if name.endswith("router_logits") and tensor.ndim == 2 and len(tensor) == mask.numel():
        return tensor[mask.flatten().bool()]
    if name.endswith("attentions") and tensor.ndim == 4:
        tensor = tensor.transpose(1, 2)
    elif name.endswith("hidden_states") and tensor.ndim == 4 and tensor.shape[1:3] == mask.shape:
        # Several residual streams, stacked in front of the batch.
        tensor = tensor.movedim(0, 2)
    if tensor.ndim < 3 or len(tensor) % len(mask) or tensor.shape[1] > mask.shape[1]:
        return tensor
    # Beams repeat each row, and a cache holds the first columns.
    return tensor[mask.repeat_interleave(len(tensor) // len(mask), 0)[:, -tensor.shape[1] :].bool()]
