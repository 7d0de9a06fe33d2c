"""Limits and their use, from files laid out as Linux has them."""

import pytest

from otel_torch._monitors.host import Host

GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal:       {64 * 2**20} kB\nMemAvailable:   {50 * 2**20} kB\n"}
THROTTLING = "nr_periods 10\nnr_throttled 4\n"
LIMITED = {
    "version 2, limited by a parent": {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/task/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/memory.max": f"{8 * GIB}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon {5 * GIB}\nfile {2 * GIB}\nshmem {GIB}\n",
        "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/job/cpu.stat": THROTTLING,
    },
    "version 1, in a container": {
        "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
        "sys/fs/cgroup/memory/memory.stat": f"rss 1\ntotal_rss {5 * GIB}\ntotal_shmem {GIB}\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu/cpu.stat": THROTTLING,
    },
}


@pytest.fixture
def host(tmp_path):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Host(tmp_path)

    return make


@pytest.mark.parametrize("layout", LIMITED)
def test_a_cgroups_limits_count(host, layout):
    limited = host(MACHINE | LIMITED[layout])
    assert (limited.memory_limit, limited.free_memory()) == (8 * GIB, 2 * GIB)
    assert (limited.cores(), limited.throttled_periods()) == (0.5, (4, 10))


def test_without_a_limit_the_machines_counts(host):
    unlimited = {
        "proc/self/cgroup": "5:memory:/\n4:cpu:/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    }
    machine = host(MACHINE | unlimited)
    assert (machine.memory_limit, machine.free_memory()) == (64 * GIB, 50 * GIB)
    assert machine.throttled_periods() == (None, None)


def test_another_system_tells_nothing(host):
    other = host({})
    assert {other.memory_limit, other.memory_of(), other.free_memory(), *other.cpu_ns(1)} == {None}
