"""A step is cut into pieces, and equal pieces share their code."""

import pytest
import torch
from torch import nn
from transformers import CompileConfig, LogitsProcessor, LogitsProcessorList

from hf_capture import Steer
from hf_capture.compat import compiler
from hf_capture.compat.decorators import with_own_code
from hf_capture.runtime import compiling
from hf_capture.runtime.blocks import compile_by_blocks
from hf_capture.testing.comparing import assert_same_outputs
from tests.helpers.reference import CountingBackend, Pair
from tests.helpers.tiny import prompt

CUT = {"compile_config": CompileConfig(backend="aot_eager", fullgraph=True)}


@pytest.fixture
def pieces(monkeypatch):
    counting = CountingBackend("aot_eager")
    monkeypatch.setattr(compiler, "named_backend", lambda name: counting)
    return counting


def check(pair, inputs, **options):
    assert_same_outputs(pair.generate(inputs, **CUT, **options), pair.reference(inputs), inputs["attention_mask"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_eight_layers_compile_as_one(family, pieces):
    pair = Pair.tiny(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 8})
    check(pair, prompt(7, 4))
    check(pair, prompt(140, 3, 9))
    # The embedding, a block, and the head.
    assert len(pieces.graphs) == 3 and len(pieces.runs) == 2 * 4 * 10


def test_layers_that_differ_in_a_constant_do_not_share_code(pieces):
    pair = Pair.tiny(num_hidden_layers=8)
    for model in (pair.ours, pair.stock):
        model.model.layers[5].self_attn.scaling *= 3
    check(pair, prompt(7))
    assert len(pieces.graphs) == 4


def test_edited_layers_share_code(pieces):
    pair, vector, inputs = Pair.tiny(num_hidden_layers=8), torch.randn(32), prompt(7)
    out = pair.generate(inputs, **CUT, edits=[Steer("model.layers.3.mlp", vector)])
    with pair.stock.model.layers[3].mlp.register_forward_hook(lambda module, args, output: output + vector):
        assert_same_outputs(out, pair.reference(inputs))
    assert len(pieces.graphs) == 3


class Block(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.weight = work, nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.work(x, self.weight)


def under_autocast(x, weight):
    with torch.autocast("cpu"):
        return (x @ weight).float()


def through_a_copy_if_strided(x, weight):
    return (x.contiguous().add_(1) @ weight + x).t()


@pytest.mark.parametrize(
    ("work", "is_cut"),
    [
        (lambda x, weight: (x @ weight).tanh(), True),
        (lambda x, weight: (x @ weight).tanh().t(), True),
        (lambda x, weight: x.add_(weight), False),
        (under_autocast, False),
        (through_a_copy_if_strided, False),
    ],
)
@torch.no_grad()
def test_a_graph_is_cut_only_where_that_changes_nothing(work, is_cut):
    blocks, backend, x = nn.ModuleList(Block(work) for _ in range(8)), CountingBackend("aot_eager"), torch.randn(4, 4)

    def run(x):
        x = x * 2
        for block in blocks:
            x = block(x)
        return x

    compiled = torch.compile(
        with_own_code(run), backend=lambda *given: compile_by_blocks(*given, backend), fullgraph=True
    )
    torch.testing.assert_close(compiled(x), run(x))
    assert (len(backend.runs) > 1) == is_cut


def test_guards_are_skipped_within_a_call_and_not_between_calls(monkeypatch):
    unguarded, real = [], compiling.repeating_run
    monkeypatch.setattr("hf_capture.runtime.replay.repeating_run", lambda run: unguarded.append(run) or real(run))
    pair = Pair.tiny()
    pair.check_generate(prompt(7), max_new_tokens=8)
    assert len(unguarded) == 5
    for model in (pair.ours, pair.stock):
        model.model.layers[1].self_attn.scaling *= 3
    pair.check_generate(prompt(7), max_new_tokens=8)


def test_a_change_that_a_logits_processor_makes_is_seen():
    class Meddling(LogitsProcessor):
        def __init__(self, model):
            self.attention = model.model.layers[1].self_attn

        def __call__(self, input_ids, scores):
            self.attention.scaling *= 3 if input_ids.shape[1] == 12 else 1
            return scores

    pair, inputs = Pair.tiny(), prompt(7)
    ours, stock = ({"logits_processor": LogitsProcessorList([Meddling(one)])} for one in (pair.ours, pair.stock))
    pair.check_generate(inputs, max_new_tokens=9, **stock, ours_only=ours)
