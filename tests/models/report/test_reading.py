"""An explanation's page says what its colours show, holds still under the pointer, and fits a phone and paper."""

import base64
import re
import zlib
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwise_models import Account
from headwise_models._report import sentences
from headwise_models._report.view import Report


def line(page, name):
    return page.each(f"[data-line='{name}']")[0]


def with_step(e, index, relevance):
    steps = [replace(step, relevance=np.array(relevance)) if i == index else step for i, step in enumerate(e.steps)]
    return replace(e, steps=steps)


def test_the_sentence_names_what_is_coloured_most(model, show):
    e = with_step(model.explain_answer("ab cde, f", "x!"), 0, [0, 0.57, 0, 1.5, 1.5, 1.5, 3.86, 0, -1])
    page = show(e)
    page.click(".hw-answer", 0)
    assert line(page, "evidence") == "What speaks most for “x”: “,” after “cde”, “cde” and “ab”. Against it: “f”."
    assert page.each(".hw-strongest button")[0] == ", +3.8600"
    page.click(".hw-words")
    assert line(page, "evidence").startswith("What speaks most for “x”: “cde”, “,” after “cde” and “ab”.")
    assert page.each(".hw-strongest button")[0] == "cde +4.5000"


def test_a_template_that_is_coloured_most_is_named(model, show):
    e = model.explain("ab", chat=True)
    page = show(replace(e, relevance=np.where(np.arange(len(e.tokens)) == 2, -9, 1.0 - e.is_template)))
    assert line(page, "evidence").endswith("“ab”. “user”, which was added to the text, is stronger still (-9).")


@pytest.fixture(scope="module")
def plain(model):
    return model.explain("ab, c. de f")


@given(values=st.lists(st.integers(-50, 50), min_size=11, max_size=11, unique_by=abs), words=st.booleans())
def test_the_strongest_piece_is_in_the_first_word_of_its_side(plain, values, words):
    report = Report(replace(plain, relevance=np.array(values, float)), words)
    strengths = np.abs(report.whole.relevance)
    sides = re.findall(r": (?:no word|“(.*?)”)", sentences.evidence(report, report.whole))
    if (strengths == strengths.max()).sum() == 1:
        piece = strengths.argmax()
        assert report.texts[piece].strip() in sides[int(report.whole.relevance[piece] < 0)]


@pytest.mark.parametrize(("width", "height"), [(1100, 900), (375, 667), (700, 450)])
def test_what_is_clicked_stays_under_the_pointer(model, show, browser, width, height):
    browser.resize(width, height)
    e = model.explain_answer("One, two", " xy z", attention_maps=True)
    long_rivals = [("a rival of many letters " * 2, 0.1)] * 5
    page = show(replace(e, steps=[replace(e.steps[0], rivals=long_rivals), *e.steps[1:]]))
    clicks = [(".hw-answer", 0), (".hw-answer", 2), (".hw-rows button", 1), (".hw-rows button", 1), (".hw-words", 0)]
    clicks += [(".hw-answer", 1), *[("td[data-row]", 7)] * (height > 600), (".hw-reset", 0)]
    for selector, index in clicks:
        page.hover(selector, index)
        before = page.boxes(watched := f".hw-piece, .hw-rows button, {selector}"), page.value("scrollY")
        page.click(selector, index)
        assert (page.boxes(watched), page.value("scrollY")) == before, selector


def test_the_footer_says_what_the_colours_add_up_to(model, show):
    account = Account(tokens=65.0, positions=0.0, softmax=92.0, biases=0.0)
    page = show(replace(model.explain("abc"), relevance=np.array([1400, -1350, 15.0]), score=157.0, account=account))
    assert re.findall(r"[-+][\d,.]*\d", line(page, "comparison")) == ["+65.000", "+1,415.000", "-1,350.000", "+92.000"]
    assert "Compare these figures with each other" in line(page, "comparison")
    assert "share that score out" not in page.each(".hw-foot")[0]


