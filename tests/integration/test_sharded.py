"""Tensor parallelism on two real processes. Each must see what one process sees."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from hf_capture import Ablate, Apply, CaptureModel, FallbackWarning, Patch, Select, Steer, harvest
from hf_capture.compat.caches import CACHE
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.points import BLOCK_POINTS, HEAD_POINTS, HookedPair, assert_points_equal, forward_inputs
from tests.helpers.processes import run
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt, tiny_model

EVERY, INPUTS = BLOCK_POINTS + HEAD_POINTS, prompt(7, 4)
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def test_each_of_two_processes_sees_the_whole_model(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    assert run(sys.executable, *launch, "-m", __name__, tmp_path).stdout.count("all is equal") == 2


def change(point, layer, value):
    value = value.clone()
    if point == "head_outputs":
        value[:, :, 2] = 0
    if point == "mlp_act" and layer == 1:
        value[..., [3, 40]] = 2
    if point == "keys":
        value[:, :, 1] += 1
    return value.flip(1) if point == "attentions" and layer == 0 else value


def check_captures_and_edits(pair, reference):
    pair.check_forward(INPUTS, use_cache=False)
    # The cache is each process's own, as in stock.
    out, expected = (call(INPUTS, num_beams=2) for call in (pair.generate, pair.reference))
    assert_same_outputs(
        *({key: one[key] for key in one if key != CACHE} for one in (out, expected)), INPUTS["attention_mask"]
    )
    edits = [
        Ablate("head_outputs", heads=2),
        Patch("mlp_act", 2, features=[3, 40], layers=1),
        Steer("keys", torch.ones(8), heads=1),
        Apply("attentions", lambda weights: weights.flip(1), layers=0),
    ]
    for asking, changing in (({}, None), ({"edits": edits}, change)):
        before = pair.compiled_steps
        trace = pair.generate(INPUTS, capture=[one for one in EVERY if one != "attentions"], **asking).trace
        assert pair.compiled_steps - before == 4
        seen = reference.by_hooks(trace.token_ids, trace.mask, changing)[1]
        assert_points_equal(trace, seen, trace.mask, EVERY)
        # With gradients on, Transformers takes another way through its sharded modules.
        whole = forward_inputs({"input_ids": trace.token_ids, "attention_mask": trace.mask.long()})
        assert_points_equal(pair.ours(**whole, capture=EVERY, **asking).trace, seen, trace.mask, EVERY)


def check_selections(pair):
    inputs, path = prompt(5), "model.layers.1.mlp.up_proj"
    asking = {"output_attentions": Select(layers=1, heads=[3, 0]), "capture": path}
    step = next(iter(pair.ours.stream(**inputs, max_new_tokens=1, **asking)))
    with pair.stock.get_submodule(path).register_forward_hook(lambda *given: seen.append(given[2])):
        seen = []
        expected = pair.stock(**inputs, output_attentions=True)
    torch.testing.assert_close(step.attentions[1], expected.attentions[1][:, [3, 0]], **CLOSE)
    torch.testing.assert_close(step.captured[path], seen[0], **CLOSE)
    inner = pair.ours.model(**inputs, output_attentions=True)
    torch.testing.assert_close(inner.attentions, expected.attentions, **CLOSE)
    with pytest.raises(ValueError, match="cannot be put together"):
        pair.ours(**inputs, capture="model.layers.1.mlp.act_fn")
    with pytest.raises(ValueError, match="split between processes"):
        pair.ours(**inputs, capture="queries", differentiable=True)


def check_harvest(pair, folder):
    texts = [list(range(3, 3 + length)) for length in (4, 9, 6, 2)]
    rows = harvest(pair.ours, texts, folder, output_attentions=1, max_new_tokens=3, shard_size="2KB", progress=False)
    assert len(rows) == 4 and len(rows.manifest["shard_starts"]) > 1
    for row in rows:
        expected = pair.stock(row.token_ids[None], output_attentions=True).attentions[1][0]
        torch.testing.assert_close(row.attentions[1], expected, **CLOSE)


if __name__ == "__main__":
    warnings.simplefilter("error", FallbackWarning)
    folder, hooked = Path(sys.argv[1]), HookedPair.of("llama")
    sharded = CaptureModel.from_pretrained(
        folder / "model", distributed_config=transformers.distributed.DistributedConfig(tp_size=2)
    )
    assert sharded.model.layers[0].self_attn.q_proj.weight.to_local().shape == (16, 32)
    check_captures_and_edits(Pair(sharded, hooked.stock), hooked)
    check_selections(Pair(sharded, hooked.stock))
    check_harvest(Pair(sharded, hooked.stock), folder / "harvest")
    print("all is equal")
    torch.distributed.destroy_process_group()
