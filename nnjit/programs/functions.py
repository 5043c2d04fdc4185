"""`nj.function`: a function of arrays, models and variables, compiled whole."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from nnjit.compiler.pool import Pool
from nnjit.compiler.settings import checked_settings
from nnjit.display.tables import Report
from nnjit.graph import Spec, Value, scope
from nnjit.graph.trace import TRACE
from nnjit.graph.tree import Structure, flatten
from nnjit.ops.dispatch import DTYPES
from nnjit.programs import function_state
from nnjit.programs.engines import EngineChoice
from nnjit.programs.operands import as_values, is_traced, require_callable, result_value, typed, with_lists_as_arrays
from nnjit.programs.traces import Signature, Traces, Variant
from nnjit.runtime.executor import Executor, Traced
from nnjit.support.interruptions import ctrl_c_delayed, delays_fork, fork_delayed
from nnjit.support.options import checked_path, function_name
from nnjit.training.building import checked_seed
from nnjit.training.inspection.reports import explain_graph
from nnjit.training.parallel.saving import writing_once
from nnjit.training.runtime import MOST_FEEDS
from nnjit.training.trainer import Trainable

PLAIN_DTYPES = frozenset(DTYPES)


class Function(Trainable):
    """What `function` returns. Any number of threads may call it, and a lifted function may call it from inside."""

    def __init__(
        self,
        fn: Callable[..., Any],
        device: str,
        threads: int | None = None,
        precision: str = "full",
        seed: int | None = None,
    ) -> None:
        require_callable(fn, "The argument of `function`")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._device, self._name = fn, device, function_name(fn)
        self._options = device, threads, precision, seed
        self._engines = EngineChoice(device, checked_settings(threads, precision), follows_models=threads is None)
        self._seed, self._epochs, self._steps = checked_seed(seed), 0, 0
        self._traces, self._feeds = Traces(), Pool(MOST_FEEDS)
        self._plain_signatures: dict[Hashable, Signature] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays: Sequence[Any] = args
        key = None if kwargs or TRACE.get() else _plain_key(args)
        if (signature := self._plain_signatures.get(key)) is None:
            leaves, structure = _flattened(args, kwargs)
            if is_traced(leaves):
                with scope(device=None if self._device in ("auto", "reference") else self._device):
                    return self._apply(structure, as_values(leaves, _names(structure)))
            arrays = typed(leaves, _names(structure))
            signature = self._signature(structure, arrays, key)
        return self._run(signature, arrays)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """The kernels, jumps, calls and transfers that a call with these arguments would run. Nothing is compiled."""
        leaves, structure = _flattened(args, kwargs)
        traced = self._variant(self._signature(structure, typed(leaves, _names(structure)))).traced
        what = f"`{self._name}` of {[value.spec for value in traced.graph.inputs]}"
        return explain_graph(self._executor.placing_engine(traced), traced.graph, what)

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write every model's weights, variable, optimizer and random counter that its calls so far have used.

        The file appears whole or not at all. After an `nj.fit` with a group, rank 0 writes it and the others wait.
        """
        with writing_once(self, checked_path(path)) as is_writer:
            if is_writer:
                function_state.save(self, path)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Go on from what `save_state` wrote for a function like this one. After an error, nothing has changed."""
        function_state.load(self, checked_path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self._fn, *self._options)

    def __repr__(self) -> str:
        return f"<function {self._name} on {self._device!r}>"

    # Calls

    @functools.cached_property
    def _executor(self) -> Executor:
        """Made at the first call, so that defining a function opens no device."""
        with fork_delayed():
            made = Executor(self._engines, functools.partial(_divergence, self._name), self._seed)
        return vars(self).setdefault("_executor", made)

    def _signature(self, structure: Structure, arrays: Sequence[Any], key: Hashable = None) -> Signature:
        signature = self._traces.signature(structure, tuple(Spec(array.shape, array.dtype) for array in arrays))
        if key is not None and all(dtype in PLAIN_DTYPES for dtype in key[1::2]):  # type: ignore[index]
            if len(self._plain_signatures) >= Traces.MOST_SIGNATURES:
                self._plain_signatures.clear()
            self._plain_signatures[key] = signature
        return signature

    def _run(self, signature: Signature, arrays: Sequence[Any], targets: Sequence[Any] | None = None) -> Any:
        while True:
            variant = self._variant(signature)
            if not variant.locked:
                return self._executor.run(variant, variant.trace, arrays, targets)
            with variant:
                if variant.is_current():  # another thread may have moved a model before it let go
                    return self._executor.run(variant, variant.trace, arrays, targets)

    def _variant(self, signature: Signature) -> Variant:
        for variant in signature.variants:
            if variant.is_current():
                return variant
        if self._traces.drop_obsolete():
            self._executor.forget()
            self._feeds = Pool(MOST_FEEDS)
        return self._traces.add(signature, self._trace(signature))

    @delays_fork
    def _trace(self, signature: Signature) -> Traced:
        owner = f"a call of `{self._name}`"

        def values(*inputs: Value) -> Any:
            leaves, results = flatten(self._apply(signature.structure, inputs))
            return results.filled(result_value(leaf, owner) for leaf in leaves)

        return self._executor.trace(values, signature.specs, owner)

    def _apply(self, structure: Structure, values: Sequence[Value]) -> Any:
        args, kwargs = structure.filled(values)
        return self._fn(*args, **kwargs)

    # State

    @contextmanager
    def _all_at_once(self, owners: Sequence[Any]) -> Iterator[None]:
        """For seeing or changing the state of these whole."""
        with ExitStack() as stack:
            for each in (self, *sorted(owners, key=id), self._executor):
                stack.enter_context(each._changing)
            with fork_delayed(), ctrl_c_delayed():
                yield

    def _checkpoint(self, path: str | os.PathLike[str]) -> None:
        self.save_state(path)

    def _learnt(self) -> dict[Any, np.ndarray]:
        used = self._traces.used
        with self._all_at_once(used.owners):
            return {variable: variable.numpy() for variable in used.learnt}

    def _return_to(self, learnt: dict[Any, np.ndarray]) -> None:
        with self._all_at_once(self._traces.used.owners):
            for variable, array in learnt.items():
                variable.assign(array)

    def _fingerprint(self) -> object:
        return function_state.fingerprint(self)


def _plain_key(args: Sequence[Any]) -> Hashable:
    """The shapes and dtypes of arguments that are all plain arrays, or else None."""
    key: list[Any] = []
    for array in args:
        if type(array) is not np.ndarray:
            return None
        key += array.shape, array.dtype
    return tuple(key)


def _flattened(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
    named = {name: with_lists_as_arrays(argument) for name, argument in kwargs.items()}
    return flatten((tuple(map(with_lists_as_arrays, args)), named))


@functools.lru_cache(maxsize=256)
def _names(structure: Structure) -> tuple[str, ...]:
    args, kwargs = structure.parts
    return *args.paths("args"), *kwargs.paths("kwargs")


def _divergence(name: str) -> str:
    return (
        f"In `{name}`, a loss, a gradient or an update is not finite. That update was not made, and nothing after it "
        "in the call changed any state. Try a lower learning rate, `clip_norm=` in the optimizer, or standardised "
        "inputs."
    )


def function(
    fn: Callable[..., Any],
    device: str = "auto",
    *,
    threads: int | None = None,
    precision: str = "full",
    seed: int | None = None,
) -> Function:
    """Compile `fn`, a function of `nnjit.ops`, models and variables, to one that takes and returns NumPy arrays.

    Arguments and results may be nested in tuples, lists and dicts. `fn` is traced once for each set of shapes and
    dtypes, and again if a model that it uses is frozen, moved or given another optimizer. Models and variables are
    live; what else it reads is fixed when it is traced. Called while something else is traced, it becomes part of
    that, and a device that it names is kept.

    Args:
        seed: decides the random numbers that have no seed of their own, and the shuffling in `nj.fit`. The other
            options are those of `Model`.
    """
    return Function(fn, device, threads, precision, seed)