def test_cells_beyond_the_layer_maps_scale_are_marked_by_their_size(model, show):
    layers = np.array([[0, 1, 2, 4], [0, 10, 2, 4], [0, 10, 13, 22.0]])
    page = show(replace(model.explain("abcd"), layer_relevance=layers))
    pixels = page.each("canvas", "getContext('2d').getImageData(0, 0, 4, 12).data.join()")
    reds = np.array([each.split(",") for each in pixels], int).reshape(3, 12, 4, 4)[..., 0]
    bars = ((reds > 0) & (reds < 150)).sum(axis=1)
    assert np.array_equal(bars > 0, layers > 10)
    assert bars[2, 3] > bars[2, 2]
    assert page.each(".hw-map .hw-legend", "innerText.split(/\\s+/)") == [
        ["against", "-10", "+10", "for", "up", "to", "22"]
    ]


@pytest.mark.parametrize(("heads", "length"), [(12, 24), (32, 40), (128, 400)])
def test_labels_fit_at_any_width(model, show, browser, heads, length):
    e = model.explain("word " * (length // 5))
    page = show(replace(e, head_counts=[heads] * 3, head_relevance=np.ones((3, heads))))
    for width in (1100, 390, 320):
        browser.resize(width, 800)
        page.settle()
        for selector in (".hw-labels bdi", ".hw-heads th[scope='col']"):
            spans = page.value(f"""[...document.querySelectorAll("{selector}")].filter((node) => node.textContent)
                .map((node) => (getSelection().selectAllChildren(node), getSelection().getRangeAt(0).cloneRange()))
                .map((range) => range.getBoundingClientRect()).map(({{ left, right }}) => [left, right])""")
            assert len(spans) > 3
            assert all(first[1] <= second[0] + 0.5 for first, second in pairwise(spans)), (width, selector)
        assert page.value("document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(scope="module")
def long_prompt(model):
    e = model.explain_answer("some words " * 90 + "end", "xy")
    return replace(e, relevance=np.where(np.arange(len(e.tokens)) == 600, 5, -0.5))


@pytest.mark.parametrize(("width", "height"), [(800, 600), (375, 667)])
def test_a_long_prompt_opens_at_its_strongest_place_with_the_answer_in_view(long_prompt, show, browser, width, height):
    browser.resize(width, height)
    in_view = show(long_prompt).in_view(".hw-piece")
    assert (in_view[0], in_view[600], in_view[-1]) == (False, True, True)


def test_print_has_the_whole_text_in_colour(long_prompt, show, browser):
    browser.resize(375, 667)
    pdf = base64.b64decode(show(long_prompt).call("Page.printToPDF", printBackground=False)["data"])
    streams = re.findall(rb"FlateDecode\s*/Length \d+>> stream\n(.*?)\nendstream", pdf, re.DOTALL)
    drawn = b"".join(map(zlib.decompress, streams))
    assert all(colour in drawn for colour in (b".8392 .3765 .302 rg", b".2627 .5765 .7647 rg"))
    browser.call("Emulation.setEmulatedMedia", media="print")
    assert browser.value("[...document.querySelectorAll('.hw-text')].every((x) => x.scrollHeight <= x.clientHeight)")


@pytest.mark.parametrize(
    ("prompt", "target", "arrow"), [("שלום עולם", "של", "←"), ("שלום עולם", "ok", "←"), ("שלום\nhello", "של", "→")]
)
def test_the_arrow_points_from_the_prompt_to_the_prediction(model, show, prompt, target, arrow):
    page = show(replace(model.explain(prompt), target=target))
    text = page.each(".hw-next", "firstChild.data")[0]
    place = page.value(f"""(() => {{
        const range = new Range(), node = document.querySelector(".hw-next").firstChild;
        range.setStart(node, {text.index(arrow)}), range.setEnd(node, {text.index(arrow) + 1});
        return range.getBoundingClientRect().x;
    }})()""")
    order = [page.boxes(".hw-piece")[-1]["x"], place, page.boxes(".hw-next b")[0]["x"]]
    assert order == sorted(order, reverse=arrow == "←")
