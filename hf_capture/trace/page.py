"""`Trace.to_html`: one page with no outside resource. page.html is its template."""

import base64
import html
import json
import zlib
from importlib import resources

import torch
from torch import Tensor

from .maps import AttentionMaps

MAX_TOKENS = 2048
# Every head of a 30-layer, 9-head model at 512 tokens is 71 million.
MAX_WEIGHTS = 80_000_000


class Page(str):
    """The page's HTML. In a notebook it shows as the page."""

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 680px; border: 0"
        return (
            f'<iframe title="Attention" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self)}"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<attention page of {len(self):,} characters>"


def render(maps: AttentionMaps) -> Page:
    _require_small_enough(maps)
    layers = [
        {
            "number": layer,
            "heads": [[str(head), _packed(one)] for head, one in zip(maps.heads[layer], weights, strict=True)]
            + ([["mean", _packed(weights.float().mean(0))]] if len(weights) > 1 else []),
        }
        for layer, weights in maps.layers.items()
    ]
    data = {
        "title": maps.member.replace("_", " ").capitalize(),
        "positions": maps.positions,
        "queries": maps.query_tokens,
        "keys": maps.key_tokens if maps.member == "cross_attentions" else None,
        "layers": layers,
    }
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    # With no "<" in it, no token can close the script element.
    return Page(template.replace("__DATA__", json.dumps(data).replace("<", "\\u003c")))


def _packed(weights: Tensor) -> str:
    """One byte for each weight. Its square root keeps small weights apart."""
    levels = weights.float().nan_to_num().clamp(0, 1).sqrt().mul(255).round().to("cpu", torch.uint8)
    return base64.b64encode(zlib.compress(levels.contiguous().numpy().tobytes(), 3)).decode("ascii")


def _require_small_enough(maps: AttentionMaps) -> None:
    tokens = max(len(maps.query_tokens), len(maps.key_tokens))
    if tokens > MAX_TOKENS:
        raise ValueError(
            f"A page shows at most {MAX_TOKENS:,} tokens, and this row has {tokens:,}. Use a shorter text, or select "
            "some queries with Select(tokens=slice(-64, None)) and draw them with plot_attention."
        )
    count = sum(weights.numel() for weights in maps.layers.values())
    if count > MAX_WEIGHTS:
        layer, weights = next(iter(maps.layers.items()))
        raise ValueError(
            f"A page holds at most {MAX_WEIGHTS:,} weights, which is {MAX_WEIGHTS // weights[0].numel()} heads at this "
            f"length, and this trace has {count:,}. Select fewer, such as Select(layers=[{layer}], heads=[0, 1])."
        )
