"""An explanation's page, in headless Chromium."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from headwise._cli.output import printable


def assert_coloured_by(page, selector, values, top=None):
    """Red grows opaque toward `top`, and blue toward its opposite. The first token does not set the text's scale."""
    colours = [re.findall(r"[\d.]+", colour) for colour in page.each(selector, "style.backgroundColor")]
    found = [{"214": 1, "67": -1}[red] * float(opacity) / 0.8 for red, _, _, opacity in colours]
    top = top or np.abs(values[1:] if "piece" in selector else values).max()
    expected = np.pad(np.ravel(values), (0, len(found) - np.size(values))) / top
    assert found == pytest.approx(expected.clip(-1, 1), abs=0.01)


def line(page, name):
    return page.each(f"[data-line='{name}']")[0]


def test_colours_legend_and_values_on_hover(model, show):
    e = model.explain("ab cd")
    page = show(e)
    assert_coloured_by(page, ".hw-piece", e.relevance)
    assert_coloured_by(page, "td[data-row]", e.head_relevance)
    top = np.abs(e.relevance[1:]).max()
    assert [float(end) for end in page.each(".hw-reading output")] == pytest.approx([-top, top], rel=0.01)
    page.hover(".hw-piece", 3)
    assert page.each(".hw-tip:not([hidden])") == [f"“c”  position 3\n{e.relevance[3]:+.4f}"]
    page.hover("td[data-row='1'][data-column='4']")
    assert page.each(".hw-tip:not([hidden])") == [f"layer 1, head 4\n{e.head_relevance[1, 4]:+.4f}"]
    page.click(".hw-words")
    assert_coloured_by(page, ".hw-piece", np.repeat(e.word_relevance, [2, 3]), abs(e.word_relevance[1]))


def test_a_click_on_an_answer_token_shows_its_evidence(model, show):
    e = model.explain_answer("prompt", "xyz")
    page, top = show(e), np.abs(e.relevance[1:6]).max()
    assert_coloured_by(page, ".hw-piece", e.relevance, top)
    page.click(".hw-answer", 1)
    assert_coloured_by(page, ".hw-piece", e.matrix[1])
    assert_coloured_by(page, "td[data-row]", e.steps[1].head_relevance)
    assert page.each(".hw-chosen") == ["y"]
    assert line(page, "summary").endswith(f"{e.steps[1].score:.3f}")
    page.press("ArrowRight")
    assert_coloured_by(page, ".hw-piece", e.matrix[2])
    page.click(".hw-reset")
    assert_coloured_by(page, ".hw-piece", e.relevance, top)


def test_a_character_of_several_tokens_is_explained_whole(model, show):
    e = model.explain_answer("a", "é!")
    page = show(e)
    page.click(".hw-answer", 0)
    both = e.matrix[:2].sum(axis=0)
    assert_coloured_by(page, ".hw-piece", [both[0], both[1:].sum()], max(abs(both[0]), abs(both[1:].sum())))


def test_a_click_on_a_head_or_a_layer_colours_the_text_by_it(model, show):
    e = model.explain("abcde", attention_maps=True)
    page = show(e)
    page.click("td[data-row='2'][data-column='3']")
    assert page.each(".hw-showing")[0].startswith("Attention of layer 2, head 3 (")
    assert_coloured_by(page, ".hw-piece", e.attention_maps[2][3, -1])
    page.click("canvas", 1)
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
    assert "".join(page.each(".hw-text")) == printable(hostile + hostile[1:] + hostile + "b>")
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
    assert (pixels[..., 0] - pixels[..., 2] > 100).any()
    assert (pixels[..., 2] - pixels[..., 0] > 100).any()


def test_outputs_of_one_notebook_keep_apart_also_when_folded(model, show):
    e = model.explain_answer("prompt", "xyz")
    cell = e._repr_html_()
    page = show(f"<div id=a>{cell}</div><div id=b style='contain: layout'>{cell}</div><div hidden>{cell}</div>")
    page.click("#b .hw-answer", 2)
    assert_coloured_by(page, "#a .hw-piece", e.relevance, np.abs(e.relevance[1:6]).max())
    assert_coloured_by(page, "#b .hw-piece", e.matrix[2])
    pointer, (tip,) = page.hover("#b .hw-piece"), page.each("#b .hw-tip", "getBoundingClientRect().toJSON()")
    assert (tip["x"], tip["y"]) == pytest.approx((pointer["x"], pointer["y"]), abs=25)


