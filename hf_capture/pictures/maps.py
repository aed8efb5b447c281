"""One text's attention weights with their labels: what the figure and the page both draw."""

from typing import NamedTuple

from torch import Tensor


class AttentionMaps(NamedTuple):
    title: str
    layers: dict[int, Tensor]  # [heads, queries, keys]
    heads: dict[int, list[int]]  # for each layer, the model's number for each head
    positions: list[int]  # of the queries, among `query_tokens`
    query_tokens: list[str]
    key_tokens: list[str]
    is_cross: bool  # whether the keys are another text's
    token_ids: list[int] | None  # of `query_tokens`; negative where unknown
    prompt_length: int | None  # among `query_tokens`
