"""The coordinator, which makes every actor call and holds every queue.

A stage is called only when the next queue has capacity, so backpressure from a slow stage
propagates upstream to ingestion. Frames that are lost with an actor are read again from their
files, and the writer ignores duplicates.
"""

import gc
import time
from collections.abc import Iterable
from dataclasses import replace

import ray

from millscan.config.job import Job
from millscan.config.setup import Setup
from millscan.core.errors import MillscanError
from millscan.engine.dispatcher import FrameDispatcher
from millscan.ingest.ingestor import PollResult
from millscan.monitor.monitor import Monitor, PendingReload, StageStatistics
from millscan.results.progress import WriterProgress
from millscan_actors.actors import CallMetadata
from millscan_actors.batching import FrameBatcher
from millscan_actors.cluster import compute_object_store_bytes, open_ray_session
from millscan_actors.placement import NodePipeline, create_placement_plan, stage_needs_pixels
from millscan_actors.pools import ActorCall, ActorWorker, WorkerPool
from millscan_actors.queues import InFlightBatch
from millscan_actors.setup_reload import SetupReloader
from millscan_actors.supervisor import ActorSupervisor

_POLL_INTERVAL_S = 0.2


def run_on_ray(job: Job, monitor: Monitor, address: str | None = None) -> None:
    """Run `job` on Ray until its input ends or it is stopped.

    Args:
        job: The job to start or resume.
        monitor: Receives the progress, and carries stop and reload requests.
        address: The `HOST:PORT` of a cluster's head. With None, the caller's Ray instance is used,
            or else an embedded one is started.

    Raises:
        ConfigError: The cluster cannot be joined, or lacks a resource that `job` requires.
        MillscanError: An actor failed in a way that a restart cannot fix.
    """
    is_embedded = not (address or ray.is_initialized())
    with open_ray_session(address, compute_object_store_bytes(job.site) if is_embedded else 0):
        RayCoordinator(job, monitor).run()


