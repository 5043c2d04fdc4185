"""Where cards and arrows go: in levels from the top, after Sugiyama. Lengths are in points, and y grows downwards.

An arrow holds a slot in each level that it passes, so it never crosses a card. A band has its levels to itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple, TypeAlias

from nnjit.training.inspection.drawing.diagram import Arrow, Band, Card, Diagram

Point: TypeAlias = tuple[float, float]

GAP, LEVEL_GAP, LABELLED_GAP, BAND_MARGIN, PORT_GAP = 20, 22, 40, 12, 56
SWEEPS = 8


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    def overlap(self, other: Box) -> float:
        across = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        down = min(self.top + self.height, other.top + other.height) - max(self.top, other.top)
        return max(across, 0) * max(down, 0)


@dataclass(eq=False)
class Slot:
    """The place in a level of a card, or of an arrow on its way past."""

    width: float = 0
    height: float = 0
    x: float = 0  # of its middle
    above: list[Slot] = field(default_factory=list)
    below: list[Slot] = field(default_factory=list)


class Layout(NamedTuple):
    cards: dict[Card, Box]
    bands: dict[Band, Box]
    routes: dict[Arrow, list[Point]]  # from the top down: the two ends of each crossing from a level to the next
    width: float
    height: float


def laid_out(diagram: Diagram, sizes: Mapping[Card, Point]) -> Layout:
    depths = _depths(diagram)
    slots = {card: Slot(*sizes[card]) for card in diagram.cards}
    levels: list[list[Slot]] = [[] for _ in range(1 + max(depths.values()))]
    for card, slot in slots.items():
        levels[depths[card]].append(slot)
    chains: dict[Arrow, tuple[int, list[Slot]]] = {}
    for arrow in diagram.arrows:
        upper, lower = sorted(arrow[:2], key=depths.__getitem__)
        passed = levels[depths[upper] + 1 : depths[lower]]
        for level in passed:
            level.append(Slot())
        chain = [slots[upper], *(level[-1] for level in passed), slots[lower]]
        chains[arrow] = depths[upper], chain
        for first, second in pairwise(chain):
            first.below.append(second)
            second.above.append(first)

    margin = 2 * BAND_MARGIN * max(len(card.bands) for card in diagram.cards) + GAP
    width = _arrange(levels, margin)
    labelled = {depths[arrow.target] + arrow.goes_back for arrow in diagram.arrows if arrow.label}
    tops, bottoms = _heights(levels, labelled, _spans(depths))
    boxes = {card: Box(s.x - s.width / 2, tops[depths[card]], s.width, s.height) for card, s in slots.items()}
    return Layout(boxes, _band_boxes(boxes, width), _routes(chains, tops, bottoms), width, bottoms[-1] + GAP / 2)


def _depths(diagram: Diagram) -> dict[Card, int]:
    sources = defaultdict(list)
    for arrow in diagram.arrows:
        if not arrow.goes_back:
            sources[arrow.target].append(arrow.source)
    depths, floor = {diagram.cards[0]: 0}, 0
    for earlier, card in pairwise(diagram.cards):
        if card.bands != earlier.bands or earlier.heads_a_loop:
            floor = 1 + max(depths.values())
        depths[card] = max([floor, *(1 + depths[source] for source in sources[card])])
    return depths


def _spans(depths: Mapping[Card, int]) -> list[tuple[int, int]]:
    """The first and the last level of each band."""
    inside = defaultdict(list)
    for card, depth in depths.items():
        for band in card.bands:
            inside[band].append(depth)
    return [(min(own), max(own)) for own in inside.values()]


def _arrange(levels: list[list[Slot]], margin: float) -> float:
    """Move each slot towards its neighbours, down the levels and up again. Returns the width of the whole."""
    for level in levels:
        _pack(level, [0] * len(level))
    for sweep in range(2 * SWEEPS + 1):
        for level in reversed(levels) if sweep % 2 else levels:
            wishes = {slot: fmean(n.x for n in (slot.below if sweep % 2 else slot.above) or [slot]) for slot in level}
            if sweep < SWEEPS:
                level.sort(key=wishes.__getitem__)
            _pack(level, [wishes[slot] for slot in level])
    slots = [slot for level in levels for slot in level]
    left = min(slot.x - slot.width / 2 for slot in slots) - margin
    for slot in slots:
        slot.x -= left
    return max(slot.x + slot.width / 2 for slot in slots) + margin


def _pack(level: Sequence[Slot], wishes: Sequence[float]) -> None:
    """Place slots as near to `wishes` as can be, in order and with gaps. Those that would overlap move as one."""
    offsets = list(accumulate(((a.width + b.width) / 2 + GAP for a, b in pairwise(level)), initial=0.0))
    groups: list[list[float]] = []
    for wish, offset in zip(wishes, offsets, strict=True):
        groups.append([wish - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    starts = (fmean(group) for group in groups for _ in group)
    for slot, start, offset in zip(level, starts, offsets, strict=True):
        slot.x = start + offset


def _heights(
    levels: Sequence[Sequence[Slot]], labelled: set[int], spans: Sequence[tuple[int, int]]
) -> tuple[list[float], list[float]]:
    """The top and the bottom of each level. There is more room above one that labelled arrows enter."""
    tops, bottoms = list[float](), list[float]()
    for depth, level in enumerate(levels):
        borders = sum((first == depth) + (last == depth - 1) for first, last in spans)
        reach = max((abs(slot.x - other.x) for slot in level for other in slot.above), default=0)
        gap = max(LABELLED_GAP if depth in labelled else LEVEL_GAP, reach / 6) + BAND_MARGIN * borders
        tops.append(bottoms[-1] + gap if bottoms else GAP / 2)
        bottoms.append(tops[-1] + max(slot.height for slot in level))
    return tops, bottoms


def _band_boxes(cards: Mapping[Card, Box], width: float) -> dict[Band, Box]:
    boxes: dict[Band, Box] = {}
    for card, box in cards.items():
        for nesting, band in enumerate(card.bands):
            room, left = BAND_MARGIN * (len(card.bands) - nesting), GAP / 2 + BAND_MARGIN * nesting
            top, bottom = box.top - room - 2, box.top + box.height + room - 4
            if band in boxes:
                top, bottom = min(top, boxes[band].top), max(bottom, boxes[band].top + boxes[band].height)
            boxes[band] = Box(left, top, width - 2 * left, bottom - top)
    return boxes


def _routes(
    chains: Mapping[Arrow, tuple[int, list[Slot]]], tops: Sequence[float], bottoms: Sequence[float]
) -> dict[Arrow, list[Point]]:
    ports: defaultdict[tuple[Slot, bool], list[tuple[float, Arrow]]] = defaultdict(list)  # by slot and side
    for arrow, (_, chain) in chains.items():
        for upper, lower in pairwise(chain):
            ports[upper, False].append((lower.x, arrow))
            ports[lower, True].append((upper.x, arrow))

    def x_of(arrow: Arrow, slot: Slot, on_top: bool) -> float:
        """Arrows share a side of a card in the order of their other ends."""
        order = [each for _, each in sorted(ports[slot, on_top], key=lambda port: port[0])]
        return slot.x + (order.index(arrow) - (len(order) - 1) / 2) * min(PORT_GAP, slot.width / len(order))

    routes = {}
    for arrow, (first, chain) in chains.items():
        routes[arrow] = [(x_of(arrow, chain[0], False), tops[first] + chain[0].height)]
        for depth, (upper, lower) in enumerate(pairwise(chain), first):
            routes[arrow] += [(x_of(arrow, upper, False), bottoms[depth]), (x_of(arrow, lower, True), tops[depth + 1])]
    return routes
