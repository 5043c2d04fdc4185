"""Data-parallel training on MPI: `fit(..., group=nnjit.distributed.world())`, under `mpiexec`."""

from nnjit.distributed.group import Group, world

__all__ = ["Group", "world"]
