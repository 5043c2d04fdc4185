import shutil
import sys

import pytest

from tests.manual.pages import ROOT
from tests.packaging.environments import run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is tested need not have been committed."""
    folder = tmp_path_factory.mktemp("source") / "nnjit"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist"))
    run("git", "init", folder=folder)
    run("git", "add", ".", folder=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", folder=folder)
    return folder


@pytest.fixture(scope="session")
def sources(repository):
    """What to hand to pip, by kind. `build` makes the wheel from the sdist."""
    run(sys.executable, "-m", "build", folder=repository)
    [wheel], [sdist] = (repository.glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}
