"""Running one forward pass with a plan's channels open, and counting what arrived."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..compat.compiler import inlined_only
from .collector import Channel, Open, current_collector
from .early_stop import EarlyStop
from .editing import Change, CheckedChange
from .keywords import STANDARD_POINTS, pick
from .plan import Plan, Want
from .scope import drain, end_with_final_state
from .sites import PASSED_BY_HAND
from .views import Columns, View

Found = dict[str, tuple[Any, ...]]


class Reading:
    """What one pass reads."""

    def __init__(
        self,
        shape: tuple[int, int] | None,
        columns: dict[str, Columns] | None = None,
        slot: Tensor | None = None,
        generating: bool = False,
    ) -> None:
        """
        Args:
            shape: The batch and the number of tokens, if the inputs show them.
            columns: For the keys of which only some tokens are wanted.
            slot: Over a static cache, where the new key and value go.
        """
        self.shape, self.columns, self.slot = shape, columns or {}, slot
        self.generating = generating
        self.changes: dict[str, Change] = {}
        self.early_stop: EarlyStop | None = None

    def with_changes(self, changes: dict[str, Change]) -> "Reading":
        self.changes = changes
        return self

    @inlined_only
    def view(self, want: Want) -> View:
        shape = self.shape if want.series.side == "decoder" else None
        return View(
            want.series, want.select, self.columns.get(want.key), shape, self.generating and not want.series.in_output
        )

    @inlined_only
    def channel(self, want: Want) -> Channel:
        if self.early_stop is not None:
            return self.early_stop.channel(want, self.view(want))
        return Channel(want.wanted, self.view(want), want.is_registered)


@inlined_only
def stock_keywords(plan: Plan) -> dict[str, Any]:
    """What the model itself has to be asked for."""
    return {f"output_{want.point}": True for want in plan if want.route != "channel"}


def run_pass(model: Any, kwargs: dict[str, Any], plan: Plan, reading: Reading) -> tuple[Any, Found]:
    """One of the forward passes of `generate`."""
    kwargs = {**kwargs, **stock_keywords(plan)}
    if "logits_to_keep" in kwargs and any(want.needs_every_logit for want in plan):
        kwargs["logits_to_keep"] = 0
    return gather(model, lambda: type(model)._capture_forward(model, **kwargs), plan, reading)


def gather(model: Any, run: Callable[[], Any], plan: Plan, reading: Reading) -> tuple[Any, Found]:
    """`run` must pass the plan's `stock_keywords` to the model."""
    shared = {want.key: reading.channel(want) for want in plan if want.route == "channel"}
    if any(want.route != "channel" and want.point == "attentions" for want in plan):
        shared[PASSED_BY_HAND] = Channel(None, None, True)
    # A call made from inside another, by a hook for instance, must not add to the outer call's channels.
    collector = current_collector()
    outer = collector.open
    collector.open = Open({}, {}, shared, reading.changes, reading.slot) if shared or reading.changes else None
    try:
        outputs = run() if reading.early_stop is None else reading.early_stop.run(run)
    finally:
        collector.open = outer

    for key, change in reading.changes.items():
        if isinstance(change, CheckedChange) and not change.has_fired:
            raise ValueError(f"{key} did not run in this pass, so its edit had no effect. Name a module that does.")
    if "hidden_states" in shared and shared["hidden_states"].is_registered:
        end_with_final_state([shared["hidden_states"]], outputs)
    found: Found = {}
    for want in plan:
        if want.route == "channel":
            values = _drained(model, want, shared[want.key])
        else:
            values = outputs.get(want.key) if isinstance(outputs, Mapping) else None  # type: ignore[assignment]
            if want.route == "late" and isinstance(values, tuple | list) and values:
                values = select_late(want, values, reading.view(want))
        if isinstance(values, tuple | list) and values:
            found[want.key] = tuple(values)
    return outputs, found


@inlined_only
def select_late(want: Want, values: Any, view: View) -> tuple[Any, ...]:
    numbers, layers = want.series.numbers_for(values), want.select.layers
    wanted = (True,) * len(values) if layers is None else pick(want.key, layers, numbers, max(numbers) + 1)
    return tuple(
        view.apply(value) if keep and value is not None else None for value, keep in zip(values, wanted, strict=True)
    )


def missing(model: Any, point: str) -> ValueError:
    return ValueError(
        f"{point} was asked for, but {type(model).__name__} produced no {point}. "
        "If it has modules that compute them, name these with hf_capture.register_points."
    )


@inlined_only
def _drained(model: Any, want: Want, channel: Channel) -> tuple[Any, ...]:
    # Cross-attention and an encoder run only when their inputs are given.
    if not channel.started and want.point in STANDARD_POINTS and want.key.startswith(("cross_", "encoder_")):
        return ()
    values = drain(model, want.key, channel)
    if want.series.layers is None and len(values) != 1:
        raise ValueError(
            f"{want.key} gave {len(values)} values in one forward pass, and a capture needs exactly one. "
            "Name a module that runs once, such as its parent."
        )
    if not values:
        raise missing(model, want.point)
    return values
