"""`python -m tests.hosts arm` or `windows`: set that host up under .cache/, and run its tests there.

Further arguments are for pytest, and take the place of the host's own list of tests.
"""

import inspect
import os
import shutil
import subprocess
import sys

from tests.hosts import arm, wheels, windows

HOSTS = {"arm": arm, "windows": windows}
FOLDER = wheels.REPOSITORY / ".cache/hosts"
PYTEST = ("-m", "pytest", "-m", "not full", "-p", "no:cacheprovider", "--durations=10")


def prepare(host, folder):
    """Start anew unless the last set-up came to its end, by the same recipe and for the same requirements."""
    stamp, recipe = folder / "recipe", inspect.getsource(host) + "\n".join(wheels.requirements())
    if not (stamp.exists() and stamp.read_text() == recipe):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        host.set_up(folder)
        stamp.write_text(recipe)


def main(name, *pytest_arguments):
    host, folder = HOSTS[name], FOLDER / name
    prepare(host, folder)
    environment = os.environ | host.environment(folder) | {"NNJIT_CACHE_DIR": str(FOLDER / "kernels")}
    command = [*host.python(folder), *PYTEST, *(pytest_arguments or host.TESTS)]
    return subprocess.run(command, cwd=wheels.REPOSITORY, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
