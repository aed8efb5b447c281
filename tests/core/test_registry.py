import pytest
import torch
from transformers import LlamaForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.utils.output_capturing import OutputRecorder

from hf_capture import CaptureModel, Select, register_points
from tests.helpers.reference import CountingBackend, Pair
from tests.helpers.tiny import prompt, tiny_config


@pytest.fixture
def model():
    """Of a class of its own, so that what a test registers reaches no other test."""
    return CaptureModel.wrap(type("Mine", (LlamaForCausalLM,), {})(tiny_config()).eval())


def outputs_of(modules):
    seen = []
    for module in modules:
        module.register_forward_hook(lambda module, args, output: seen.append(output))
    return seen


def test_a_new_point_from_a_module_class(model):
    register_points(type(model), mlps=LlamaMLP)
    seen = outputs_of(layer.mlp for layer in model.model.layers)
    out = model(**prompt(7), output_mlps=True)
    assert len(seen) == 3
    torch.testing.assert_close(list(out["mlps"]), seen)
    assert [entry is not None for entry in model(**prompt(7), output_mlps=-1)["mlps"]] == [False, False, True]


def test_a_new_point_from_an_output_recorder(model):
    register_points(type(model), gates=OutputRecorder(torch.nn.Linear, layer_name="gate_proj"))
    seen = outputs_of(layer.mlp.gate_proj for layer in model.model.layers)
    torch.testing.assert_close(list(model(**prompt(7), output_gates=True)["gates"]), seen)


def test_a_point_that_never_fires_is_an_error(model):
    register_points(type(model), convolutions=torch.nn.Conv1d)
    with pytest.raises(ValueError, match="produced no convolutions"):
        model(**prompt(7), output_convolutions=True)


def test_bad_registrations(model):
    with pytest.raises(TypeError, match="subclass of PreTrainedModel"):
        register_points(model, mlps=LlamaMLP)
    with pytest.raises(TypeError, match="module class or an OutputRecorder"):
        register_points(type(model), mlps="mlp")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, states):
        return states + self.mix(states, states, states, average_attn_weights=False)[0]


class Custom(PreTrainedModel):
    """It declares nothing, and returns nothing but its last state."""

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.blocks = torch.nn.Embedding(97, 8), torch.nn.Sequential(Block(), Block())

    def forward(self, input_ids, **kwargs):
        return BaseModelOutput(last_hidden_state=self.blocks(self.embed(input_ids)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_model_learns_the_standard_points(compiled):
    register_points(Custom, attentions=torch.nn.MultiheadAttention, hidden_states=Block)
    model, ids, backend = (
        CaptureModel.wrap(Custom(PreTrainedConfig()).eval()),
        prompt(7)["input_ids"],
        CountingBackend(),
    )
    call = torch.compile(model, backend=backend, fullgraph=True) if compiled else model
    trace = call(ids, output_attentions=Select(layers=1, heads=0), output_hidden_states=True).trace
    states = model.blocks[0](model.embed(ids))
    torch.testing.assert_close(list(trace.hidden_states.values()), [model.embed(ids), states, model.blocks[1](states)])
    weights = model.blocks[1].mix(states, states, states, average_attn_weights=False)[1]
    torch.testing.assert_close(trace.attentions, {1: weights[:, :1]})
    assert len(backend.runs) == compiled


def test_a_registered_point_while_generating(model):
    register_points(type(model), mlps=LlamaMLP)
    pair = Pair(model, None)
    trace = pair.generate(prompt(7), capture={"mlps": 1, "model.layers.1.mlp": True}).trace
    torch.testing.assert_close(trace.captured["mlps"], {1: trace.captured["model.layers.1.mlp"]})
    assert pair.compiled_steps == 4
