"""Selection of the number of actors, and of their nodes.

Each node gets a `NodePipeline`: its own pools from the source to the merge stage. A frame's pixels
then stay on the node that decoded them, and only crops and rows cross the network.
"""

import logging
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import ray

from millscan.config.job import Job
from millscan.config.recipe import Recipe
from millscan.config.setup import Setup
from millscan.config.site import CameraKey, Site
from millscan.core.errors import ConfigError, NoGpuError
from millscan.engine.stages import STAGE_NAMES, assign_steps
from millscan.finders.ensemble import FinderEnsemble
from millscan.models.metadata import ONNX_FILE
from millscan_actors import actors
from millscan_actors.pools import ActorWorker, WorkerPool
from millscan_actors.queues import BoundedBatchQueue
from millscan_actors.sizing import ResourceAllocation, compute_resource_allocation

_log = logging.getLogger("millscan")

NODE_LABEL = "millscan-node"
_MAX_FUSED_MODEL_BYTES = 16 << 20


@dataclass(eq=False)
class NodePipeline:
    """The sequence of pools for the frames that one node decodes.

    Attributes:
        source_pool: The node's source actors.
        downstream_pools: The pools after the source, in order and ending with the writer. Some are
            shared with other nodes.
        pinned_cameras: The cameras that only this node may read.
        node_id: Ray's ID for the node.
        is_coordinator_node: Whether the coordinator runs on this node.
        local_pools: The pools that belong to this node alone, including `source_pool`.
        core_count: The number of cores that those pools are sized for.
    """

    source_pool: WorkerPool
    downstream_pools: tuple[WorkerPool, ...]
    pinned_cameras: set[CameraKey]
    node_id: str
    is_coordinator_node: bool
    local_pools: list[WorkerPool]
    core_count: int

    @property
    def is_required(self) -> bool:
        """Whether the run cannot continue without this node."""
        return self.is_coordinator_node or bool(self.pinned_cameras)

    def count_in_flight_batches(self) -> int:
        """Return the number of batches that are queued or being processed in the local pools."""
        call_count = sum(
            len(worker.pending_calls) for worker in self.get_workers() if worker.is_ready
        )
        return call_count + sum(len(pool.input_queue) for pool in self.local_pools)

    def get_workers(self) -> list[ActorWorker]:
        """Return the workers of all local pools."""
        return [worker for pool in self.local_pools for worker in pool.workers]


@dataclass(eq=False)
class PlacementPlan:
    """The pools and workers of a run.

    Attributes:
        node_pipelines: One for each node that has cores or cameras.
        cameras_by_ingest_worker: The cameras that each intake actor opens.
        writer_pool: The pool of the single writer actor.
        max_batch_bytes: The limit on the pixel bytes in one batch, which fits every node.
        fused_stages: The stages that each source actor runs in its own call. They have no pool.
    """

    node_pipelines: list[NodePipeline]
    cameras_by_ingest_worker: dict[ActorWorker, list[CameraKey]]
    writer_pool: WorkerPool
    max_batch_bytes: int
    fused_stages: tuple[str, ...]

    def get_pools(self) -> list[WorkerPool]:
        """Return each pool once, ordered from the writer back to the sources."""
        routes = [
            (node_pipeline.source_pool, *node_pipeline.downstream_pools)[::-1]
            for node_pipeline in self.node_pipelines
        ]
        return list(
            dict.fromkeys(pool for stage_pools in zip(*routes, strict=True) for pool in stage_pools)
        )


