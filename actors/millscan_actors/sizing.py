"""Sizing of the pools, the queues and the object store for one node's cores and memory."""

from dataclasses import dataclass

from millscan.config.site import Site, WorkerSettings
from millscan.core.errors import ConfigError

_MB = 1 << 20
_MAX_BATCH_BYTES = 32 * _MB
_QUEUE_COUNT = 6
_STORE_HEADROOM_BYTES = 1024 * _MB  # for single frames that exceed a queue's limit
MIN_OBJECT_STORE_BYTES = 256 * _MB
# In the demo an actor uses 85 to 145 MB. The rest is headroom for large frames and models.
# `_BASE_BYTES` covers Ray, the intake actor and the writer actor.
_ACTOR_BYTES, _BASE_BYTES = 220 * _MB, 900 * _MB
_USABLE_MEMORY_FRACTION = 0.85
_MIN_STORE_FRACTION = 0.2  # of the usable memory; reserved before another core is used


@dataclass(frozen=True, slots=True)
class ResourceAllocation:
    """The sizes for one node.

    Attributes:
        core_count: The number of cores that the pools are sized for. It is less than the node has
            if memory is insufficient.
        pool_sizes: The number of workers, by stage.
        max_queue_bytes: The byte limit of each queue.
        max_batch_bytes: The limit on the pixel bytes in one batch.
        object_store_bytes: The size of Ray's object store.
    """

    core_count: int
    pool_sizes: dict[str, int]
    max_queue_bytes: int
    max_batch_bytes: int
    object_store_bytes: int

    @property
    def total_bytes(self) -> int:
        """The estimated peak memory use of the processes and the object store."""
        return _estimate_process_bytes(self.pool_sizes) + self.object_store_bytes


def compute_pool_sizes(worker_settings: WorkerSettings, core_count: int) -> dict[str, int]:
    """Return each stage's worker count on a node with `core_count` cores.

    Counts in `worker_settings` override the defaults. Either decoding or extraction can dominate
    the cost, so both get large pools.
    """
    default_sizes = {
        "source": core_count,
        "region": -(-core_count // 4),
        "extract": core_count if core_count <= 2 else -(-2 * core_count // 3),
        "merge": -(-core_count // 4),
        "classify": -(-core_count // 4),
    }
    return default_sizes | worker_settings.model_dump(exclude_none=True)


def compute_resource_allocation(
    site: Site, core_count: int, memory_bytes: int, max_store_bytes: float = float("inf")
) -> ResourceAllocation:
    """Return the pool, queue and object store sizes that fit one node.

    The store holds every queue and every running call, so that nothing is spilled to disk.

    Args:
        site: Provides `workers` and `queue_mb`.
        core_count: The number of available cores.
        memory_bytes: The available memory, including the object store.
        max_store_bytes: The limit on the store. Queues and batches are scaled down to fit.

    Raises:
        ConfigError: The workers and a minimal store do not fit in `memory_bytes`.
    """
    usable_bytes = int(_USABLE_MEMORY_FRACTION * memory_bytes)
    max_process_bytes = usable_bytes - max(
        MIN_OBJECT_STORE_BYTES, _MIN_STORE_FRACTION * usable_bytes
    )
    while (
        core_count > 1
        and _estimate_process_bytes(compute_pool_sizes(site.workers, core_count))
        > max_process_bytes
    ):
        core_count -= 1
    pool_sizes = compute_pool_sizes(site.workers, core_count)
    if (
        required_bytes := _estimate_process_bytes(pool_sizes) + MIN_OBJECT_STORE_BYTES
    ) > memory_bytes:
        raise ConfigError(
            f"{sum(pool_sizes.values())} workers on Ray need about {required_bytes / 1e9:.1f} GB "
            f"of memory, but only {memory_bytes / 1e9:.1f} GB is available. "
            "Configure fewer `workers`, or use --engine inline."
        )
    queue_bytes = site.queue_mb * _MB * max(1, core_count // 2)  # `queue_mb` is per two cores
    batch_bytes = min(_MAX_BATCH_BYTES, site.queue_mb * _MB // 4)
    target_store_bytes = (
        _QUEUE_COUNT * queue_bytes
        + 2 * sum(pool_sizes.values()) * 2 * batch_bytes
        + _STORE_HEADROOM_BYTES
    )
    store_bytes = int(
        min(
            target_store_bytes,
            max(usable_bytes - _estimate_process_bytes(pool_sizes), MIN_OBJECT_STORE_BYTES),
            max_store_bytes,
        )
    )
    return ResourceAllocation(
        core_count,
        pool_sizes,
        queue_bytes * store_bytes // target_store_bytes,
        batch_bytes * store_bytes // target_store_bytes,
        store_bytes,
    )


def _estimate_process_bytes(pool_sizes: dict[str, int]) -> int:
    """Return the memory estimate of all processes: a fixed base plus a fixed size per actor."""
    return _BASE_BYTES + _ACTOR_BYTES * sum(pool_sizes.values())
