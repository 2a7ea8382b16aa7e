import dataclasses

import numpy as np
import pytest
from matplotlib.patches import Rectangle
from PIL import Image

import headwise as hw
from headwise_models._report.figure import figure


def written(drawn):
    return "".join(text.get_text() for text in drawn.texts)


def test_the_figure_draws_the_numbers(model):
    e = model.explain_answer("abc", "de")
    drawn = figure(e, words=False)
    heads, layers, matrix = (axes.images[0].get_array() for axes in drawn.axes if axes.axison)
    assert np.allclose(heads, e.head_relevance / np.abs(e.head_relevance).max())
    top = np.median(np.abs(e.layer_relevance[:, 1:3]).max(axis=1))
    assert np.allclose(layers[:, :4], e.layer_relevance / top)
    dots = next(axes for axes in drawn.axes[::-1] if axes.lines and axes.images[0].get_array() is layers).lines[0]
    assert dots.get_xydata()[:, ::-1].tolist() == np.argwhere(np.abs(e.layer_relevance) > top).tolist() != []
    assert np.allclose(matrix[:, :4].filled(0), e.matrix / np.abs(e.matrix).max(axis=1, keepdims=True))
    shades = [box.get_facecolor() for box in drawn.artists if isinstance(box, Rectangle) and box.get_height() > 0.1][:3]
    assert [red > blue for red, _, blue, _ in shades] == list(e.relevance[:3] > 0)


def test_hostile_text_is_drawn_as_text(model, hostile, tmp_path):
    e = dataclasses.replace(model.explain("ab"), tokens=[hostile, "$x$"], prediction="$\\nonsense$", target="$^$")
    e.save_png(tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").format == "PNG"
    assert "$\\nonsense{$ [red]\\x1b]0;title" in written(figure(e, words=False))


def test_a_character_that_no_font_has_is_named(model):
    with pytest.warns(UserWarning, match="no font for"):
        assert "café <U+10FFFD>" in written(figure(model.explain("café \U0010fffd", target="a"), words=True))


@pytest.mark.filterwarnings("ignore:matplotlib has no font")
def test_a_long_text_stays_inside_the_figure_and_says_what_is_left_out(model):
    drawn = figure(model.explain("\n" * 120 + "W" * 300), words=True)
    assert "only the last 100 lines" in written(drawn)
    drawn.draw_without_rendering()
    assert all(drawn.bbox.contains(*text.get_window_extent().max) for text in drawn.texts)


@pytest.mark.parametrize(("method", "broken"), [("save_png", "figure.figure"), ("save_html", "page.page")])
def test_a_failure_leaves_the_old_file(model, tmp_path, monkeypatch, method, broken):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "old").write_text("kept")
    monkeypatch.setattr(f"headwise_models._report.{broken}", full_disk)
    with pytest.raises(hw.FileError, match="No space left"):
        getattr(model.explain("a"), method)(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]
