"""Supervision of actors: starting them, collecting their results, and replacing failed ones."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from millscan.config.job import Job
from millscan.core.errors import MillscanError
from millscan_actors.pools import ActorCall, ActorWorker
from millscan_actors.setup_reload import publish_model_files

_CRITICAL_STAGES = {"intake", "write"}  # skipping a frame cannot fix an error in these
_MAX_CONSECUTIVE_FAILURES = 20
_MAX_FAILED_STARTS = 8
_MIN_START_TIMEOUT_S = 300  # compilation or GPU warm-up can take minutes


class ActorSupervisor:
    """The owner of all actors and their pending calls.

    Args:
        job: The job for each actor's `start`. Its `site.hung_after_s` is the call timeout.
        on_start: Called with a worker once its actor has started.
        on_loss: Called with a failed worker, its lost calls, and whether the frames of the first
            call may have caused the failure. It is responsible for restarting the worker.
    """

    def __init__(
        self,
        job: Job,
        on_start: Callable[[ActorWorker], None],
        on_loss: Callable[[ActorWorker, list[ActorCall], bool], None],
    ) -> None:
        self._call_timeout_s = job.site.hung_after_s
        self.set_startup_job(job)
        self._on_start, self._on_loss = on_start, on_loss
        self._calls_by_ref: dict[Any, ActorCall] = {}
        self._workers: set[ActorWorker] = set()

    def set_startup_job(self, job: Job) -> None:
        """Use `job` and its model files for every actor that starts from now on."""
        self._job, self._model_files = job, publish_model_files(job.setups.values())

    def create_worker_actor(self, worker: ActorWorker) -> None:
        """Create the actor process of `worker`, without calling its `start` yet."""
        self._workers.add(worker)
        worker.create_actor()

    def start_worker(self, worker: ActorWorker) -> None:
        """Call `start` on the actor of `worker` without waiting, creating the actor if needed."""
        if worker.actor_handle is None:
            self.create_worker_actor(worker)
        result_ref = worker.actor_handle.start.remote(
            self._job, self._model_files, **worker.start_options
        )
        self.track_call(ActorCall(worker, result_ref, self._on_actor_started))

    def track_call(self, call: ActorCall) -> None:
        """Register `call`, so that `collect_results` waits for its result."""
        self._calls_by_ref[call.result_ref] = call
        call.worker.track_call(call)

    def collect_results(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for a result, and run the callbacks of the completed calls.

        A worker that has crashed, raised or timed out is terminated and passed to `on_loss`. One
        whose startup times out while a peer is ready is only terminated.

        Raises:
            MillscanError: An actor raised one, an actor cannot be started, or the intake or writer
                actor raised or failed repeatedly.
        """
        ready_refs, pending_refs = ray.wait(
            list(self._calls_by_ref), timeout=timeout_s, fetch_local=False
        )
        if ready_refs and len(pending_refs) > 8:
            ready_refs += ray.wait(
                pending_refs, num_returns=len(pending_refs), timeout=0, fetch_local=False
            )[0]
        for result_ref in ready_refs:
            if call := self._calls_by_ref.get(result_ref):
                self._handle_call_result(call)
        now = time.monotonic()
        for worker in [worker for worker in self._workers if worker.pending_calls]:
            call_timeout_s = (
                self._call_timeout_s
                if worker.is_ready
                else max(self._call_timeout_s, _MIN_START_TIMEOUT_S)
            )
            if now - worker.busy_since_s > call_timeout_s:
                self._replace_worker(
                    worker, f"it gave no answer in {call_timeout_s:g} s", has_timed_out=True
                )

    def terminate_worker(self, worker: ActorWorker) -> list[ActorCall]:
        """Kill the actor of `worker`, stop supervising it, and return its pending calls."""
        calls = list(worker.pending_calls)
        worker.pending_calls.clear()
        for call in calls:
            del self._calls_by_ref[call.result_ref]
        self._workers.discard(worker)
        worker.kill_actor()
        return calls

    def terminate_all_workers(self) -> None:
        """Kill every actor."""
        for worker in list(self._workers):
            self.terminate_worker(worker)

    def _handle_call_result(self, call: ActorCall) -> None:
        """Pass a finished call's result to its `on_result`, or handle its failure.

        A `MillscanError` from the actor is re-raised. Any other exception in the actor raises
        `MillscanError` during startup or, unless it is a Ray error, in a critical stage. In the
        remaining cases, including an actor's death, the worker is replaced.
        """
        worker = call.worker
        try:
            result = ray.get(call.result_ref)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, MillscanError):
                raise cause from None
            if not worker.is_ready and isinstance(error, RayTaskError):
                raise MillscanError(f"The {worker.stage} actor cannot start: {cause!r}") from error
            # A Ray error inside the call, such as pixels lost with another node, is not caused by
            # the frames.
            is_ray_failure = isinstance(error, RayTaskError) and isinstance(cause, RayError)
            if (
                isinstance(error, RayTaskError)
                and not is_ray_failure
                and worker.stage in _CRITICAL_STAGES
            ):
                raise MillscanError(f"The {worker.stage} actor failed: {cause!r}") from error
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            self._replace_worker(worker, reason, may_be_frame_error=not is_ray_failure)
            return
        del self._calls_by_ref[call.result_ref]
        worker.pending_calls.remove(call)
        worker.busy_since_s = time.monotonic()
        call.on_result(call, result)

    def _on_actor_started(self, call: ActorCall, start_result: Any) -> None:
        """Mark the worker ready with `start_result` and no failed starts, and call `_on_start`."""
        worker = call.worker
        worker.is_ready, worker.start_result, worker.failed_start_count = True, start_result, 0
        self._on_start(worker)

    def _replace_worker(
        self,
        worker: ActorWorker,
        reason: str,
        *,
        may_be_frame_error: bool = True,
        has_timed_out: bool = False,
    ) -> None:
        """Terminate a failed `worker` and call `on_loss`, or raise if it cannot recover.

        A worker whose start timed out is dropped instead if one of its peers is ready.
        """
        worker.consecutive_failure_count += 1
        if (
            worker.stage in _CRITICAL_STAGES
            and worker.consecutive_failure_count > _MAX_CONSECUTIVE_FAILURES
        ):
            raise MillscanError(f"The {worker.stage} actor failed repeatedly: {reason}")
        if not worker.is_ready:
            worker.failed_start_count += 1
            if has_timed_out and any(peer.is_ready for peer in worker.peers):
                self.terminate_worker(worker)
                return
            if has_timed_out or worker.failed_start_count >= _MAX_FAILED_STARTS:
                raise MillscanError(
                    f"The {worker.stage} actor cannot be started: {reason}. Check its node, "
                    "then run the same command again to resume."
                )
        worker.last_error_message = reason
        self._on_loss(worker, self.terminate_worker(worker), may_be_frame_error)
