"""The main job on trained weights."""

import sys

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, WhisperProcessor

from examples.whisper_alignment import read_speech
from hf_capture import CaptureModel
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.processes import REPOSITORY, run
from tests.helpers.reference import EVERYTHING, Pair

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
    # The first token's state reaches 30,000, where stock's own float32 is further from exact than the tolerance.
    for step, (ours, theirs) in enumerate(zip(out.hidden_states, expected.hidden_states, strict=True)):
        real = inputs["attention_mask"].bool() if step == 0 else slice(None)
        ours, theirs = (torch.stack(layers)[:, real] for layers in (ours, theirs))
        assert ((ours - theirs).norm(dim=-1) <= 2e-5 * theirs.norm(dim=-1)).all()
    others = ({key: one[key] for key in one if key != "hidden_states"} for one in (out, expected))
    assert_same_outputs(*others, inputs["attention_mask"])


def test_smollm_in_float64():
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(TEXTS[1], return_tensors="pt")
    pair_of(SMOLLM, torch.float64).check_generate(inputs, max_new_tokens=4)


def test_the_demo_shows_attention_and_speed(tmp_path):
    # Two of the checkpoint's layers keep the compile short.
    AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=2).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    lines = run(
        sys.executable, "examples/demo.py", "--model", tmp_path, "--html", tmp_path / "page"
    ).stdout.splitlines()
    assert len(lines) < 25 and [line.split()[-1] for line in lines[-2:]] == ["tokens/s"] * 2
    assert sum("it looked at" in line for line in lines) == 5 and (tmp_path / "page").exists()
    plain, steered = (line for line in lines if line.startswith("  > "))
    assert plain != steered


def pair_of(name, dtype=torch.float32):
    ours = CaptureModel.from_pretrained(name, dtype=dtype)
    stock = getattr(transformers, type(ours).__name__).from_pretrained(name, dtype=dtype, attn_implementation="eager")
    return Pair(ours, stock)


def tokenized(name, side):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def test_distilgpt2():
    pair_of("distilbert/distilgpt2").check_generate(tokenized("distilbert/distilgpt2", "left"), max_new_tokens=12)


def test_t5_small_with_beams():
    # Its hidden states reach thousands, where float32 rounds more coarsely than the tolerance.
    pair_of("google-t5/t5-small", torch.float64).check_generate(
        tokenized("google-t5/t5-small", "right"), max_new_tokens=8, num_beams=2
    )


def test_whisper_tiny_with_token_timestamps():
    pair, processor = pair_of("openai/whisper-tiny"), WhisperProcessor.from_pretrained("openai/whisper-tiny")
    speech = read_speech(str(REPOSITORY / "examples/speech.wav")).numpy()
    inputs = processor(speech, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    options = {"language": "en", "return_token_timestamps": True, "return_dict_in_generate": True}
    out = pair.ours.generate(**inputs, **options, compile_config=pair.compile_config)
    assert_same_outputs(out, pair.stock.generate(**inputs, **options))
    assert "welcome" in processor.decode(out["sequences"][0]) and pair.compiled_steps == len(out["scores"]) - 1


def test_bert_base_in_one_graph():
    pair = pair_of("google-bert/bert-base-uncased")
    compiled = torch.compile(pair.ours, backend=pair.backend, fullgraph=True)
    pair.check_forward(tokenized("google-bert/bert-base-uncased", "right"), compiled)
    assert len(pair.backend.runs) == 1
