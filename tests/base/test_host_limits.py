"""Memory and CPU limits of cgroups, laid out as the kernel's documentation gives them for each version.

Each case is a tree of plain files, which glim finds through stand-ins for its /proc/self/{cgroup,mountinfo}.
"""

import os
import re

import pytest

from support import TINY
from support.layouts import children_of
from support.namespaces import isolated

FLASH = TINY / "tiny-flash"
GB = 10**9
V1_UNLIMITED = 9223372036854771712


def in_cgroup(glim, folder, cgroup, mounts, files):
    """`mounts` lists each mount's root, folder, type and options."""
    lines = [
        f"{30 + i} 1 0:{i} {root} {f'{folder}/{name}'.replace(' ', chr(92) + '040')} rw shared:{i} - {kind} cgroup {options}\n"
        for i, (root, name, kind, options) in enumerate(mounts)
    ]
    for name, text in (files | {"cgroup": cgroup, "mountinfo": "".join(lines)}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    setup = (
        f"mount --bind {folder}/cgroup /proc/$$/cgroup && mount --bind {folder}/mountinfo /proc/$$/mountinfo"
    )
    return isolated(glim, setup, own_network=False)


V2 = [("/", "v 2", "cgroup2", "rw,nsdelegate")]
# In each case, 1 GB is left to use.
MEMORY_CASES = {
    "v2 in a container": ("0::/", V2, {"v 2/memory.max": GB}),
    "v2 under Slurm": (
        "0::/slurm/job_7/step_0/task_0",
        V2,
        {
            "v 2/slurm/memory.max": 3 * GB,
            "v 2/slurm/job_7/memory.max": GB,
            "v 2/slurm/job_7/step_0/task_0/memory.max": "max",
            "v 2/slurm/job_8/memory.max": GB // 2,
        },
    ),
    "v2 with systemd's MemoryHigh": (
        "0::/system.slice/glim.service",
        V2,
        {"v 2/system.slice/glim.service/memory.max": "max", "v 2/system.slice/glim.service/memory.high": GB},
    ),
    "v2 with a sibling that uses most of the parent's limit": (
        "0::/a/b",
        V2,
        {
            "v 2/a/memory.max": 9 * GB,
            "v 2/a/memory.stat": f"anon {7 * GB}\nfile {2 * GB}\nshmem {GB}\ninactive_anon 5",
            "v 2/a/b/memory.max": 2 * GB,
        },
    ),
    "v1 under Slurm": (
        "5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        [("/", "cpuset", "cgroup", "rw,cpuset"), ("/", "memory", "cgroup", "rw,memory"), *V2],
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": GB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
        },
    ),
    "v1 in a container whose parent has the limit": (
        "4:memory:/pod/abc",
        [("/pod/ab", "other", "cgroup", "rw,memory"), ("/pod/abc", "memory", "cgroup", "rw,memory")],
        {
            "other/memory.limit_in_bytes": GB // 2,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {GB}\ntotal_rss 0",
        },
    ),
}


@pytest.mark.parametrize("name", MEMORY_CASES)
def test_the_memory_plan_stays_within_the_limit(glim, tmp_path, name):
    plan = in_cgroup(glim, tmp_path, *MEMORY_CASES[name]).run("plan", FLASH, "--device", "cpu")
    amount, unit = re.search(r"of the (\S+) (.B) that may be used", plan.stdout).groups()
    assert 0.6 < float(amount) / {"GB": 1, "MB": 1000}[unit] <= 1


CPU_CASES = {
    "v2": ("0::/job/step", V2, {"v 2/job/cpu.max": "350000 100000", "v 2/job/step/cpu.max": "max 100000"}),
    "v1": (
        "2:cpu,cpuacct:/job/step",
        [("/", "cpu", "cgroup", "rw,cpu,cpuacct")],
        {
            "cpu/job/cpu.cfs_quota_us": 200000,
            "cpu/job/cpu.cfs_period_us": 50000,
            "cpu/job/step/cpu.cfs_quota_us": -1,
            "cpu/job/step/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.heavy
def test_a_hosts_ranks_share_its_cpu_quota(glim, tmp_path, monkeypatch):
    """A quota of four CPUs gives a rank as many threads as a host with four cores does."""

    def count_threads(program, n_cores):
        monkeypatch.setenv("OMP_NUM_THREADS", str(n_cores))
        flags = ["--device", "cpu", "-tp", 2, "--max-model-len", 256, "--max-num-seqs", 1]
        with program.serve(FLASH, *flags) as server:
            server.post("/v1/completions", prompt="2+2=", max_tokens=1)
            return len(os.listdir(f"/proc/{children_of(server)[0]}/task"))

    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    expected = count_threads(in_cgroup(glim, tmp_path / "unlimited", "0::/", V2, {}), 4)
    for name, case in CPU_CASES.items():
        assert count_threads(in_cgroup(glim, tmp_path / name, *case), 16) == expected
