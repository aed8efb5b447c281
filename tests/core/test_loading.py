import copy
import inspect
import json
import pickle

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, GPTNeoXForCausalLM, LlamaForCausalLM, LlamaModel

from hf_capture import CaptureMixin, CaptureModel
from tests.helpers.reference import Pair
from tests.helpers.tiny import prompt, tiny_config, tiny_model


class Plain(CaptureMixin, LlamaForCausalLM):
    pass


class Scaled(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        out = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        out.logits = out.logits * -2
        return out


class MixedAndScaled(CaptureMixin, LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.scale = -2

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        out = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        out.logits = out.logits * self.scale
        return out


class Backbone(LlamaModel):
    def forward(self, input_ids=None, **kwargs):
        return super().forward(input_ids.flip(1), **kwargs)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny_model().save_pretrained(folder)
    return folder


def test_from_pretrained_gives_the_class_that_the_checkpoint_names(checkpoint):
    model, stock = CaptureModel.from_pretrained(checkpoint), tiny_model(attention="eager")
    assert isinstance(model, LlamaForCausalLM) and type(model).__name__ == "LlamaForCausalLM"
    assert list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    Pair(model, stock).check_generate(prompt(7))


def test_auto_class_and_other_keywords_go_to_transformers(checkpoint):
    model, info = CaptureModel.from_pretrained(checkpoint, AutoModel, dtype=torch.float64, output_loading_info=True)
    assert isinstance(model, LlamaModel) and isinstance(model, CaptureMixin)
    assert model.dtype == torch.float64 and not info["missing_keys"]


def test_from_config():
    assert isinstance(CaptureModel.from_config(tiny_config()), LlamaForCausalLM)
    assert isinstance(CaptureModel.from_config(tiny_config(), AutoModel), LlamaModel)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral"])
def test_a_saved_checkpoint_is_the_one_that_stock_saves(family, tmp_path):
    model, stock = CaptureModel.wrap(tiny_model(family)), tiny_model(family)
    model(**prompt(7), output_attentions=True)
    model.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()
    assert json.loads((tmp_path / "ours" / "config.json").read_text())["architectures"] == [type(stock).__name__]
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert type(plain) is type(stock)
    torch.testing.assert_close(plain.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_wrap_and_unwrap_are_in_place_and_idempotent():
    model, stock = tiny_model(), tiny_model()
    assert CaptureModel.wrap(CaptureModel.wrap(model)) is model
    Pair(model, tiny_model(attention="eager")).check_generate(prompt(7))
    assert CaptureModel.unwrap(CaptureModel.unwrap(model)) is model
    for module, stock_module in zip(model.modules(), stock.modules(), strict=True):
        assert type(module) is type(stock_module) and set(vars(module)) == set(vars(stock_module))
        assert type(getattr(module, "config", None)) is type(getattr(stock_module, "config", None))
    assert torch.equal(model(**prompt(7)).logits, stock(**prompt(7)).logits)


def test_wrapping_a_model_that_stock_has_captured_from():
    model = tiny_model(attention="eager")
    model(**prompt(7), output_attentions=True, output_hidden_states=True)
    Pair(CaptureModel.wrap(model), tiny_model(attention="eager")).check_generate(prompt(7))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_after_compiling_decodes_with_its_own_weights(duplicate):
    pair = Pair.tiny()
    pair.check_generate(prompt(7))
    copied = Pair(duplicate(pair.ours), tiny_model(attention="eager", seed=5))
    copied.ours.load_state_dict(copied.stock.state_dict())
    copied.check_generate(prompt(7))
    pair.check_generate(prompt(7))


def test_the_mixin_used_directly(checkpoint):
    pair = Pair(Plain.from_pretrained(checkpoint), tiny_model(attention="eager"))
    pair.check_forward(prompt(9, 4))
    pair.check_generate(prompt(9, 4))


def test_the_mixin_used_directly_on_a_backbone(checkpoint):
    class Mine(CaptureMixin, LlamaModel):
        pass

    pair = Pair(Mine.from_pretrained(checkpoint), LlamaModel.from_pretrained(checkpoint, attn_implementation="eager"))
    expected = pair.check_forward(prompt(9, 4))
    assert torch.equal(pair.ours(**prompt(9, 4), output_hidden_states=-1).hidden_states[-1], expected.last_hidden_state)


def test_the_mixin_loads_a_checkpoint_whose_keys_need_converting(tmp_path):
    class NeoX(CaptureMixin, GPTNeoXForCausalLM):
        pass

    stock = tiny_model("gpt_neox")
    stock.save_pretrained(tmp_path)
    torch.testing.assert_close(NeoX.from_pretrained(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("load", [MixedAndScaled.from_pretrained, lambda at: CaptureModel.from_pretrained(at, Scaled)])
def test_a_subclass_with_its_own_forward(checkpoint, load):
    pair = Pair(load(checkpoint), Scaled.from_pretrained(checkpoint, attn_implementation="eager"))
    pair.check_forward(prompt(9, 4))
    pair.check_generate(prompt(9, 4), output_logits=True)


def test_a_subclass_of_the_backbone_that_calls_super(checkpoint):
    stock = LlamaModel.from_pretrained(checkpoint, attn_implementation="eager")
    ids = prompt(7)["input_ids"]
    out = CaptureModel.from_pretrained(checkpoint, Backbone)(ids, output_attentions=True)
    torch.testing.assert_close(out.attentions, stock(ids.flip(1), output_attentions=True).attentions)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: CaptureModel("gpt2"), "from_pretrained"),
        (lambda: CaptureModel.wrap(torch.nn.Linear(2, 2)), "not a Linear"),
        (lambda: CaptureModel.from_config("gpt2"), "use from_pretrained"),
        (lambda: CaptureModel.unwrap(Plain(tiny_config())), "no stock class"),
        (lambda: type("Backwards", (LlamaForCausalLM, CaptureMixin), {}), "must come first"),
    ],
)
def test_misuse_gets_a_remedy(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()
