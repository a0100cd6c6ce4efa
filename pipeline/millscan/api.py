"""The entry point that runs a site and selects the engine."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from millscan.config.job import Job
from millscan.config.recipe import Recipe
from millscan.config.site import Site, load_site
from millscan.core.errors import ConfigError, require_linux
from millscan.finders.setups import create_job

if TYPE_CHECKING:
    from millscan.monitor.monitor import Monitor
    from millscan.results.counters import RunCounters


@dataclass(frozen=True, slots=True)
class Summary:
    """The result of `run`.

    Attributes:
        out: The absolute path of the output directory.
        tally: Totals for the whole output directory, including earlier runs on it. `tally.pieces`
            counts pieces by verdict, `tally.defects` defects by label, and `tally.frames` frames by
            status.
        finished: Whether every camera reached the end of its input. False for a run that was
            stopped; the same call resumes it.
        open_pieces: The number of pieces that were still open, and so have no verdict yet.
        new_frames: The number of frames that this call added.
        seconds: The wall-clock streaming time of this call, excluding startup.
        device: A description of the inference device, or None if no network ran.
        skipped: The number of input files that are not frames, by file suffix.
        restarts: The number of Ray actors that died or timed out during this call.
        is_live: Whether the site has a live camera.
        engine: The engine that ran last. It is "ray" if the run switched engines.
    """

    out: Path
    tally: RunCounters
    finished: bool
    open_pieces: int
    new_frames: int
    seconds: float
    device: str | None
    skipped: Counter[str]
    restarts: int
    is_live: bool
    engine: Literal["ray", "inline"]

    @property
    def complete(self) -> bool:
        """Whether all input was inspected. It does not tell whether the pieces passed.

        It is False if any frame was lost or only partly inspected, if any piece has a coverage gap,
        or if a replay was stopped before its end.
        """
        uninspected_count = self.tally.lost_frame_count or self.tally.pieces_with_gaps_count
        return not uninspected_count and (self.finished or self.is_live)


def run(
    site: Site | str | Path | Callable[[], Site],
    out: str | Path,
    *,
    recipe: Recipe | str | Path | None = None,
    model: str | Path | None = None,
    continuous: bool = False,
    engine: Literal["auto", "ray", "inline"] = "auto",
    address: str | None = None,
    draw: bool = False,
    append: bool = False,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    monitor: Monitor | None = None,
) -> Summary:
    """Inspect all frames of a site, write the results to `out`, and return a summary.

    The call blocks until the input ends or a stop is requested. If `out` already holds a run, that
    run is resumed from its last commit. It requires Linux.

    Args:
        site: A `Site`, the path of a site file, or the path of an image, directory or video to
            treat as one camera. It may also be a function that returns a `Site`, which a live run
            calls again at each reload.
        out: The output directory. It is created if necessary.
        recipe: A `Recipe`, a built-in recipe's name or a recipe file's path. It replaces every
            recipe that the site names.
        model: A built-in model's name or a model's path. It replaces the model of every recipe.
        continuous: Whether consecutive frames show the same piece. A line with `pieces.by: frame`
            then uses `folder`, or `belt` if it has a streaming camera.
        engine: "inline" runs in this process, and "ray" on Ray actors. "auto" starts inline, and
            switches to Ray if that is estimated to finish sooner. It uses Ray from the start for a
            live or paced run, if Ray is already initialized, or if `address`, `metrics_port`,
            `workers` or a camera's `node` is set.
        address: The `HOST:PORT` of the head of a Ray cluster to join. With None, the Ray engine
            uses the caller's Ray instance if there is one, and otherwise starts a local one.
        draw: Whether to save each frame's working image with its detections under `out/drawn`.
        append: Whether a replay adds the files that are new in its archive to the results in `out`.
            The settings may then differ from those of the earlier run.
        metrics_port: The port on which to serve Prometheus metrics. None serves none.
        metrics_host: The address to which the metrics server binds.
        monitor: Receives the progress, and controls the run from another thread: set
            `stop_requested` to stop, or `reload_requested` to reload a live run's settings.

    Raises:
        ConfigError: An argument, the site or a recipe is invalid, or `out` is locked by another run
            or cannot be resumed with these settings and input.
        MillscanError: The run cannot continue, for example because `out` cannot be written.
            Committed results are kept, and the same call resumes the run.
    """
    require_linux()
    from millscan.engine.reload import serve_reload_requests
    from millscan.monitor.alarms.outputs import open_alarm_outputs
    from millscan.monitor.monitor import Monitor
    from millscan.monitor.status import run_status_reporter

    if engine not in {"auto", "ray", "inline"} or (address and engine == "inline"):
        raise ConfigError(
            f"Invalid engine={engine!r} with address={address!r}. The engine must be `auto`, `ray` "
            "or `inline`, and `inline` takes no address."
        )

    def read_job() -> Job:
        """Load the site again, and return a new job for it, with its cameras validated."""
        loaded_site = load_site(site() if callable(site) else site, continuous=continuous)
        job = create_job(loaded_site, Path(out), recipe, model, draw=draw, append=append)
        _validate_job_cameras(job)
        return job

    _validate_run_directories(job := read_job())
    monitor = monitor or Monitor()
    with ExitStack() as stack:
        if metrics_port is not None:
            from millscan.monitor.metrics import serve_metrics

            stack.enter_context(serve_metrics(job, monitor, metrics_host, metrics_port))
        stack.enter_context(open_alarm_outputs(job.site, monitor))
        stack.enter_context(run_status_reporter(job.output_directory, monitor))
        if job.site.is_live:
            stack.enter_context(serve_reload_requests(job, monitor, read_job))
        uses_ray = engine != "inline"
        if engine == "auto" and not (address or metrics_port or _requires_ray(job.site)):
            uses_ray = _run_inline_until_switch(job, monitor)
        elif engine == "inline":
            from millscan.engine.inline import run_inline

            run_inline(job, monitor)
        if uses_ray:
            if address:
                os.environ["MILLSCAN_JOINS_CLUSTER"] = "1"
            from millscan_actors.coordinator import run_on_ray

            run_on_ray(job, monitor, address)
    progress = monitor.progress
    assert progress and monitor.start_time
    return Summary(
        out=job.output_directory,
        tally=progress.counters,
        finished=progress.is_finished,
        open_pieces=progress.open_piece_count,
        new_frames=progress.counters.frames.total() - monitor.initial_frame_count,
        seconds=monitor.last_write_time - monitor.start_time,
        device=monitor.device,
        skipped=monitor.skipped_file_counts,
        restarts=sum(statistics.restart_count for statistics in monitor.stage_statistics.values()),
        is_live=job.site.is_live,
        engine="ray" if uses_ray else "inline",
    )


def _requires_ray(site: Site) -> bool:
    """Return whether `site` needs or configures supervised actors, or Ray is already running."""
    is_ray_initialized = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    has_pinned_cameras = any(camera.node for camera in site.get_cameras().values())
    configured_pool_sizes = site.workers.model_dump(exclude_none=True)
    return bool(
        site.is_live
        or site.replay.pace
        or is_ray_initialized
        or has_pinned_cameras
        or configured_pool_sizes
    )


def _run_inline_until_switch(job: Job, monitor: Monitor) -> bool:
    """Run `job` inline until it ends or Ray would be faster. Return whether Ray must finish it."""
    from millscan.core.runtime import get_cpu_count, get_memory_limit_bytes
    from millscan.engine.engine_switch import EngineSwitchPolicy
    from millscan.engine.inline import run_inline
    from millscan_actors.sizing import compute_resource_allocation

    try:
        switch_policy = EngineSwitchPolicy(
            monitor,
            compute_resource_allocation(
                job.site, get_cpu_count(), get_memory_limit_bytes()
            ).core_count,
        )
    except ConfigError:  # not enough memory for Ray; with one core the policy never switches
        switch_policy = EngineSwitchPolicy(monitor, 1)
    run_inline(job, monitor, switch_policy.should_switch_engine)
    assert monitor.progress
    return switch_policy.is_switch_required and not (
        monitor.progress.is_finished or monitor.stop_requested
    )


def _validate_job_cameras(job: Job) -> None:
    """Raise `ConfigError` if a camera is invalid or its input is the output directory."""
    from millscan.ingest.ingestor import validate_cameras

    if any(
        job.output_directory in (camera.source, camera.watch)
        for camera in job.site.get_cameras().values()
    ):
        raise ConfigError(
            f"--out: {job.output_directory} is the input directory. Choose another directory, "
            "or a subdirectory of it."
        )
    validate_cameras(job)


def _validate_run_directories(job: Job) -> None:
    """Validate the output and watch directories before anything is started or written."""
    from millscan.results.input_verification import verify_inputs_unchanged
    from millscan.results.run_manifest import parse_manifest_lines, read_resumable_manifest
    from millscan.results.setup_store import describe_settings_change
    from millscan.results.store import acquire_output_lock

    if stored_manifest := read_resumable_manifest(job.output_directory):
        cameras = (
            camera
            for line in parse_manifest_lines(stored_manifest).values()
            for camera in line.cameras.values()
        )
        resumes_live_run = job.site.is_live and any(camera.is_live for camera in cameras)
        changed_setting = describe_settings_change(job, stored_manifest)
        if changed_setting and not (job.append or resumes_live_run):
            raise ConfigError(
                f"{job.output_directory} already holds a run with another {changed_setting}. "
                "Choose another --out directory, or pass --append to add only the new files."
            )
        if (
            changed_setting
            and "setups" not in stored_manifest
            and stored_manifest.get("state") != "finished"
        ):
            raise ConfigError(
                f"{job.output_directory} is from an older millscan, and may have an open piece. "
                f"Resume it once with its original settings, before you use another {changed_setting}."
            )
        acquire_output_lock(job.output_directory).release()
        if not job.append:
            verify_inputs_unchanged(job)
        return
    # On a resume, a missing watch directory may be a network share that will be remounted. On a
    # first run it is more likely a configuration error.
    for (line, name), camera in job.site.get_cameras().items():
        if camera.watch and not camera.node and not camera.watch.is_dir():
            raise ConfigError(f"Camera {name} of {line}: watch {camera.watch} is not a directory.")