def create_placement_plan(job: Job) -> PlacementPlan:
    """Return the pools and queues for `job` on Ray's current nodes. No actor is started.

    Raises:
        ConfigError: No node has a camera's `node` label, or the workers do not fit in memory.
        NoGpuError: The site requires a GPU, and Ray has none.
    """
    site = job.site
    nodes = [node for node in ray.nodes() if node["Alive"]]
    coordinator_node_id = ray.get_runtime_context().get_node_id()
    node_ids_by_label = {node["Labels"].get(NODE_LABEL): node["NodeID"] for node in nodes}
    allocations = {
        node["NodeID"]: _compute_node_allocation(site, node["Resources"]) for node in nodes
    }
    cameras_by_node: dict[str, list[CameraKey]] = {}
    for key, camera in site.get_cameras().items():
        if camera.node and camera.node not in node_ids_by_label:
            raise ConfigError(
                f"Camera {key[1]} of {key[0]}: no node has {NODE_LABEL}={camera.node}."
            )
        cameras_by_node.setdefault(
            node_ids_by_label[camera.node] if camera.node else coordinator_node_id, []
        ).append(key)

    def create_node_options(node_id: str) -> dict[str, Any]:
        """Return Ray options that pin an actor to a node.

        The node's label is preferred to its ID, so that a restarted node gets its actors back.
        """
        label = next(
            (
                label
                for label, labeled_node_id in node_ids_by_label.items()
                if label and labeled_node_id == node_id
            ),
            None,
        )
        return {"label_selector": {NODE_LABEL: label} if label else {"ray.io/node-id": node_id}}

    max_queue_bytes = min(allocation.max_queue_bytes for allocation in allocations.values())

    def create_pool(
        stage: str,
        actor_class: type,
        worker_count: int,
        core_count: int,
        ray_options: dict[str, Any],
        **start_options: Any,
    ) -> WorkerPool:
        """Return a pool of unstarted workers, with a queue bound of twice the larger count."""
        workers = [
            ActorWorker(stage, actor_class, ray_options, start_options) for _ in range(worker_count)
        ]
        queue = BoundedBatchQueue(2 * max(worker_count, core_count), max_queue_bytes)
        return WorkerPool(
            stage,
            workers,
            queue,
            needs_pixels=stage_needs_pixels(stage, job.get_active_setups()),
        )

    total_core_count = max(1, int(sum(node["Resources"].get("CPU", 0) for node in nodes)))
    writer_pool = create_pool(
        "write",
        actors.WriterActor,
        1,
        2 * total_core_count,
        create_node_options(coordinator_node_id),
    )
    writer_pool.max_calls_per_worker = 1  # so that each call takes more batches
    drawing_pool = (
        create_pool(
            "draw",
            actors.DrawActor,
            min(total_core_count, 4),
            total_core_count,
            create_node_options(coordinator_node_id),
        )
        if job.draw
        else None
    )
    actor_classes = (
        actors.RegionActor,
        actors.ExtractActor,
        actors.MergeActor,
        actors.ClassifierActor,
    )
    actor_classes_by_stage = {
        stage: next(actor_class for actor_class in actor_classes if actor_class.stage == stage)
        for stage in STAGE_NAMES
    }
    # A stage that runs a network on GPUs has one pool, which all nodes share.
    gpu_pools: dict[str, WorkerPool] = {}
    ensembles = [FinderEnsemble(recipe) for recipe in _list_unique_recipes(job.get_active_setups())]
    gpu_stages = {
        stage for ensemble in ensembles for stage in ensemble.select_gpu_stages(site.device)
    }
    gpu_count = _count_usable_gpus(job, nodes) if gpu_stages else 0
    for stage in (stage for stage in STAGE_NAMES if stage in gpu_stages and gpu_count):
        worker_count = getattr(site.workers, stage) or gpu_count
        gpu_options = {"num_gpus": 1 / -(-worker_count // gpu_count) / len(gpu_stages)}
        gpu_pools[stage] = create_pool(
            stage,
            actor_classes_by_stage[stage],
            worker_count,
            total_core_count,
            gpu_options,
            device=site.device,
        )
        gpu_pools[stage].is_on_gpu = True
        for worker in gpu_pools[stage].workers:
            worker.peers = gpu_pools[stage].workers

    fusable_stages = _select_fusable_stages(
        job, ensembles, max(allocation.core_count for allocation in allocations.values())
    )
    fused_stages = tuple(takewhile(lambda stage: stage not in gpu_pools, fusable_stages))
    node_pipelines = []
    for node in nodes:
        node_id, core_count = node["NodeID"], int(node["Resources"].get("CPU", 0))
        if not core_count and node_id not in cameras_by_node:
            continue
        pool_sizes, node_options = allocations[node_id].pool_sizes, create_node_options(node_id)
        start_options_by_stage = {
            "classify": {"threads": max(1, core_count // pool_sizes["classify"])}
        }
        core_count = allocations[node_id].core_count
        route = [
            gpu_pools.get(stage)
            or create_pool(
                stage,
                actor_class,
                pool_sizes[stage],
                core_count,
                node_options,
                **start_options_by_stage.get(stage, {}),
            )
            for stage, actor_class in actor_classes_by_stage.items()
            if stage not in fused_stages
        ]
        route += [drawing_pool] if drawing_pool else []
        cameras = site.get_cameras()
        pinned_cameras = {
            key
            for key in cameras_by_node.get(node_id, ())
            if cameras[key].node or cameras[key].is_live
        }
        source_pool = create_pool(
            "source",
            actors.SourceActor,
            pool_sizes["source"],
            core_count,
            node_options,
            fused_stages=fused_stages,
        )
        local_pools = [
            source_pool,
            *(pool for pool in route if pool not in (*gpu_pools.values(), drawing_pool)),
        ]
        node_pipelines.append(
            NodePipeline(
                source_pool,
                (*route, writer_pool),
                pinned_cameras,
                node_id,
                node_id == coordinator_node_id,
                local_pools,
                core_count,
            )
        )
    cameras_by_ingest_worker = {
        ActorWorker("intake", actors.IntakeActor, create_node_options(node_id), {}): camera_keys
        for node_id, camera_keys in cameras_by_node.items()
    }
    _log.info("Stages fused into the source actors: %s.", ", ".join(fused_stages) or "none")
    max_batch_bytes = min(allocation.max_batch_bytes for allocation in allocations.values())
    return PlacementPlan(
        node_pipelines, cameras_by_ingest_worker, writer_pool, max_batch_bytes, fused_stages
    )


def _select_fusable_stages(job: Job, ensembles: list[FinderEnsemble], core_count: int) -> list[str]:
    """Return the leading stages to fuse into the source actors, if separate calls gain nothing.

    At line speed a batch has one or two frames, and with no more cores than stages the pools only
    alternate. A stage is not fused if that would copy a large network into every source, or if the
    site sets its pool size.
    """
    classifier_files = (
        ensemble.classifier.model_directory / ONNX_FILE
        for ensemble in ensembles
        if ensemble.classifier
    )
    has_large_network = any(ensemble.memory_bank_finders for ensemble in ensembles) or any(
        file.stat().st_size > _MAX_FUSED_MODEL_BYTES for file in classifier_files
    )
    unfused_stages = {
        *job.site.workers.model_dump(exclude_none=True),
        *["classify"] * has_large_network,
    }
    if (
        not (job.site.is_live or job.site.replay.pace or core_count <= len(STAGE_NAMES))
        or "source" in unfused_stages
    ):
        return []
    return list(takewhile(lambda stage: stage not in unfused_stages, STAGE_NAMES))


def stage_needs_pixels(stage: str, setups: list[Setup]) -> bool:
    """Return whether `stage` reads the working images under any of `setups`."""
    if stage not in STAGE_NAMES:
        return stage != "write"
    ensembles = map(FinderEnsemble, _list_unique_recipes(setups))
    return any(
        step.needs_pixels for ensemble in ensembles for step in assign_steps(ensemble)[stage]
    )


def _list_unique_recipes(setups: list[Setup]) -> list[Recipe]:
    """Return the recipes of `setups`, deduplicated by hash."""
    return list(
        {
            hashed_recipe.hash: hashed_recipe.recipe
            for setup in setups
            for hashed_recipe in setup.list_recipes()
        }.values()
    )


def _compute_node_allocation(site: Site, resources: dict[str, float]) -> ResourceAllocation:
    """Return the allocation for one node, from its Ray `resources`, assuming at least one CPU."""
    object_store_bytes = resources["object_store_memory"]
    return compute_resource_allocation(
        site,
        max(int(resources.get("CPU", 0)), 1),
        int(resources["memory"] + object_store_bytes),
        object_store_bytes,
    )


def _count_usable_gpus(job: Job, nodes: list[dict[str, Any]]) -> int:
    """Return the total GPU count of `nodes`. Raise `NoGpuError` if 0 and the device is `gpu`."""
    gpu_count = int(sum(node["Resources"].get("GPU", 0) for node in nodes))
    if not gpu_count and job.site.device == "gpu":
        raise NoGpuError(
            "The device is `gpu`, but Ray detects no GPU. Check the driver, or use --device auto."
        )
    return gpu_count
