"""nnjit works where users put it: built, installed into an empty environment, and run far from the checkout."""

import os
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.manual.pages import examples
from tests.packaging.environments import demo_accuracy, new_environment, pip, run

PYTHONS = os.environ.get("PYTHONS", "").split() or [sys.executable]
HINTS = """
import nnjit as nj
model = nj.Model(nj.Linear(1), (2,), loss="mse", device="cpu")
features = [
    lambda: model.fit([[0, 1]], [1], verbose=False).plot(),
    lambda: model.export_onnx("model.onnx"),
    lambda: nj.sklearn.NetClassifier,
    lambda: nj.distributed.world(),
    lambda: nj.testing.arrays(),
]
for feature in features:
    try:
        feature()
    except ImportError as error:
        print(error)
"""


@pytest.fixture(scope="module", params=PYTHONS)
def python(request, tmp_path_factory):
    return new_environment(request.param, tmp_path_factory.mktemp("environment"))


def install(python, source):
    pip(python, "uninstall", "--yes", "nnjit")
    pip(python, "install", "--no-compile", source)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_runs(python, sources, kind, tmp_path):
    install(python, sources[kind])
    home = run(python, "-c", "import nnjit; print(nnjit.__file__)", folder=tmp_path)
    assert Path(home.strip()).is_relative_to(python.parents[1])
    assert demo_accuracy(python, "nnjit", "demo", folder=tmp_path) > 97


def test_without_extras_each_feature_says_in_one_line_what_to_install(python, sources, tmp_path):
    install(python, sources["wheel"])
    lines = run(python, "-c", HINTS, folder=tmp_path).splitlines()
    packages = [re.findall(r"`pip install ([\w-]+)", line) for line in lines]
    assert packages == [["matplotlib"], ["onnx"], ["scikit-learn"], ["mpi4py"], ["hypothesis"]]
    assert run(python, "-c", "from nnjit import *; help(Model)", folder=tmp_path)


def test_a_type_checker_sees_the_annotations(python, sources, tmp_path):
    install(python, sources["wheel"])
    script = "\n".join([*examples("README.md"), "reveal_type(model.evaluate(x_test, y_test))"])
    report = run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "-c", script, folder=tmp_path)
    assert re.search(r"Revealed type is .*dict\[.*str, .*float\]", report)


def test_the_wheel_has_the_package_and_its_licences_and_nothing_else(sources, repository):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        packed = wheel.namelist()
    package = set(run("git", "ls-files", "nnjit", folder=repository).split())
    assert "nnjit/py.typed" in package
    assert {name for name in packed if ".dist-info/" not in name} == package
    assert {Path(name).name for name in packed if ".dist-info/licenses/" in name} == {"LICENSE", "NOTICE.txt"}


def test_the_sdist_has_the_whole_project(sources, repository):
    with tarfile.open(sources["sdist"]) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert set(run("git", "ls-files", folder=repository).split()) <= packed
