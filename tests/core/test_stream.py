import threading
import weakref

import pytest
import torch

from hf_capture import Select, Steer
from hf_capture.model.state import state_of
from tests.helpers.processes import run_in_new_process
from tests.helpers.reference import EVERYTHING, Pair
from tests.helpers.tiny import prompt


def stream(pair, inputs, **options):
    torch.manual_seed(1)
    return pair.ours.stream(
        **inputs, **{"max_new_tokens": 5, "compile_config": pair.compile_config, **EVERYTHING, **options}
    )


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"prefill_chunk_size": 4}], ids=str)
def test_steps_hold_what_generate_gives(llama, options):
    inputs = prompt(9, 4)
    options = {**options, "eos_token_id": llama.generate(inputs, **options).sequences[0, 10].item()}
    out, runs = llama.generate(inputs, **options), llama.compiled_steps
    steps = list(stream(llama, inputs, **options))
    assert torch.equal(torch.stack([step.token_ids for step in steps], 1), out.sequences[:, 9:])
    assert [step.finished.tolist() for step in steps[:3]] == [[False, False], [True, False], [True, False]]
    torch.testing.assert_close(torch.cat([step.hidden_states[2] for step in steps], 1), out.trace.hidden_states[2])
    torch.testing.assert_close(steps[3].attentions[1], out.trace.attentions[1][:, :, 11:12, :12])
    assert llama.compiled_steps == runs + 4 and [step.index for step in steps] == list(range(5))


def test_the_last_token_of_each_step_with_an_edit(llama):
    options = {"edits": [Steer("model.layers.0", torch.ones(32))], "disable_compile": True}
    steps = stream(llama, prompt(7), capture={"lm_head": Select(tokens="last")}, **options)
    for step in steps:
        assert step.captured["lm_head"].shape == (1, 1, 97) and step.captured["lm_head"].argmax() == step.token_ids
        assert step.trace.positions("captured", "lm_head").tolist() == [[6 + step.index]]
    assert step.token_ids == llama.generate(prompt(7), **options).sequences[0, -1]


def test_nothing_is_computed_ahead_and_no_step_is_kept(llama):
    runs, steps = llama.compiled_steps, stream(llama, prompt(7))
    for index in range(5):
        step = next(steps)
        assert llama.compiled_steps == runs + index
        held = [weakref.ref(one) for one in (step, step._source.tensors["values"]["attentions"][0][0])]
        del step
        # The loop holds the prompt's output until its first step.
        assert index == 0 or all(one() is None for one in held)
    steps.close()


def test_leaving_the_loop_stops_decoding_and_frees_the_cache():
    pair = Pair.tiny()
    for step in stream(pair, prompt(7), max_new_tokens=400):
        if step.index == 2:
            assert not state_of(pair.ours).resources.pool._idle
            break
    assert pair.compiled_steps == 2 and len(state_of(pair.ours).resources.pool._idle) == 1
    assert not any(thread.name == "hf_capture stream" for thread in threading.enumerate())
    pair.check_generate(prompt(7))


def two_cold_streams():
    for _ in range(2):
        pair = Pair.tiny()
        assert len(list(stream(pair, prompt(7), max_new_tokens=4))) == 4 and pair.compiled_steps == 3


def test_a_process_outlives_the_thread_of_its_first_compile():
    run_in_new_process(two_cold_streams)


def test_the_body_of_the_loop_is_ordinary_code(llama):
    for _ in stream(llama, prompt(7), max_new_tokens=3):
        assert torch.is_grad_enabled()
        llama.check_generate(prompt(7, seed=2))


def test_the_callers_autocast_applies(llama):
    with torch.autocast("cpu"):
        step = next(stream(llama, prompt(7), capture={"lm_head": True}))
    assert step.captured["lm_head"].dtype == torch.bfloat16


def test_errors_reach_the_caller(llama):
    with pytest.raises(IndexError, match="index 9"):
        next(stream(llama, prompt(7), output_attentions=9))
    steps = stream(
        llama, prompt(7), output_hidden_states=Select(tokens="generated", reduce=lambda x: 1 / 0), disable_compile=True
    )
    assert not next(steps).hidden_states
    with pytest.raises(ZeroDivisionError):
        next(steps)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "a later step may replace any token"),
        ({"prompt_lookup_num_tokens": 2}, "one token at a time"),
        ({"output_scores": True}, "Capture the output layer"),
        ({"output_attentions": Select(tokens=slice(-3, None))}, "counts from an end"),
    ],
)
def test_what_cannot_be_streamed_is_refused_at_once(llama, options, reason):
    with pytest.raises(ValueError, match=reason):
        stream(llama, prompt(7), **options)
