"""Telling a module which of the registered implementations to use, without changing its config."""

from typing import Any

from ..points.point import STATE_POINTS
from .attention import EAGER, SDPA
from .context import this_thread


class ConfigView:
    """A live view of a config that reports our attention in place of stock's.

    Only attention modules and experts get it. Masks, the rest of the model and any stock model that shares the config
    still see the stock name, and `set_attn_implementation` keeps working.
    """

    def __init__(self, viewed: Any, may_turn_eager: bool) -> None:
        vars(self).update(viewed=viewed, may_turn_eager=may_turn_eager)

    @property
    def _attn_implementation(self) -> str | None:
        name = self.viewed._attn_implementation
        if name == "eager":
            collector = this_thread().collector
            wants_states = collector is not None and (
                len(collector.shared.changes) > 0 or any(collector.takes(point) for point in STATE_POINTS)
            )
            return EAGER if wants_states or self.may_turn_eager else name
        return SDPA if name == "sdpa" else name

    @property
    def _experts_implementation(self) -> str | None:
        """Transformers avoids a host read by asking whether a capture is on, which it never is while Dynamo traces."""
        name, collector = self.viewed._experts_implementation, this_thread().collector
        must_avoid = name in ("auto", "grouped_mm") and collector is not None and collector.avoids_grouped_products
        return "batched_mm" if must_avoid else name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)

    def __repr__(self) -> str:
        return repr(self.viewed)
