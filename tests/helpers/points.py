"""The named points of a stock model, reached by plain hooks from a hand-written table, and an attention function."""

from contextlib import ExitStack, contextmanager

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from .reference import Pair
from .tiny import tiny_model

LLAMA = {
    "blocks": "model.layers",
    "attn_in": ">self_attn",
    "attn_out": "self_attn",
    "resid_mid": "=post_attention_layernorm",
    "mlp_in": ">mlp",
    "mlp_act": ">mlp.down_proj",
    "mlp_out": "mlp",
}
# ">" is a module's input, and "=" is its input changed in place.
PATHS = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "granite": LLAMA,
    "gemma2": LLAMA
    | {
        "attn_out": "post_attention_layernorm",
        "resid_mid": "=pre_feedforward_layernorm",
        "mlp_out": "post_feedforward_layernorm",
    },
    "gpt2": LLAMA
    | {"blocks": "transformer.h", "attn_in": ">attn", "attn_out": "attn", "resid_mid": "=ln_2", "mlp_act": "mlp.act"},
}
SETTINGS = {
    "granite": {"residual_multiplier": 0.3, "logits_scaling": 4.0},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "sliding_window": 5},
}
BLOCK_POINTS = ["resid_pre", "attn_in", "attn_out", "resid_mid", "mlp_in", "mlp_act", "mlp_out", "resid_post"]
HEAD_POINTS = ["queries", "keys", "values", "attn_scores", "attentions", "head_outputs"]
KEYED = ("attn_scores", "attentions")
LOWEST = torch.finfo(torch.float32).min
_visit = []


def _attention(module, query, key, value, attention_mask, scaling=None, softcap=None, **kwargs):
    def visit(point, tensor):
        return _visit[-1](point, module.layer_idx, tensor) if _visit else tensor

    query, key, value = (
        visit(point, states.transpose(1, 2)).transpose(1, 2)
        for point, states in (("queries", query), ("keys", key), ("values", value))
    )
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    scores = query @ key.mT * scaling
    scores = visit("attn_scores", (scores if softcap is None else softcap * (scores / softcap).tanh()) + attention_mask)
    weights = visit("attentions", scores.softmax(-1) * (scores > LOWEST).any(-1, keepdim=True))
    return visit("head_outputs", (weights @ value).transpose(1, 2)).contiguous(), weights


AttentionInterface.register("written_out", _attention)
AttentionMaskInterface.register("written_out", AttentionMaskInterface()["eager"])


class HookedPair(Pair):
    @classmethod
    def of(cls, family, backend="eager", attention=None):
        settings = SETTINGS.get(family, {})
        pair = cls.tiny(family, backend, attention, **settings)
        pair.family, pair.hooked = family, tiny_model(family, "written_out", **settings)
        inputs = {"input_ids": torch.arange(3, 12)[None]}
        torch.testing.assert_close(pair.hooked(**inputs).logits, pair.stock(**inputs).logits, rtol=1e-4, atol=1e-4)
        return pair

    def by_hooks(self, ids, mask, change=None):
        """The logits of one pass, and each point's values by layer. `change(point, layer, value)` may edit them."""
        seen = {point: {} for point in BLOCK_POINTS + HEAD_POINTS}

        def visit(point, layer, value):
            # A tensor of its own, so that its gradient is only what flows through this point.
            value = (value if change is None else change(point, layer, value)).clone()
            seen[point][layer] = value
            return value.clone()

        with self._visiting(visit):
            positions = (mask.long().cumsum(1) - 1).clamp(min=0)
            return self.hooked(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits, seen

    @contextmanager
    def _visiting(self, visit):
        paths = {"resid_pre": ">", **PATHS[self.family], "resid_post": ""}
        multiplier = getattr(self.hooked.config, "residual_multiplier", 1)

        def hook(module, point, layer, kind):
            scale = multiplier if point.endswith("_out") else 1

            def before(_, args, kwargs):
                value = args[0] if args else kwargs["hidden_states"]
                value = value.copy_(visit(point, layer, value.clone())) if kind == "=" else visit(point, layer, value)
                return ((value, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": value})

            def after(_, args, output):
                value = visit(point, layer, scale * (output[0] if isinstance(output, tuple) else output)) / scale
                return (value, *output[1:]) if isinstance(output, tuple) else value

            if kind in (">", "="):
                return module.register_forward_pre_hook(before, with_kwargs=True)
            return module.register_forward_hook(after)

        with ExitStack() as undo:
            for layer, block in enumerate(self.hooked.get_submodule(paths.pop("blocks"))):
                for point, path in paths.items():
                    undo.enter_context(hook(block.get_submodule(path.lstrip(">=")), point, layer, path[:1]))
            _visit.append(visit)
            undo.callback(_visit.pop)
            yield


def forward_inputs(inputs):
    """With the positions that `generate` gives a padded row."""
    return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def held(trace, point):
    return trace.attentions if point == "attentions" else trace.captured[point]


def without_padding(value, mask, point):
    real = mask.bool()[:, None] if point in KEYED else mask.bool()
    return torch.where(real.reshape(*real.shape, *[1] * (value.ndim - real.ndim)), value, 0)


def assert_points_equal(trace, seen, mask, points):
    for point in points:
        assert sorted(held(trace, point)) == sorted(seen[point])
        for layer, value in seen[point].items():
            expected, place = without_padding(value.detach(), mask, point), f"{point} at layer {layer}"
            torch.testing.assert_close(
                held(trace, point)[layer],
                expected,
                rtol=2e-4,
                atol=2e-4,
                msg=lambda text, place=place: f"{place}: {text}",
            )
