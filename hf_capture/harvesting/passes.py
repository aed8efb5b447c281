"""Running a batch of texts through the model, so that each row is what the text would give alone."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..capture.early_stop import STOP_EARLY
from ..cpu.kernels import fastest_linears
from ..points.stacks import setting
from ..points.point import STANDARD_POINTS
from ..request.keywords import read_request
from ..request.plan import resolve
from ..request.select import Select
from ..trace.entry import Entry
from ..trace.trace import Trace
from .layout import Kept

_COMPILE_KEYWORDS = ("compile_config", "disable_compile")
# Tokenizers with no limit give a huge number.
_NO_LIMIT = 10**9
_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 5e-2


class Passes:
    """Making one runs a few short trial passes, which show the layout and which shortcuts change nothing."""

    def __init__(self, model: Any, keywords: dict[str, Any], new_tokens: int | None) -> None:
        self._model, self.new_tokens = model, new_tokens or 0
        self._has_encoder = "decoder_input_ids" in model._capture_parameters
        _require_fit(model, keywords, self.new_tokens)
        request = read_request(keywords, model._capture_table.extra_points)
        if request.is_empty():
            raise ValueError(
                "Nothing is selected. Say what to keep, such as output_hidden_states=3 or --hidden-states 3."
            )
        plan = resolve(model, request, generating=bool(new_tokens))
        series = [want.series for want in plan]
        self._series = {(one.member, one.key if one.member == "captured" else None): one for one in series}
        self._keywords = {
            **{f"output_{point}": _for_batches(asked) for point, asked in request.outputs.items()},
            "capture": {name: _for_batches(asked) for name, asked in request.captures.items()},
        }
        self._compiling = {name: keywords[name] for name in _COMPILE_KEYWORDS if name in keywords}
        self._skips_head = "logits_to_keep" in model._capture_parameters and not any(
            want.needs_every_logit for want in plan
        )

        self._stops_early = False
        short, long = ([5 + 7 * index % 23 for index in range(count)] for count in (7, 13))
        [self.trial] = self.rows([short], is_trial=True)
        self.selection = [self._kept(entry) for entry in self.trial._entries]
        if not new_tokens:
            self._stops_early = True
            self._stops_early = self._is_like_trial(self.rows([short], is_trial=True)[0], _FLOAT32_TOLERANCE)
        # `reduce` would see the padded keys, and LongRoPE picks its frequencies by a batch's longest row.
        self.may_pad = (
            not any(one.is_attention and one.is_reduced for one in series)
            and "longrope" not in str(getattr(model.config.get_text_config(), "rope_parameters", ""))
            and self._is_like_trial(self.rows([long, short], is_trial=True)[1], self.tolerance)
        )

    @property
    def tolerance(self) -> float:
        """Of a tensor's norm: what rounding may explain."""
        dtypes = [self._model.dtype, *(entry.tensor.dtype for entry in self.trial._entries)]
        return _FLOAT32_TOLERANCE if all(dtype.itemsize >= 4 for dtype in dtypes) else _NARROW_TOLERANCE

    def longest_text(self, tokenizer: Any, asked: int | None) -> int | None:
        positions = setting(self._model.config.get_text_config(), "max_position_embeddings") or 0
        limits = [
            one for one in (positions, getattr(tokenizer, "model_max_length", None)) if one and 0 < one < _NO_LIMIT
        ]
        if not limits:
            return asked
        # A tokenizer's limit is only the default: some models reach further.
        most = positions if asked is not None and positions in limits else min(limits)
        most -= 0 if self._has_encoder else max(0, self.new_tokens - 1)
        if most < 1:
            raise ValueError(f"{self.new_tokens} new tokens leave no room for a text in this model. Ask for fewer.")
        if asked is not None and asked > most and positions in limits:
            raise ValueError(f"max_length is {asked}, and this model has room for {most} tokens of a text. Lower it.")
        return asked or most

    def most_bytes(self, length: int) -> int:
        prompt = 1 if self._has_encoder else length
        lengths = {"decoder": prompt + max(0, self.new_tokens - 1), "encoder": length * self._has_encoder}
        kept = sum(one.most_bytes(lengths, prompt) for one in self.selection) + 8 * sum(lengths.values())
        # Each tensor has a line in the shard's index.
        return kept * bool(length) + 48 * (len(self.selection) + 1)

    @torch.no_grad()
    def rows(self, texts: list[list[int]], *, is_trial: bool = False) -> list[Trace]:
        inputs = _padded(texts, on_left=bool(self.new_tokens) and not self._has_encoder, device=self._model.device)
        trace = (self._generate(inputs, is_trial) if self.new_tokens else self._forward(inputs)).trace.to("cpu")
        return [self._sliced(trace.row(index)) for index in range(len(texts))]

    def _forward(self, inputs: dict[str, Tensor]) -> Any:
        model, options = self._model, {"return_dict": True, STOP_EARLY: self._stops_early}
        if self._has_encoder:
            inputs["decoder_input_ids"] = torch.full_like(inputs["input_ids"][:, :1], _decoder_start(model))
        options |= {"use_cache": False} if "use_cache" in model._capture_parameters else {}
        with fastest_linears(model):
            return model(**inputs, **options, **self._keywords, **{"logits_to_keep": 1} if self._skips_head else {})

    def _generate(self, inputs: dict[str, Tensor], is_trial: bool) -> Any:
        """Greedy, so that a resumed harvest goes on as it would have."""
        options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": True}
        trial = {"max_new_tokens": 2, "min_new_tokens": 2, "disable_compile": True}
        options |= trial if is_trial else {"max_new_tokens": self.new_tokens, **self._compiling}
        # Only rows that have finished read it.
        return self._model.generate(**inputs, **options, **self._keywords, pad_token_id=0)

    def _kept(self, entry: Entry) -> Kept:
        series = self._series[entry.member, entry.name]
        return Kept.of(entry, series.tokens, series.is_reduced)

    def _sliced(self, row: Trace) -> Trace:
        def sliced(entry: Entry) -> Entry:
            tokens = self._series[entry.member, entry.name].tokens
            if not isinstance(tokens, slice) or entry.positions is None:
                return entry
            index = (*[slice(None)] * (entry.token_axis - 1), tokens)
            return entry._replace(tensor=entry.tensor[index], positions=entry.positions[tokens])

        return Trace(map(sliced, row._entries), **row._token_tensors(), token_strings=None, is_row=True)

    def _is_like_trial(self, row: Trace, tolerance: float) -> bool:
        given, expected = ({one.label: one.tensor.double() for one in trace._entries} for trace in (row, self.trial))
        return given.keys() == expected.keys() and all(
            given[label].shape == tensor.shape and (given[label] - tensor).norm() <= tolerance * tensor.norm()
            for label, tensor in expected.items()
        )


