"""The main job on trained weights."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from hf_capture import CaptureModel
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.processes import run
from tests.helpers.reference import EVERYTHING

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "Bees make honey from the nectar of flowers, and they store it in"]


def test_smollm_with_inductor_on_a_left_padded_batch():
    inputs = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")(TEXTS, padding=True, return_tensors="pt")
    assert not inputs["attention_mask"].all()
    options = {"max_new_tokens": 16, **EVERYTHING}
    model = CaptureModel.from_pretrained(SMOLLM, dtype=torch.float32)
    out = model.generate(**inputs, **options, compile_config=CompileConfig(fullgraph=True))
    stock = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
    expected = stock.generate(**inputs, **options, return_dict_in_generate=True)
    assert_same_outputs(out, expected, inputs["attention_mask"])


def test_the_demo_shows_attention_and_speed(tmp_path):
    # Two of the checkpoint's layers keep the compile short.
    AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=2).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    lines = run(sys.executable, "examples/demo.py", "--model", tmp_path).stdout.splitlines()
    assert "tokens/s" in lines[-1] and "2 layers of attention" in lines[-1]
    assert lines[-3].count("@") >= 3
