"""An optimizer on variables of the user's own, with no model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from nnjit.compiler.store import STORE
from nnjit.errors import TraceError
from nnjit.graph.trace import at_users_line
from nnjit.graph.tree import flatten
from nnjit.nn.updater import Updater
from nnjit.runtime.call import current_call
from nnjit.runtime.executor import COUNTER
from nnjit.runtime.variables import Buffer, Variable
from nnjit.support.interruptions import Exclusive

if TYPE_CHECKING:
    from nnjit.nn.optim import Optimizer


class OptimizerState(Exclusive):
    """What an optimizer keeps for one set of variables. As a model does, it owns state that functions depend on."""

    def __init__(self, optimizer: Optimizer, variables: dict[str, Variable]) -> None:
        step = Variable._new("step", COUNTER, next(iter(variables.values())))
        self._updater = Updater(optimizer, variables, list(variables), step)
        self._counters, self._restore_optimizer = [step], self._updater.restore

    def contents(self) -> tuple[Any, ...]:
        """What a copy needs: the arguments of `of_contents` after the first."""
        updater = self._updater
        slots = {key: variable.numpy() for key, variable in updater.slots.items()}
        return dict(updater.weights), updater.steps, updater.frozen, updater.missed, slots

    @classmethod
    def of_contents(cls, optimizer: Optimizer, variables: dict[str, Variable], steps: int, *rest: Any) -> Self:
        state = cls(optimizer, variables)
        STORE.write(state._updater.step._ref, steps)
        state._updater.restore(*rest)
        return state


def minimize(optimizer: Optimizer, states: list[OptimizerState], loss: Any, variables: Any) -> None:
    """One update. `states` holds the optimizer's state for each set of variables that it has met."""
    call, named = current_call("`minimize`"), _by_name(variables)
    given = set(named.values())
    state = next((state for state in states if not given.isdisjoint(state._updater.weights.values())), None)
    if state is None:
        states.append(state := OptimizerState(optimizer, named))
    elif given != set(state._updater.weights.values()):
        advice = "Pass the same ones each time, or use another optimizer."
        raise TraceError(at_users_line(f"This optimizer has state for other variables beside some of these. {advice}"))
    call.use(state)
    updater = state._updater
    if (frozen := frozenset(name for name, each in updater.weights.items() if _is_frozen(each))) != updater.frozen:
        updater.freeze(frozen)
    updater.minimize(loss)


def _is_frozen(variable: Variable) -> bool:
    """Whether it is a model's weight that no optimizer may change. The trace then depends on that model."""
    if not (model := variable._owner and variable._owner()):
        return False
    current_call("`minimize`").use(model)
    return isinstance(variable, Buffer) or variable._ref.path in model._updater.frozen


def _by_name(variables: Any) -> dict[str, Variable]:
    """Each variable once, under the keys that lead to it: "scales.0"."""
    leaves, structure = flatten(variables)
    for leaf in leaves or [variables]:
        if not (isinstance(leaf, Variable) and leaf.dtype.kind == "f"):
            expected = "`nj.Variable`s of floats, alone or in tuples, lists and dicts"
            raise TraceError(at_users_line(f"`minimize` updates {expected}, but got {leaf!r}."))
    first_names: dict[Variable, str] = {}
    for leaf, name in zip(leaves, structure.dotted_paths(), strict=True):
        first_names.setdefault(leaf, name)
    return {name: variable for variable, name in first_names.items()}
