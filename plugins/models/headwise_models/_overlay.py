"""Draws relevance over a picture."""

import io
import textwrap

import numpy as np
from matplotlib import colormaps, style
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from headwise._cli.output import printable
from headwise_models._image_explanation import ImageExplanation

_PANEL, _MARGIN, _HEADER, _FOOTER, _DPI = 4.2, 0.3, 1.0, 0.85, 120  # inches, and dots in one
_SATURATED = 0.005  # the share of patches that may lie past the ends of the scale, so that a few do not wash out all


def overlay(e: ImageExplanation) -> bytes:
    """A PNG of the picture and, beside it, of its relevance over a pale grey copy."""
    with style.context("default"), io.BytesIO() as file:
        _figure(e).savefig(file, format="png")
        return file.getvalue()


def _figure(e: ImageExplanation) -> Figure:
    rows, cols = e.picture.shape[:2]
    panel_height = float(np.clip(_PANEL * rows / cols, 1.0, 1.5 * _PANEL))
    width, height = 2 * _PANEL + 3 * _MARGIN, _HEADER + panel_height + _FOOTER
    figure = Figure((width, height), dpi=_DPI)

    def place(left: float, bottom: float, wide: float, high: float) -> tuple[float, float, float, float]:
        return left / width, bottom / height, wide / width, high / height

    plain, coloured = (
        figure.add_axes(place(left, _FOOTER, _PANEL, panel_height)) for left in (_MARGIN, _PANEL + 2 * _MARGIN)
    )
    strength = np.abs(e.relevance)
    top = float(np.quantile(strength, 1 - _SATURATED, method="higher") or strength.max() or 1.0)
    scale = ScalarMappable(Normalize(-top, top), colormaps["RdBu_r"])
    # The patches may end short of the input's edge, or past it.
    down, across = np.multiply(e.relevance.shape, e.patch_size) / e.input_size * (rows, cols)
    plain.imshow(e.picture, extent=(0, cols, rows, 0))
    coloured.imshow(e.picture.mean(axis=2), cmap="gray", vmin=-200, vmax=255, extent=(0, cols, rows, 0))
    tint = scale.to_rgba(e.relevance)
    tint[..., 3] = 0.9 * np.sqrt(np.minimum(strength / top, 1))
    coloured.imshow(tint, interpolation="nearest", extent=(0, across, down, 0))
    for axes in (plain, coloured):
        axes.set(xlim=(0, cols), ylim=(rows, 0))
        axes.set_axis_off()
    figure.colorbar(scale, figure.add_axes(place(_PANEL + 2 * _MARGIN, 0.55, _PANEL, 0.12)), orientation="horizontal")
    figure.text(_MARGIN / width, 1 - 0.5 / height, printable(textwrap.shorten(e.target, 60)), parse_math=False)
    return figure
