"""Small helpers that know nothing of nets: options, files, optional packages, signals and `mpiexec`."""
