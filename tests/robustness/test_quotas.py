"""The default number of threads keeps to the least CPU quota on the process's cgroup and the groups around it."""

import pytest

from nnjit.compiler.settings import usable_cores


def v2(folder, cores):
    return {f"{folder}/cpu.max": f"{cores * 100000 if cores else 'max'} 100000"}


def v1(folder, cores):
    return {f"{folder}/cpu.cfs_quota_us": cores * 100000 if cores else -1, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pod/job", v2("pod/job", 2) | v2("pod", None)),
        ("0::/pod/job", v2("pod/job", None) | v2("pod", 2) | v2("other", 1)),
        ("0::/pod/job", v2("pod/job", 8) | v2("pod", 2) | v2(".", 4)),
        ("0::/user.slice/a:b.scope", v2("user.slice/a:b.scope", 2)),
        ("3:cpuset:/other\n1:cpu:/pod/job\n0::/", v1("cpu/pod/job", 2) | v1("cpu", None) | v1("cpu/other", 1)),
        ("4:cpu,cpuacct:/pod/job", v1("cpu,cpuacct/pod/job", 3) | v1("cpu,cpuacct/pod", 2)),
        ("4:cpuacct,cpu:/pod/job", v1("cpu/pod/job", 2)),
        ("4:cpu,cpuacct:/docker/as-the-host-names-it", v1("cpu,cpuacct", 2)),
    ],
)
def test_the_least_quota_counts(groups, files, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, text in (files | {"membership": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == 2
