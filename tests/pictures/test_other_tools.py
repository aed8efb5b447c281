"""bertviz and circuitsvis draw our outputs, as docs/pictures.md says."""

import json

import pytest
import torch
from bertviz import head_view
from circuitsvis.attention import attention_heads

from tests.helpers.tiny import prompt, tiny_model, tiny_tokenizer


@pytest.fixture(params=["forward", "generate"])
def captured(request, model):
    """A trace, its tokens, and stock's `[layers, heads, query, key]` for them."""
    with torch.no_grad():
        if request.param == "forward":
            trace = model(**prompt(5), output_attentions=True).trace
        else:
            trace = model.generate(**prompt(5), output_attentions=True, max_new_tokens=3, disable_compile=True).trace
        stock = tiny_model(attention="eager")(trace.token_ids, output_attentions=True)
    return trace, trace.row(0).tokens(tiny_tokenizer()), torch.cat(stock.attentions)


def given(html, key):
    """The value that a page hands to its script."""
    return json.JSONDecoder().raw_decode(html.partition(f'"{key}": ')[2])[0]


def test_bertviz(captured):
    trace, tokens, expected = captured
    html = head_view(list(trace.attentions.values()), tokens, html_action="return").data
    torch.testing.assert_close(torch.tensor(given(html, "attn")), expected)
    assert given(html, "left_text") == tokens


def test_bertviz_takes_the_outputs_own_field(model):
    out, tokens = model(**prompt(3), output_attentions=True), ["a", "b", "c"]
    html = head_view(out.attentions, tokens, html_action="return").data
    assert given(html, "attn") == torch.cat(out.attentions).tolist()


def test_circuitsvis(captured):
    trace, tokens, expected = captured
    # Its _repr_html_ would try the network.
    html = attention_heads(trace.row(0).attentions[1], tokens).show_code()
    torch.testing.assert_close(torch.tensor(given(html, "attention")), expected[1])
    assert given(html, "tokens") == tokens
