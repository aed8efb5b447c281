"""The main job on trained weights."""


import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from hf_capture import CaptureModel
from hf_capture.testing.comparing import assert_same_outputs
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
