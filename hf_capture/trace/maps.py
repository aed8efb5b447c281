"""One row's attention weights with their labels: what the plot and the page both draw."""

from typing import Any, NamedTuple

from torch import Tensor

from .trace import Trace

ATTENTION_MEMBERS = ("attentions", "cross_attentions", "encoder_attentions")


class AttentionMaps(NamedTuple):
    member: str
    layers: dict[int, Tensor]  # [heads, queries, keys]
    heads: dict[int, list[int]]  # for each layer, the model's number for each head
    positions: list[int]  # of the queries, among `query_tokens`
    query_tokens: list[str]
    key_tokens: list[str]


def attention_maps(trace: Trace, row: int, member: str | None, tokenizer: Any) -> AttentionMaps:
    if member is None:
        member = next((name for name in ATTENTION_MEMBERS if getattr(trace, name)), ATTENTION_MEMBERS[0])
    if member not in ATTENTION_MEMBERS:
        raise ValueError(f"member takes one of {', '.join(map(repr, ATTENTION_MEMBERS))}, not {member!r}.")
    if not getattr(trace, member):
        raise ValueError(f"This trace holds no {member}. Ask for them with output_attentions=True.")
    trace = trace if tokenizer is None else trace.with_tokens(tokenizer)
    trace = trace if trace._is_row else trace.row(row)
    entries = {entry.layer or 0: entry for entry in trace._entries if entry.member == member}
    first = next(iter(entries.values()))
    if any(entry.key_side is None or entry.tensor.shape[1:] != first.tensor.shape[1:] for entry in entries.values()):
        raise ValueError(f"These {member} are not weights from tokens to tokens. Capture them without reduce.")
    assert first.positions is not None
    if not first.tensor.numel():
        raise ValueError(f"Row {row} is all padding at the captured positions. Choose another row.")
    mask = trace.encoder_mask if first.side == "encoder" else trace.mask
    assert mask is not None
    return AttentionMaps(
        member,
        {layer: entry.tensor.detach() for layer, entry in entries.items()},
        {layer: list(entry.heads or range(len(entry.tensor))) for layer, entry in entries.items()},
        first.positions.tolist(),
        [_visible(label) for label in trace._labels(first.side, len(mask))],
        [_visible(label) for label in trace._labels(first.key_side, first.tensor.shape[2])],
    )


def _visible(token: str) -> str:
    marks = {"\n": "↵", "\t": "→"}
    return "".join(one if one.isprintable() else marks.get(one) or ascii(one)[1:-1] for one in token) or "∅"
