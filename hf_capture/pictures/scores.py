"""The numbers by which the attention page sorts heads."""

import math

import torch
from torch import Tensor

from .maps import AttentionMaps


def target_keys(maps: AttentionMaps) -> dict[str, Tensor]:
    """For each kind of head that this text can reveal, the keys that it would attend to, as `[queries, keys]`."""
    if maps.is_cross:
        return {}
    queries, keys = torch.tensor(maps.positions)[:, None], torch.arange(len(maps.key_tokens))
    # Idle heads rest on the first token, so attending to it is evidence of nothing.
    targets = {"previous": (keys == queries - 1) & (keys > 0)}
    if maps.token_ids is not None and len(maps.token_ids) == len(keys):
        ids = torch.tensor(maps.token_ids)
        follows_a_copy = (ids.roll(1) == ids[queries]) & (ids[queries] >= 0)
        targets["induction"] = follows_a_copy & (keys > 0) & (keys < queries)
    return {name: mask for name, mask in targets.items() if mask.any()}


def head_scores(weights: Tensor, targets: dict[str, Tensor]) -> dict[str, float]:
    """Of one head's `[queries, keys]`. A score that these weights do not define is left out."""
    scores = {name: weights[mask].sum() / mask.any(1).sum() for name, mask in targets.items()}
    scores |= {"entropy": _entropy(weights), "laterEntropy": _entropy(weights[:, 1:])}
    return {name: round(float(score), 4) for name, score in scores.items() if math.isfinite(score)}


def _entropy(weights: Tensor) -> Tensor:
    """In bits, as a mean over the queries that attend to any of these keys."""
    totals = weights.sum(1, keepdim=True)
    shares = (weights / totals)[totals[:, 0] != 0]
    return -(shares * shares.clamp(min=1e-30).log2()).sum(1).mean()
