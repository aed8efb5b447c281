"""What one decoding loop captured, step by step, in the layout of stock's result."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..capture.budget import estimate, require_room
from ..capture.call import stock_layout
from ..capture.gathering import Found, Reading, select_late
from ..capture.plan import Plan, Want
from ..capture.select import Select
from ..capture.views import View
from ..compat.memory import NEGLIGIBLE_BYTES
from ..trace.joining import join, last_positions
from ..trace.source import Span
from .tokens import as_columns, counted_from_end, overlap, possible_positions

Layers = tuple[Any, ...]


class _Log:
    """The steps of one series."""

    def __init__(self, want: Want, prompt_mask: Tensor) -> None:
        self.want = want
        self.possible = possible_positions(want.series.tokens, prompt_mask)
        self.steps: list[Layers] = []
        self.spans: list[Span] = []
        self.in_step = _for_steps(want)

    def add(self, values: Layers | None, positions: range, end: int) -> None:
        self.steps.append((None,) * len(self.want.series.layers or (0,)) if values is None else values)
        self.spans.append(Span(range(0) if values is None else positions, end))

    def keep(self, step: int, selected: range) -> None:
        """Let go of a step's other positions."""
        held, end = self.spans[step]
        kept = overlap(selected, held) if held.step == 1 else held[: len(overlap(held, range(selected.stop)))]
        if len(kept) < len(held):
            view = View(self.want.series, Select(), as_columns(kept, held) if kept else None, None)
            self.steps[step] = tuple(
                None if value is None or not kept else view.narrow(value) for value in self.steps[step]
            )
            self.spans[step] = Span(kept, end)