class RayCoordinator:
    """The single-threaded scheduler of a run. Ray must already be initialized.

    Args:
        job: The job to start or resume.
        monitor: Receives the progress, and carries stop and reload requests.
    """

    def __init__(self, job: Job, monitor: Monitor) -> None:
        self._job, self._monitor = job, monitor
        self._plan = create_placement_plan(job)
        self._pools, self._writer = self._plan.get_pools(), self._plan.writer_pool.workers[0]
        self._supervisor = ActorSupervisor(job, self._on_worker_started, self._on_worker_lost)
        self._batcher = FrameBatcher(job.site, self._plan.max_batch_bytes)
        self._dispatcher: FrameDispatcher | None = None
        self._exhausted_ingest_workers: set[ActorWorker] = set()
        self._last_write_time_s = self._last_dispatch_time_s = time.monotonic()
        self._blocked_stages: set[str] = set()
        self._setup_reloader: SetupReloader | None = None
        self._apply_job_call: ActorCall | None = None
        self._sent_announcements: object = None  # the last ones sent to the writer
        self._is_writer_closed = False
        monitor.stage_statistics = {
            "intake": StageStatistics(len(self._plan.cameras_by_ingest_worker))
        }
        for pool in reversed(self._pools):
            fused_stages = self._plan.fused_stages if pool.stage == "source" else ()
            for stage in (pool.stage, *fused_stages):
                monitor.stage_statistics.setdefault(stage, StageStatistics(0)).worker_count += len(
                    pool.workers
                )

    @property
    def dispatcher(self) -> FrameDispatcher:
        """The queues of frames that wait to be read, available once the writer has started."""
        assert self._dispatcher is not None
        return self._dispatcher

    def run(self) -> None:
        """Start the actors, route batches until the writer closes, and terminate all actors."""
        supervisor = self._supervisor
        try:
            self._start_workers()
            gc.freeze()  # avoids long GC pauses, as in the actors
            while not self._is_writer_closed:
                self._dispatch_calls()
                supervisor.collect_results(_POLL_INTERVAL_S)
            # A last poll lets the ingestors release the frames that are now committed.
            for ingest_worker in self._plan.cameras_by_ingest_worker:
                if ingest_worker.is_ready:
                    self._poll_ingest_worker(ingest_worker)
            while any(
                ingest_worker.is_ready and ingest_worker.pending_calls
                for ingest_worker in self._plan.cameras_by_ingest_worker
            ):
                supervisor.collect_results(_POLL_INTERVAL_S)
        finally:
            gc.unfreeze()
            supervisor.terminate_all_workers()

    def _start_workers(self) -> None:
        """Start all actors. Cameras open last, so that no backlog builds during compilation."""
        workers = [worker for pool in self._pools for worker in pool.workers]
        for worker in workers:
            self._supervisor.start_worker(worker)
        for ingest_worker in self._plan.cameras_by_ingest_worker:
            self._supervisor.create_worker_actor(ingest_worker)
        while not all(worker.is_ready for worker in workers):
            self._supervisor.collect_results(_POLL_INTERVAL_S)
        job = self._writer.start_result.updated_job
        self._supervisor.set_startup_job(job)
        if job.setups.keys() != self._job.setups.keys():  # an open piece uses an earlier setup
            reloader = self._prepare_setup_reload(job.setups.values())
            while not reloader.poll_workers(self._list_loading_workers()):
                self._supervisor.collect_results(_POLL_INTERVAL_S / 4)
            if reloader.error_message:
                raise MillscanError(
                    f"An open piece's recipe cannot be loaded: {reloader.error_message}"
                )
        self._dispatcher = FrameDispatcher(self._writer.start_result, job)
        for ingest_worker in self._plan.cameras_by_ingest_worker:
            self._start_ingest_worker(ingest_worker)
        while not all(
            ingest_worker.is_ready for ingest_worker in self._plan.cameras_by_ingest_worker
        ):
            self._supervisor.collect_results(_POLL_INTERVAL_S)
        devices = {
            worker.start_result for worker in workers if worker.stage in {"extract", "classify"}
        }
        devices |= {worker.start_result[1] for worker in workers if worker.stage == "source"}
        self._monitor.record_start(
            self._writer.start_result, "; ".join(sorted(devices - {None})) or None
        )

    def _start_ingest_worker(self, ingest_worker: ActorWorker) -> None:
        """Start the actor at the last positions that the dispatcher received from its cameras."""
        positions = {
            key: self.dispatcher.received_positions[key]
            for key in self._plan.cameras_by_ingest_worker[ingest_worker]
        }
        ingest_worker.start_options = {"positions": positions}
        self._supervisor.start_worker(ingest_worker)

    # Reloading settings

    def _list_loading_workers(self) -> list[ActorWorker]:
        """Return the workers that load setups: those of every pool, except the writer."""
        return [
            worker for pool in self._pools for worker in pool.workers if worker is not self._writer
        ]

    def _prepare_setup_reload(self, setups: Iterable[Setup]) -> SetupReloader:
        """Return a reloader for `setups`, and set `pool.needs_pixels` where they require pixels.

        Puts the setups and model files in the object store, but calls no actor. Clears no flag.
        """
        reloader = SetupReloader(setups, self._supervisor.track_call)
        for pool in self._pools:
            pool.needs_pixels |= stage_needs_pixels(pool.stage, reloader.setups)
        return reloader

    def _advance_reload(self, pending_reload: PendingReload) -> None:
        """Advance a reload by one non-blocking step.

        The writer gets the new job last, so that no frame is assigned a setup that an actor lacks.
        """
        assert self._monitor.job is not None
        setups = self._monitor.job.setups | pending_reload.job.setups
        self._setup_reloader = self._setup_reloader or self._prepare_setup_reload(setups.values())
        if (
            self._apply_job_call in self._writer.pending_calls
            or not self._setup_reloader.poll_workers(self._list_loading_workers())
        ):
            return
        if self._setup_reloader.error_message:
            self._monitor.finalize_reload(self._setup_reloader.error_message)
            self._setup_reloader = None
        elif self._writer.is_ready:
            self._supervisor.set_startup_job(
                replace(pending_reload.job, setups=setups, run_id=self._monitor.job.run_id)
            )
            progress_ref = self._writer.actor_handle.apply_job.remote(pending_reload.job)
            self._apply_job_call = ActorCall(self._writer, progress_ref, self._on_job_applied)
            self._supervisor.track_call(self._apply_job_call)

    def _on_job_applied(self, call: ActorCall, progress: WriterProgress) -> None:
        """Pass the writer's `progress` to the monitor and the dispatcher, and end the reload."""
        self._monitor.record_progress(progress)
        self.dispatcher.apply_progress(progress)
        self._monitor.finalize_reload()
        self._setup_reloader = None

    # Submitting calls

    def _dispatch_calls(self) -> None:
        """Submit every call that is possible now, and update the stage statistics."""
        now = time.monotonic()
        elapsed_s, self._last_dispatch_time_s = now - self._last_dispatch_time_s, now
        if (pending_reload := self._monitor.pending_reload) and not self._monitor.stop_requested:
            self._advance_reload(pending_reload)
        self.dispatcher.update_queues(is_stopping=self._monitor.stop_requested)
        for statistics in self._monitor.stage_statistics.values():
            statistics.queued_frame_count = statistics.queued_bytes = 0
        blocked_stages = {
            pool.stage
            for pool in self._pools
            if pool.input_queue and self._submit_queued_batches(pool)
        }
        blocked_stages |= {
            "source"
            for node_pipeline in self._plan.node_pipelines
            if self.dispatcher and self._submit_reads(node_pipeline)
        }
        for pool in self._pools:
            statistics = self._monitor.stage_statistics[pool.stage]
            statistics.queued_frame_count += pool.input_queue.frame_count
            statistics.queued_bytes += pool.input_queue.nbytes
        self._monitor.stage_statistics["source"].queued_frame_count = len(self.dispatcher)
        for stage in self._blocked_stages:
            self._monitor.stage_statistics[stage].blocked_s += elapsed_s
        self._blocked_stages = blocked_stages

        # While frames are waiting for a core, polling for new ones one by one would only waste CPU
        # time.
        min_poll_interval_s = (
            _POLL_INTERVAL_S
            / 4
            * (len(self.dispatcher) > len(self._plan.node_pipelines[0].source_pool.workers))
        )
        for ingest_worker in self._plan.cameras_by_ingest_worker:
            idle_s = now - ingest_worker.busy_since_s
            if (
                ingest_worker.is_ready
                and not ingest_worker.pending_calls
                and ingest_worker not in self._exhausted_ingest_workers
                and idle_s >= min_poll_interval_s
            ):
                self._poll_ingest_worker(ingest_worker, skip_if_full=idle_s < _POLL_INTERVAL_S)
        if self._writer.is_ready and not self._writer.pending_calls:
            if self._is_drained():
                self._supervisor.track_call(
                    ActorCall(
                        self._writer,
                        self._writer.actor_handle.close.remote(self._monitor.consume_deliveries()),
                        self._on_writer_closed,
                    )
                )
            # An empty write lets an idle line commit.
            elif now - self._last_write_time_s > 5 * _POLL_INTERVAL_S:
                self._submit_batches(self._plan.writer_pool, self._writer, [])

    def _poll_ingest_worker(
        self, ingest_worker: ActorWorker, *, skip_if_full: bool = False
    ) -> None:
        """Submit an asynchronous poll with the capacities and committed positions of its cameras.

        With `skip_if_full`, nothing is submitted if none of its cameras has capacity.
        """
        camera_keys = self._plan.cameras_by_ingest_worker[ingest_worker]
        all_capacities = self.dispatcher.compute_capacity()
        capacities = {key: all_capacities[key] for key in camera_keys if key in all_capacities}
        if capacities or not skip_if_full:
            committed_positions = {
                key: self.dispatcher.committed_positions[key] for key in camera_keys
            }
            # While a camera has no capacity, use a short timeout so that it is polled again soon.
            timeout_s = (
                _POLL_INTERVAL_S
                if len(capacities) == len(camera_keys)
                else _POLL_INTERVAL_S / 10 * bool(capacities)
            )
            result_ref = ingest_worker.actor_handle.poll.remote(
                capacities,
                committed_positions,
                timeout_s,
                self._monitor.piece_ends,
                self._monitor.stop_requested,
            )
            self._supervisor.track_call(ActorCall(ingest_worker, result_ref, self._on_poll_result))

    def _submit_reads(self, node_pipeline: NodePipeline) -> bool:
        """Submit reads to the available source actors. Return whether backpressure blocked one."""
        queue, batcher = node_pipeline.downstream_pools[0].input_queue, self._batcher
        keeps_pixels = any(pool.needs_pixels for pool in node_pipeline.downstream_pools)
        for worker in node_pipeline.source_pool.get_available_workers():
            batch_size, expected_bytes = batcher.compute_batch_size(
                len(self.dispatcher), node_pipeline
            )
            if not batch_size:
                break
            if not queue.has_capacity(expected_bytes := expected_bytes * keeps_pixels):
                return True
            if frames := batcher.dequeue_frames(self.dispatcher, batch_size, node_pipeline, worker):
                read_frames = worker.actor_handle.read_frames.options(num_returns=3)
                frames_ref, metadata_ref, images_ref = read_frames.remote(
                    frames, 2 * batcher.max_batch_bytes, keeps_pixels=keeps_pixels
                )
                batch = InFlightBatch(
                    frames,
                    (node_pipeline.source_pool, *node_pipeline.downstream_pools),
                    is_crash_suspect=batcher.is_crash_suspect(frames[0]),
                )
                queue.reserve_capacity(expected_bytes)
                call = ActorCall(
                    worker,
                    metadata_ref,
                    self._on_batch_read,
                    [batch],
                    (frames_ref, images_ref),
                    (queue, expected_bytes),
                )
                self._supervisor.track_call(call)
        return False

    def _submit_queued_batches(self, pool: WorkerPool) -> bool:
        """Submit the queued batches of `pool`. Return whether backpressure blocked one."""
        while pool.input_queue and (available_workers := pool.get_available_workers()):
            next_batch = pool.input_queue.peek()
            if len(next_batch.remaining_pools) > 1 and not next_batch.remaining_pools[
                1
            ].input_queue.has_capacity(next_batch.nbytes):
                return True
            batches = [pool.input_queue.get()]
            while pool.input_queue and self._can_merge_batch(
                pool, batches, pool.input_queue.peek()
            ):
                if len(available_workers) > 1 and not available_workers[1].pending_calls:
                    break
                batches.append(pool.input_queue.get())
            self._submit_batches(pool, available_workers[0], batches)
        return False

    def _can_merge_batch(
        self, pool: WorkerPool, batches: list[InFlightBatch], candidate: InFlightBatch
    ) -> bool:
        """Return whether `candidate` can share a call with `batches`, from whichever camera.

        Batches with working images are merged only for a GPU, and crash suspects never.
        """
        if (
            batches[0].is_crash_suspect
            or candidate.is_crash_suspect
            or candidate.remaining_pools != batches[0].remaining_pools
        ):
            return False
        nbytes = sum(batch.nbytes for batch in (*batches, candidate))
        if batches[0].image_refs and candidate.image_refs:
            return pool.is_on_gpu and nbytes <= self._batcher.max_batch_bytes
        return not (batches[0].image_refs or candidate.image_refs)

    def _submit_batches(
        self, pool: WorkerPool, worker: ActorWorker, batches: list[InFlightBatch]
    ) -> None:
        """Submit `batches` to `worker` as one asynchronous call, tracked by the supervisor.

        The writer also receives the alarm deliveries and any changed announcements. For any other
        pool, the batches' bytes are reserved in the next pool's queue.
        """
        process_frames = worker.actor_handle.process_frames.options(num_returns=2)
        frame_refs = [batch.frames_ref for batch in batches]
        if pool is self._plan.writer_pool:
            self._last_write_time_s = time.monotonic()
            previous_announcements, self._sent_announcements = (
                self._sent_announcements,
                self._monitor.announcements,
            )
            new_announcements = (
                {}
                if previous_announcements is self._sent_announcements
                else self._sent_announcements
            )
            _, metadata_ref = process_frames.remote(
                self._monitor.consume_deliveries(), new_announcements, *frame_refs
            )
            self._supervisor.track_call(
                ActorCall(worker, metadata_ref, self._on_batch_written, batches)
            )
            return
        image_refs = (
            [image_ref for batch in batches for image_ref in batch.image_refs]
            if pool.needs_pixels
            else []
        )
        output_frames_ref, metadata_ref = process_frames.remote(
            len(frame_refs), *frame_refs, *image_refs
        )
        reservation = (
            batches[0].remaining_pools[1].input_queue,
            sum(batch.nbytes for batch in batches),
        )
        reservation[0].reserve_capacity(reservation[1])
        self._supervisor.track_call(
            ActorCall(
                worker,
                metadata_ref,
                self._on_batch_processed,
                batches,
                (output_frames_ref,),
                reservation,
            )
        )

    def _is_drained(self) -> bool:
        """Return whether all input has ended, and no frame is queued or being processed."""
        if (
            len(self._exhausted_ingest_workers) < len(self._plan.cameras_by_ingest_worker)
            or self.dispatcher
        ):
            return False
        calls = (
            call for pool in self._pools for worker in pool.workers for call in worker.pending_calls
        )
        return not any(pool.input_queue for pool in self._pools) and not any(
            call.batches for call in calls
        )

    # Handling results

    def _on_poll_result(self, call: ActorCall, poll_result: PollResult) -> None:
        """Enqueue the frames, update the monitor and reset the worker's failure count.

        After its last poll, the worker is marked as exhausted.
        """
        call.worker.consecutive_failure_count = 0
        self.dispatcher.enqueue_frames(poll_result.frames)
        self._monitor.record_poll_result(call.worker, poll_result)
        if poll_result.is_last:
            self._exhausted_ingest_workers.add(call.worker)

    def _on_batch_read(self, call: ActorCall, metadata: CallMetadata) -> None:
        """Requeue the unread frames, attach the images to the batch, and handle it as processed."""
        batch = call.batches[0]
        self.dispatcher.requeue_frames(batch.original_frames[metadata.frame_count :])
        batch.original_frames, batch.image_refs = (
            batch.original_frames[: metadata.frame_count],
            call.output_refs[1:],
        )
        batch.nbytes = metadata.pixel_bytes
        self._on_batch_processed(call, metadata)

    def _on_batch_processed(self, call: ActorCall, metadata: CallMetadata) -> None:
        """Merge the batches of a completed call into one, and queue it for the next pool."""
        metadata_by_stage = {call.worker.stage: metadata} | metadata.fused_stage_metadata
        for stage, stage_metadata in metadata_by_stage.items():
            self._monitor.record_batch(
                stage, stage_metadata.frame_count, stage_metadata.wall_time_s
            )
        self._batcher.update_cost_estimates(call.worker.stage, metadata)
        self._release_reservation(call)
        batch = call.batches[0]
        batch.original_frames = [
            frame for input_batch in call.batches for frame in input_batch.original_frames
        ]
        batch.image_refs = tuple(
            image_ref for input_batch in call.batches for image_ref in input_batch.image_refs
        )
        batch.nbytes = sum(input_batch.nbytes for input_batch in call.batches)
        batch.frames_ref, batch.remaining_pools = call.output_refs[0], batch.remaining_pools[1:]
        if not any(pool.needs_pixels for pool in batch.remaining_pools):
            batch.image_refs, batch.nbytes = (), [*metadata_by_stage.values()][-1].pixel_bytes
        batch.remaining_pools[0].input_queue.put(batch)

    def _on_batch_written(self, call: ActorCall, metadata: CallMetadata) -> None:
        """Record the writer's progress, and clear the crash counts of the written frames.

        The writer's failure count is reset only if the committed positions changed.
        """
        self._monitor.record_batch("write", metadata.frame_count, metadata.wall_time_s)
        self._monitor.record_progress(metadata.writer_progress)
        if metadata.writer_progress.committed_positions != self.dispatcher.committed_positions:
            self._writer.consecutive_failure_count = 0
        self.dispatcher.apply_progress(metadata.writer_progress)
        for batch in call.batches:
            self._batcher.clear_crash_counts(batch.original_frames)

    def _on_writer_closed(self, call: ActorCall, progress: WriterProgress) -> None:
        """Pass the final `progress` to the monitor and dispatcher, and mark the writer closed."""
        self._monitor.record_progress(progress)
        self.dispatcher.apply_progress(progress)
        self._is_writer_closed = True

    def _release_reservation(self, call: ActorCall) -> None:
        """Release the bytes that `call` reserved in the next pool's queue, if any."""
        if call.queue_reservation:
            call.queue_reservation[0].release_capacity(call.queue_reservation[1])

    # Recovering from failures

    def _on_worker_started(self, worker: ActorWorker) -> None:
        """Requeue the uncommitted frames if `worker` is a restarted writer."""
        if worker is self._writer and self._dispatcher is not None:
            self._monitor.job, self._sent_announcements = worker.start_result.updated_job, None
            self.dispatcher.requeue_uncommitted_frames(worker.start_result)

    def _on_worker_lost(
        self, worker: ActorWorker, lost_calls: list[ActorCall], may_be_frame_error: bool
    ) -> None:
        """Restart a failed `worker`, or remove its dead node, and requeue the lost frames."""
        self._monitor.stage_statistics[worker.stage].restart_count += 1
        may_be_frame_error = may_be_frame_error and worker is not self._writer
        node_pipeline = next(
            (
                node_pipeline
                for node_pipeline in self._plan.node_pipelines
                if worker in node_pipeline.get_workers()
            ),
            None,
        )
        if (
            node_pipeline
            and not node_pipeline.is_required
            and not _is_node_alive(node_pipeline.node_id)
        ):
            lost_calls += self._remove_node_pipeline(node_pipeline)
            may_be_frame_error = False
        elif worker in self._plan.cameras_by_ingest_worker:
            if worker not in self._exhausted_ingest_workers:
                self._start_ingest_worker(worker)
        else:
            self._supervisor.start_worker(worker)
        for index, call in enumerate(lost_calls):
            self._release_reservation(call)
            frames = [frame for batch in call.batches for frame in batch.original_frames]
            if may_be_frame_error and index == 0:
                self._batcher.record_worker_crash(frames, worker)
            if frames:
                self.dispatcher.requeue_frames(frames)

    def _remove_node_pipeline(self, node_pipeline: NodePipeline) -> list[ActorCall]:
        """Remove the pools of a dead node, requeue their frames, and return their lost calls."""
        lost_calls = [
            call
            for worker in node_pipeline.get_workers()
            for call in self._supervisor.terminate_worker(worker)
        ]
        for pool in node_pipeline.local_pools:
            while pool.input_queue:
                self.dispatcher.requeue_frames(pool.input_queue.get().original_frames)
        self._plan.node_pipelines.remove(node_pipeline)
        self._pools = self._plan.get_pools()
        return lost_calls


def _is_node_alive(node_id: str) -> bool:
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == node_id)
