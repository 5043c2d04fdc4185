"""Limits on what a file may declare, checked before anything is built from it and before one is written."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from nnjit.errors import FormatError
from nnjit.graph import Node
from nnjit.graph.size import bound, symbols_in

HEADER_BYTES = 2**25
NODES = 100_000
NESTING = 200  # of JSON; a branch or a loop takes five levels
FORMULA_TERMS = 10_000
AXES = 32
ELEMENTS = 2**40  # of one array, for one sample and with a length of 1 on each free axis
THREADS = 4096


def require_within(limit: int, count: int, things: str) -> None:
    if count > limit:
        raise FormatError(f"it has {count:,} {things}, and the limit is {limit:,}")


def check_description(description: str) -> None:
    try:
        parts = json.loads(description)
    except RecursionError:
        raise FormatError(f"it has too many levels of nesting, and the limit is {NESTING}") from None
    nodes = 0
    for part in _objects(parts):
        if part.get("type") == "graph":
            nodes += len(part["nodes"])
        elif part.get("type") == "formula":
            require_within(FORMULA_TERMS, max(len(part["terms"]), part["arity"]), "terms in a formula")
    require_within(NODES, nodes, "nodes")
    require_within(THREADS, parts.get("threads") or 0, "threads")


def check_arrays(nodes: Iterable[Node]) -> None:
    for spec in (value.spec for node in nodes if not node.op.graphs for value in node.outputs):
        require_within(AXES, spec.ndim, "axes in an array")
        shortest = bound(spec.shape, dict.fromkeys(symbols_in(spec.shape), 1))
        require_within(ELEMENTS, math.prod(max(n, 1) for n in shortest), "elements in an array")


def _objects(parts: Any) -> Iterator[dict[str, Any]]:
    level, depth = [parts], 0
    while level := [part for part in level if isinstance(part, dict | list)]:
        require_within(NESTING, depth := depth + 1, "levels of nesting or more")
        yield from (part for part in level if isinstance(part, dict))
        level = [inner for part in level for inner in (part.values() if isinstance(part, dict) else part)]
