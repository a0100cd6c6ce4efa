"""Replaceable actors, their pending calls, and the pools that they form."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from millscan_actors.queues import BoundedBatchQueue, InFlightBatch

# The second call is queued in the actor, which hides the coordinator's latency.
_MAX_CALLS_PER_WORKER = 2


@dataclass(slots=True, eq=False)
class ActorCall:
    """A pending remote call.

    Attributes:
        worker: The worker that received the call.
        result_ref: The object reference that the supervisor waits for and fetches.
        on_result: Called with this call and the fetched result.
        batches: The batches in the call, which are requeued if it is lost.
        output_refs: References to other results, which are passed on without being fetched.
        queue_reservation: The downstream queue and the bytes reserved in it, or None.
    """

    worker: ActorWorker
    result_ref: Any
    on_result: Callable[[ActorCall, Any], None]
    batches: list[InFlightBatch] = field(default_factory=list)
    output_refs: tuple[Any, ...] = ()
    queue_reservation: tuple[BoundedBatchQueue, int] | None = None


class ActorWorker:
    """A pool slot whose actor can be replaced.

    Ray's own restarts are disabled, because they lose the call order and pin the arguments.

    Args:
        stage: The stage's name.
        actor_class: The class to run as a Ray actor.
        ray_options: Ray actor options, such as `label_selector` or `num_gpus`.
        start_options: Keyword arguments for the actor's `initialize_stage`.

    Attributes:
        actor_handle: The current actor, or None.
        is_ready: Whether the current actor's `start` has returned.
        start_result: The result of that `start`.
        failed_start_count: The number of failed starts since the last successful one.
        consecutive_failure_count: The number of failures since the worker last made progress.
        peers: The workers that can take over if no node has the resources for this one.
        last_error_message: The cause of the most recent failure.
        pending_calls: The calls without a result, oldest first.
        busy_since_s: The monotonic time from which the oldest pending call is timed.
    """

    def __init__(
        self,
        stage: str,
        actor_class: type,
        ray_options: dict[str, Any],
        start_options: dict[str, Any],
    ) -> None:
        self.stage, self.start_options = stage, start_options
        self._remote_class: Any = ray.remote(actor_class).options(
            num_cpus=0, enable_task_events=False, **ray_options
        )
        self.actor_handle: Any = None
        self.is_ready = False
        self.start_result: Any = None
        self.failed_start_count = 0
        self.consecutive_failure_count = 0
        self.peers: list[ActorWorker] = []
        self.last_error_message = ""
        self.pending_calls: deque[ActorCall] = deque()
        self.busy_since_s = 0.0

    def create_actor(self) -> None:
        """Create a new actor, killing the current one if there is one."""
        self.kill_actor()
        self.actor_handle = self._remote_class.remote()

    def kill_actor(self) -> None:
        """Kill the current actor immediately, if there is one."""
        if self.actor_handle is not None:
            ray.kill(self.actor_handle)
        self.actor_handle, self.is_ready = None, False

    def track_call(self, call: ActorCall) -> None:
        """Record `call` as pending on this worker."""
        if not self.pending_calls:
            self.busy_since_s = time.monotonic()
        self.pending_calls.append(call)


@dataclass(eq=False)
class WorkerPool:
    """The workers of one stage, and their input queue.

    Attributes:
        stage: The stage's name.
        workers: The pool's workers, ready or not.
        input_queue: The batches that wait for a worker.
        needs_pixels: Whether the stage reads working images. If not, one call can take several
            batches.
        is_on_gpu: Whether the stage runs on a GPU. Such a pool gains most from large batches, so
            one call can take several even with pixels.
        max_calls_per_worker: The limit on each worker's pending calls.
    """

    stage: str
    workers: list[ActorWorker]
    input_queue: BoundedBatchQueue
    needs_pixels: bool = True
    is_on_gpu: bool = False
    max_calls_per_worker: int = _MAX_CALLS_PER_WORKER

    def get_available_workers(self) -> list[ActorWorker]:
        """Return the ready workers that can accept a call, by ascending pending call count."""
        available_workers = [
            worker
            for worker in self.workers
            if worker.is_ready and len(worker.pending_calls) < self.max_calls_per_worker
        ]
        return sorted(available_workers, key=lambda worker: len(worker.pending_calls))