def test_text_and_heads_are_coloured_where_scripts_are_stripped(model, show):
    e = model.explain("abc")
    page = show(re.sub(r"<script.*?</script>", "", e._repr_html_(), flags=re.DOTALL))
    assert_coloured_by(page, ".hw-piece", e.relevance)
    assert_coloured_by(page, "td[data-row]", e.head_relevance)
    assert page.each(".hw-piece", "title") == [f"{value:+.4f}" for value in e.relevance]


def test_the_strongest_heads_and_layers_are_named(model, show):
    e = model.explain("ab cd")
    page = show(e)
    named = re.findall(r"layer (\d+) head (\d+) \((\S+)\)", line(page, "heads"))
    assert np.array(named, float) == pytest.approx(np.array(e.top_heads(5)), rel=0.01)
    for rank, (layer, head, _) in enumerate(named, 1):
        assert page.each(f"td[data-row='{layer}'][data-column='{head}']") == [str(rank)]
    order = np.argsort(-np.abs(e.head_relevance.sum(axis=1)))
    assert re.findall(r"layer (\d+)", line(page, "layers")) == [str(layer) for layer in order]


def test_the_rows_of_the_layer_map_share_a_scale(model, show):
    e = model.explain("abcd")
    page = show(replace(e, layer_relevance=np.outer([0.25, 1, 0.5], [0, 1, 0.5, 0])))
    opacities = np.array(page.each("canvas", "getContext('2d').getImageData(2, 0, 1, 1).data[3]")) / 255 / 0.8
    assert opacities == pytest.approx([0.25, 1, 0.5], abs=0.01)


def visual_order(page, selector):
    """The lines of an element as the eye reads them, from left to right."""
    return page.value(f"""(() => {{
        const walker = document.createTreeWalker(document.querySelector("{selector}"), NodeFilter.SHOW_TEXT);
        const lines = [];
        for (let node; (node = walker.nextNode()); )
            for (let i = 0, range = new Range(); i < node.length; i++) {{
                range.setStart(node, i), range.setEnd(node, i + 1);
                const {{ x, bottom, width }} = range.getBoundingClientRect();
                if (!width) continue;
                if (!(bottom < lines.at(-1)?.bottom + 12)) lines.push({{ bottom, letters: [] }});
                lines.at(-1).letters.push([x, node.data[i]]);
            }}
        return lines.map(({{ letters }}) => letters.sort(([a], [b]) => a - b).map(([, letter]) => letter).join(""));
    }})()""")


@pytest.mark.parametrize("chat", [False, True])
def test_each_line_reads_as_typed_and_figures_do_not_flip(model, show, chat):
    e = model.explain("مرحبا!\n<b>Hello</b>, world!\nשלם", chat=chat)
    page = show(replace(e, target="של", prediction="של", rivals=[("מה", 0.25), ("לא", 0.125)]))
    lines = visual_order(page, ".hw-text")
    assert "!" + "مرحبا"[::-1] in lines[0]
    assert lines[1] == "<b>Hello</b>, world!↵"
    assert visual_order(page, "[data-line='rivals']") == [f"Runners-up: “{'מה'[::-1]}” 25.0%, “{'לא'[::-1]}” 12.5%."]
    page.hover(".hw-piece", page.each(".hw-piece").index("م"))
    assert re.fullmatch(r"[+-]\d\.\d{4}", visual_order(page, ".hw-tip")[1])


def test_neither_a_template_nor_the_first_token_sets_the_scale(model, show):
    e = model.explain("abc", chat=True)
    relevance = np.where(e.is_template, -40.0, 2.0)
    page = show(replace(e, relevance=relevance))
    assert_coloured_by(page, ".hw-piece", relevance, 2)
    assert "".join(page.each(".hw-piece.hw-over")) == "[user] ↵\n[assistant] "
    assert page.each(".hw-reading .hw-beyond", "innerText.trim()") == ["up to 40"]


def test_the_text_ends_in_the_target(model, show):
    assert show(model.explain("ab", target="Q")).each(".hw-next b") == ["Q"]


