import pytest
import torch
from parameterized import parameterized
from transformers import DynamicCache

from hf_capture import CaptureModel
from hf_capture.compat.caches import CACHE
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt, tiny_model


def operators_of(call):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [event.name for event in profile.events()]


@parameterized.expand([(family, lengths) for family in ("llama", "gpt2", "mistral") for lengths in ([7], [9, 4], [1])])
def test_default_attention_gives_the_eager_weights(family, lengths):
    pair = Pair.tiny(family)
    assert pair.ours.config._attn_implementation == "sdpa"
    pair.check_forward(prompt(*lengths))


def test_the_tiny_models_attend_far_from_uniformly(llama, gpt2):
    for pair in (llama, gpt2):
        assert pair.check_forward(prompt(20)).attentions[0][0, :, -1].max() > 5 / 20


def test_weights_are_derived_beside_the_fused_kernel_for_selected_layers_only(llama):
    operators = operators_of(lambda: llama.ours(**prompt(7), output_attentions=[1]))
    assert operators.count("aten::scaled_dot_product_attention") == 3
    assert operators.count("aten::_softmax") == 1


def test_nothing_is_captured_unless_asked(llama):
    out = llama.ours(**prompt(7))
    assert out.attentions is None and out.hidden_states is None


def test_a_model_loaded_as_eager_works():
    Pair.tiny(attention="eager").check_forward(prompt(9, 4))


def test_attention_can_be_switched_after_wrapping():
    pair = Pair.tiny()
    for name in ("eager", "sdpa"):
        pair.ours.set_attn_implementation(name)
        operators = operators_of(lambda: pair.check_forward(prompt(9, 4)))
        assert ("aten::scaled_dot_product_attention" in operators) == (name == "sdpa")


def test_right_padding(llama):
    llama.check_forward({name: value.flip(1) for name, value in prompt(9, 4).items()})


def test_several_tokens_after_a_cache_stay_causal(llama):
    ids = prompt(9)["input_ids"]
    cache = DynamicCache()
    llama.ours(ids[:, :5], **{CACHE: cache})
    out = llama.ours(ids[:, 5:], output_attentions=True, **{CACHE: cache})
    torch.testing.assert_close(out.attentions[2], llama.stock(ids, output_attentions=True).attentions[2][:, :, 5:])


@pytest.mark.parametrize("point", ["attentions", "hidden_states"])
@pytest.mark.parametrize("asked", [0, 1, -1, [1], [2, 0], (-2, -1)], ids=str)
def test_indices_select_layers(llama, point, asked):
    out = llama.ours(**prompt(7), **{f"output_{point}": asked})[point]
    full = llama.stock(**prompt(7), **{f"output_{point}": True})[point]
    chosen = {index % len(full) for index in ([asked] if isinstance(asked, int) else asked)}
    assert [entry is not None for entry in out] == [index in chosen for index in range(len(full))]
    for index in chosen:
        torch.testing.assert_close(out[index], full[index], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("asking", "error", "message"),
    [
        ({"output_attentions": 3}, IndexError, "index 3, but this model has 0 to 2"),
        ({"output_hidden_states": [-5]}, IndexError, "index -5, but this model has 0 to 3"),
        ({"output_attentions": "all"}, TypeError, "takes True, False, an index"),
        ({"output_attentions": [True]}, TypeError, "takes True, False, an index"),
        ({"output_attentions": []}, ValueError, "selects nothing"),
        ({"output_router_logits": True}, ValueError, "produced no router_logits"),
    ],
)
def test_a_bad_request_names_the_valid_choices(llama, asking, error, message):
    with pytest.raises(error, match=message):
        llama.ours(**prompt(7), **asking)
    llama.check_forward(prompt(7))


def test_the_config_can_ask():
    model = CaptureModel.wrap(tiny_model(output_hidden_states=True))
    assert len(model(**prompt(7)).hidden_states) == 4


def test_return_dict_false_gives_the_stock_tuple(llama):
    options = {"output_attentions": True, "return_dict": False, "use_cache": False}
    torch.testing.assert_close(
        llama.ours(**prompt(7), **options), llama.stock(**prompt(7), **options), rtol=1e-4, atol=1e-4
    )


def test_layers_removed_or_replaced_after_wrapping_are_followed():
    pair = Pair.tiny()
    for model, attention in ((pair.ours, None), (pair.stock, "eager")):
        model.model.layers[0] = tiny_model(attention=attention, seed=5).model.layers[0]
        del model.model.layers[2]
    assert len(pair.check_forward(prompt(7)).attentions) == 2


def test_captured_values_include_the_users_hooks():
    pair = Pair.tiny()
    for model in (pair.ours, pair.stock):
        model.model.layers[1].register_forward_hook(lambda module, args, output: output + 1)
    pair.check_forward(prompt(7))
