import pytest
import torch

from hf_capture import CaptureModel, Select
from tests.helpers.reference import EVERYTHING, Pair
from tests.helpers.tiny import prompt

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
CHECKPOINTING = {"off": None, "plain": {"use_reentrant": False}, "reentrant": {"use_reentrant": True}}


def training_pair(checkpointing="off", **changes):
    pair = Pair.tiny(backend="aot_eager", **changes)
    for model in (pair.ours, pair.stock):
        model.train()
        if CHECKPOINTING[checkpointing]:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=CHECKPOINTING[checkpointing])
    return pair


def gradients(model, asking, extra_loss=lambda out: 0):
    ids = prompt(9, 9)["input_ids"]
    torch.manual_seed(3)
    out = model(ids, labels=ids, use_cache=False, **asking)
    (out.loss + extra_loss(out)).backward()
    return out, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_equal_stocks_and_nothing_is_captured_twice(checkpointing, compiled):
    pair = training_pair(checkpointing, num_hidden_layers=2)
    out, ours = gradients(torch.compile(pair.ours, backend=pair.backend) if compiled else pair.ours, EVERYTHING)
    expected, stock = gradients(pair.stock, EVERYTHING)
    torch.testing.assert_close(ours, stock, **CLOSE)
    torch.testing.assert_close(
        (out.attentions, out.hidden_states), (expected.attentions, expected.hidden_states), **CLOSE
    )
    assert bool(pair.backend.runs) == compiled


@pytest.mark.parametrize("is_wrapped_later", [False, True])
def test_checkpointing_with_no_capture_compiles_whole(is_wrapped_later):
    pair = training_pair("plain", num_hidden_layers=1)
    if is_wrapped_later:
        CaptureModel.wrap(CaptureModel.unwrap(pair.ours))
    ours = gradients(torch.compile(pair.ours, backend=pair.backend, fullgraph=True), {})[1]
    torch.testing.assert_close(ours, gradients(pair.stock, {})[1], **CLOSE)


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_dropout_falls_on_the_weights_that_are_returned(checkpointing):
    pair = training_pair(checkpointing, attention_dropout=0.3)
    (out, ours), (expected, stock) = gradients(pair.ours, EVERYTHING), gradients(pair.stock, EVERYTHING)
    torch.testing.assert_close((out.attentions, ours), (expected.attentions, stock), **CLOSE)


@pytest.mark.parametrize("checkpointing", ["off", "plain"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_on_selected_tensors(checkpointing, compiled):
    pair = training_pair(checkpointing, num_hidden_layers=2)
    asking = {"output_attentions": Select(layers=1, heads=[2]), "output_hidden_states": [1]}

    def loss(head):
        return lambda out: out.attentions[1][:, head].square().sum() + out.hidden_states[1].square().mean()

    ours = gradients(torch.compile(pair.ours, backend=pair.backend) if compiled else pair.ours, asking, loss(0))[1]
    torch.testing.assert_close(ours, gradients(pair.stock, EVERYTHING, loss(2))[1], **CLOSE)


@pytest.mark.parametrize("checkpointing", ["off", "plain"])
@pytest.mark.parametrize(
    ("asked", "part"),
    [(True, ...), ([1], ...), (Select(heads=[3, 1], tokens=slice(2, 5)), (slice(None), [3, 1], slice(2, 5)))],
    ids=["all", "layer", "heads and tokens"],
)
def test_the_gradient_of_logits_by_attention_weights(checkpointing, asked, part):
    def gradient(model, asked):
        out = model(**prompt(7), output_attentions=asked, use_cache=False)
        return torch.autograd.grad(out.logits[0, -1, 5], out.attentions[1])[0]

    pair = training_pair(checkpointing)
    torch.testing.assert_close(gradient(pair.ours, asked), gradient(pair.stock, True)[part], **CLOSE)


def test_the_gradient_of_logits_by_a_captured_module():
    pair, seen = training_pair(), []
    pair.stock.model.layers[1].mlp.register_forward_hook(lambda module, args, output: seen.append(output))
    expected = torch.autograd.grad(pair.stock(**prompt(7)).logits[0, -1, 5], seen)
    out = pair.ours(**prompt(7), capture={"model.layers.1.mlp": True})
    torch.testing.assert_close(
        torch.autograd.grad(out.logits[0, -1, 5], out.trace.captured["model.layers.1.mlp"]), expected, **CLOSE
    )
