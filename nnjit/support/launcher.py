"""What `mpiexec` tells a process through its environment, which is all there is to go by before MPI has started."""

import os


def _number(*names: str, default: int) -> int:
    """The first of these environment variables that holds a number. Callers name MPICH's and Open MPI's."""
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)


def ranks() -> int:
    return _number("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", default=1)


def ranks_on_this_host() -> int:
    return max(1, _number("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", default=1))


def place_on_this_host() -> int:
    return _number("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", default=0)
