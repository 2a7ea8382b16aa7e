"""Draws relevance over a picture. Lengths are in inches, from the top left corner."""

import io
import textwrap

import numpy as np

from headwise_models._report.figure import GREY, MARGIN, SCALE, WIDTH, Lettering, Sheet
from headwise_models._report.sentences import headline
from headwise_models._report.view import RULE_NAMES, largest
from headwise_models._report.wording import unfenced
from headwise_models._results.image import ImageExplanation

_PANEL = (WIDTH - 3 * MARGIN) / 2
_LINE, _LINE_LENGTH = 0.22, 88
_SATURATED = 0.005  # the share of patches that may lie past the ends of the scale, so that a few do not wash out all


def overlay(e: ImageExplanation) -> bytes:
    """A PNG of the picture and, beside it, of its relevance over a pale grey copy."""
    caption = f"{e.model}, {RULE_NAMES[e.attention]}" + (f" with gamma {e.gamma:g}" if e.gamma else "")
    title = unfenced(headline(e))
    lettering = Lettering([caption, title])
    lines = textwrap.wrap(lettering.shown(title), _LINE_LENGTH, max_lines=4)
    rows, cols = e.picture.shape[:2]
    panel_top, panel_height = 0.55 + _LINE * len(lines), min(_PANEL * rows / cols, 1.5 * _PANEL)
    sheet = Sheet(panel_top + panel_height + 0.6, lettering)
    sheet.write(MARGIN, 0.3, lettering.shown(caption), 8, GREY)
    for index, line in enumerate(lines):
        sheet.write(MARGIN, 0.58 + _LINE * index, line, 12)

    strength = np.abs(e.relevance)
    top = float(np.quantile(strength, 1 - _SATURATED, method="higher")) or largest(strength)
    # Multiplying, as ink does, keeps the picture's outlines visible and leaves no relevance as no colour.
    height, width = e.input_size
    patch_rows = np.arange(rows) * height // (rows * e.patch_size[0])
    patch_cols = np.arange(cols) * width // (cols * e.patch_size[1])
    unseen = np.pad(e.relevance, (0, 1))  # past the last whole patch
    tint = SCALE(0.5 + unseen[np.ix_(patch_rows, patch_cols)] / top / 2)[..., :3]
    pale = 0.62 + 0.38 * e.picture.mean(axis=2, keepdims=True) / 255
    for left, image in ((MARGIN, e.picture), (2 * MARGIN + _PANEL, pale * tint)):
        axes = sheet.figure.add_axes(sheet.bounds(left, panel_top, _PANEL, panel_height))
        axes.imshow(image, origin="upper", aspect="equal")
        axes.set_axis_off()

    below = panel_top + panel_height + 0.15
    sheet.legend(WIDTH - MARGIN - 1.9, below, top)
    note = f"per patch of {e.patch_size[0]} x {e.patch_size[1]} pixels"
    sheet.write(2 * MARGIN + _PANEL, below + 0.08, note, 7.5, GREY)
    if strength.max() > top:
        sheet.write(2 * MARGIN + _PANEL, below + 0.22, f"the strongest is {strength.max():.3g}", 7.5, GREY)
    with io.BytesIO() as file:
        sheet.figure.savefig(file, format="png", dpi="figure")
        return file.getvalue()
