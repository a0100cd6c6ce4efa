"""The Prometheus exporter: one process, labeled by line, camera and stage, and never by piece."""

import json
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from millscan.config.job import Job
from millscan.config.setup import HashedRecipe
from millscan.core.errors import ConfigError
from millscan.core.status import FrameStatus
from millscan.monitor.monitor import Monitor, StageStatistics
from millscan.pieces.grading import VERDICTS
from millscan.results.counters import CameraCounters, LineCounters
from millscan.results.progress import WriterProgress

_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
_MIN_FROZEN_REPEAT_COUNT = 2  # repeats of one image at which a camera is reported as frozen
_CAMERA_LABELS = ["line", "camera"]
# Name and help text, in the order of the values in `_collect_camera_metrics`.
_IMAGE_HEALTH_GAUGES = {
    "camera_brightness_ratio": "Mean gray level of the metal, as a fraction of full scale.",
    "camera_saturation_ratio": "Fraction of metal pixels that are saturated.",
    "camera_sharpness_ratio": "Mean absolute difference of adjacent pixels, divided by the brightness.",
    "camera_frozen": "1 while the camera repeats an identical image.",
}
_Samples = Iterable[tuple[Iterable[object], float]]  # (label values, sample value)


class MetricsCollector:
    """A Prometheus collector for one run.

    All metrics except the histograms are read from the monitor at scrape time, so they cost nothing
    between scrapes.

    Args:
        job: Defines the lines and cameras to export.
        monitor: The source of the values. Listeners that feed the histograms are added to it.

    Attributes:
        registry: The registry that contains this collector and the histograms.
    """

    def __init__(self, job: Job, monitor: Monitor) -> None:
        self._job, self._monitor = job, monitor
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        frame_latency = Histogram(
            "millscan_frame_latency_seconds", "Time from a frame's arrival until it is classified.",
            _CAMERA_LABELS, buckets=_LATENCY_BUCKETS_S, registry=registry,
        )  # fmt: skip
        self._frame_latency_histograms = {
            key: frame_latency.labels(*key) for key in job.site.get_cameras()
        }
        self._stage_latency_histogram = Histogram(
            "millscan_stage_latency_seconds", "Processing time of one batch in a stage.",
            ["stage"], buckets=_LATENCY_BUCKETS_S, registry=registry,
        )  # fmt: skip
        self._batch_size_histogram = Histogram(
            "millscan_batch_frames", "Frames in one batch.",
            ["stage"], buckets=(1, 2, 4, 8, 16, 32, 64, 128, 256), registry=registry,
        )  # fmt: skip
        registry.register(self)
        monitor.batch_listeners.append(self._observe_batch)
        monitor.progress_listeners.append(self._observe_frame_latencies)

    def _observe_batch(self, stage: str, frame_count: int, duration_s: float) -> None:
        """Add one batch to the stage's latency and batch size histograms."""
        self._stage_latency_histogram.labels(stage).observe(duration_s)
        self._batch_size_histogram.labels(stage).observe(frame_count)

    def _observe_frame_latencies(self, progress: WriterProgress) -> None:
        """Add each latency in `progress`, in seconds, to its camera's histogram."""
        for key, latency_s in progress.latencies_s:
            self._frame_latency_histograms[key].observe(latency_s)

    def collect(self) -> Iterator[Metric]:
        """Yield the current counters and gauges. The registry calls this on each scrape."""
        yield from self._collect_quality_metrics()
        yield from self._collect_pipeline_metrics()
        yield from self._collect_camera_metrics()

    def _collect_quality_metrics(self) -> Iterator[Metric]:
        """Yield the alarm, frame, defect and piece totals.

        Every series is initialized to zero, or `rate` would miss its first event. Only committed
        rows are counted: a crash loses the rest, and Prometheus treats any decrease as a reset.
        """
        progress, site = self._monitor.progress, self._job.site
        if progress is None:  # zeros followed by a resumed run's totals would appear as a spike
            return
        counters = progress.committed_counters
        yield _build_counter(
            "alarms_dropped",
            "Messages dropped before delivery.",
            [],
            [((), counters.dropped_alarm_count)],
        )
        yield _build_gauge(
            "alarms_waiting",
            "Messages that the plant has not yet acknowledged.",
            [],
            [((), progress.pending_alarm_count)],
        )
        lines = {
            name: counters.lines.get(name, LineCounters()) for name in site.get_selected_lines()
        }
        cameras = {
            key: lines[key[0]].cameras.get(key[1], CameraCounters()) for key in site.get_cameras()
        }

        def build_camera_counter(
            name: str,
            help_text: str,
            label_name: str,
            label_values: Iterable[str],
            get_counts: Callable[[CameraCounters], Counter[str]],
        ) -> Metric:
            """Build a counter with a series for each camera and each distinct label value."""
            samples = [
                ((*key, label_value), get_counts(camera)[label_value])
                for label_value in dict.fromkeys(label_values)
                for key, camera in cameras.items()
            ]
            return _build_counter(name, help_text, [*_CAMERA_LABELS, label_name], samples)

        yield build_camera_counter(
            "frames",
            "Frames by status.",
            "status",
            FrameStatus,
            lambda camera: camera.frames_by_status,
        )
        labels = [
            label
            for recipe in self._list_active_recipes()
            for label in recipe.labels
            if label not in recipe.harmless
        ]
        harmless = [label for recipe in self._list_active_recipes() for label in recipe.harmless]
        yield build_camera_counter(
            "defects",
            "Defects by class.",
            "class",
            [*labels, *counters.defects],
            lambda camera: camera.defects_by_label,
        )
        yield build_camera_counter(
            "dismissed",
            "Detections classified as harmless.",
            "class",
            [*harmless, *counters.dismissed],
            lambda camera: camera.dismissed_by_label,
        )
        yield _build_counter(
            "defects_by_lane",
            "Defects in each tenth of the camera's field of view.",
            [*_CAMERA_LABELS, "lane"],
            (
                ((*key, lane_index), defect_count)
                for key, camera in cameras.items()
                for lane_index, defect_count in enumerate(camera.defects_by_lane)
            ),
        )
        yield _build_counter(
            "inspected_square_meters",
            "Inspected area of metal, on lines with a scale.",
            _CAMERA_LABELS,
            (
                (key, camera.inspected_area_m2)
                for key, camera in cameras.items()
                if site.lines[key[0]].has_scale
            ),
        )
        yield _build_counter(
            "pieces",
            "Pieces by verdict.",
            ["line", "verdict"],
            (
                ((name, verdict), line.pieces_by_verdict[verdict])
                for name, line in lines.items()
                for verdict in VERDICTS
            ),
        )
        yield _build_counter(
            "covered_pieces",
            "Sum of the inspected fractions of all pieces.",
            ["line"],
            (((name,), line.coverage_sum) for name, line in lines.items()),
        )

    def _list_active_recipes(self) -> list[HashedRecipe]:
        """Return the recipes of the active setups, after any reload. Duplicates are kept."""
        return [
            recipe
            for setup in (self._monitor.job or self._job).get_active_setups()
            for recipe in setup.list_recipes()
        ]

    def _collect_pipeline_metrics(self) -> Iterator[Metric]:
        """Yield the stage, queue, alarm output, progress, disk, recipe and reload metrics."""
        monitor = self._monitor
        stages = list(monitor.stage_statistics.items())
        definitions: list[
            tuple[Callable[..., Metric], str, str, Callable[[StageStatistics], float]]
        ] = [
            (
                _build_counter,
                "stage_busy_seconds",
                "Processing time, summed over workers.",
                lambda statistics: statistics.busy_s,
            ),
            (
                _build_counter,
                "stage_blocked_seconds",
                "Time blocked by backpressure.",
                lambda statistics: statistics.blocked_s,
            ),
            (
                _build_counter,
                "stage_restarts",
                "Actors replaced.",
                lambda statistics: statistics.restart_count,
            ),
            (
                _build_gauge,
                "stage_workers",
                "Actors in the stage's pools.",
                lambda statistics: statistics.worker_count,
            ),
            (
                _build_gauge,
                "queue_frames",
                "Frames queued for the stage.",
                lambda statistics: statistics.queued_frame_count,
            ),
            (
                _build_gauge,
                "queue_bytes",
                "Bytes of image data queued for the stage.",
                lambda statistics: statistics.queued_bytes,
            ),
        ]
        for build_metric, name, help_text, get_value in definitions:
            yield build_metric(
                name,
                help_text,
                ["stage"],
                [((stage,), get_value(statistics)) for stage, statistics in stages],
            )
        output_samples = [((name,), is_up) for name, is_up in monitor.is_up_by_output.items()]
        yield _build_gauge(
            "alarm_output_up", "0 while alarms cannot be delivered.", ["output"], output_samples
        )
        completed_fraction = monitor.completed_fraction
        yield _build_gauge(
            "replay_progress_ratio",
            "Fraction of the archive files that have been processed.",
            [],
            [] if completed_fraction is None else [((), completed_fraction)],
        )
        output_directory = self._job.output_directory
        disk_usage = shutil.disk_usage(
            next(path for path in (output_directory, *output_directory.parents) if path.exists())
        )
        yield _build_gauge(
            "disk_free_bytes",
            "Free space on the output directory's file system.",
            [],
            [((), disk_usage.free)],
        )
        yield _build_gauge(
            "disk_size_bytes",
            "Size of the output directory's file system.",
            [],
            [((), disk_usage.total)],
        )
        device = (monitor.device or "none").split(". ")[0]
        yield _build_gauge(
            "run_info",
            "Each active recipe, and the inference device.",
            ["recipe", "recipe_hash", "device"],
            dict.fromkeys(
                ((hashed_recipe.recipe.name, hashed_recipe.hash, device), 1)
                for hashed_recipe in self._list_active_recipes()
            ),
        )
        reload_samples = [((), bool(monitor.reload_error_message))]
        yield _build_gauge(
            "reload_failed", "1 if the last reload of the settings failed.", [], reload_samples
        )

    def _collect_camera_metrics(self) -> Iterator[Metric]:
        """Yield each camera's state and frame age and, unless it is dead, its image health."""
        statuses = self._monitor.camera_statuses
        up_samples = [(key, status.state != "dead") for key, status in statuses.items()]
        yield _build_gauge("camera_up", "0 for a dead camera.", _CAMERA_LABELS, up_samples)
        stopped_samples = [(key, status.state == "stopped") for key, status in statuses.items()]
        yield _build_gauge(
            "line_stopped",
            "1 while the camera is healthy and its line is stopped.",
            _CAMERA_LABELS,
            stopped_samples,
        )
        age_samples = [
            (key, status.frame_age_s)
            for key, status in statuses.items()
            if status.frame_age_s is not None
        ]
        yield _build_gauge(
            "camera_frame_age_seconds",
            "Time since a live camera's last frame.",
            _CAMERA_LABELS,
            age_samples,
        )
        # A dead camera has no current image, so its image health is omitted.
        latest_health = self._monitor.progress.camera_health if self._monitor.progress else {}
        up_camera_health = {
            key: health for key, health in latest_health.items() if (key, True) in up_samples
        }
        gauge_values = {
            key: (
                health.brightness / 255,
                health.saturation,
                health.sharpness,
                repeat_count >= _MIN_FROZEN_REPEAT_COUNT,
            )
            for key, (health, repeat_count) in up_camera_health.items()
        }
        for gauge_index, (name, help_text) in enumerate(_IMAGE_HEALTH_GAUGES.items()):
            yield _build_gauge(
                name,
                help_text,
                _CAMERA_LABELS,
                [(key, values[gauge_index]) for key, values in gauge_values.items()],
            )


