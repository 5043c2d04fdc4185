import io
from itertools import combinations, pairwise

import numpy as np
import pytest

import nnjit as nj
from benchmarks.resnet import ResNet18
from nnjit.backends.cache import statistics
from nnjit.training.inspection.drawing.diagram import diagram_of
from nnjit.training.inspection.drawing.layout import Box, laid_out
from tests.control.nets import Recurrent
from tests.nets import cnn


def diagram(net, shape=(4,), device="cpu"):
    return diagram_of(nj.Model(net, shape, device=device)._runtime.state)


def names(card):
    return " ".join(row.path or row.description for row in card.rows)


def arrows(diagram):
    return {(names(arrow.source), names(arrow.target), arrow.label) for arrow in diagram.arrows}


class Twins(nj.Module):
    def __init__(self):
        self.tower, self.first, self.second = nj.Linear(3), nj.Linear(1), nj.Linear(2)

    def forward(self, left, right):
        gap = self.tower(left) - self.tower(right)
        return self.first(gap), self.second(gap)


class Chooser(nj.Module):
    def __init__(self):
        self.yes, self.no = nj.Linear(4), nj.Linear(4)

    def forward(self, x):
        return nj.cond(x.sum() > 0, lambda: self.yes(x), lambda: self.no(x))


class Repeater(nj.Module):
    def __init__(self, body):
        self.body = body

    def forward(self, x):
        return nj.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, self.body(s[1])), (0, x), max_steps=3)[1]


def forgetful(x):
    """The state is replaced by what comes from outside the loop, or follows from that alone."""
    return sum(nj.scan(lambda state, _: ((x, x * 2), None), (x + 1, x + 2), np.zeros(3))[0])


def squared_thrice(x):
    return nj.scan(lambda state, _: (state * state, None), x, np.zeros(3))[0]


def with_an_effect(x):
    nj.lift(print, out=(), pure=False)(x)
    return nj.foreign(fallback=lambda x: x + 1)(x)


def test_branches_shared_layers_and_several_inputs_and_outputs():
    assert arrows(diagram(Twins(), [(4,), (4,)])) == {
        ("input 0", "tower (shared)", ""),
        ("input 1", "tower:1 (shared)", ""),
        ("tower (shared)", "subtract", ""),
        ("tower:1 (shared)", "subtract", ""),
        ("subtract", "first", ""),
        ("subtract", "second", ""),
        ("first", "output 0", ""),
        ("second", "output 1", ""),
    }


def test_a_card_ends_where_the_device_changes(cuda):
    drawn = diagram(cnn(conv_device=cuda), (1, 8, 8))
    assert [card.device for card in drawn.cards] == [None, "cuda", "cpu", None]
    assert arrows(drawn) == {
        ("input", "0.0 0.1 0.2", ""),
        ("0.0 0.1 0.2", "1.0 1.1", "transfer"),
        ("1.0 1.1", "output", ""),
    }
    assert drawn.cards[1].rows[2] == ("0.2", "MaxPool2d(2)", "(batch, 4, 4, 4)")


def test_each_use_has_its_own_device_and_a_host_function_is_on_the_cpu(cuda):
    shared, host = nj.Dropout(0.5), nj.lift(np.sort)
    net = nj.Sequential(shared, nj.Sequential(shared, device="cpu"), lambda x: host(x + 1))
    cards = diagram(net, device="auto").cards[1:-1]
    assert [(names(card), card.device) for card in cards] == [
        ("0", "cuda"),
        ("0:1", "cpu"),
        ("2", "cuda"),
        ("2", "cpu"),
    ]
    assert [card.device for card in diagram(net, device="reference").cards[1:-1]] == ["reference"]


def test_a_loop_is_a_band_with_an_arrow_back(cuda):
    drawn = diagram(Recurrent(8, 2, cell_device=cuda), (5, 3))
    assert {names(card): card.bands[0].title for card in drawn.cards if card.bands} == dict.fromkeys(
        ["scan", "from_input", "from_state", "add tanh"], "for each of 5 rows"
    )
    assert {("add tanh", "scan", "next iteration"), ("scan", "from_state", "transfer")} <= arrows(drawn)
    assert [arrow.note for arrow in drawn.arrows if arrow.goes_back] == ["next iteration"]


def test_a_branch_shows_its_test_and_both_ways():
    assert {("sum greater", "cond", "if"), ("yes", "cond", "true"), ("no", "cond", "false")} <= arrows(
        diagram(Chooser())
    )


NETS = {
    "nothing": (nj.Identity(), (4,)),
    "twins": (Twins(), [(4,), (4,)]),
    "nested": (nj.Sequential(Repeater(Repeater(Chooser())), Chooser()), (4,)),
    "odd loops": (nj.Sequential(forgetful, squared_thrice), (4,)),
    "effects": (nj.Sequential(with_an_effect), (4,)),
    "resnet": (ResNet18(), (3, 32, 32)),
}


@pytest.mark.parametrize("name", NETS)
def test_nothing_covers_a_card_and_a_band_holds_only_its_own(name):
    drawn = diagram(*NETS[name])
    layout = laid_out(drawn, {card: (40 + 5 * len(names(card)), 14 * len(card.rows)) for card in drawn.cards})
    assert not any(first.overlap(second) for first, second in combinations(layout.cards.values(), 2))
    for card, box in layout.cards.items():
        assert {band for band, own in layout.bands.items() if own.overlap(box)} == set(card.bands)
    for arrow, route in layout.routes.items():
        source, target = layout.cards[arrow.source], layout.cards[arrow.target]
        upper, lower = (target, source) if arrow.goes_back else (source, target)
        assert (route[0][1], route[-1][1]) == (upper.top + upper.height, lower.top)
        for (x0, y0), (x1, y1) in pairwise(route):
            assert y0 <= y1
            swept = Box(min(x0, x1) - 1, y0, abs(x1 - x0) + 2, y1 - y0)
            assert sum(map(swept.overlap, layout.cards.values())) < 1e-6


def test_the_figure_names_layers_and_devices_as_they_are_and_compiles_nothing(cuda):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    odd = type(r"Costs $\nothing$", (nj.Module,), {"forward": lambda self, x: x + 1})()
    before = statistics.copy()
    figure = nj.Model(nj.Sequential(nj.Linear(2, device=cuda), odd), (4,), device="cpu").draw()
    figure.savefig(io.BytesIO())
    assert {r"Costs $\nothing$", "cpu", "cuda", "transfer"} <= {text.get_text() for text in figure.axes[0].texts}
    assert statistics == before
    pyplot.close(figure)
