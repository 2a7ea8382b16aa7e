"""Draws relevance over an image, or along a sound."""

from collections.abc import Sequence

import numpy as np

from headwise_models._report.media import Medium, scales
from headwise_models._report.sheet import GREY, MARGIN, ROOM, SCALE, WIDTH, Sheet
from headwise_models._report.view import largest

_PANEL, _STRIP, _MOST_MEDIA = (ROOM - MARGIN) / 2, 1.0, 8


def draw_media(sheet: Sheet, media: Sequence[Medium], ends: tuple[str, str]) -> None:
    if len(media) > _MOST_MEDIA:
        sheet.paragraph(f"Only the first {_MOST_MEDIA} of {len(media)} images and sounds are shown.", 8, GREY)
    for medium, top in zip(media[:_MOST_MEDIA], scales([each.relevance for each in media]), strict=False):
        sheet.y += 0.1
        sheet.paragraph(medium.name.capitalize() * (len(media) > 1), 9)
        (_draw_image if medium.is_image else _draw_sound)(sheet, medium, top, ends)


def _draw_image(sheet: Sheet, medium: Medium, top: float, ends: tuple[str, str]) -> None:
    """The image and, beside it, its relevance over a pale grey copy."""
    grid, (down, across) = medium.relevance.shape, medium.extent
    image = np.full((*grid, 3), 255, np.uint8) if medium.preview is None else medium.preview
    image = image[:: (step := 1 + max(image.shape) // 1200), ::step]
    # Multiplying, as ink does, keeps the image's outlines visible and leaves no relevance as no colour.
    rows, cols = (
        ((np.arange(size) + 0.5) * count / size / share).astype(int).clip(max=count)
        for size, count, share in zip(image.shape, grid, medium.extent, strict=False)
    )
    tint = SCALE(0.5 + np.pad(medium.relevance, (0, 1))[np.ix_(rows, cols)] / top / 2)[..., :3]  # 0 past the last patch
    overlay = tint * (0.62 + 0.38 * image.mean(axis=2, keepdims=True) / 255)
    height, panels = min(_PANEL / medium.aspect, _PANEL), [image] * (medium.preview is not None) + [overlay]
    for index, pixels in enumerate(panels):
        axes = sheet.axes(left := MARGIN + index * (MARGIN + _PANEL), sheet.y, height * medium.aspect, height)
        axes.imshow(pixels, origin="upper", aspect="auto", extent=(0, 1, 1, 0), interpolation="antialiased")
        axes.set_axis_off()
    y, x = np.nonzero(np.abs(medium.relevance) > top)
    axes.plot((x + 0.5) * across / grid[1], (y + 0.5) * down / grid[0], "k.", markersize=2, scalex=False, scaley=False)
    sheet.legend(left, sheet.y + height + 0.15, top, ends, largest(medium.relevance))
    sheet.y += height + 0.45


def _draw_sound(sheet: Sheet, medium: Medium, top: float, ends: tuple[str, str]) -> None:
    left, width = 0.9, WIDTH - MARGIN - 0.9
    if medium.preview is not None:
        axes = sheet.axes(left, sheet.y, width, _STRIP)
        axes.imshow(medium.preview, origin="upper", aspect="auto")
        axes.set_axis_off()
        sheet.y += _STRIP + 0.08
    axes, edges = sheet.axes(left, sheet.y, width, _STRIP), np.linspace(0, medium.length, len(medium.relevance) + 1)
    axes.axhline(0, color="#cccccc", linewidth=0.6)
    for values, shade in ((medium.relevance.clip(0), SCALE(1.0)), (medium.relevance.clip(max=0), SCALE(0.0))):
        axes.stairs(values, edges, fill=True, color=shade)
    axes.set(xlim=(0, medium.length), ylim=(-top, top))
    axes.set_yticks([-top, 0, top], [f"{ends[0]}\n-{top:.3g}", "0", f"{ends[1]}\n+{top:.3g}"])
    axes.set_xlabel("seconds" if medium.unit == "s" else medium.unit, fontsize=8, color=GREY)
    axes.tick_params(labelsize=7.5)
    axes.spines[["top", "right"]].set_visible(False)
    sheet.y += _STRIP + 0.45
