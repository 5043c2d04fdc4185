"""The traces of one function, by its arguments' shapes and by the revisions of the models that it uses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnjit.graph import Spec
from nnjit.graph.tree import Structure
from nnjit.runtime.executor import Traced
from nnjit.runtime.variables import Variable


class Variant:
    """A trace that is valid while its owners' frozen weights and optimizers stay as they are.

    As a context, it holds the locks of the owners that it may change.
    """

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        numbers = {updater: revision.number for updater, revision in traced.revisions.items()}
        self.revisions = [(owner, numbers.get(owner._updater, owner._updater.revision())) for owner in traced.owners]
        self.locked = sorted(traced.owners, key=id) if traced.writes else []  # one order, so that none deadlocks
        self._generations = [owner._updater.generation for owner in traced.owners]

    def trace(self) -> Traced:
        return self.traced

    def is_current(self) -> bool:
        for owner, revision in self.revisions:  # noqa: SIM110 (`all` takes twice as long)
            if owner._updater.revision() != revision:
                return False
        return True

    @property
    def is_obsolete(self) -> bool:
        """Whether it can never be current again."""
        return self._generations != [owner._updater.generation for owner in self.traced.owners]

    def __enter__(self) -> None:
        taken = 0
        try:
            for owner in self.locked:
                owner._changing.acquire()
                taken += 1
        except BaseException:  # Ctrl-C, while it waited
            for owner in self.locked[:taken]:
                owner._changing.release()
            raise

    def __exit__(self, *_: object) -> None:
        for owner in self.locked:
            owner._changing.release()


@dataclass(eq=False)
class ArgumentSignature:
    """The nesting, shapes and dtypes of a call's arguments."""

    structure: Structure
    specs: tuple[Spec, ...]
    variants: tuple[Variant, ...] = ()  # the latest first


class Used(NamedTuple):
    """The state that some traces use, in the order of its first use."""

    owners: tuple[Any, ...] = ()  # models and optimizers' states
    variables: tuple[Variable, ...] = ()  # the user's own

    def and_that_of(self, traced: Traced) -> Used:
        variables = (variable for variable in traced.variables if variable._stands_alone)
        return Used(_joined(self.owners, traced.owners), _joined(self.variables, variables))

    @property
    def learnt(self) -> tuple[Variable, ...]:
        """The weights, statistics and user's variables, without the optimizers' state."""
        return _joined(self.variables, (weight for each in self.owners for weight in each._updater.weights.values()))


def _joined(first: Iterable[Any], second: Iterable[Any]) -> tuple[Any, ...]:
    return tuple({id(item): item for item in (*first, *second)}.values())


class Traces:
    """A function's cache of traces: the `MOST_SIGNATURES` latest signatures, and `MOST_VARIANTS` of each.

    Attributes:
        used: by all the traces so far.
        introducers: the first signature, and each later one that added to `used`. Tracing them finds it all again.
    """

    MOST_SIGNATURES, MOST_VARIANTS = 1024, 8

    def __init__(self) -> None:
        self._signatures: dict[tuple[Structure, tuple[Spec, ...]], ArgumentSignature] = {}
        self.used, self.introducers = Used(), list[ArgumentSignature]()
        self._generations: list[int] = []

    def signature(self, structure: Structure, specs: tuple[Spec, ...]) -> ArgumentSignature:
        if (known := self._signatures.get((structure, specs))) is not None:
            return known
        for key in list(self._signatures)[: 1 - self.MOST_SIGNATURES]:
            self._signatures.pop(key, None)
        return self._signatures.setdefault((structure, specs), ArgumentSignature(structure, specs))

    def add(self, signature: ArgumentSignature, traced: Traced) -> Variant:
        variant, used = Variant(traced), self.used.and_that_of(traced)
        signature.variants = (variant, *signature.variants)[: self.MOST_VARIANTS]
        if not self.introducers or list(map(len, used)) != list(map(len, self.used)):
            self.used, self.introducers = used, list(_joined(self.introducers, [signature]))
        return variant

    def drop_obsolete(self) -> bool:
        """Drop the traces that keep alive arrays which a model has since replaced. Returns whether there were any."""
        if self._generations == (generations := [owner._updater.generation for owner in self.used.owners]):
            return False
        self._generations, dropped = generations, False
        for signature in list(self._signatures.values()):
            kept = tuple(variant for variant in signature.variants if not variant.is_obsolete)
            dropped, signature.variants = dropped or len(kept) < len(signature.variants), kept
        return dropped
