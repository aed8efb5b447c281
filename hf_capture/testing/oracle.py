"""The differential tester's reference: a stock model, edited and read with plain hooks, one position at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from .draws import INPUT


def tokens_of_row(tokens: Any, row: int, rows: int) -> Any:
    """Beams repeat each prompt's own."""
    return tokens[row * len(tokens) // rows] if isinstance(tokens, tuple) and isinstance(tokens[0], tuple) else tokens


def positions_of(tokens: Any, mask: list[bool], prompt_length: int, call: str) -> list[int]:
    """Written out from the manual, and not shared with the code that it checks."""
    every, real = range(len(mask)), [at for at, is_real in enumerate(mask) if is_real]
    last_prompt = [at for at in real if at < prompt_length][-1:]
    if isinstance(tokens, int):
        return [tokens]
    if isinstance(tokens, tuple):
        return sorted({at for one in tokens for at in positions_of(one, mask, prompt_length, call)})
    if isinstance(tokens, slice):
        return list(every[tokens])
    if tokens == "last":
        return last_prompt + list(every[prompt_length:]) if call == "stream" else real[-1:]
    words = {"all": every, "prompt": every[:prompt_length], "generated": every[prompt_length:]}
    return last_prompt if tokens == "last_prompt" else list(words[tokens])


class Oracle:
    _is_paused: ClassVar[list[bool]] = []

    def __init__(self, model: Any, point: str, prompt_length: int, virtual_tokens: int) -> None:
        self._model, self._point, self._virtual = model, point, virtual_tokens
        self.has_encoder = model.config.is_encoder_decoder
        self.prompt_length = 1 if self.has_encoder else prompt_length
        self.edit: tuple[str, Any, Callable[[Tensor], Tensor]] | None = None
        # For each pass: where it began, its batch and tokens, and its value in each layer.
        self._passes: list[tuple[int, tuple[int, int], dict[int | None, Tensor]]] = []
        self._mask: Tensor | None = None
        self._follows_tokens = (
            "." not in point or self._sample_of(point).shape[:2] in ((3, 13), (1, 13)) or self._is_flat(point)
        )

    @classmethod
    @contextmanager
    def paused(cls) -> Iterator[None]:
        cls._is_paused.append(True)
        try:
            yield
        finally:
            cls._is_paused.pop()

    @staticmethod
    def depends_on_passes(model: Any) -> bool:
        return "sliding_window" in vars(model.config) and not hasattr(type(model.config), "sliding_window")

    def width_of(self, path: str) -> int:
        return self._sample_of(path).shape[-1]

    @contextmanager
    def watching(self) -> Iterator[None]:
        model = self._model
        with ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(self._begin, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(self._end))
            if "." in self._point:
                hooks.enter_context(self._hooked(self._point, self._keep))
            if self.edit is not None:
                hooks.enter_context(self._hooked(self.edit[0], self._change, prepend=True))
            yield

    def has_read(self, position: int) -> bool:
        return position >= self._passes[0][0]

    def mask_after(self, mask: Tensor, output: Any, ends: Any) -> Tensor:
        """Which positions a row really read: not padding, and not its last token or any after it."""
        mask = torch.ones(len(mask), self.prompt_length) if self.has_encoder else mask.cpu()
        if "sequences" not in output:
            return mask.bool()
        new = output.sequences[:, self.prompt_length :].cpu()
        ends = self._model.generation_config.eos_token_id if ends is None else ends
        is_end = torch.isin(new, torch.tensor([] if ends is None else ends))
        return torch.cat([mask.bool(), is_end.cumsum(1)[:, :-1] == 0], 1)

    def values(self, layers: tuple[int, ...] | None, beams: Tensor | None, length: int) -> dict[int | None, Any]:
        """Each layer as `[batch, position, ...]`. What does not follow the tokens comes as a list of its passes."""
        numbers = list(self._passes[0][2])
        found: dict[int | None, Any] = {}
        for layer in numbers if layers is None else [numbers[index] for index in layers]:
            if not self._follows_tokens:
                found[layer] = [held[layer] for _, _, held in self._passes]
                continue
            columns: dict[int, Tensor] = {}
            for step, (start, shape, held) in enumerate(self._passes):
                value = held[layer]
                if self._point == "attentions":
                    end = start + shape[1]
                    value = torch.nn.functional.pad(value, (end - value.shape[-1], length - end)).transpose(1, 2)
                value = value.reshape(*shape, -1) if value.ndim == 2 else value.expand(shape[0], *value.shape[1:])
                if beams is not None and step >= beams.shape[1]:
                    break
                value = value if beams is None else value[beams[:, step].clamp(min=0).cpu()]
                columns = dict(enumerate(value.unbind(1), start)) | columns
            blank = torch.zeros_like(next(iter(columns.values())))
            found[layer] = torch.stack([columns.get(at, blank) for at in range(length)], 1)
        return found

    def _begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return None
        prefix = "decoder_" * self.has_encoder
        tokens = kwargs.get(f"{prefix}input_ids")
        tokens = kwargs[f"{prefix}inputs_embeds"] if tokens is None else tokens
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        if not self._passes:
            self._mask = None if self.has_encoder else kwargs.get("attention_mask")
            self.prompt_length = tokens.shape[1] if self.has_encoder else self.prompt_length
        start = 0 if cache is None else int(cache.get_seq_length())
        self._passes.append((start, (tokens.shape[0], tokens.shape[1]), {}))
        return args, kwargs | ({} if "." in self._point else {f"output_{self._point}": True})

    def _end(self, model: Any, args: Any, output: Any) -> None:
        if not self._is_paused and "." not in self._point:
            layers = output["decoder_" * self.has_encoder + self._point]
            self._passes[-1][2].update({layer: value.cpu().clone() for layer, value in enumerate(layers)})

    def _hooked(self, path: str, visit: Callable[[Any], Any], *, prepend: bool = False) -> Any:
        """`visit` gets the module's output or its first input, and may return another."""
        module = self._model.get_submodule(path.removesuffix(INPUT))
        if not path.endswith(INPUT):
            return module.register_forward_hook(lambda *given: visit(given[2]), prepend=prepend)

        def before(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            changed = visit(args[0] if args else kwargs["hidden_states"])
            if changed is None:
                return None
            return ((changed, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": changed})

        return module.register_forward_pre_hook(before, with_kwargs=True, prepend=prepend)

    def _keep(self, output: Any) -> None:
        if not self._is_paused:
            self._passes[-1][2][None] = _first(output).cpu().clone()

    def _change(self, output: Any) -> Any:
        if self._is_paused:
            return None
        assert self.edit is not None
        (_, tokens, change), (start, shape, _), value = self.edit, self._passes[-1], _first(output)
        is_selected = torch.zeros(shape, dtype=torch.bool, device=value.device)
        for row in range(shape[0]):
            mask = [True] * self.prompt_length if self._mask is None else self._mask[row, self._virtual :].tolist()
            chosen = positions_of(
                tokens_of_row(tokens, row, shape[0]), mask + [True] * 99, self.prompt_length, "generate"
            )
            for index in range(shape[1]):
                is_selected[row, index] = tokens == "all" or start + index - self._virtual in chosen
        changed = torch.where(is_selected.reshape(*value.shape[:-1], 1), change(value), value)
        return (changed, *output[1:]) if isinstance(output, tuple) else changed

    def _is_flat(self, path: str) -> bool:
        return self._sample_of(path).shape[:-1] == (3 * 13,)

    def _sample_of(self, path: str) -> Tensor:
        """For 3 rows of 13 tokens."""
        seen, ids = [], torch.full((3, 13), 5, device=self._model.device)
        with self._hooked(path, lambda value: seen.append(_first(value))):
            self._model(input_ids=ids, **{"decoder_input_ids": ids} if self.has_encoder else {})
        return seen[0]


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
