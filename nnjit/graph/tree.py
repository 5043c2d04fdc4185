"""Arrays in nested tuples, lists and dicts, as a flat list and back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A tree without its leaves."""

    kind: type | None  # None for a leaf
    keys: tuple[Any, ...] = ()
    parts: tuple[Structure, ...] = ()

    def filled(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        if self.kind is None:
            return next(remaining)
        items = [part.filled(remaining) for part in self.parts]
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return self.kind(items) if self.kind in (tuple, list) else self.kind(*items)

    def unflattener(self) -> Callable[[list[Any]], Any]:
        """A function from a list of leaves to the tree: as `filled`, but quicker where the tree is shallow."""
        if self.kind is None:
            return operator.itemgetter(0)
        if self.kind not in (tuple, list, dict) or any(part.kind for part in self.parts):
            return self.filled
        keys = self.keys
        if self.kind is dict and len(keys) == 1:
            return lambda leaves: {keys[0]: leaves[0]}
        return (lambda leaves: dict(zip(keys, leaves, strict=False))) if self.kind is dict else self.kind

    def paths(self, name: str) -> Iterator[str]:
        """How Python would write each leaf of a tree called `name`."""
        if self.kind is None:
            yield name
        for key, part in zip(self.keys, self.parts, strict=True):
            yield from part.paths(f"{name}[{key!r}]")

    def dotted_paths(self) -> Iterator[str]:
        """The keys that lead to each leaf, joined as in the name of a weight."""
        if self.kind is None:
            yield ""
        for key, part in zip(self.keys, self.parts, strict=True):
            yield from (f"{key}.{rest}" if rest else str(key) for rest in part.dotted_paths())


LEAF = Structure(None)


def flatten(tree: Any, like: Structure = LEAF) -> tuple[list[Any], Structure]:
    """The leaves of a tree, and its structure.

    None has no leaves. A dict keeps its order, unless `like` has the same keys there in another.
    """
    leaves: list[Any] = []
    return leaves, _structure(tree, like, leaves)


def _structure(tree: Any, like: Structure, leaves: list[Any]) -> Structure:
    """The structure of `tree`. Its leaves are appended to `leaves`."""
    keys: tuple[Any, ...]
    if tree is None:
        return Structure(type(None))
    if isinstance(tree, dict):
        kind, keys = dict, like.keys if like.kind is dict and tree.keys() == set(like.keys) else tuple(tree)
    elif type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        kind, keys = type(tree), tuple(range(len(tree)))
    else:
        leaves.append(tree)
        return LEAF
    parts = dict(zip(like.keys, like.parts, strict=True))
    return Structure(kind, keys, tuple(_structure(tree[key], parts.get(key, LEAF), leaves) for key in keys))
