"""The parts of the manual, and of the public surface, that need the optional dependencies."""

import json
from pathlib import Path

import pytest

from tests.manual import reference
from tests.manual.pages import INTEGRATIONS, run_examples
from tests.manual.surface import keeps_working, surface

RELEASED = json.loads((Path(reference.__file__).parent / "released.json").read_text())


@pytest.mark.parametrize("page", INTEGRATIONS)
def test_the_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)


def test_the_api_reference_is_current():
    assert reference.PAGE.read_text() == reference.reference(), "run `make docs`"


def test_every_released_call_still_works():
    """released.json only ever grows."""
    today = surface()
    assert [name for name, old in RELEASED.items() if name not in today or not keeps_working(old, today[name])] == []


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("x, n=1, *, a=0, b=0", True),
        ("x, n=1, m=2, *, c=0, b=0, a=0", True),
        ("x, n=1, a=0, *, b=0", True),
        ("x=0, n=1, *, a=0, b=0", True),
        ("x, n, *, a=0, b=0", False),
        ("x, m=2, n=1, *, a=0, b=0", False),
        ("x, *, n=1, a=0, b=0", False),
        ("x, n=2, *, a=0, b=0", False),
        ("x, n=1, *, a=0", False),
        ("x, n=1, *, a=0, b=0, c", False),
    ],
)
def test_what_counts_as_a_break(new, works):
    assert keeps_working(["x", "n=1", "*", "a=0", "b=0"], new.split(", ")) == works
