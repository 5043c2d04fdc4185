"""The manual's examples run as they are printed, and its links lead somewhere."""

import re

import pytest

from tests.manual.pages import INTEGRATIONS, PAGES, PEERS, ROOT, examples, run_examples

# Two are below, one is in tests/extending, and one in test_recipes.py.
ON_THEIR_OWN = ("control-flow.md", "gpu-testing.md", "kernels.md", "recipes.md")


@pytest.mark.parametrize("page", [n for n in PAGES if examples(n) and n not in (*INTEGRATIONS, *PEERS, *ON_THEIR_OWN)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)


@pytest.mark.full
def test_the_examples_of_control_flow_run(tmp_path, monkeypatch, capsys):
    run_examples("control-flow.md", tmp_path, monkeypatch, on_cpu=False)
    assert capsys.readouterr().out == "3\n"


def test_the_example_of_the_gpu_rig_runs(rig, tmp_path, monkeypatch):
    assert run_examples("gpu-testing.md", tmp_path, monkeypatch, on_cpu=False).records


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the heading that each link within the project names."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", page.read_text()))
    return [((page.parent / path).resolve() if path else page, heading) for path, heading in found]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in links(PAGES[page]):
        assert target.exists()
        assert not heading or heading in anchors(target)


@pytest.mark.parametrize(("page", "pattern"), [("README.md", "docs/*.md"), ("jupyter.md", "notebooks/*.ipynb")])
def test_nothing_is_left_out_of_the_contents(page, pattern):
    assert set(ROOT.glob(pattern)) <= {target for target, _ in links(PAGES[page])}
