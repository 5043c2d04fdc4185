"""Which engine plans a function's trace. The layers of the models that it calls stay where their weights are."""

from __future__ import annotations

from dataclasses import replace

from nnjit.backends.device import Settings
from nnjit.compiler.engine import Engine, NativeEngine, ReferenceEngine, new_engine
from nnjit.compiler.passes.place import AutoDevices
from nnjit.compiler.store import STORE
from nnjit.runtime.executor import Traced
from nnjit.training.state import State, layer_prefix


class EngineChoice:
    """Picks the engine for a trace. With `follows_models`, it takes no more threads than any of the models may."""

    def __init__(self, device: str, settings: Settings, follows_models: bool) -> None:
        self._plain, self._follows_models = new_engine(device, settings), follows_models

    def __call__(self, traced: Traced) -> Engine:
        plain, states = self._plain, model_states(traced)
        if not isinstance(plain, NativeEngine) or not (states or traced.writes or traced.gpu):
            return plain
        device, settings = plain.placer.default, plain.settings
        if device == "auto" and any(state.home == "reference" for state in states.values()):
            return ReferenceEngine(settings, STORE)
        if self._follows_models and states:
            settings = replace(settings, threads=min(state.engine.settings.threads for state in states.values()))
        engine = NativeEngine(device, settings, merges=traced.writes)
        if states:
            layers = {
                layer_prefix(position) + layer: own
                for position, state in states.items()
                for layer, own in state.layer_devices.items()
            }
            engine.placer.kept = AutoDevices(layers, next(iter(states.values())).home)
        elif traced.gpu:
            engine.placer.kept = AutoDevices({}, traced.gpu)
        return engine


def model_states(traced: Traced) -> dict[int, State]:
    """The state of each model that the trace uses, by its position among the trace's owners."""
    return {position: owner._state for position, owner in enumerate(traced.owners) if hasattr(owner, "_state")}