class Transcript:
    def __init__(self, model: Any, plan: Plan, prompt_mask: Tensor, *, rows_are_final: bool) -> None:
        """`rows_are_final` is false under beam search, where any step may end up last in a returned sequence."""
        self._model, self._rows_are_final = model, rows_are_final
        self.prompt_mask = prompt_mask
        self._batch = len(prompt_mask)
        self._logs = [_Log(want, prompt_mask) for want in plan if want.series.side == "decoder"]
        self._plan = tuple(log.want for log in self._logs)
        self._unchecked: Counter[torch.device] = Counter()
        # After each step, the rows that have finished.
        self.finished: list[Tensor] = []

    def require_room_for(self, read: range, steps: int) -> None:
        """Check the prompt and the steps that are sure to come. The others are checked as they come."""
        later = range(read.stop, read.stop + steps)
        sizes = self._estimate(read, read.stop) + self._estimate(later, read.stop + steps // 2)
        require_room(sizes, "This capture")

    def prompt_pass(self, read: range) -> tuple[Plan, Reading]:
        """The prompt is selected from inside the model, so that nothing else is computed."""
        wanted = [(log.want, positions) for log in self._logs if (positions := overlap(log.possible, read))]
        columns: Any = {want.key: as_columns(positions, read) for want, positions in wanted}
        return tuple(want for want, _ in wanted), Reading((self._batch, len(read)), columns, generating=True)

    def add_prompt(self, found: Found, read: range) -> None:
        for log in self._logs:
            log.add(found.get(log.want.key), overlap(log.possible, read), read.stop)

    def join_prompt(self) -> None:
        """Chunked prefill counts as one step, with every chunk's rows."""
        for log in self._logs:
            if len(log.steps) > 1:
                end = log.spans[-1].end
                chunks = [(step, span) for step, span in zip(log.steps, log.spans, strict=True) if span.positions]
                log.steps, log.spans = [], []
                if not chunks:
                    log.add(None, range(0), end)
                    continue
                steps, spans = zip(*chunks, strict=True)
                layers = tuple(_joined(log.want, parts, spans, end) for parts in zip(*steps, strict=True))
                log.add(layers, overlap(log.possible, range(spans[0].positions[0], end)), end)

    def step_plan(self, new: range) -> Plan:
        """What a step computes. The rest of a selection is made on the host, so that it never causes a compile."""
        return tuple(log.in_step for log in self._logs if overlap(log.possible, new))

    def add_step(self, found: Found, read: range, step: range, windows: list[int | None] | None = None) -> None:
        """Add the tokens of `step`, out of those that the pass read. `windows` is each layer's sliding window."""
        for log in self._logs:
            want, values = log.want, found.get(log.want.key)
            # Without a cache every step reads the whole text, and stock returns all of it.
            given = step if want.series.tokens == "all" or step.stop <= self.prompt_mask.shape[1] else step[-1:]
            positions = overlap(log.possible, given)
            if values is None or not positions:
                log.add(None, positions, step.stop)
                continue
            if windows is not None and want.series.key_side == "decoder":
                values = _without_later_keys(want, values, read.stop - step.stop, len(step), windows)
            columns = as_columns(positions, read)
            if want.route == "late":
                values = select_late(want, values, View(want.series, want.select, columns, (self._batch, len(read))))
            elif columns is not None or want.select.storing != Select().storing:
                cut = View(want.series, Select(), columns, (self._batch, len(read)))
                store = View(want.series, want.select, None, None)
                values = tuple(None if value is None else store.finish(cut.narrow(value)) for value in values)
            log.add(values, positions, step.stop)
            self._forget_old_step(log)
        self._watch_memory(step)

    def final_mask(self, new_tokens: int, beam_indices: Tensor | None) -> Tensor:
        """A row's last token is never read, so its mask ends one before it."""
        prompt, device = self.prompt_mask.bool(), self.prompt_mask.device
        if beam_indices is not None:
            return torch.cat([prompt[beam_indices[:, 0].to(device)], (beam_indices[:, 1:] >= 0).to(device)], 1)
        if not self.finished or new_tokens < 2:
            return torch.cat([prompt, prompt.new_ones(len(prompt), new_tokens - 1)], 1)
        return torch.cat([prompt, ~torch.stack(self.finished[: new_tokens - 1], 1).to(device)], 1)

    def take_latest(self) -> tuple[dict[str, tuple[Layers, ...]], dict[str, tuple[Span, ...]]]:
        """As `close`, for the one step that a stream has not handed over yet. It is not kept."""
        steps: dict[str, tuple[Layers, ...]] = {log.want.key: (log.steps.pop(),) for log in self._logs}
        self._unchecked.clear()
        return steps, {log.want.key: (log.spans.pop(),) for log in self._logs}

    def close(self, mask: Tensor) -> tuple[dict[str, tuple[Layers, ...]], dict[str, tuple[Span, ...]]]:
        """Now that the text is whole, resolve what counts from its end. Gives each series' steps and their spans."""
        for log in self._logs:
            tokens = log.want.series.tokens
            lasts = set(last_positions(mask).flatten().tolist()) if tokens == "last" else set()
            for step, (held, _) in enumerate(list(log.spans)):
                if isinstance(tokens, slice):
                    log.keep(step, range(mask.shape[1])[tokens])
                elif tokens == "last" and lasts.isdisjoint(held):
                    log.keep(step, range(0))
        steps = {log.want.key: tuple(stock_layout(log.want, step) for step in log.steps) for log in self._logs}
        return steps, {log.want.key: tuple(log.spans) for log in self._logs}

    def _forget_old_step(self, log: _Log) -> None:
        latest = counted_from_end(log.want.series.tokens)
        if latest is not None and self._rows_are_final and (old := len(log.steps) - 1 - latest) > 0:
            ends_a_row = old < len(self.finished) and not torch.equal(self.finished[old], self.finished[old - 1])
            if not (ends_a_row and log.want.series.tokens == "last"):
                log.keep(old, range(0))

    def _watch_memory(self, step: range) -> None:
        """Make sure of room for as much again as was added since the last check."""
        if self._logs and step.stop % 16 == 0:
            self._unchecked += self._estimate(range(step.stop - 16, step.stop), step.stop)
            if self._unchecked.total() > NEGLIGIBLE_BYTES:
                require_room(self._unchecked + self._unchecked, f"Capturing beyond token {step.stop}")
                self._unchecked.clear()

    def _estimate(self, read: range, keys: int) -> Counter[torch.device]:
        queries = {log.want.key: len(overlap(log.possible, read)) for log in self._logs}
        for log in self._logs:
            queries[log.want.key] = min(queries[log.want.key], counted_from_end(log.want.series.tokens) or len(read))
        plan = tuple(want for want in self._plan if queries[want.key])
        return estimate(self._model, plan, self._batch, queries, len(read), keys)


def _for_steps(want: Want) -> Want:
    series = want.series._replace(tokens="all", is_reduced=False, in_output=True)
    if want.route == "channel":
        return want._replace(series=series, select=Select(heads=want.select.heads))
    return want._replace(series=series._replace(heads=None), select=Select(), route="stock")


def _joined(want: Want, parts: Layers, spans: tuple[Span, ...], end: int) -> Tensor | None:
    if parts[0] is None:
        return None
    first_key = min(span.end - part.shape[-1] for part, span in zip(parts, spans, strict=True))
    return join(want.series, parts, spans, range(first_key, end))


def _without_later_keys(want: Want, values: Layers, later: int, queries: int, windows: list[int | None]) -> Layers:
    """Keep the keys that the step would have seen if it had been read alone."""
    kept = []
    for weights, layer in zip(values, want.series.numbers_for(values), strict=True):
        window = windows[layer] if queries == 1 and layer < len(windows) else None
        end = 0 if weights is None else weights.shape[-1] - later
        kept.append(None if weights is None else weights[..., max(0, end - (window or end)) : end])
    return tuple(kept)
