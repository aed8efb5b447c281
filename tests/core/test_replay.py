"""What a CPU can check of the decode step's CUDA path."""

import pytest
import torch
from transformers import CompileConfig

from hf_capture import FallbackError, FallbackWarning
from hf_capture.capture.attention import fused_one_query
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt, tiny_model

STEPS = 9


def check_replayed(pair, inputs, **options):
    """Returns how many steps ran the compiled graph's Python."""
    runs = len(pair.backend.runs)
    options["max_new_tokens"] = STEPS + 1
    assert_same_outputs(pair.generate(inputs, **options), pair.reference(inputs, **options), inputs["attention_mask"])
    return len(pair.backend.runs) - runs


def test_input_addresses_never_change_between_steps_or_calls(llama):
    start = len(llama.backend.runs)
    llama.check_generate(prompt(9, 4))
    llama.check_generate(prompt(20, 30, seed=1))
    first, *others = llama.backend.runs[start:]
    assert len(others) == 7 and all(addresses == first for addresses in others)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_a_step_replays_without_its_python_and_reads_nothing_from_the_host(tape, family):
    pair = Pair.tiny(family, "aot_eager")
    # Two guarded steps, then the warm-up and the recording.
    assert check_replayed(pair, prompt(4, 2)) == 4
    assert check_replayed(pair, prompt(20, 11, seed=1), do_sample=True) == 1
    assert check_replayed(pair, prompt(6, seed=2), num_beams=2) == 1
    assert tape.recordings == 1


def test_each_bucket_has_its_own_recording(tape):
    check_replayed(Pair.tiny(), prompt(124))
    assert tape.recordings == 2


@pytest.mark.parametrize("change", ["assigned weights", "copied weights", "attribute"])
def test_a_recording_follows_a_changed_model(tape, change):
    pair = Pair.tiny()
    check_replayed(pair, prompt(7))
    for model in (pair.ours, pair.stock):
        if change == "attribute":
            model.model.layers[1].self_attn.scaling = 0.1
        else:
            model.load_state_dict(tiny_model(seed=5).state_dict(), assign=change == "assigned weights")
    check_replayed(pair, prompt(7))
    assert tape.recordings == (1 if change == "copied weights" else 2)


def test_a_mismatch_warns_once_and_decodes_without_graphs(tape):
    tape.after_replay = lambda outputs: outputs[-1].add_(1)
    pair = Pair.tiny()
    with pytest.warns(FallbackWarning, match="without CUDA graphs.*different outputs") as caught:
        check_replayed(pair, prompt(7))
        assert check_replayed(pair, prompt(7)) == STEPS
    assert [warning.category for warning in caught].count(FallbackWarning) == 1


def test_a_failed_recording_warns_and_is_an_error_under_fullgraph(tape):
    def fail(run):
        run()
        raise RuntimeError("operation not permitted when stream is capturing")

    tape.record = fail
    pair = Pair.tiny()
    with pytest.warns(FallbackWarning, match="not permitted when stream is capturing"):
        check_replayed(pair, prompt(7))
    with pytest.raises(FallbackError, match="without CUDA graphs"):
        pair.generate(prompt(7), compile_config=CompileConfig(backend=pair.backend, fullgraph=True))


def test_the_default_mode_of_torch_records_nothing(tape):
    pair = Pair.tiny()
    assert check_replayed(pair, prompt(7), compile_config=CompileConfig(backend=pair.backend, mode="default")) == STEPS
    assert tape.recordings == 0


@pytest.mark.parametrize("masked", [False, True])
def test_the_attention_that_gpus_use_for_one_query(masked):
    query, key, value = torch.randn(2, 6, 1, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 4)
    mask = (torch.arange(5) >= torch.tensor([0, 3])[:, None])[:, None, None] if masked else None
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(fused_one_query(query, key, value, mask, 0.0, 0.3), expected.transpose(1, 2))
