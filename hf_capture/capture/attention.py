"""`sdpa` attention that can also give its weights.

The fused kernel never forms the weights, so they are derived from the same queries, keys and mask, for the wanted
layers alone. A query that may see no key gets zeros, as its output does from the kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .collector import current_collector

NAME = "hf_capture_sdpa"

_stock_attention = AttentionInterface()


def attend(
    module: Any,
    query: Tensor,  # [batch, heads, queries, dim]
    key: Tensor,  # [batch, kv_heads, keys, dim]
    value: Tensor,  # [batch, kv_heads, keys, value_dim]
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    site = module._capture_site
    kwargs.pop("output_attentions", None)
    kwargs.update(dropout=dropout, scaling=scaling)

    # Soft-capping, sinks and the like are not in the fused kernel, so its output would be wrong too.
    if any(kwargs.get(name) is not None for name in site.eager_keywords):
        mask = _explicit_mask(module, query, key, attention_mask, kwargs)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
        return site.eager_attention(module, query, key, value, mask, **kwargs)

    wanted = _wants_weights(site.weight_points)
    is_one_query = query.shape[2] == 1
    # For one query on a CPU, two small products beat the fused kernel, whether or not the weights are wanted.
    is_unfused = is_one_query and query.device.type == "cpu"
    weights = None
    if wanted or is_unfused:
        mask = _explicit_mask(module, query, key, attention_mask, kwargs)
        weights = _weights(query, key, mask, scaling, kwargs.get("position_bias"))
        # Gradients must flow through the weights that are returned, and dropout must be the same in both.
        if is_unfused or weights.requires_grad or dropout > 0:
            weights = nn.functional.dropout(weights, dropout) if dropout > 0 else weights
            output = _grouped_matmul(weights.to(value.dtype), value).transpose(1, 2).contiguous()
            return output, weights if wanted else None
    is_shared_by_heads = kwargs.get("position_bias") is None and (
        attention_mask is None or attention_mask.shape[1] == 1
    )
    if is_one_query and is_shared_by_heads:
        return fused_one_query(query, key, value, attention_mask, dropout, scaling), weights
    return _stock_attention["sdpa"](module, query, key, value, attention_mask, **kwargs)[0], weights


def fused_one_query(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scaling: float | None
) -> Tensor:
    """Heads that share keys become extra queries. Stock copies the whole cache for each such head when compiled."""
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], width)
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, mask, dropout, scale=scaling)
    return output.reshape(output.shape[0], 1, heads, value.shape[-1])


def _wants_weights(points: tuple[str, ...]) -> bool:
    channels = [current_collector().channel(point) for point in points]
    return any(channel is not None and channel.wants_next() for channel in channels)


def _explicit_mask(module: Any, query: Tensor, key: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Any:
    """An `sdpa` mask may be `None` and leave causality to the kernel."""
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if mask is None and is_causal and query.shape[2] > 1:
        return torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    return mask


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, scaling: float | None, bias: Tensor | None) -> Tensor:
    scores = _grouped_matmul(query, key.transpose(2, 3)) * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    if bias is not None:
        scores = scores + bias
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(query.dtype)
    return weights * mask if mask is not None and mask.dtype == torch.bool else weights


def _grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Heads that share keys and values become extra rows, so that nothing is repeated in memory."""
    batch, heads, rows, width = per_head.shape
    kv_heads = per_kv_head.shape[1]
    product = per_head.reshape(batch, kv_heads, heads // kv_heads * rows, width) @ per_kv_head
    return product.reshape(product.shape[0], heads, rows, product.shape[-1])


AttentionInterface.register(NAME, attend)
# A name that the mask registry does not know silently gets no mask.
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
