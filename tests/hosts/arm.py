"""Debian's arm64 Python under qemu-user. It needs apt but not root, and changes nothing outside its folder."""

import subprocess

from tests.hosts import wheels

SUITE, PYTHON_VERSION = "bookworm", "3.11"
PLATFORMS = ("manylinux2014_aarch64", "manylinux_2_28_aarch64")
PROCESSOR = "cortex-a72"
# Emulation is slow, so this is a cross-section.
OPS = (
    "Conv2d",
    "Conv2dWeightGradient",
    "MaxPool2d",
    "MaxPool2dGradient",
    "Relayout",
    "Softmax",
    "BatchNorm",
    "Dropout",
)
TESTS = (
    "tests/hosts/test_demo.py",
    "tests/cpu/test_runner.py",
    "tests/cpu/test_simd.py::test_tiles_of_this_processor",
    "tests/cpu/test_maths.py::test_float32_is_accurate_where_the_method_changes",
    "tests/cpu/test_convolutions.py::test_matches_reference",
    *(f"tests/ops/test_table.py::test_kernel_matches_reference[cpu-float32-{op}]" for op in OPS),
)

# Python takes the script's name for `sys.executable`, so the interpreters that tests start are emulated too.
LAUNCHER = f"""#!/bin/sh
root=$(dirname "$0")/../..
exec "$root/../qemu/usr/bin/qemu-aarch64-static" -cpu {PROCESSOR} -L "$root" -0 "$0" "$0{PYTHON_VERSION}" "$@"
"""


def set_up(folder):
    subprocess.run(["apt-get", "-qq", "download", "debian-archive-keyring"], cwd=folder, check=True)
    _unpack(folder.glob("*.deb"), folder / "keyring")
    keyring = folder / "keyring/usr/share/keyrings/debian-archive-keyring.gpg"
    _unpack(_download(folder / "apt-amd64", keyring, "amd64", "qemu-user-static"), folder / "qemu")
    _unpack(_download(folder / "apt-arm64", keyring, "arm64", f"python{PYTHON_VERSION}", "libstdc++6"), folder / "root")
    wheels.install(wheels.requirements(), folder / "root/usr/lib/python3/dist-packages", PYTHON_VERSION, PLATFORMS)
    [launcher] = python(folder)
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)


def python(folder):
    return [folder / "root/usr/bin/python"]


def environment(folder):
    """LLVM looks for the processor in /proc/cpuinfo, which under qemu-user describes the real one."""
    return {"NUMBA_CPU_NAME": PROCESSOR}


def _download(state, keyring, architecture, *packages):
    """Debian's packages and all that they depend on, by an apt that takes nothing for installed."""
    for name in "lists/partial", "archives/partial":
        (state / name).mkdir(parents=True)
    (state / "sources.list").write_text(f"deb [signed-by={keyring}] http://deb.debian.org/debian {SUITE} main\n")
    options = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Install-Recommends": "false",
        "Debug::NoLocking": "true",
        "Dir::Cache": state,
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State": state,
        "Dir::State::status": "/dev/null",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update", "--error-on=any"], check=True)
    subprocess.run([*apt, "install", "--download-only", *packages], check=True)
    return state.glob("archives/*.deb")


def _unpack(packages, folder):
    for package in packages:
        subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
