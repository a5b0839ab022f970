import os

import pytest

from storage import threads


@pytest.mark.parametrize(
    ("member", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/own", {"pod/cpu.max": "300000 100000", "pod/own/cpu.max": "800000 100000"}, 3),
        ("4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota_is_the_lowest_of_the_groups(tmp_path, member, files, expected):
    for name, content in (files | {"member": member}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert threads.cpu_quota(tmp_path, tmp_path / "member") == expected


@pytest.mark.parametrize(("given", "expected"), [({}, "3"), ({"OMP_NUM_THREADS": "5"}, "5")])
def test_it_limits_openmp_unless_the_operator_has(monkeypatch, given, expected):
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", dict(given))
    threads.limit_threads()
    assert os.environ["OMP_NUM_THREADS"] == expected
