"""Coloured text, the heat map and the logit lens, in headless Chromium."""

import numpy
import pytest
import torch

from hf_capture import show_heatmap, show_lens, show_tokens
from tests.helpers.tiny import VOCABULARY, tiny_tokenizer
from tests.pictures.conftest import press, rgba, strengths
from tests.trace.conftest import HOSTILE

NAN, INF = float("nan"), float("inf")
TOKENIZER = tiny_tokenizer(*HOSTILE)


def assert_coloured(tab, selector, expected):
    # A browser keeps a byte for each opacity.
    assert strengths(tab, selector) == pytest.approx(expected, abs=0.005)


def test_texts_share_one_scale(show):
    tab = show(show_tokens([["a", "\n", " b"], ["c"]], [torch.tensor([1, 0, -2]), [4.0]], labels=["x", "y"]))
    assert tab.locator(".token").all_text_contents() == ["a", "↵", " b", "c"]
    assert tab.locator("h2").all_inner_texts() == ["x", "y"]
    assert_coloured(tab, ".token", [0.25, 0, -0.5, 1])
    assert press(tab, "Tab", "ArrowDown") == "“ b” (2): -2"
    assert press(tab, "End") == "“c” (0): 4"


@pytest.mark.parametrize(
    ("values", "limit", "colours", "legend"),
    [
        ([1, 2], None, [0.5, 1], "0 2"),
        (numpy.array([-1.0, -4.0])[::-1], None, [-1, -0.25], "-4 0"),
        (torch.tensor([[-1, 4]], dtype=torch.bfloat16), 2, [-0.5, 1], "-2 ≥ 2"),
        (torch.tensor([True, False]), None, [1, 0], "0 1"),
        (torch.zeros(2, requires_grad=True), None, [0, 0], "0 1"),
        ([1e-60, 2e-60], None, [0.5, 1], "0 2.00e-60"),
        ([NAN, 3], None, [0, 1], "0 3 1 NaN or infinite"),
    ],
)
def test_the_scale(show, values, limit, colours, legend):
    tab = show(show_tokens(["a", "b"], values, limit=limit))
    assert_coloured(tab, ".token", colours)
    assert " ".join(tab.inner_text("#legend").split()) == legend


def test_a_heat_map(show):
    values = {3: torch.tensor([[1.0, -2.0, NAN]]), 7: [0.5, -INF, -0.001]}
    tab = show(show_heatmap(values, columns=["a", "b", "c"], row_title="layer", column_title="token"))
    assert tab.locator("h2").all_inner_texts() == ["token", "layer"]
    assert tab.locator("th[scope]").all_inner_texts() == ["a", "b", "c", "3", "7"]
    assert tab.locator("td").all_inner_texts() == ["1.00", "-2.00", "NaN", "0.50", "-∞", "0.00"]
    assert tab.locator("td.invalid").all_inner_texts() == ["NaN", "-∞"]
    assert_coloured(tab, "td", [0.5, -1, 0, 0.25, 0, 0])
    assert press(tab, "Tab", "ArrowRight", "ArrowDown") == "layer 7, token “b” (1): -Infinity"
    tab.locator("td").first.hover()
    assert tab.inner_text("#status") == "layer 3, token “a” (0): 1"


def test_a_large_heat_map_keeps_its_labels_in_view(show):
    tab = show(show_heatmap(torch.arange(6000).view(40, 150), rows=torch.arange(100, 140)))
    assert press(tab, "Tab", "End", "ArrowUp") == "row 138, column 149: 5849"
    for label in tab.locator("th.lit").all():
        box = label.bounding_box()
        assert 0 < box["x"] < tab.viewport_size["width"] and 0 < box["y"] < tab.viewport_size["height"]
    assert tab.locator("th.lit").all_inner_texts() == ["149", "138"]


def test_the_lens(show):
    logits = torch.full((2, 3, VOCABULARY + 3), -INF)
    logits[:, :, 20] = 0
    logits[0, 1, 21] = logits[1, 2, VOCABULARY] = torch.tensor(3.0).log()
    logits[0, 2, 5] = NAN
    tab = show(show_lens({4: logits[0], 9: logits[1]}, TOKENIZER, torch.tensor([30, 31, 32])))
    assert tab.locator("th[scope]").all_inner_texts() == ["w30", "w31", "w32", "4", "9"]
    assert tab.locator("td").all_inner_texts() == ["w20", "w21", "NaN", "w20", "w20", "[97]"]
    assert tab.locator("tbody tr:first-child .final").all_inner_texts() == ["w20"]
    assert_coloured(tab, "td", [1, 0.75, 0, 1, 1, 0.75])
    assert press(tab, "Tab", "ArrowRight").startswith("Layer 4, after “w31” (1): “w21” 75%,  “w20” 25%")


def test_the_lens_takes_a_batch_of_one_in_each_form():
    logits = torch.randn(2, 3, VOCABULARY)
    expected = show_lens(logits, TOKENIZER, ["w30", "w31", "w32"])
    for given in (logits[:, None], list(logits[:, None]), dict(enumerate(logits[:, None])), logits.numpy()):
        assert show_lens(given, TOKENIZER, torch.tensor([[30, 31, 32]])) == expected


