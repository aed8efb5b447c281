import io
import sys

import matplotlib
import pytest
import torch
from matplotlib import pyplot

from hf_capture import Select
from tests.trace.conftest import HOSTILE

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    pyplot.close("all")


def drawn(figure):
    return torch.tensor(figure.axes[0].images[0].get_array().data)


def test_a_head_is_named_by_the_models_number(trace):
    figure = trace.plot_attention(2, 1, row=1)
    torch.testing.assert_close(drawn(figure), trace.attentions[2][1, 1, 3:, 3:])
    assert figure.axes[0].get_title() == "Attentions, layer 2, head 1"


def test_by_default_the_mean_of_the_first_layer_on_given_axes(trace):
    figure, ax = pyplot.subplots()
    assert trace.plot_attention(ax=ax) is figure
    torch.testing.assert_close(drawn(figure), trace.attentions[0][0].mean(0))


def test_tokens_stay_text(hostile):
    figure = hostile.plot_attention(1, 0)
    # One of the tokens is not a valid formula, so drawing it as one would raise.
    figure.savefig(io.BytesIO())
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        assert tuple(label.get_text() for label in labels) == HOSTILE


def test_what_is_not_held(trace, model):
    with pytest.raises(IndexError, match="has layers 0, 2"):
        trace.plot_attention(1)
    with pytest.raises(IndexError, match="has heads 1, 3"):
        trace.plot_attention(0, 0)
    with pytest.raises(ValueError, match="without reduce"):
        model(torch.tensor([[3, 4]]), output_attentions=Select(reduce=lambda x: x.amax(-1))).trace.plot_attention()


def test_without_matplotlib(trace, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"hf_capture\[plot\]"):
        trace.plot_attention()
