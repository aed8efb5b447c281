"""Storing values in another dtype without damage."""

from typing import Any

import torch
from torch import Tensor

from ..compat.compiler import assert_in_graph


def cast(value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """As `value.to`, but an overflow is an error."""
    result = value.to(*args, **kwargs)
    if result.dtype == value.dtype or value.dtype == torch.bool or result.is_meta:
        return result
    if not value.is_floating_point() and result.is_floating_point() and result.itemsize < 4:
        # Such a float would round token ids and indices to their neighbours.
        return value.to(result.device)
    if result.dtype == torch.bool or result.is_complex() or value.is_complex():
        return result
    limits, held = ((torch.finfo if one.is_floating_point() else torch.iinfo)(one.dtype) for one in (result, value))
    if limits.max > held.max / 2 and limits.min < held.min / 2:
        return result
    fits = ((value <= limits.max) & (value >= limits.min) | ~value.isfinite()).all()
    message = (
        f"A value lies outside {limits.min:g} to {limits.max:g}, so {result.dtype} cannot hold it. "
        "Store it as torch.bfloat16, which has the range of float32, or in a wider dtype."
    )
    if torch.compiler.is_dynamo_compiling():
        assert_in_graph(fits, message)
    elif not fits:
        raise OverflowError(message)
    return result
