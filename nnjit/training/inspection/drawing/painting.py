"""A diagram as a Matplotlib figure. Importing this module loads Matplotlib."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from nnjit.display.figures import colour_of, new_figure
from nnjit.training.inspection.drawing.diagram import Arrow, Card, Diagram
from nnjit.training.inspection.drawing.layout import Box, Point, laid_out

FONT, SIZE, SMALL = "DejaVu Sans", 8.5, 7.5  # the font comes with Matplotlib
ROW_HEIGHT, PADDING, COLUMN_GAP, LONGEST_TEXT = 14, 4, 9, 60
INK, FAINT, BAND, TRANSFER = "#1f2328", "#57606a", "#f3f4f6", "#b3261e"
PENS = (SMALL, FAINT), (SIZE, INK), (SMALL, FAINT)  # for the parts of a row


def painted(diagram: Diagram) -> Any:
    layout = laid_out(diagram, {card: _size(card) for card in diagram.cards})
    figure, [panel] = new_figure(1, layout.width / 72, layout.height / 72)
    figure.set(layout_engine="none", facecolor="white")
    panel.set(position=(0, 0, 1, 1), xlim=(0, layout.width), ylim=(layout.height, 0))
    panel.set_axis_off()
    taken: list[Box] = []
    for band, box in layout.bands.items():
        _box(panel, box, facecolor=BAND, edgecolor=FAINT, linestyle=":", zorder=0)
        taken.append(Box(box.left + PADDING, box.top + 3, _width(band.title, SMALL), SMALL))
        _caption(panel, taken[-1], band.title, INK, is_in_band=True)
    for arrow, route in layout.routes.items():
        _arrow(panel, arrow, route)
        if arrow.label:
            _label(panel, arrow, route, taken)
    for card, box in layout.cards.items():
        _card(panel, card, box)
    return figure


@functools.lru_cache(1024)
def _width(text: str, size: float) -> float:
    font = FontProperties(family=[FONT], size=size)
    return 1.03 * text_to_path.get_text_width_height_descent(_shortened(text), font, ismath=False)[0]


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 1] + "…"


def _columns(card: Card) -> list[float]:
    """The widths of the device's tab, the paths, the descriptions and the shapes, each with the gap after it."""
    widths = [
        max(_width(text, size) for text in column)
        for column, (size, _) in zip(zip(*card.rows, strict=True), PENS, strict=True)
    ]
    return [width and width + COLUMN_GAP for width in (_width(card.device or "", SMALL), *widths)]


def _size(card: Card) -> Point:
    return sum(_columns(card)) + PADDING, ROW_HEIGHT * len(card.rows) + PADDING


def _card(panel: Any, card: Card, box: Box) -> None:
    tab, *widths = _columns(card)
    if card.device:
        colour = colour_of(card.device)
        _box(panel, box, facecolor="white", edgecolor="none")
        _box(panel, box, facecolor=(colour, 0.12), edgecolor=colour)
        _box(panel, box._replace(width=tab), facecolor=colour, edgecolor=colour)
        _text(panel, (box.left + tab / 2, box.top + box.height / 2), card.device, SMALL, "white", ha="center")
    else:
        _box(panel, box, rounding=box.height / 2, facecolor="white", edgecolor=FAINT)
    for number, row in enumerate(card.rows):
        x, y = box.left + tab + 1.5 * PADDING, box.top + PADDING / 2 + ROW_HEIGHT * (number + 0.5)
        for text, pen, width in zip(row, PENS, widths, strict=True):
            _text(panel, (x, y), text, *pen)
            x += width


def _arrow(panel: Any, arrow: Arrow, route: Sequence[Point]) -> None:
    vertices, codes = [route[0]], [Path.MOVETO]
    for (x0, y0), (x1, y1) in zip(route[1::2], route[2::2], strict=True):
        vertices += [(x0, y0), (x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
        codes += [Path.LINETO, *3 * [Path.CURVE4]]
    colour = TRANSFER if arrow.is_transfer else FAINT
    line = {"linewidth": 1.8 if arrow.is_transfer else 0.9, "linestyle": "--" if arrow.goes_back else "-"}
    panel.add_artist(PathPatch(Path(vertices, codes), color=colour, fill=False, **line))
    (x, y), length = (route[0], 5) if arrow.goes_back else (route[-1], -5)
    panel.fill([x, x - 3, x + 3], [y, y + length, y + length], color=colour, linewidth=0)


def _label(panel: Any, arrow: Arrow, route: Sequence[Point], taken: list[Box]) -> None:
    """Draw an arrow's label on the curve at its head, where it covers least of what is `taken`."""
    (x0, y0), (x1, y1) = route[1:3] if arrow.goes_back else route[-2:]
    width, places = _width(arrow.label, SMALL), []
    for t in 0.5, 0.3, 0.7, 0.2, 0.8:
        x, y = x0 + (x1 - x0) * t * t * (3 - 2 * t), y0 + (y1 - y0) * t * (1.5 - 1.5 * t + t * t)
        places.append(Box(x - width / 2, y - SMALL / 2, width, SMALL + 1))
    taken.append(min(places, key=lambda place: sum(map(place.overlap, taken))))
    _caption(panel, taken[-1], arrow.label, TRANSFER if arrow.is_transfer else FAINT, bool(arrow.target.bands))


def _caption(panel: Any, box: Box, text: str, colour: str, is_in_band: bool) -> None:
    backing = {"facecolor": BAND if is_in_band else "white", "edgecolor": "none", "pad": 0.5}
    _text(panel, (box.left, box.top + SMALL / 2), text, SMALL, colour, bbox=backing)


def _box(panel: Any, box: Box, rounding: float = 3, **style: Any) -> None:
    shape = f"round,pad=0,rounding_size={rounding}"
    panel.add_artist(FancyBboxPatch(box[:2], box.width, box.height, boxstyle=shape, linewidth=0.9, **style))


def _text(panel: Any, at: Point, text: str, size: float, colour: str, **style: Any) -> None:
    if text:
        x, y = at
        panel.text(x, y + 3, _shortened(text), family=FONT, size=size, color=colour, parse_math=False, **style)
