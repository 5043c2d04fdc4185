from html.parser import HTMLParser

import pytest

import nnjit as nj
from nnjit.display.tables import Notes, Report
from tests.nets import floats

MARKUP = "</td></table><img src=x onerror='alert(\"&amp;\")'><!--"
PLAIN = {"table", "thead", "tbody", "tr", "th", "td", "p", "br", "b", "span", "details", "summary", "style", "align"}


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(report._repr_html_())
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def forward(self, x):
    return self.layers["layer" + MARKUP](x)


@pytest.fixture(params=["built", "loaded"])
def model(request, tmp_path):
    def squash(x):
        return max(x, 0)

    squash.__name__ = "function" + MARKUP
    inner = type("Class" + MARKUP, (nj.Module,), {"forward": lambda self, x: nj.activation(squash)()(x)})
    net = type("Net", (nj.Module,), {"forward": forward})()
    net.layers = {"layer" + MARKUP: inner()}
    model = nj.Model(net, (4,), device="cpu")
    model.save(tmp_path / "model")
    return model if request.param == "built" else nj.load(tmp_path / "model", device="cpu")


def test_names_stay_text(model):
    reports = (model.summary(), "Class"), (model.explain(), "function"), (model.profile(floats(2, 4)), "function")
    for report, named in (*reports, (model, "Class")):
        page = Page(report)
        assert page.tags <= PLAIN
        assert "layer" + MARKUP in page.text
        assert named + MARKUP in page.text


def test_names_in_the_notes_below_a_table_stay_text():
    page = Page(Report(f"{MARKUP}\n{MARKUP}"))
    assert (page.tags, page.text) == ({"p", "br"}, 2 * MARKUP)
    page = Page(Report(Notes(MARKUP, [MARKUP])))
    assert (page.tags, page.text) == ({"details", "open", "summary", "ul", "li"}, 2 * MARKUP)


def test_the_names_of_a_loss_and_a_metric_stay_text():
    def own(prediction, target):
        return ((prediction - target) ** 2).sum(1)

    own.__name__ = f"own{MARKUP}."
    page = Page(nj.Model(nj.Linear(1), (4,), loss=own, metrics=[own], device="cpu"))
    assert page.tags <= PLAIN
    assert page.text.count(own.__name__) == 2
