"""Loading of new setups in every actor while frame processing continues."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ray

from millscan.config.setup import Setup
from millscan.models.model_directory import list_model_files
from millscan_actors.actors import ModelFiles
from millscan_actors.pools import ActorCall, ActorWorker

_POLL_INTERVAL_S = 0.1


class SetupReloader:
    """One reload of setups across the actors.

    Args:
        setups: All setups to serve after the reload.
        track_call: Registers a remote call with the supervisor.

    Attributes:
        error_message: The first loading error that an actor reported, or None.
    """

    def __init__(self, setups: Iterable[Setup], track_call: Callable[[ActorCall], None]) -> None:
        self.setups, self._track_call = list(setups), track_call
        self.error_message: str | None = None
        self._poll_arguments = ray.put(self.setups), publish_model_files(self.setups)
        # Keyed by actor, not by worker: a replacement actor must load the setups again.
        self._next_poll_times_s: dict[Any, float] = {}
        self._finished_actors: set[Any] = set()

    def poll_workers(self, workers: list[ActorWorker]) -> bool:
        """Poll the `workers` that are still loading, and return whether all have finished.

        A worker that failed also counts as finished, so check `error_message`.
        """
        now = time.monotonic()
        for worker in workers:
            actor = worker.actor_handle
            if (
                worker.is_ready
                and actor not in self._finished_actors
                and now >= self._next_poll_times_s.get(actor, 0)
            ):
                self._next_poll_times_s[actor] = float("inf")
                self._track_call(
                    ActorCall(
                        worker,
                        actor.poll_setup_loading.remote(*self._poll_arguments),
                        self._on_poll_result,
                    )
                )
        return all(worker.actor_handle in self._finished_actors for worker in workers)

    def _on_poll_result(self, call: ActorCall, poll_result: tuple[bool, str | None]) -> None:
        """Record a worker's (is finished, error message), and schedule its next poll.

        Only the first error message of the reload is kept.
        """
        self._next_poll_times_s[call.worker.actor_handle] = time.monotonic() + _POLL_INTERVAL_S
        self.error_message = self.error_message or poll_result[1]
        if poll_result[0]:
            self._finished_actors.add(call.worker.actor_handle)


def publish_model_files(setups: Iterable[Setup]) -> Any:
    """Put the `ModelFiles` of `setups` in the object store, and return the reference.

    On a single node, or if there are no files, return an empty dict instead.
    """
    model_files: ModelFiles = {}

    def read_model_files(path: Path) -> Path:
        """Add the contents of the model's files to `model_files`, once. Return `path` unchanged."""
        if path not in model_files:
            model_files[path] = {
                str(file.relative_to(path.parent)): file.read_bytes()
                for file in list_model_files(path)
            }
        return path

    for setup in setups if len(ray.nodes()) > 1 else ():
        setup.map_paths(read_model_files)
    return ray.put(model_files) if model_files else model_files
