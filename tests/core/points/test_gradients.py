import pickle

import pytest
import torch

from hf_capture import Ablate, Apply, CaptureModel, Select, Steer
from tests.helpers.points import BLOCK_POINTS, HEAD_POINTS, KEYED, assert_points_equal, forward_inputs, held
from tests.helpers.tiny import prompt, tiny_model

INPUTS = forward_inputs(prompt(7, 4))
EVERY = BLOCK_POINTS + HEAD_POINTS


def metric(logits):
    return logits[:, -2:].log_softmax(-1)[..., 5].sum()


def by_hooks(pair, change=None):
    logits, seen = pair.by_hooks(INPUTS["input_ids"], INPUTS["attention_mask"], change)

    def gradient(point, value):
        whole = torch.autograd.grad(metric(logits), value, retain_graph=True)[0]
        return whole * INPUTS["attention_mask"][:, None, None] if point in KEYED else whole

    return {point: {layer: gradient(point, one) for layer, one in layers.items()} for point, layers in seen.items()}


@pytest.mark.parametrize(
    "family, attention", [("llama", None), ("llama", "eager"), ("gpt2", None), ("granite", None), ("gemma2", None)]
)
@pytest.mark.parametrize("is_frozen", [True, False])
def test_gradients_at_every_point_on_a_padded_batch(hooked, family, attention, is_frozen):
    pair = hooked.__wrapped__(family, attention=attention)
    pair.ours.requires_grad_(not is_frozen)
    expected = by_hooks(pair)
    for points in (EVERY, *([point] for point in EVERY)):
        out = pair.ours(**INPUTS, capture=points, differentiable=True)
        assert_points_equal(out.trace.grad(metric(out.logits)), expected, INPUTS["attention_mask"], points)
    assert all(weight.grad is None for weight in pair.ours.parameters())


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradients_with_checkpointing_and_through_edits(hooked, is_reentrant):
    model = CaptureModel.wrap(tiny_model()).requires_grad_(False).train()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": is_reentrant})
    edits = [Apply("mlp_act", torch.tanh), Apply("keys", torch.tanh), Steer("resid_mid", torch.ones(32))]
    changes = {"mlp_act": torch.tanh, "keys": torch.tanh, "resid_mid": lambda value: value + 1}
    expected = by_hooks(hooked("llama"), lambda point, layer, value: changes.get(point, torch.clone)(value))
    out = model(**INPUTS, capture=EVERY, edits=edits, differentiable=True)
    for _ in range(2):
        assert_points_equal(out.trace.grad(metric(out.logits)), expected, INPUTS["attention_mask"], EVERY)


def test_gradients_keep_the_selection(hooked):
    pair, rows, tokens = hooked("llama"), torch.arange(2)[:, None], torch.tensor([[1, 6], [5, 4]])
    expected, some = by_hooks(pair), Select(layers=1, heads=[3, 0], tokens=tokens)
    asked = {"attentions": some, "head_outputs": some, "mlp_act": Select(reduce=lambda value: value[..., 7])}
    out = pair.ours(**INPUTS, capture=asked, output_hidden_states=True, differentiable=True)
    gradients, close = out.trace.grad(metric(out.logits)), {"rtol": 1e-4, "atol": 1e-4}
    for point, axis in (("attentions", 2), ("head_outputs", 1)):
        whole = expected[point][1].movedim(axis, 1)
        torch.testing.assert_close(
            held(gradients, point)[1], whole[rows, tokens][:, :, [3, 0]].movedim(1, axis), **close
        )
    torch.testing.assert_close(gradients.captured["mlp_act"][2][0], expected["mlp_act"][2][0, :, 7], **close)
    torch.testing.assert_close(gradients.hidden_states[0][0], expected["resid_pre"][0][0], **close)
    assert gradients.heads("attentions", 1) == (3, 0) and torch.equal(gradients.positions("attentions", 1), tokens)
    torch.testing.assert_close(
        out.trace.row(1).grad(metric(out.logits)).hidden_states[2], gradients.hidden_states[2][1, 3:]
    )


@pytest.mark.parametrize(
    "family, point", [("mixtral", "router_logits"), ("bloom", "hidden_states"), ("bloom", "attentions")]
)
def test_gradients_of_stocks_own_outputs(family, point):
    model, stock = CaptureModel.wrap(tiny_model(family)).requires_grad_(False), tiny_model(family, "eager")
    out, reference = (
        one(**prompt(5), **{f"output_{point}": True}, **more)
        for one, more in ((model, {"differentiable": True}), (stock, {}))
    )
    expected = torch.autograd.grad(metric(reference.logits), reference[point])
    for ours, theirs in zip(getattr(out.trace.grad(metric(out.logits)), point).values(), expected, strict=True):
        torch.testing.assert_close(ours, theirs.reshape(ours.shape), rtol=1e-4, atol=1e-4)


def test_gradients_under_the_users_own_compile(hooked):
    model = CaptureModel.wrap(tiny_model())
    points = ["head_outputs", "mlp_act", "attentions"]
    out = torch.compile(model, backend="aot_eager")(**INPUTS, capture=points, differentiable=True)
    assert_points_equal(out.trace.grad(metric(out.logits)), by_hooks(hooked("llama")), INPUTS["attention_mask"], points)
    model.model.layers[1].compile(backend="aot_eager")
    with pytest.raises(ValueError, match=r"You have compiled model\.layers\.1"):
        model(**INPUTS, capture=points, differentiable=True)


def test_a_scalar_from_an_earlier_layer_has_zero_gradient_at_later_ones(llama):
    out = llama.ours(**INPUTS, capture="resid_post", differentiable=True)
    gradients = out.trace.grad(out.trace.captured["resid_post"][1][0].sum()).captured["resid_post"]
    assert gradients[0].any() and (gradients[1][0] == 1).all() and not gradients[2].any()


def test_gradients_reach_a_direction(llama):
    direction = torch.randn(32, dtype=torch.float64, requires_grad=True)
    model = CaptureModel.wrap(tiny_model()).double()

    def loss(direction):
        return metric(model(**INPUTS, edits=[Ablate("resid_post", direction=direction)]).logits)

    assert torch.autograd.gradcheck(loss, direction, fast_mode=True, eps=1e-3, atol=1e-2)


def test_what_cannot_be_differentiated_is_refused(llama):
    model, asked = llama.ours, {"capture": "mlp_act", "differentiable": True}
    plain, out = model(**INPUTS, capture="mlp_act"), model(**INPUTS, **asked)
    for trace in (plain.trace, pickle.loads(pickle.dumps(out.trace)), llama.generate(prompt(3)).trace):
        with pytest.raises(ValueError, match="differentiable=True"):
            trace.grad(metric(plain.logits))
    for scalar, words in (
        (out.logits, "one number"),
        (metric(plain.logits), "does not depend"),
        (torch.ones(()), "does not depend"),
    ):
        with pytest.raises(ValueError, match=words):
            out.trace.grad(scalar)
    with torch.no_grad(), pytest.raises(ValueError, match="they are off"):
        model(**INPUTS, **asked)
    with pytest.raises(ValueError, match="nothing is"):
        model(**INPUTS, differentiable=True)
    with pytest.raises(ValueError, match="forward"):
        llama.generate(prompt(3), **asked)
