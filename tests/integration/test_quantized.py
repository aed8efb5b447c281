"""Weights quantized by the real libraries. The reference is stock Transformers over the same quantized weights."""

import warnings

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from hf_capture import Apply, CaptureModel, FallbackWarning, harvest
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt, tiny_model

PATH, CLOSE = "model.layers.1.mlp.up_proj", {"rtol": 1e-4, "atol": 1e-4}


def torchao_settings():
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


SETTINGS = {
    "torchao": torchao_settings,
    "bitsandbytes": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "quanto": lambda: transformers.QuantoConfig(weights="int8"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(folder)
    return folder


def pair_of(folder, library, backend="eager"):
    ours, stock = (
        kind.from_pretrained(folder, quantization_config=SETTINGS[library](), device_map="cpu", **more)
        for kind, more in ((CaptureModel, {}), (AutoModelForCausalLM, {"attn_implementation": "eager"}))
    )
    return Pair(ours, stock, backend)


@pytest.mark.parametrize("library", SETTINGS)
@torch.no_grad()
def test_captures_edits_streams_and_harvests(folder, library, tmp_path):
    pair, inputs, seen = pair_of(folder, library), prompt(6), []
    with warnings.catch_warnings():
        warnings.simplefilter("error" if library == "torchao" else "ignore", FallbackWarning)
        pair.check_forward(prompt(7, 4))
        asking = {"capture": [PATH, "mlp_act"], "edits": [Apply(PATH, torch.tanh)], "max_new_tokens": 5}
        out = pair.generate(inputs, **asking)
        steps = list(pair.ours.stream(**inputs, **asking, compile_config=pair.compile_config))
    with pair.stock.get_submodule(PATH).register_forward_hook(lambda *got: seen.append(got[2].tanh()) or seen[-1]):
        assert torch.equal(out.sequences, pair.reference(inputs).sequences)
    for values in (out.trace.captured[PATH], torch.cat([step.captured[PATH] for step in steps], 1)):
        torch.testing.assert_close(values, torch.cat(seen, 1), **CLOSE)
    [row] = harvest(pair.ours, inputs["input_ids"].tolist(), tmp_path, output_hidden_states=2, progress=False)
    expected = pair.stock(**inputs, output_hidden_states=True).hidden_states[2][0]
    torch.testing.assert_close(row.hidden_states[2], expected, **CLOSE)


def test_torchao_weights_are_replayed_through_inductor(folder):
    pair = pair_of(folder, "torchao", "inductor")
    pair.check_generate(prompt(6))
    assert pair.steps[-1].is_replayed


def test_a_lora_over_four_bits(folder):
    pair = pair_of(folder, "bitsandbytes")
    adapted = []
    for model in (pair.ours, pair.stock):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, settings).eval())
    Pair(*adapted).check_generate(prompt(7, 4))
