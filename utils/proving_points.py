"""For the census: which named points a model has, each proved by what it must add up to, or by what it must cause."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_capture import Patch
from hf_capture.points.finding import located
from hf_capture.points.flow import is_projection
from hf_capture.points.point import BLOCK_POINTS
from utils.tiny_models import VOCABULARY

PROVED, ABSENT, REFUSED, WRONG = "proved", "no such part", "refused", "WRONG"
POINTS = (*BLOCK_POINTS, "attn_scores", "unembed")
# The words of the refusals that say that the architecture has no such thing.
_NO_SUCH_PART = (
    "its blocks have no",
    "mixture of experts",
    "a norm stands in",
    "scales or shifts the stream",
    "does not read the stream that",
    "adds more than one attention",
    "more than two sublayers",
    "in several parts",
    "not one vector for each token",
)
# Given another text's value at the first, the model must give that text's value at the first of the others that it has.
_CAUSES = {
    "resid_pre": ("resid_post",),
    "attn_in": ("attn_out", "head_outputs"),
    "resid_mid": ("resid_post",),
    "mlp_in": ("mlp_out", "mlp_act"),
    "mlp_act": ("mlp_out",),
}


class Proofs:
    def __init__(self, model: Any, stock: Any) -> None:
        self._model, self._stock = model, stock
        ids = torch.randint(3, VOCABULARY - 1, (3, 2, 7), generator=torch.Generator().manual_seed(1))
        has_encoder = "decoder_input_ids" in model._capture_parameters
        texts = [{"input_ids": ids[2], "decoder_input_ids": one} if has_encoder else {"input_ids": one} for one in ids]
        self._inputs, self._other = texts[:2]
        model.capture_points()
        self._found = {name: located(model, name) for name in BLOCK_POINTS}

    @torch.no_grad()
    def verdicts(self) -> dict[str, str]:
        proofs: dict[str, Callable[[], bool]] = {"attn_scores": self._scores_give_weights, "unembed": self._unembeds}
        verdicts = {}
        for name in POINTS:
            if name in BLOCK_POINTS and not self._layers(name):
                found = self._found[name]
                reasons = [found] if isinstance(found, str) else list(found[0].values())
                is_absent = all(any(words in str(why) for words in _NO_SUCH_PART) for why in reasons)
                verdicts[name] = ABSENT if is_absent else REFUSED
                continue
            try:
                verdicts[name] = PROVED if (proofs[name]() if name in proofs else self._holds(name)) else WRONG
            except ValueError as refusal:
                lacks_attention = name == "attn_scores" and not self._stock_weights()
                verdicts[name] = ABSENT if lacks_attention or any(map(str(refusal).count, _NO_SUCH_PART)) else REFUSED
        return verdicts

    def agrees_with(self, other_stock: Any) -> bool:
        return _is_near(other_stock(**self._inputs).logits, self._stock(**self._inputs).logits)

    def _layers(self, name: str) -> list[int]:
        if name not in self._found:
            return list(self._model._capture_table.attending)
        found = self._found[name]
        return [] if isinstance(found, str) else [at for at, one in found[0].items() if not isinstance(one, str)]

    def _read(self, name: str, layer: int, inputs: dict[str, Tensor], *edits: Any) -> Tensor:
        return self._model(**inputs, capture={name: [layer]}, edits=edits).trace.captured[name][layer]

    def _holds(self, name: str, /) -> bool:
        return all(
            self._is_in_stock(name, at) and self._adds_up(name, at) and self._causes(name, at)
            for at in self._layers(name)
        )

    def _is_in_stock(self, name: str, layer: int) -> bool:
        """A plain hook at the same place sees the same. The neurons are what a projection reads."""
        point, seen = self._found[name][0][layer], []
        assert not isinstance(point, str)
        module = self._stock.get_submodule(point.module)

        def keep(*values: Any) -> None:
            first = next(one for one in values if isinstance(one, Tensor | tuple | list))
            seen.append((first if isinstance(first, Tensor) else first[0]).clone())

        if point.slot in ("output", "scaled"):
            hook = module.register_forward_hook(lambda _, args, output: keep(output))
        else:
            hook = module.register_forward_pre_hook(lambda _, a, k: keep(*a, *k.values()), with_kwargs=True)
        with hook:
            self._stock(**self._inputs)
        ours = self._read(name, layer, self._inputs)
        return _is_near(ours, seen[0].reshape(ours.shape) * point.scale) and (
            name != "mlp_act" or is_projection(module)
        )

    def _adds_up(self, name: str, layer: int) -> bool:
        if name not in ("attn_out", "mlp_out", "resid_mid"):
            return True
        addends = ["attn_out"] if name == "resid_mid" else ["attn_out", "mlp_out"]
        lacking = [one for one in addends if layer not in self._layers(one)]
        # The sum cannot be formed if a part is there and has been refused, as beside cross-attention.
        if any(not isinstance(found := self._found[one], str) and layer in found[0] for one in lacking):
            return True
        total = sum(self._read(one, layer, self._inputs) for one in ("resid_pre", *addends) if one not in lacking)
        return _is_near(total, self._read("resid_mid" if name == "resid_mid" else "resid_post", layer, self._inputs))

    def _causes(self, name: str, layer: int) -> bool:
        effect = next((one for one in _CAUSES.get(name, ()) if layer in self._layers(one)), None)
        if effect is None:
            return True
        patch = Patch(name, self._read(name, layer, self._other), layers=layer)
        given, wanted = self._read(effect, layer, self._inputs, patch), self._read(effect, layer, self._other)
        plain = self._read(effect, layer, self._inputs)
        # Some blocks also read the embeddings, the token ids or an earlier layer. Then the edit must take effect.
        return _is_near(given, wanted) or (self._reads_more(layer) and not _is_near(given, plain))

    def _reads_more(self, layer: int) -> bool:
        """Whether, in stock, the block's output depends on the text in any way but through its first input."""
        block, seen = self._stock.get_submodule(self._found["resid_pre"][0][layer].module), []  # type: ignore
        first = self._read("resid_pre", layer, self._other)

        def replace(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return ((first.clone(), *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": first.clone()})

        with (
            block.register_forward_pre_hook(replace, with_kwargs=True),
            block.register_forward_hook(lambda *got: seen.append(got[2] if torch.is_tensor(got[2]) else got[2][0])),
        ):
            self._stock(**self._inputs), self._stock(**self._other)
        return not _is_near(*seen)

    def _stock_weights(self) -> list[Tensor]:
        try:
            out = self._stock(**self._inputs, output_attentions=True)
        except AttributeError:
            return []
        return [one for one in out.get("decoder_attentions") or out.get("attentions") or () if torch.is_tensor(one)]

    def _scores_give_weights(self) -> bool:
        """Up to each query's total, which a sink lowers."""
        scores = self._model(**self._inputs, capture="attn_scores").trace.captured["attn_scores"].values()
        weights = [one / one.sum(-1, keepdim=True) for one in self._stock_weights()]
        return len(scores) == len(weights) and all(map(_is_near, (one.softmax(-1) for one in scores), weights))

    def _unembeds(self) -> bool:
        last = self._model(**self._inputs, capture={"resid_post": -1}).trace.captured["resid_post"][-1]
        return _is_near(self._model.unembed(last), self._stock(**self._inputs).logits)


def _is_near(given: Any, expected: Tensor) -> bool:
    return given.shape == expected.shape and bool((given - expected).norm() <= 1e-4 * expected.norm())
