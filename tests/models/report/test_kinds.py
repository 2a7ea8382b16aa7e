"""Each kind of explanation is named for what it is: on the page, in the plot and in the terminal."""

import io
from dataclasses import replace

import numpy as np
import pytest
import transformers
from PIL import Image

from headwise_models import Activation, Explanation, Set, load
from headwise_models._cli.terminal import print_explanation
from headwise_models._report.figure import figure
from headwise_models._results.explanation import MediaRelevance
from tiny_models import save_byte_tokenizer, save_random

_SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 16}
PLACEHOLDERS = 1100
WHITE = np.full((60, 90, 3), 254, np.uint8)


@pytest.fixture
def everywhere(show, capsys):
    """The words of the page, of the plot and of the terminal."""

    def texts(e):
        print_explanation(e, ["account", "layers", "heads"])
        plot = " ".join(text.get_text() for text in figure(e, words=False).texts)
        return [
            " ".join(text.split()) for text in (show(e).value("document.body.innerText"), plot, capsys.readouterr().out)
        ]

    return texts


def assert_says(texts, *wanted, never=()):
    for text in texts:
        assert [words for words in wanted if words not in text] == [words for words in never if words in text] == [], (
            text
        )


def test_edits_rules_and_differences_are_named(model, everywhere):
    edited = model.explain("abc", target="x", edit=Set("a1.h2", 0), residual_gamma=0.5)
    plain = model.explain("abc", target="x")
    assert_says(everywhere(edited), "The edited model", "edited by Set('a1.h2', 0)", "residual_gamma 0.5")
    assert_says(everywhere(plain), "AttnLRP", never=("edit", "gamma", "minus"))
    assert_says(everywhere(plain - edited), "minus another", "the second, edited,", "AttnLRP minus", "Set('a1.h2', 0)")


def test_many_edits_are_all_on_the_page_but_not_above_the_text(model, show, hostile):
    page = show(replace(model.explain("ab"), edits=[f"Set({i})" for i in range(40)] + [hostile]))
    assert page.each(".hw-caption")[0].count("Set(") == 6
    assert (page.each(".hw-foot")[0].count("Set("), page.value("window.hacked")) == (40, None)


@pytest.mark.parametrize("stage", ["layers.1.mlp.activation", "layers.0.attention_norm"])
def test_an_activation_has_a_value_and_a_place_but_no_probability(model, everywhere, stage):
    e = model.explain("abcde", target=Activation(stage, unit=3, token=2))
    wanted = f"in unit 3 of {stage}, at “c” (token 2)"
    assert_says(everywhere(e), "has an activation of", wanted, never=("predict", "%", "similarity", "differ"))
    bare = replace(e, head_counts=[], layer_relevance=np.zeros((0, 5)), head_relevance=np.zeros((0, 0)))
    assert_says(everywhere(bare), wanted, never=("Layers", "Heads", "differ"))


def test_a_head_is_shown_looking_from_the_activations_token(model, show):
    e = model.explain("abcde", target=Activation("layers.1.mlp.activation", unit=3, token=2), attention_maps=True)
    page = show(e)
    page.click("td[data-row='1'][data-column='2']")
    page.hover(".hw-piece", 1)
    assert (page.each(".hw-at"), page.each(".hw-tip")[0][-7:]) == (["c"], f"{e.attention_maps[1][2, 2, 1]:+.4f}")


@pytest.mark.parametrize("problem_type", [None, "regression"])
def test_a_reranker_gives_a_score_and_its_texts_are_labelled(tmp_path, everywhere, problem_type):
    config = transformers.BertConfig(vocab_size=256, num_labels=1, problem_type=problem_type, **_SIZES)
    save_random(transformers.BertForSequenceClassification, config, tmp_path)
    save_byte_tokenizer(tmp_path)
    e = load(tmp_path, device="numpy").explain("ab", pair="cd")
    wanted = f"a score of {e.score:.3f}"[:-1], "A higher score is a better match", "Query", "Passage"
    assert_says(everywhere(e), *wanted, never=("LABEL_0", "%", "similarity"))
    assert_says(everywhere(replace(e, target="toxic")), "for “toxic”", "Second text", never=("better",))


