import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.utils.output_capturing import OutputRecorder

from hf_capture import CaptureModel, register_points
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
