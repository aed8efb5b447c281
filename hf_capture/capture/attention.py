"""`sdpa` attention that can also give its weights, and its queries, keys and values.

The fused kernel never forms the weights, so they are derived from the same queries, keys and mask, for the wanted
layers, heads and rows alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..compat.decorators import with_own_code
from ..runtime.compiling import is_for_our_backend
from ..runtime.one_query import attend_one_query
from .collector import Channel, Open, current_collector
from .editing import heads_key
from .keywords import STATE_POINTS
from .weights import Scoring, all_weights, blockwise_weights, grouped_matmul, selected_weights, through_selection

SDPA = "hf_capture_sdpa"
EAGER = "hf_capture_eager"

_stock_attention = AttentionInterface()


class ConfigView:
    """A live view of a config that reports our attention in place of stock's.

    Only attention modules get it. Masks, the rest of the model and any stock model that shares the config still see
    the stock name, and `set_attn_implementation` keeps working.
    """

    def __init__(self, viewed: Any, may_turn_eager: bool) -> None:
        vars(self).update(viewed=viewed, may_turn_eager=may_turn_eager)

    @property
    def _attn_implementation(self) -> str | None:
        name = self.viewed._attn_implementation
        if name == "eager":
            opened = current_collector().open
            wants_states = opened is not None and (
                any(point in opened.routed for point in STATE_POINTS)
                or any(change.target.heads is not None for change in opened.changes.values())
            )
            return EAGER if wants_states or self.may_turn_eager else name
        return SDPA if name == "sdpa" else name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)

    def __repr__(self) -> str:
        return repr(self.viewed)


def _reporting(attention: Callable[..., Any]) -> Callable[..., Any]:
    """Reports what goes into an attention function, and edits and reports what each head gives."""

    def reporting(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        output, weights = attention(module, query, key, value, *args, **kwargs)
        opened = current_collector().open
        if opened is None:
            return output, weights
        if opened.changes and (name := heads_key(getattr(module, "_capture_path", None))) in opened.changes:
            output = opened.changes[name].apply(output)
        if "attentions" in module._capture_site.weight_points:
            output = _report_states(opened, query, key, value, output)
        return output, weights

    return with_own_code(reporting)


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
    site, opened = module._capture_site, current_collector().open
    kwargs.pop("output_attentions", None)
    kwargs.update(dropout=dropout, scaling=scaling)
    scoring = _scoring(module, query, key, attention_mask, kwargs)

    # Soft-capping, sinks and the like are not in the fused kernel, so its output would be wrong too.
    if any(kwargs.get(name) is not None for name in site.eager_keywords):
        return site.eager_attention(module, query, key, value, _additive(scoring), **kwargs)

    wanting = _wanting(opened, site.weight_points)
    view = wanting[0].view if len(wanting) == 1 else None
    is_one_query = query.shape[2] == 1
    # For one query on a CPU, two small products beat the fused kernel, whether or not the weights are wanted.
    is_unfused = is_one_query and query.device.type == "cpu"
    # Gradients must flow through the weights that are returned, and dropout must be the same in both.
    has_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (query, key, scoring.bias, attention_mask)
    )
    if is_unfused and not has_gradient and dropout == 0 and _may_use_operator():
        output, weights = attend_one_query(query, key, value, attention_mask, scoring.bias, scoring.scale)
        return output, weights if wanting else None
    if is_unfused or (wanting and (has_gradient or dropout > 0)):
        weights = all_weights(scoring)
        weights = nn.functional.dropout(weights, dropout) if dropout > 0 else weights
        if has_gradient and view is not None and view.is_narrower():
            part, weights = through_selection(weights, view)
            wanting[0].prepared = view.finish(part)
        output = grouped_matmul(weights.to(value.dtype), value).transpose(1, 2).contiguous()
        return output, weights if wanting else None

    returned = None
    if view is not None:
        wanting[0].prepared = selected_weights(scoring, view)
    elif wanting:
        returned = blockwise_weights(scoring)
    if is_one_query and scoring.bias is None and (attention_mask is None or attention_mask.shape[1] == 1):
        return fused_one_query(query, key, value, attention_mask, dropout, scaling), returned
    return _stock_attention["sdpa"](module, query, key, value, attention_mask, **kwargs)[0], returned


def attend_eagerly(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """The model's own eager attention."""
    if module.config.may_turn_eager:
        # Whisper's `generate` switches a shared config to eager, perhaps after another thread made an `sdpa` mask.
        attention_mask = _additive(_scoring(module, query, key, attention_mask, kwargs))
    return module._capture_site.eager_attention(module, query, key, value, attention_mask, *args, **kwargs)


def fused_one_query(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scaling: float | None
) -> Tensor:
    """Heads that share keys become extra queries. Stock copies the whole cache for each such head when compiled."""
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], width)
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, mask, dropout, scale=scaling)
    return output.reshape(output.shape[0], 1, heads, value.shape[-1])


def _may_use_operator() -> bool:
    return torch.compiler.is_dynamo_compiling() and is_for_our_backend() and not torch.is_autocast_enabled("cpu")


def _wanting(opened: Open | None, points: tuple[str, ...]) -> list[Channel]:
    if opened is None:
        return []
    return [channel for point in points for channel in opened.receivers(point) if channel.wants_next()]


def _report_states(opened: Open, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Tensor:
    for point, states in zip(STATE_POINTS, (query, key, value, output), strict=True):
        if point not in opened.routed:
            continue
        channel = opened.routed[point]
        if not channel.wants_next():
            channel.add(None)
        elif point == "head_outputs":
            channel.add(output)
            # The model goes on from a copy, in case it changes this in place.
            output = output.clone()
        elif opened.slot is None or point == "queries":
            channel.add(states[:, :, -query.shape[2] :].transpose(1, 2).clone())
        else:
            channel.add(states.index_select(2, opened.slot.reshape(1)).transpose(1, 2))
    return output


def _scoring(module: Any, query: Tensor, key: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Scoring:
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_causal = True if mask is None and is_causal and query.shape[2] > 1 else False  # noqa: SIM210
    scale = query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    return Scoring(query, key, mask, is_causal, scale, kwargs.get("position_bias"))


def _additive(scoring: Scoring) -> Tensor | None:
    """The mask as eager attention expects it."""
    mask, dtype = scoring.explicit_mask(), scoring.query.dtype
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


for _name, _function, _stock_name in ((SDPA, attend, "sdpa"), (EAGER, attend_eagerly, "eager")):
    AttentionInterface.register(_name, _reporting(_function))
    # A name that the mask registry does not know silently gets no mask.
    AttentionMaskInterface.register(_name, AttentionMaskInterface()[_stock_name])