def _require_fit(model: Any, keywords: dict[str, Any], new_tokens: int) -> None:
    points = (*STANDARD_POINTS, *model._capture_table.extra_points)
    known = ("capture", *(f"output_{point}" for point in points), *_COMPILE_KEYWORDS)
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(f"harvest has no keyword {unknown[0]!r}. Besides its own, it takes {', '.join(known)}.")
    if "input_ids" not in model._capture_parameters or model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} does not read text, so it cannot be harvested. Call it directly.")
    if new_tokens and not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate. Drop max_new_tokens.")


def _for_batches(asked: Any) -> Select:
    """A slice counts a text's own tokens, not a batch's padded columns, so it is taken from each row afterwards."""
    select = Select() if asked is True else asked
    return dataclasses.replace(select, tokens="all") if isinstance(select.tokens, slice) else select


def _padded(texts: list[list[int]], *, on_left: bool, device: torch.device) -> dict[str, Tensor]:
    """A row is padded with its own first token, so that a repetition penalty sees no new one."""
    width = max(map(len, texts))
    ids, mask = [], []
    for text in texts:
        padding = width - len(text)
        ids.append(text[:1] * padding + text if on_left else text + text[:1] * padding)
        mask.append(([1] * len(text) + [0] * padding)[:: -1 if on_left else 1])
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def _decoder_start(model: Any) -> int:
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in (getattr(model, "generation_config", None), model.config):
            if isinstance(token := getattr(config, name, None), int):
                return token
    raise ValueError(
        f"{type(model).__name__} names no token for its decoder to start from. Set decoder_start_token_id."
    )