def _build_counter(name: str, help_text: str, label_names: list[str], samples: _Samples) -> Metric:
    """Return the counter family `millscan_{name}`, from (label values, value) `samples`."""
    return _add_samples(
        CounterMetricFamily(f"millscan_{name}", help_text, labels=label_names), samples
    )


def _build_gauge(name: str, help_text: str, label_names: list[str], samples: _Samples) -> Metric:
    """Return the gauge family `millscan_{name}`, from (label values, value) `samples`."""
    return _add_samples(
        GaugeMetricFamily(f"millscan_{name}", help_text, labels=label_names), samples
    )


def _add_samples(family: CounterMetricFamily | GaugeMetricFamily, samples: _Samples) -> Metric:
    """Add each (label values, value) sample to `family` in place, and return it."""
    for label_values, value in samples:
        family.add_metric([str(label_value) for label_value in label_values], float(value))
    return family


class _ThreadingServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _SilentRequestHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Discard the HTTP access log message."""


@contextmanager
def serve_metrics(job: Job, monitor: Monitor, host: str, port: int) -> Iterator[None]:
    """Serve `/metrics` and `/health` from a background thread during the `with` block.

    `/health` returns `Monitor.get_health` as JSON, with HTTP status 200 if it is `ok`, or else 503.

    Args:
        job: Defines the lines and cameras to export.
        monitor: The source of the values.
        host: The address to bind to.
        port: The TCP port to bind to.

    Raises:
        ConfigError: The address cannot be bound.
    """
    metrics_app = make_wsgi_app(MetricsCollector(job, monitor).registry)

    def handle_request(
        environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        """Serve `/health` as JSON (200 if ok, otherwise 503), and the metrics on any other path."""
        if environ["PATH_INFO"] != "/health":
            return metrics_app(environ, start_response)
        health = monitor.get_health()
        http_status = "200 OK" if health["status"] == "ok" else "503 Service Unavailable"
        start_response(http_status, [("Content-Type", "application/json")])
        return [json.dumps(health).encode()]

    try:
        server = make_server(host, port, handle_request, _ThreadingServer, _SilentRequestHandler)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot serve metrics on {host}:{port}: {error}.") from error
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
