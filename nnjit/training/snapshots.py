"""From a runtime to a snapshot or a pickle, and back onto some device."""

import warnings
from typing import Any

import numpy as np

from nnjit import saving
from nnjit.backends.devices import canonical, open_device
from nnjit.compiler.settings import checked_settings
from nnjit.errors import DeviceError, FormatError
from nnjit.nn.optim import own_optimizer
from nnjit.saving import Snapshot
from nnjit.saving.file import FORMAT
from nnjit.training.examples import Checker
from nnjit.training.runtime import Runtime
from nnjit.training.state import State


def take(runtime: Runtime, checker: Checker, threads: int | None, seed: int, epochs: int) -> Snapshot:
    state, updater = runtime.state, runtime.updater
    return Snapshot(
        network=state.network,
        objective=checker.objective,
        optimizer=own_optimizer(updater.optimizer),
        precision=state.engine.settings.precision,
        threads=threads,
        seed=seed,
        step=state.steps,
        epochs=epochs,
        frozen=tuple(sorted(state.frozen)),
        missed=dict(updater.missed),
        columns=checker.names,
        weights=state.read(),
        slots={key: state.engine.read(variable) for key, variable in updater.slots.items()},
    )


def revive(snapshot: Snapshot, device: str) -> Runtime:
    settings = checked_settings(snapshot.threads, snapshot.precision)
    state = State(snapshot.network, device, settings, snapshot.seed, trains=snapshot.objective is not None)
    state.write(snapshot.weights)
    state.engine.write(state.step, np.asarray(snapshot.step))
    state.frozen = frozenset(snapshot.frozen)
    runtime = Runtime(state, own_optimizer(snapshot.optimizer))
    runtime.updater.missed = dict(snapshot.missed)
    for key, array in snapshot.slots.items():
        runtime.updater.slot(*key, array)
    return runtime


def pickled(snapshot: Snapshot, device: str) -> tuple[Any, ...]:
    """What a file would hold, and with it the user's functions."""
    return FORMAT, *saving.pack(snapshot), device


def unpickled(state: tuple[Any, ...]) -> tuple[Snapshot, str]:
    """The snapshot, and the device to revive it on."""
    version, description, arrays, functions, device = state
    if version != FORMAT:
        raise FormatError(f"The pickled model is in format {version}, and this version of nnjit reads {FORMAT}.")
    snapshot = bound_for(saving.unpack(description, arrays, functions, "The pickle"), "auto")
    return snapshot, "auto" if _is_missing(device) else device


def bound_for(snapshot: Snapshot, device: str) -> Snapshot:
    """The snapshot without the layers' own devices, if one is named; for "auto", without those that are not here."""
    name, network = canonical(device, also=("auto", "reference")), snapshot.network
    dropped = {pin for pin in network.pins if _is_missing(pin)} if name == "auto" else network.pins
    return snapshot if name == "reference" or not dropped else snapshot._replace(network=network.without_pins(dropped))


def _is_missing(device: str) -> bool:
    """Warns if so."""
    try:
        if device not in ("auto", "reference"):
            open_device(device)
    except DeviceError as error:
        warnings.warn(f"What was on {device!r} is now placed automatically. {error}", stacklevel=4)
        return True
    return False
