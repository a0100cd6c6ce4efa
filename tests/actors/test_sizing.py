"""Resource allocation under core, memory and container limits."""

import pytest

import millscan
from millscan.core import runtime
from millscan_actors import cluster
from millscan_actors.sizing import compute_resource_allocation

GB = 10**9


@pytest.mark.parametrize("core_count", [1, 2, 16, 64, 256])
@pytest.mark.parametrize("memory_gb", [4, 16, 512])
def test_allocation_fits_in_memory(tmp_path, core_count, memory_gb):
    allocation = compute_resource_allocation(
        millscan.load_site(tmp_path), core_count, memory_gb * GB
    )
    assert allocation.total_bytes <= 0.86 * memory_gb * GB
    in_flight_bytes = (
        6 * allocation.max_queue_bytes
        + 4 * sum(allocation.pool_sizes.values()) * allocation.max_batch_bytes
    )
    assert 1 << 20 < allocation.max_batch_bytes < in_flight_bytes < allocation.object_store_bytes
    assert allocation.core_count == core_count or memory_gb < 512


def test_workers_exceeding_memory_are_rejected(tmp_path):
    with pytest.raises(millscan.ConfigError, match="fewer `workers`"):
        compute_resource_allocation(
            millscan.load_site(tmp_path, workers={"extract": 64}), 64, 8 * GB
        )


@pytest.mark.parametrize(
    ("process_cgroups", "cgroup_files"),
    [
        ("0::/a/b", {"a/memory.max": 4096, "a/b/memory.max": "max", "a/cpu.max": "50000 100000"}),
        ("4:memory:/gone\n1:cpu,cpuacct:/", {"memory/memory.limit_in_bytes": 4096,
         "cpu/cpu.cfs_quota_us": 100, "cpu/cpu.cfs_period_us": 100}),
    ],
)  # fmt: skip
def test_cgroup_limits_are_applied(tmp_path, monkeypatch, process_cgroups, cgroup_files):
    for relative_path, content in (cgroup_files | {"cgroup": process_cgroups}).items():
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).write_text(f"{content}\n")
    monkeypatch.setattr(runtime, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(runtime, "_CGROUP_DIRECTORY", tmp_path)
    assert (runtime.get_memory_limit_bytes(), runtime.get_cpu_count()) == (4096, 1)


def test_insufficient_shared_memory_logs_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cluster, "_SHARED_MEMORY_DIRECTORY", tmp_path / "none")
    assert cluster.compute_object_store_bytes(millscan.load_site(tmp_path))
    assert "--shm-size" in caplog.text
