"""nnjit works where users put it: built, installed into an empty environment, and run far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.manual.pages import ROOT, examples

PYTHONS = os.environ.get("PYTHONS", "").split() or [sys.executable]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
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


def run(*command, folder):
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is tested need not have been committed."""
    folder = tmp_path_factory.mktemp("source") / "nnjit"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist"))
    run("git", "init", folder=folder)
    run("git", "add", ".", folder=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", folder=folder)
    return folder


@pytest.fixture(scope="module")
def sources(repository):
    """What to hand to pip, by kind. `build` makes the wheel from the sdist."""
    run(sys.executable, "-m", "build", folder=repository)
    [wheel], [sdist] = (repository.glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="module", params=PYTHONS)
def python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(request.param, "-m", "venv", folder, folder=folder)
    return folder / "bin" / "python"


def install(python, source):
    run(python, "-m", "pip", "uninstall", "--yes", "nnjit", folder=python.parent)
    run(python, "-m", "pip", "install", "--no-compile", source, folder=python.parent)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_runs(python, sources, kind, tmp_path):
    install(python, sources[kind])
    home = run(python, "-c", "import nnjit; print(nnjit.__file__)", folder=tmp_path)
    assert Path(home.strip()).is_relative_to(python.parents[1])
    [accuracy] = re.findall(r"held-out digits: ([\d.]+)%", run(python, "-m", "nnjit", "demo", folder=tmp_path))
    assert float(accuracy) > 97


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
