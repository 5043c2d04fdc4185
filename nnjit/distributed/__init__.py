"""Data-parallel training on MPI: `fit(..., group=nnjit.distributed.world())`, under `mpiexec`."""

from nnjit.distributed.group import world

__all__ = ["world"]