def test_whole_words_are_picked_and_listed_whole(model, show):
    e = model.explain_answer("ab cd", " xyz!")
    page = show(e)
    page.click(".hw-words")
    assert {text.split()[0] for text in page.each(".hw-strongest button")} == {"ab", "cd", "xyz"}
    page.click(".hw-answer", 2)
    assert "".join(page.each(".hw-chosen")) == " xyz"
    assert "“xyz”" in line(page, "lead")
    assert_coloured_by(page, "td[data-row]", sum(step.head_relevance for step in e.steps[:4]))


@pytest.mark.parametrize("height", [500, 900])
def test_a_click_on_a_head_shows_in_an_answers_opening_view_and_on_screen(model, show, browser, height):
    browser.resize(500, height)
    e = model.explain_answer("abc def " * 20, "xyz", attention_maps=True)
    page = show(e)
    page.click("td[data-row='2'][data-column='1']")
    looked = e.attention_maps[2][1, -3:].mean(axis=0)
    assert_coloured_by(page, ".hw-piece", looked, looked[1 : e.prompt_length].max())
    box = page.boxes(".hw-text")[0]
    assert 0 <= box["top"] < box["bottom"] <= height


def test_a_head_without_maps_says_how_to_get_them(model, show):
    page = show(model.explain("ab"))
    page.click("td[data-row]")
    assert page.each(".hw-showing")[0].startswith("No attention weights for layer 0, head 0")
    assert "--attention-maps" in page.each(".hw-side")[0]


def test_after_back_the_checkbox_and_the_colours_agree(model, show, tmp_path):
    e = model.explain("ab cd")
    page = show(e)
    page.click(".hw-words")
    (other := tmp_path / "other.html").write_text("<script>setTimeout(() => history.back(), 100)</script>")
    page.open(other)
    page.events.clear()
    page.wait_for("Page.frameNavigated")
    page.value("new Promise((done) => setTimeout(done, 300))")
    page.events.clear()
    if page.each(".hw-words", "checked") == [True]:
        assert_coloured_by(page, ".hw-piece", np.repeat(e.word_relevance, [2, 3]), abs(e.word_relevance[1]))
    else:
        assert_coloured_by(page, ".hw-piece", e.relevance)


def test_the_keyboard_reaches_everything_and_keeps_its_place(model, show, browser):
    browser.resize(1100, 400)
    page = show(model.explain_answer("prompt", "xyz", attention_maps=True))

    def focused(member="textContent"):
        return page.value(f"document.activeElement.{member}")

    page.press("Tab", "Tab", "ArrowRight")
    scrolled = page.value("scrollY")
    page.press(" ")
    assert (page.each(".hw-chosen"), page.value("new Promise((r) => setTimeout(() => r(scrollY), 300))")) == (
        ["y"],
        scrolled,
    )
    page.press("Escape")
    assert (page.each(".hw-chosen"), focused()) == ([], "y")
    stops = []
    while "head" not in (focused("ariaLabel") or "") and len(stops) < 15:
        page.press("Tab")
        stops.append(focused("ariaLabel"))
    assert "layer 0" in stops
    page.press("ArrowDown", "ArrowRight", "Enter")
    assert page.each(".hw-showing")[0].startswith("Attention of layer 1, head 1 ")
    page.click(".hw-reset")
    assert (page.each(".hw-chosen"), focused()) == ([], "y")


@pytest.mark.parametrize(("theme", "paper"), [("light", 255), ("dark", 18)])
def test_both_themes_can_be_read(model, show, browser, theme, paper):
    """WCAG asks for a contrast of 4.5."""

    def luminance(colour):
        return ((np.asarray(colour) / 255 + 0.055) / 1.055) ** 2.4 @ (0.2126, 0.7152, 0.0722) + 0.05

    browser.theme(theme)
    page = show(model.explain("ab"))
    assert Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((2, 2)) == paper
    ink = page.value("getComputedStyle(document.querySelector('.hw-piece')).color.match(/\\d+/g).map(Number)")
    for strongest in ((214, 96, 77), (67, 147, 195)):
        ratio = luminance(ink) / luminance(0.8 * np.array(strongest) + 0.2 * paper)
        assert max(ratio, 1 / ratio) >= 4.5
