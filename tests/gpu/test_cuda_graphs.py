"""Real CUDA graphs over Inductor's kernels. `make test-gpu` runs these."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_capture import FallbackWarning, graphed
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt, tiny_model

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def pair_on_gpu(family):
    pair = Pair.tiny(family, num_hidden_layers=2)
    pair.ours.to(DEVICE)
    pair.stock.to(DEVICE)
    pair.compile_config = None
    return pair


def check(pair, *lengths, seed=0, **options):
    inputs = prompt(*lengths, seed=seed, device=DEVICE)
    options["max_new_tokens"] = 12
    out = pair.generate(inputs, **options)
    assert_same_outputs(out, pair.reference(inputs, **options), inputs["attention_mask"])
    return out


@pytest.fixture(scope="module")
def llama():
    return pair_on_gpu("llama")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_replayed_decoding_equals_the_reference(recorder, family):
    pair = pair_on_gpu(family)
    first = check(pair, 9, 4)
    saved = first.attentions[-1][0].clone()
    check(pair, 30, 20, seed=1, do_sample=True)
    check(pair, 6, num_beams=2)
    check(pair, 122, 50)
    assert torch.equal(first.attentions[-1][0], saved)
    assert recorder.recordings == 2 and recorder.replays >= 30


def test_replaced_weights_drop_the_recording(recorder):
    pair = pair_on_gpu("llama")
    check(pair, 7)
    for model in (pair.ours, pair.stock):
        model.load_state_dict(tiny_model(seed=5, num_hidden_layers=2).to(DEVICE).state_dict(), assign=True)
    check(pair, 7)
    assert recorder.recordings == 2


def test_threads_record_and_replay(recorder, llama):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda seed: check(llama, 9, 4, seed=seed), range(12)))
    assert recorder.replays > 0


def test_a_bad_index_leaves_the_device_usable(llama):
    with pytest.raises(IndexError, match="outside the vocabulary"):
        llama.generate({"input_ids": torch.tensor([[5, 5000]], device=DEVICE)})
    check(llama, 9, 4)


def test_graphed_refreshes_nested_inputs_and_updates_state_once(recorder):
    total = torch.zeros(2, device=DEVICE)
    add = graphed(lambda batch: {"sum": total.add_(batch["x"][0]) * 10}, state=total)
    results = [add({"x": [torch.full((2,), value, device=DEVICE)]})["sum"] for value in (1.0, 2.0, 4.0)]
    assert [result.tolist() for result in results] == [[10, 10], [30, 30], [70, 70]]
    assert (recorder.recordings, recorder.replays) == (1, 3)


def test_a_host_read_fails_the_recording_and_the_result_stays_right(recorder):
    function = graphed(lambda x: x * x.sum().item())
    with pytest.warns(FallbackWarning, match="without CUDA graphs"):
        assert [function(torch.full((2,), value, device=DEVICE))[0].item() for value in (1.0, 2.0)] == [2, 8]
