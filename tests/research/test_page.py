"""The HTML page, in headless Chromium."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from headwise._cli.output import printable
from research.browser import Browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH, so the page is NOT tested in a browser")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens an explanation's page, or any HTML. After the test, it must have raised no error and fetched nothing."""
    path = tmp_path / "page.html"

    def open_page(content):
        if isinstance(content, str):
            path.write_text(f"<meta charset='utf-8'>{content}", encoding="utf-8")
        else:
            content.save_html(path)
        browser.open(path)
        return browser

    yield open_page
    browser.value("new Promise(requestAnimationFrame)")
    assert browser.reported("Runtime.exceptionThrown") == browser.reported("Log.entryAdded") == []
    assert [sent["request"]["url"] for sent in browser.reported("Network.requestWillBeSent")] == [path.as_uri()]


def assert_coloured_by(page, selector, values):
    """Colours run from white to red for the largest value, and to blue for its opposite."""
    found = np.array([re.findall(r"\d+", colour) for colour in page.each(selector, "style.background")], float)
    strength = np.pad(np.ravel(values), (0, len(found) - np.size(values)))[:, None] / np.abs(values).max()
    expected = 255 + np.abs(strength) * (np.where(strength > 0, (214, 96, 77), (67, 147, 195)) - 255)
    assert np.abs(found - expected).max() <= 1


def test_colours_legend_and_values_on_hover(model, show):
    e = model.explain("ab cd")
    page = show(e)
    assert_coloured_by(page, ".hw-piece", e.relevance)
    assert_coloured_by(page, "td[data-head]", e.head_relevance)
    top = np.abs(e.relevance).max()
    assert [float(end) for end in page.each(".hw-reading output")] == pytest.approx([-top, top], rel=0.01)
    page.hover(".hw-piece", 3)
    assert page.each(".hw-tip:not([hidden])") == [f'"c"  position 3\n{e.relevance[3]:+.4f}']
    page.hover("td[data-layer='1'][data-head='4']")
    assert page.each(".hw-tip:not([hidden])") == [f"layer 1, head 4\n{e.head_relevance[1, 4]:+.4f}"]
    page.click(".hw-words")
    assert_coloured_by(page, ".hw-piece", np.repeat(e.word_relevance, [2, 3]))


def test_a_click_on_an_answer_token_shows_its_evidence(model, show):
    e = model.explain_answer("prompt", "xyz")
    page = show(e)
    assert_coloured_by(page, ".hw-piece", e.relevance)
    page.click(".hw-answer", 1)
    assert_coloured_by(page, ".hw-piece", e.matrix[1])
    assert_coloured_by(page, "td[data-head]", e.steps[1].head_relevance)
    assert page.each(".hw-chosen") == ["y"]
    assert page.each(".hw-summary")[0].endswith(f"{e.steps[1].score:.3f}")
    page.press("ArrowRight")
    assert_coloured_by(page, ".hw-piece", e.matrix[2])
    page.click(".hw-reset")
    assert_coloured_by(page, ".hw-piece", e.relevance)


def test_a_character_of_several_tokens_is_explained_whole(model, show):
    e = model.explain_answer("a", "é!")
    page = show(e)
    page.click(".hw-answer", 0)
    both = e.matrix[:2].sum(axis=0)
    assert_coloured_by(page, ".hw-piece", [both[0], both[1:].sum()])


def test_a_click_on_a_head_or_a_layer_colours_the_text_by_it(model, show):
    e = model.explain("abcde", attention_maps=True)
    page = show(e)
    page.click("td[data-layer='2'][data-head='3']")
    assert page.each(".hw-showing") == ["Attention of layer 2, head 3"]
    assert_coloured_by(page, ".hw-piece", e.attention_maps[2][3, -1])
    page.click("canvas", at=(30, 24))
    assert page.each(".hw-showing") == ["Relevance after layer 1"]
    assert_coloured_by(page, ".hw-piece", e.layer_relevance[1])


@pytest.mark.parametrize("in_notebook", [False, True])
def test_hostile_text_stays_text(model, show, hostile, in_notebook):
    """A notebook has no content security policy to fall back on. Whole tokens of markup are the harder case."""
    e = model.explain_answer(hostile, "<b>")
    e.tokens[0] = e.answer_tokens[0] = hostile
    object.__setattr__(e, "model", hostile)
    page = show(e._repr_html_() if in_notebook else e)
    page.click(".hw-answer", 0)
    page.hover(".hw-piece", 0)
    assert page.each(".hw-text") == [printable(hostile + hostile[1:] + hostile + "b>")]
    assert printable(hostile) in page.each(".hw-tip")[0]
    assert page.value("[window.hacked ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]


def test_a_long_prompt_in_many_scripts_fits_a_narrow_window(model, show, browser):
    text = "café 東京 🙂\n" * 30 + "x" * 300
    browser.resize(420, 700)
    page = show(model.explain(text))
    assert "".join(page.each(".hw-piece")) == text.replace("\n", "↵\n")
    assert {"é", "東", "🙂"} <= set(page.each(".hw-piece"))
    assert page.value("document.documentElement.scrollWidth <= window.innerWidth")
    pixels = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int)
    browser.resize(1100, 900)
    assert (pixels[..., 0] - pixels[..., 2] > 100).any()
    assert (pixels[..., 2] - pixels[..., 0] > 100).any()


def test_outputs_of_one_notebook_keep_apart_also_when_folded(model, show):
    e = model.explain_answer("prompt", "xyz")
    cell = e._repr_html_()
    page = show(f"<div id=a>{cell}</div><div id=b style='contain: layout'>{cell}</div><div hidden>{cell}</div>")
    page.click("#b .hw-answer", 2)
    assert_coloured_by(page, "#a .hw-piece", e.relevance)
    assert_coloured_by(page, "#b .hw-piece", e.matrix[2])
    pointer, (tip,) = page.hover("#b .hw-piece"), page.each("#b .hw-tip", "getBoundingClientRect().toJSON()")
    assert (tip["x"], tip["y"]) == pytest.approx((pointer["x"], pointer["y"]), abs=25)


def test_text_and_heads_are_coloured_where_scripts_are_stripped(model, show):
    e = model.explain("abc")
    page = show(re.sub(r"<script.*?</script>", "", e._repr_html_(), flags=re.DOTALL))
    assert_coloured_by(page, ".hw-piece", e.relevance)
    assert_coloured_by(page, "td[data-head]", e.head_relevance)
    assert page.each(".hw-piece", "title") == [f"{value:+.4f}" for value in e.relevance]
