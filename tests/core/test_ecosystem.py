"""The libraries that take a Transformers model, used for real."""

import copy
import pickle
from threading import Thread

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import convert_to_fp32, send_to_device
from peft import LoraConfig, get_peft_model
from transformers import TextIteratorStreamer, Trainer, TrainingArguments, pipeline

from hf_capture import CaptureModel, FallbackWarning, Select
from hf_capture.compat.outputs import map_tensors
from tests.helpers.reference import EVERYTHING, Pair
from tests.helpers.tiny import prompt, tiny_model, tiny_tokenizer

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def accelerate_forgets():
    yield
    AcceleratorState._reset_state(True)


def test_pipeline(llama):
    options, runs = {"max_new_tokens": 5, "do_sample": False}, llama.compiled_steps
    ours, stock = (
        pipeline("text-generation", model, tokenizer=tiny_tokenizer(), device="cpu")
        for model in (llama.ours, llama.stock)
    )
    assert ours("w5 w9 w30", **options, compile_config=llama.compile_config) == stock("w5 w9 w30", **options)
    assert llama.compiled_steps == runs + 4


def test_trainer_with_a_loss_on_captured_tensors(tmp_path):
    class Regularised(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            out = model(**inputs, output_attentions=True)
            loss = out.loss + out.attentions[1].square().mean()
            return (loss, out) if return_outputs else loss

    rows = [{"input_ids": ids, "labels": ids, "unused": "text"} for ids in prompt(*[8] * 6)["input_ids"]]
    pair, results = Pair.tiny(), []
    for model in (pair.ours, pair.stock):
        settings = {"max_steps": 3, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.05}
        settings |= {"gradient_checkpointing": True, "use_cpu": True, "report_to": [], "save_strategy": "no"}
        trainer = Regularised(model, TrainingArguments(tmp_path, **settings), train_dataset=rows)
        trainer.train()
        results.append((model.state_dict(), trainer.predict(rows).predictions))
    torch.testing.assert_close(*results, **CLOSE)
    assert not torch.equal(pair.ours.lm_head.weight, tiny_model().lm_head.weight)


def with_lora(model):
    torch.manual_seed(4)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_peft_lora(wrapped_first):
    ours = with_lora(CaptureModel.wrap(tiny_model()) if wrapped_first else tiny_model())
    CaptureModel.wrap(ours.get_base_model())
    pair = Pair(ours, with_lora(tiny_model(attention="eager")))
    pair.check_forward(prompt(9, 4))
    adapted = pair.check_generate(prompt(9, 4))
    with pair.ours.disable_adapter(), pair.stock.disable_adapter():
        assert not torch.equal(pair.check_generate(prompt(9, 4)).attentions[1][0], adapted.attentions[1][0])
    assert ours(**prompt(7), capture={"model.layers.0.self_attn.q_proj": True}).trace.captured


def test_accelerates_prepare_with_mixed_precision():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(CaptureModel.wrap(tiny_model()))
    out = model(**prompt(9, 4), output_attentions=[1], capture={"model.norm": True})
    with torch.autocast("cpu"):
        expected = CaptureModel.wrap(tiny_model())(**prompt(9, 4), output_attentions=[1]).trace.attentions[1]
    torch.testing.assert_close(out.trace.attentions[1], expected.float(), rtol=0, atol=0)
    unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    Pair(unwrapped, tiny_model(attention="eager")).check_generate(prompt(9, 4))


def test_accelerates_prepare():
    pair = Pair.tiny()
    pair.ours = Accelerator(cpu=True).prepare(pair.ours)
    pair.check_forward(prompt(9, 4))
    pair.check_generate(prompt(9, 4))


def test_device_map_with_offload(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "model.layers.0"), "cpu")
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    model = CaptureModel.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    pair = Pair(model, tiny_model(attention="eager"))
    assert len(pair.check_forward(prompt(9, 4)).trace.attentions) == 3
    with pytest.warns(FallbackWarning, match="Accelerate moves"):
        pair.check_generate(prompt(9, 4), compiled=False)
        trace = pair.generate(prompt(7), capture={"model.layers.*.mlp.up_proj": True}).trace
    assert [tensor.shape for tensor in trace.captured.values()] == [(1, 11, 48)] * 3
    # The block that stays in memory is compiled, once for each of the two requests.
    assert pair.graphs == 2


def test_text_iterator_streamer(llama):
    tokenizer, outs = tiny_tokenizer(), []
    streamer = TextIteratorStreamer(tokenizer, timeout=120)
    thread = Thread(target=lambda: outs.append(llama.check_generate(prompt(7), ours_only={"streamer": streamer})))
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer.decode(outs[0].sequences[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_of_a_model_after_capture(duplicate):
    pair, asking = Pair.tiny(), {"capture": {"model.layers.*.mlp.up_proj": True, "queries": True}}
    pair.ours.gradient_checkpointing_enable()
    pair.ours.disable_input_require_grads()
    expected = pair.ours(**prompt(7), **asking, **EVERYTHING).trace.captured
    copied = Pair(duplicate(pair.ours), pair.stock)
    copied.check_forward(prompt(9, 4))
    torch.testing.assert_close(copied.ours(**prompt(7), **asking, **EVERYTHING).trace.captured, expected)


MOVES = {
    "pytree": lambda out: map_tensors(torch.clone, out),
    "send_to_device": lambda out: send_to_device(out, "cpu"),
    "convert_to_fp32": convert_to_fp32,
    "deepcopy": copy.deepcopy,
    "pickle": lambda out: pickle.loads(pickle.dumps(out)),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("call", ["forward", "generate"])
def test_the_trace_survives_a_move_of_the_output(llama, move, call):
    asking = {**EVERYTHING, "output_attentions": Select(heads=1), "capture": {"model.norm": True}}
    with torch.no_grad():
        out = (
            llama.ours(**prompt(9, 4), **asking)
            if call == "forward"
            else llama.generate(prompt(9, 4), **asking, disable_compile=True)
        )
    moved = MOVES[move](out)
    assert type(moved) is type(out) and list(moved) == list(out)
    for member in ("attentions", "hidden_states", "captured", "token_ids", "mask"):
        torch.testing.assert_close(getattr(moved.trace, member), getattr(out.trace, member))


def test_a_pytree_map_reaches_captured_modules(llama):
    out = map_tensors(
        lambda x: x.double() if x.is_floating_point() else x, llama.ours(**prompt(7), capture="model.norm")
    )
    assert out.trace.captured["model.norm"].dtype == torch.float64
