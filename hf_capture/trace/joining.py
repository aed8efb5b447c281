"""Joining the values of consecutive forward passes along the token axis."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .source import Series, Span


def has_keys(series: Series, parts: Sequence[Tensor]) -> bool:
    """Whether the last axis is the sequence's own tokens. After `reduce`, only a changing width shows that."""
    if series.key_side != series.side or series.key_side is None or parts[0].ndim != 4:
        return False
    return not series.is_reduced or len({part.shape[3] for part in parts}) > 1


def join(series: Series, parts: Sequence[Tensor], spans: Sequence[Span], keys: range) -> Tensor:
    """`keys` is the positions that the key axis of the result covers, if it has one."""
    if not has_keys(series, parts):
        if len({part.shape[series.token_axis + 1 :] for part in parts}) > 1:
            raise ValueError(f"The steps of {series.key} differ in shape, so they cannot be joined.")
        return torch.cat(list(parts), series.token_axis)
    # Keys fall short of the text only past a sliding window, which has one width.
    shorter = {part.shape[3] for part, span in zip(parts, spans, strict=True) if part.shape[3] != span.end}
    if series.is_reduced and len(shorter) > 1:
        raise ValueError(f"reduce must give {series.key} the same shape at every step, or keep all of its keys.")
    (batch, heads), unseen = parts[0].shape[:2], series.unseen(parts[0].dtype)
    joined = parts[0].new_full((batch, heads, sum(part.shape[2] for part in parts), len(keys)), unseen)
    row = 0
    for part, span in zip(parts, spans, strict=True):
        if part.shape[3] > span.end:
            raise ValueError(
                f"{series.key} has {part.shape[3]} keys for {span.end} tokens, so they cannot be lined up."
            )
        end = span.end - keys.start
        joined[:, :, row : row + part.shape[2], end - part.shape[3] : end] = part
        row += part.shape[2]
    return joined


def take_tokens(value: Tensor, axis: int, columns: Tensor) -> Tensor:
    """`columns` is `[batch or 1, tokens]`."""
    rows = torch.arange(value.shape[0], device=value.device)[:, None]
    return value.movedim(axis, 1)[rows, columns.to(value.device)].movedim(1, axis)
