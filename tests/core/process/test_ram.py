"""Free memory under control groups, which are folders that the tests make."""

from types import SimpleNamespace

import psutil
import pytest

from kvrelay.core.process.ram import free_ram

MACHINE = 10_000
NO_LIMIT = 2**63 - 4096  # Version 1's way of saying so.


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))


def v2(limit, held, high="max"):
    return {"memory.max": limit, "memory.high": high, "memory.stat": f"anon {held - 10}\nfile 900\nshmem 10"}


def v1(limit, held, inherited=NO_LIMIT):
    limit = NO_LIMIT if limit == "max" else limit
    stat = f"rss 1\nshmem 1\nhierarchical_memory_limit {min(limit, inherited)}\ntotal_cache 900\n"
    return {"memory.limit_in_bytes": limit, "memory.stat": f"{stat}total_rss {held - 10}\ntotal_shmem 10"}


def free_in(folder, version, own, root, groups):
    """The process is in the group `own`. The group `root` is mounted, and `groups` are folders below it."""
    point = folder / "mount point"
    for name, files in groups.items():
        (point / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (point / name / file).write_text(f"{content}\n")
    escaped = str(point).replace(" ", r"\040")
    mounts = ["1 0 8:1 / / rw - ext4 /dev/sda1 rw", f"2 1 0:2 / {escaped}/cpu rw - cgroup cgroup rw,cpu"]
    if version is v1:  # Beside an empty version 2, as systemd has it.
        lines = f"5:cpu:/\n4:hugetlb,memory:{own}\n0::/\n"
        mounts += [f"3 1 0:3 {root} {escaped} rw shared:9 - cgroup cgroup rw,hugetlb,memory"]
        mounts += [f"4 1 0:4 / {escaped}/unified rw - cgroup2 cgroup2 rw"]
    else:
        lines = f"0::{own}\n"
        mounts += [f"3 1 0:3 {root} {escaped} rw - cgroup2 cgroup2 rw,nsdelegate"]
    (folder / "cgroup").write_text(lines)
    (folder / "mountinfo").write_text("\n".join(mounts) + "\n")
    return free_ram(folder)


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize(
    ("own", "root", "groups", "free"),
    [
        pytest.param("/", "/", {"": (1000, 100)}, 900, id="container with a namespace"),
        pytest.param("/docker/a", "/docker/a", {"": (1000, 100)}, 900, id="container without"),
        pytest.param("/docker/a/b", "/docker/a", {"": (1000, 100), "b": (500, 50)}, 450, id="group in a container"),
        pytest.param("/a/b:c", "/", {"a": ("max", 100), "a/b:c": (1000, 100), "z": (20, 10)}, 900, id="service"),
        pytest.param("/a/b/c", "/", {"a": (1000, 100), "a/b/c": ("max", 50)}, 900, id="limit on an ancestor"),
        pytest.param("/a/b", "/", {"a": (2000, 1900), "a/b": (1000, 100)}, 100, id="siblings fill the parent"),
        pytest.param("/", "/../..", {"": (1000, 100)}, 900, id="mounted from above the namespace"),
        pytest.param("/../b", "/", {"": (1000, 100)}, MACHINE, id="moved out of the namespace"),
        pytest.param("/a", "/b", {"": (1000, 100)}, MACHINE, id="another group is mounted"),
        pytest.param("/a", "/", {"a": ("max", 100)}, MACHINE, id="no limit"),
        pytest.param("/a", "/", {"a": (2 * MACHINE, 100)}, MACHINE, id="the machine has less"),
        pytest.param("/a", "/", {"a": (1000, 1100)}, 0, id="over the limit"),
    ],
)
def test_the_tightest_group_counts(tmp_path, version, own, root, groups, free):
    assert free_in(tmp_path, version, own, root, {name: version(*it) for name, it in groups.items()}) == free


def test_version_1_knows_the_limit_of_an_ancestor_that_is_not_mounted(tmp_path):
    assert free_in(tmp_path, v1, "/pod/a", "/pod/a", {"": v1("max", 100, inherited=1000)}) == 900


def test_the_limit_at_which_version_2_throttles_counts(tmp_path):
    assert free_in(tmp_path, v2, "/", "/", {"": v2(1000, 100, high=600)}) == 500


def test_with_no_control_groups_it_is_the_machines(tmp_path):
    assert free_ram(tmp_path) == MACHINE
