"""Joining the outputs of a chunked prefill, of which stock keeps only the last."""

from typing import Any

import torch
from torch import Tensor


def join_chunks(chunks: list[dict[str, Any]], outputs: Any) -> None:
    """Give `outputs` the attentions and hidden states of one prefill over all the chunks."""
    for name, join in (("attentions", _join_attentions), ("hidden_states", _join_hidden_states)):
        if outputs.get(name) is not None:
            layers = zip(*(chunk[name] for chunk in chunks), strict=True)
            outputs[name] = tuple(None if parts[0] is None else join(parts) for parts in layers)


def _join_hidden_states(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts, dim=1)


def _join_attentions(parts: tuple[Tensor, ...]) -> Tensor:
    """Each part's keys end at its last query. Past a sliding window they do not begin at the first token."""
    batch, heads, first_queries, first_keys = parts[0].shape
    queries = sum(part.shape[2] for part in parts)
    past = first_keys - first_queries
    joined = parts[0].new_zeros(batch, heads, queries, past + queries)
    end = 0
    for part in parts:
        start, end = end, end + part.shape[2]
        joined[:, :, start:end, past + end - part.shape[3] : past + end] = part
    return joined