def hostile_pictures():
    count, title = len(HOSTILE), "\"><img src=x onerror='parent.hacked=1'>__CODE__"
    logits = 9 * torch.eye(VOCABULARY)[None, 3 : 3 + count]
    titles = {"title": title, "row_title": title, "column_title": title}
    return title, [
        (show_tokens(HOSTILE, torch.linspace(-1, 1, count), labels=[title], title=title), ".token"),
        (show_heatmap(torch.linspace(-1, 1, count**2).view(count, -1), HOSTILE, HOSTILE, **titles), "tbody th"),
        (show_lens(logits, TOKENIZER, HOSTILE, title=title), "td"),
    ]


def test_in_a_notebook_tokens_stay_text_and_each_picture_fits(tab, hostile):
    title, pictures = hostile_pictures()
    pictures.append((hostile.to_html(), ".token"))
    tab.set_content("".join(picture._repr_html_() for picture, _ in pictures))
    frames = [frame.content_frame() for frame in tab.query_selector_all("iframe")]
    for frame, (_, selector) in zip(frames, pictures, strict=True):
        assert tuple(frame.locator(selector).all_text_contents()) == HOSTILE
        assert frame.evaluate(
            "[...document.querySelectorAll('main, .scroller')].every(n => n.scrollHeight <= n.clientHeight)"
        )
    assert [frame.title() for frame in frames] == [title] * 3 + ["Attentions"]
    assert not any(frame.evaluate("window.hacked || document.images.length") for frame in tab.frames)


def luminance(colour):
    linear = [((channel / 255 + 0.055) / 1.055) ** 2.4 for channel in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


def test_text_is_readable_on_every_colour_in_light_and_dark(show):
    tab = show(show_tokens(["a"] * 101, torch.linspace(-1, 1, 101)))
    for scheme, strongest_text in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(0, 0, 0)")):
        tab.emulate_media(color_scheme=scheme)
        tab.wait_for_selector(f".token:last-child[style*=' color: {strongest_text}']")
        paper = rgba(tab.evaluate("getComputedStyle(document.documentElement).backgroundColor"))[:3]
        assert (luminance(paper) > 0.5) == (scheme == "light")
        styles = "nodes => nodes.map(node => getComputedStyle(node)).map(one => [one.color, one.backgroundColor])"
        for text, ground in tab.eval_on_selector_all(".token", styles):
            *ink, alpha = rgba(ground)
            mixed = [below + alpha * (above - below) for below, above in zip(paper, ink, strict=True)]
            darker, lighter = sorted([luminance(mixed), luminance(rgba(text)[:3])])
            # WCAG's least contrast for text.
            assert lighter / darker >= 4.5


@pytest.mark.parametrize(
    ("draw", "arguments", "words"),
    [
        (show_tokens, ("a text", [1]), "tokens takes a list"),
        (show_tokens, (torch.tensor([5, 6]), [1, 2]), "takes strings, not int"),
        (show_tokens, ([], []), "nothing to draw"),
        (show_tokens, (["a"], [1, 2]), "2 numbers for 1 tokens"),
        (show_tokens, (["a", "b"], torch.ones(2, 8)), r"shape \[2, 8\], and should be \[tokens\]. Index or reduce"),
        (show_tokens, ([["a"], ["b"]], [[1]]), "2 texts and 1 rows"),
        (show_tokens, ([["a"], ["b"]], [[1], [1, 2]]), r"values\[1\] has 2 numbers"),
        (show_tokens, (["a"], ["high"]), "lists of numbers"),
        (show_tokens, (["a"], torch.tensor([1j])), "complex"),
        (show_tokens, (["a"] * 50_001, torch.ones(50_001)), "at most 50,000 tokens"),
        (lambda: show_tokens(["a"], [1], limit=0), (), "above 0"),
        (lambda: show_tokens(["a"], [1], labels=["x", "y"]), (), "one for each text"),
        (show_heatmap, ([1, 2],), r"should be \[rows, columns\]. Add an axis"),
        (show_heatmap, ([[1, 2], [3]],), "even lists"),
        (show_heatmap, ({},), "nothing to draw"),
        (show_heatmap, (torch.ones(2, 3), "abc"), "rows takes a list"),
        (show_heatmap, (torch.ones(2, 3), range(3)), "rows has 3 labels, and the values have 2 rows"),
        (show_heatmap, (torch.ones(30, 1000),), "30 x 1,000. Draw a slice"),
        (show_lens, (torch.ones(2, 3, 32), TOKENIZER, [5, 6, 7]), "hidden states"),
        (show_lens, (torch.ones(2, 3, 97), TOKENIZER, [5, 6, 7, 8]), "3 positions, and there are 4 tokens"),
        (show_lens, (torch.ones(3, 97), TOKENIZER, [5, 6, 7]), r"should be \[layers, tokens, vocabulary\]"),
        (show_lens, ({0: torch.ones(2, 3, 97)}, TOKENIZER, [5, 6, 7]), r"logits\[0\] has shape \[2, 3, 97\]"),
        (show_lens, ({}, TOKENIZER, [5]), "nothing to draw"),
        (show_lens, (torch.ones(2, 1, 97), TOKENIZER, [[5], [6]]), "ids of one text"),
        (show_lens, (torch.ones(2, 1, 97), [5], TOKENIZER), "second argument"),
    ],
)
def test_bad_input(draw, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        draw(*arguments)
