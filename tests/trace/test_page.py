"""The attention page, in headless Chromium."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from playwright.sync_api import sync_playwright

from hf_capture import Trace
from hf_capture.trace import page as page_module
from tests.helpers.processes import run
from tests.helpers.tiny import prompt
from tests.trace.conftest import HOSTILE

NAMES = ("chromium", "google-chrome", "chromium-browser", "chrome")


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        fetched = run(sys.executable, "-m", "playwright", "install", "--only-shell", "chromium", check=False)
        assert fetched.returncode == 0, "These tests need Chromium. Put it on PATH, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))

    def opened(trace, **options):
        trace.to_html(tmp_path / "page.html", **options)
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("body[data-shown]")
        return page

    yield opened
    page.close()
    assert not problems


def lit_weights(page, group="queries"):
    colours = page.eval_on_selector_all(f"#{group} .token", "spans => spans.map(span => span.style.backgroundColor)")
    return torch.tensor([float([*re.findall(r"[\d.]+", colour), 1][3]) ** 2 for colour in colours])


def assert_lit(page, weights, group="queries"):
    # The page keeps a byte for each weight.
    torch.testing.assert_close(lit_weights(page, group), weights, rtol=0, atol=0.01)


def test_pickers_hover_and_keyboard(show, trace):
    page, weights = show(trace, row=1), trace.row(1).attentions
    assert page.locator("#layer option").all_inner_texts() == ["0", "2"]
    assert page.locator("#head option").all_inner_texts() == ["3", "1", "mean"]
    page.locator(".token").nth(2).hover()
    assert_lit(page, weights[0][0, 2])
    page.select_option("#head", "1")
    page.select_option("#layer", "2")
    page.wait_for_selector("body[data-shown='2.1']")
    assert_lit(page, weights[2][1, 2])
    page.focus("#head")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    assert_lit(page, weights[2][1, 3])
    assert f"({weights[2][1, 3].argmax()})" in page.inner_text("#status").partition("attends to")[2].split(",")[0]


def test_cross_attention_lights_the_encoders_tokens(show):
    trace = Trace.load(Path(__file__).parents[1] / "fixtures" / "trace_v1.safetensors")
    assert_lit(show(trace, member="cross_attentions"), trace.cross_attentions[1][0, 0, -1], "keys")


def test_tokens_stay_text(show, hostile):
    page = show(hostile)
    assert tuple(page.locator(".token").all_inner_texts()) == HOSTILE
    assert page.evaluate("window.hacked") is None


def test_in_a_notebook(browser, hostile):
    page = browser.new_page()
    page.set_content(hostile.to_html()._repr_html_() * 2)
    for frame in page.frames[1:]:
        frame.wait_for_selector("body[data-shown]")
        assert tuple(frame.locator(".token").all_inner_texts()) == HOSTILE
    assert len(page.frames) == 3 and page.evaluate("window.hacked") is None


def test_512_tokens(show, model):
    with torch.no_grad():
        trace = model(**prompt(512), output_attentions=True).trace
    page = show(trace)
    page.locator(".token").nth(400).hover()
    assert_lit(page, trace.attentions[0][0, 0, 400])


def test_beyond_the_limit_it_says_what_to_select(hostile, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_WEIGHTS", 100)
    with pytest.raises(ValueError, match=r"2 heads at this length.*Select\(layers=\[0\]"):
        hostile.to_html(tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
