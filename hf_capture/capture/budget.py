"""Refusing a request that cannot fit in memory, before the work starts."""

from collections import Counter
from typing import Any

import torch

from ..compat.memory import require_memory
from .plan import Plan, Want

_REMEDY = (
    "Ask for less, such as Select(layers=[0], heads=[0, 1]) or Select(tokens='last'), "
    "or store less with Select(reduce=...), Select(dtype=torch.float16) or, from a GPU, Select(device='cpu')."
)


def estimate(
    model: Any, plan: Plan, batch: int, queries: dict[str, int], read: int, keys: int
) -> Counter[torch.device]:
    """The bytes to keep on each device. `queries` has the wanted tokens of each series, out of the `read` tokens."""
    sizes: Counter[torch.device] = Counter()
    if not plan:
        return sizes
    device, dtype = model.device, model.dtype
    for want in plan:
        select, is_whole = want.select, want.route != "channel"
        if select.reduce is None or is_whole:
            values = batch * (read if is_whole else queries[want.key]) * _values_per_token(want, keys, is_whole)
            stored = dtype if is_whole else select.dtype or dtype
            sizes[device if is_whole else select.device or device] += values * stored.itemsize
    return sizes


def require_room(sizes: Counter[torch.device], what: str) -> None:
    for device, size in sizes.items():
        require_memory(size, device, what, _REMEDY)


def require_room_for_encoder(model: Any, plan: Plan, token_ids: torch.Tensor) -> None:
    batch, length = token_ids.shape
    plan = tuple(want for want in plan if want.series.side == "encoder")
    queries = {want.key: length for want in plan}
    require_room(estimate(model, plan, batch, queries, length, length), "Capturing from the encoder")


def _values_per_token(want: Want, keys: int, is_whole: bool) -> int:
    series = want.series
    layers = sum(want.wanted) if want.wanted is not None else len(series.layers or (0,))
    if not series.is_attention:
        return layers * (want.width or 0)
    heads = len(series.heads) if series.heads is not None and not is_whole else want.heads or 1
    # A whole layer is computed at once, beside two temporaries of its size.
    return (layers + 2 * is_whole) * heads * (keys if series.key_side == series.side else 1)
