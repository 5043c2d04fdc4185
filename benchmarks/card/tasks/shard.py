"""A pytest plug-in. With `--shard I N` it keeps every Nth test, from the one at index I."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", nargs=2, type=int, metavar=("I", "N"), help="keep every Nth test, from index I")


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = config.getoption("--shard")
    items[:] = items[index::count]
