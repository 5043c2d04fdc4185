"""Learning rates that change with the step. Any scalar function of the step is one too."""

from nnjit.nn.schedules import Cosine, LinearWarmup, Schedule, Sequence, Step

__all__ = ["Cosine", "LinearWarmup", "Schedule", "Sequence", "Step"]