def colours(page, selector):
    """Red less blue, for each pixel of an element on the screen."""
    page.hover(selector)
    page.hover("h2")
    box, pixels = page.boxes(selector)[0], np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int)
    pixels = pixels[round(box["top"]) : round(box["bottom"]), round(box["left"]) : round(box["right"])]
    return pixels[..., 0] - pixels[..., 2]


def centre(flags):
    """As shares of the height and the width."""
    return ((np.argwhere(flags) + 0.5).mean(axis=0) / flags.shape).tolist()


def spot(shape, *places):
    """1 at the first place, and -1 at any second."""
    values = np.zeros(shape)
    for place, value in zip(places, (1, -1), strict=False):
        values[place] = value
    return values


@pytest.fixture(scope="module")
def of_image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    save_random(
        transformers.ViTForImageClassification, transformers.ViTConfig(image_size=16, patch_size=4, **_SIZES), folder
    )
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    e = load(folder, device="numpy").explain(WHITE, gamma=0.25)
    return replace(e, relevance=spot((4, 4), (0, 3), (3, 1)), layer_relevance=np.array([spot((4, 4), (2, 0))] * 2))


@pytest.mark.parametrize(("width", "theme"), [(1100, "light"), (375, "dark")])
def test_an_image_lies_under_its_map(of_image, show, browser, width, theme):
    browser.resize(width, 800)
    browser.theme(theme)
    page = show(of_image)
    assert page.each(".hw-medium img", "naturalWidth") == [of_image.picture.shape[1]] * 2
    warmth = colours(page, ".hw-overlay")
    assert warmth.shape[1] / warmth.shape[0] == pytest.approx(1.5, abs=0.03)
    assert centre(warmth > 60) + centre(warmth < -60) == pytest.approx([1 / 8, 7 / 8, 7 / 8, 3 / 8], abs=0.02)
    page.hover(".hw-overlay", at=(warmth.shape[1] - 5, 5))
    assert page.each(".hw-tip:not([hidden])") == ["row 0, column 3\n+1.0000"]
    page.click(".hw-rows button", 1)
    assert centre(colours(page, ".hw-overlay") > 60) == pytest.approx([5 / 8, 1 / 8], abs=0.02)


def test_patches_that_stop_short_of_the_edge_keep_their_places(of_image, show):
    page = show(replace(of_image, input_size=(16, 20)))
    assert centre(colours(page, ".hw-overlay") > 60) == pytest.approx([1 / 8, 14 / 20], abs=0.02)


def test_an_image_without_layers_or_pixels_or_with_a_second_one(of_image, everywhere, browser):
    stored = Explanation.from_dict(replace(of_image, layer_relevance=np.zeros((0, 4, 4))).to_dict())
    assert_says(
        everywhere(stored), "labels this image as", "gamma 0.25", "patches", never=("tokens", "after each layer")
    )
    assert (browser.each("img"), centre(colours(browser, ".hw-overlay") > 60)) == (
        [],
        pytest.approx([1 / 8, 7 / 8], abs=0.02),
    )
    other = MediaRelevance("image", spot((2, 5), (1, 0)), preview=WHITE)
    both = replace(of_image, target="similarity", score_kind="cosine", probability=None, rivals=[], media=[other])
    page, _, terminal = texts = everywhere(both)
    assert_says(texts, "this pair of images a similarity (cosine)")
    assert_says(
        [page, terminal], "image 1 adds up to +0: it is highest at the top right", "highest at the bottom left (+1)"
    )


def with_media(answer, media_of_step, change):
    """`change` makes an explanation's tokens those of a model that reads such media."""
    steps = [replace(change(step), media=[media_of_step(index)]) for index, step in enumerate(answer.steps)]
    total = replace(media_of_step(0), relevance=sum(step.media[0].relevance for step in steps))
    whole = change(answer)
    return replace(whole, steps=steps, media=[total], prompt_length=len(whole.tokens) - len(steps) + 1)


