"""What branches and loops become in a flat graph: blocks that can be left, and memory that can be rewritten."""

from dataclasses import dataclass

import numpy as np

from nnjit.graph import Op, Spec
from nnjit.graph.spec import NOTHING
from nnjit.scalar import Formula

ASSIGN = Formula.trace(lambda new, old: new, 2, "assign")  # for an `Update` of a slot


@dataclass(frozen=True, eq=False)
class Slot(Op):
    """Memory that holds anything until it is overwritten: a loop's state, or the result of a branch."""

    spec: Spec

    def infer(self) -> Spec:
        return self.spec

    def reference(self) -> np.ndarray:
        return np.zeros(self.spec.shape, np.float64 if self.spec.dtype.kind == "f" else self.spec.dtype)


class Jump(Op):
    impure = on_host = True

    def infer(self, *inputs: Spec) -> Spec:
        return NOTHING


@dataclass(frozen=True)
class Enter(Jump):
    """The start of a block."""

    repeats: bool

    @property
    def name(self) -> str:
        return "start of a loop" if self.repeats else "start of a branch"


@dataclass(frozen=True)
class Leave(Jump):
    """(predicate): if it equals `when`, go on after the end of the innermost block."""

    when: bool

    @property
    def name(self) -> str:
        return "leave if true" if self.when else "leave if false"


@dataclass(frozen=True)
class End(Jump):
    """The end of a block. One that repeats starts over from here."""
