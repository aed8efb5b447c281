"""What a CPU can prove of a step's cost on a GPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, LlamaConfig

from hf_capture import Ablate, CaptureModel, Select, Steer
from hf_capture.generation.call import Generation
from hf_capture.replay import repeating
from tests.helpers.meta import LLAMA_8B, decode
from tests.helpers.reference import EVERYTHING, Pair
from tests.helpers.tiny import prompt
from utils.steps import steps_of

# In each bucket up to 1,000 tokens: two steps that may be guarded, and a third.
LENGTHS = [start + step for start in (64, *range(128, 1000, 128)) for step in range(3)]


@pytest.fixture
def recordings(monkeypatch):
    made, init = [], repeating.Recording.__init__
    monkeypatch.setattr(repeating.Recording, "__init__", lambda self, tape: made.append(self) or init(self, tape))
    return made


def llama_8b(**changes):
    with torch.device("meta"):
        return CaptureModel.from_config(LlamaConfig(**LLAMA_8B | changes), dtype=torch.bfloat16).eval()


@torch.no_grad()
def call(model, batch, lengths):
    cache, states = DynamicCache(), torch.empty(batch, 8, lengths[0], 128, device="meta", dtype=torch.bfloat16)
    for layer in range(model.config.num_hidden_layers):
        cache.update(states, states, layer)
    decode(model, cache, batch, lengths, 1000, **EVERYTHING)
    assert steps_of(model)[-1].is_replayed


def test_a_repeated_call_to_1000_tokens_records_nothing_again(recordings):
    model = llama_8b(num_hidden_layers=2)
    for _ in range(2):
        for batch in (8, 1):
            call(model, batch, LENGTHS)
        assert len(recordings) == 2 * 8


@pytest.mark.parametrize("batch", [1, 8])
def test_a_recording_adds_under_a_twentieth_to_the_cache(recordings, batch):
    call(llama_8b(), batch, [996, 997, 998])
    [recording] = recordings
    assert recording.buffer.nbytes < 0.05 * (32 * 2 * batch * 8 * 1024 * 128 * 2)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.is_in_graph = [], False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not self.is_in_graph and not operator.is_view:
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


class NoReading(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.equal)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict.fromkeys(EVERYTHING, Select(device="cpu")),
        {
            "edits": [
                Steer("model.layers.*", torch.ones(32), tokens=slice(3, 99)),
                Ablate("model.layers.1.self_attn", heads=0),
            ]
        },
    ],
    ids=["everything", "to the CPU", "edited"],
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_token_costs_one_launch_six_operators_and_no_wait(tape, monkeypatch, family, options):
    pair, forward, capture, costs, counting = Pair.tiny(family), Generation.forward, tape.capture, [], Counting()

    def uncounted(run):
        graph = capture(run)

        def launch():
            counting.is_in_graph = True
            graph()
            counting.is_in_graph = False

        return launch

    def counted(call, kwargs):
        if (call.length or 0) < 13:
            return forward(call, kwargs)
        counting.operators, launches = [], tape.replays
        with counting, NoReading():
            outputs = forward(call, kwargs)
        costs.append((tape.replays - launches, counting.operators))
        return outputs

    tape.capture = uncounted
    monkeypatch.setattr(Generation, "forward", counted)
    pair.generate(prompt(9, 4), max_new_tokens=12, **options)
    assert len(costs) == 7
    for launches, operators in costs:
        assert launches == 1 and len(operators) <= 6 and torch.ops.aten._local_scalar_dense.default not in operators