def with_placeholders(e):
    def inserted(values, value):
        return np.insert(values, [2] * PLACEHOLDERS, value, axis=-1)

    return replace(
        e,
        tokens=[*e.tokens[:2], "<image>", *[""] * (PLACEHOLDERS - 1), *e.tokens[2:]],
        token_ids=inserted(e.token_ids, 0).tolist(),
        relevance=inserted(e.relevance, 0),
        layer_relevance=inserted(e.layer_relevance, 1),
        is_template=inserted(e.is_template, True),
        segments=inserted(e.segments, 0),
        offsets=None,
    )


@pytest.mark.parametrize("chat", [False, True])
def test_an_image_in_a_prompt_is_one_piece_and_a_picked_word_redraws_it(model, everywhere, browser, chat):
    answer = model.explain_answer("abcd", "xy", chat=chat)
    e = with_media(answer, lambda i: MediaRelevance("image", spot((2, 2), (i, i)), preview=WHITE), with_placeholders)
    assert_says(everywhere(e), "<image>")
    pieces = browser.each(".hw-piece")
    assert (pieces[2], len(pieces)) == ("<image>", len(answer.tokens) + 2)
    own = np.flatnonzero(~answer.is_template[: answer.prompt_length])
    top = np.sort(np.abs(answer.layer_relevance[:, own[own > 0]]).max(axis=1))[1 + chat]  # a row of zeros is left out
    assert float(browser.each(".hw-map output")[1]) == pytest.approx(top, rel=0.05)
    assert centre(colours(browser, ".hw-overlay") > 60) == pytest.approx([0.5, 0.5], abs=0.02)
    browser.click(".hw-answer", 1)
    assert centre(colours(browser, ".hw-overlay") > 60) == pytest.approx([0.75, 0.75], abs=0.02)
    assert "highest at the bottom right" in browser.each("[data-line='evidence']")[0]
    assert_says(everywhere(Explanation.from_dict(e.to_dict()) - e), "minus another")


def test_a_sound_has_its_curve_on_a_time_axis(model, everywhere, browser):
    def of_decoder(e):
        return replace(e, segments=np.ones(len(e.tokens), int), is_template=np.arange(len(e.tokens)) < 2)

    def sound(step):
        return MediaRelevance("audio", spot(20, 4 + 10 * step, 19), 5.0, WHITE)

    e = with_media(model.explain_answer("ab", "xy"), sound, of_decoder)
    page, _, terminal = texts = everywhere(e)
    assert_says(texts, "the answer “xy”", never=("Input", "no word"))
    assert_says([page, terminal], "the sound adds up to +0: it is highest at 1.12 s (+1), and lowest at 4.88 s (-2)")
    assert "the sound +0.00 (highest at 3.62 s)" in terminal
    browser.click(".hw-answer", 1)
    warmth = colours(browser, ".hw-sound svg")
    assert centre(warmth > 60) + centre(warmth < -60) == pytest.approx([0.25, 0.725, 0.75, 0.975], abs=0.02)
    (image,), (curve,), ticks = (browser.boxes(each) for each in (".hw-sound img", ".hw-sound svg", ".hw-times span"))
    assert (image["x"], image["width"]) == (curve["x"], curve["width"])
    assert browser.each(".hw-times span") == [f"{second} s" for second in range(5)]
    assert [5 * (tick["x"] - curve["x"]) / curve["width"] for tick in ticks] == pytest.approx(range(5), abs=0.02)
    axes = next(axes for axes in figure(e, words=False).axes if axes.get_xlabel() == "seconds")
    assert sum(patch.get_data().values for patch in axes.patches).tolist() == e.audio_relevance.tolist()
    assert axes.get_xlim() == (0, 5)
    bare = replace(e, steps=None, media=[MediaRelevance("audio", spot(20, 4))])
    assert_says(everywhere(bare)[::2], "highest at frame 4")
