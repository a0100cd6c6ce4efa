"""The Ray engine's equivalence to the inline engine, backpressure and failure handling."""

import os
import signal
import time
from pathlib import Path

import pytest

import millscan
from millscan.monitor.monitor import Monitor
from millscan_actors import actors
from millscan_actors.cluster import open_ray_session
from millscan_actors.queues import BoundedBatchQueue, InFlightBatch
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_inline,
    save_image,
    write_site_file,
)
from tests.images.test_files import write_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray():
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # to import the test actors
        with open_ray_session(None, 300 << 20):
            yield ray


def test_queue_bounds_count_and_bytes_but_accepts_any_batch_when_empty():
    queue = BoundedBatchQueue(max_batches=2, max_bytes=100)
    assert queue.has_capacity(1000)
    queue.put(InFlightBatch([], (), nbytes=60))
    assert (queue.has_capacity(40), queue.has_capacity(41)) == (True, False)
    queue.reserve_capacity(1)
    assert not queue.has_capacity(1)


@pytest.mark.parametrize("pool_size", [1, 3])
def test_ray_rows_match_inline_rows(ray, archive_directory, tmp_path, pool_size):
    site_settings = millscan.load_site(archive_directory / "site.yaml").model_dump()
    site_settings["lines"]["video"] = {
        "cameras": {"a": {"source": write_video(tmp_path / "a.mp4", "libx264", "yuv420p")}}
    }
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose" / "empty.png").touch()
    save_image(tmp_path / "loose" / "large.bmp", draw_pit(draw_surface(3000, 3000), 99, 99))
    site_settings["lines"]["loose"] = {"cameras": {"a": {"source": tmp_path / "loose"}}}
    workers = dict.fromkeys(("source", "region", "extract", "merge", "classify"), pool_size)
    site = millscan.config.site.Site.model_validate(
        site_settings | {"workers": workers, "queue_mb": 2}
    )
    summary = millscan.run(site, tmp_path / "ray", draw=pool_size == 1, engine="ray")
    run_inline(site, tmp_path / "inline")
    assert read_all_tables(tmp_path / "ray") == read_all_tables(tmp_path / "inline")
    assert summary.tally.defects.total() > 20
    assert (summary.device, summary.restarts) == ("CPU (ONNX Runtime)", 0)
    assert len(list(tmp_path.glob("ray/drawn/*/*/*.jpg"))) == (61 if pool_size == 1 else 0)


class BlockingClassifier(actors.ClassifierActor):
    """A classifier that is the bottleneck on any machine.

    It blocks until a file `go` exists beside the output directory.
    """

    def start(self, job, *args, **options):
        self._release_file = job.output_directory.with_name("go")
        return super().start(job, *args, **options)

    def process_frames(self, batch_count, *batches):
        deadline = time.monotonic() + 60
        while not self._release_file.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return super().process_frames(batch_count, *batches)


def test_slow_classifier_applies_backpressure_to_source(ray, tmp_path, monkeypatch):
    """One gigabyte of pixels passes through a 300 MB object store."""
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    monkeypatch.setattr(actors, "ClassifierActor", BlockingClassifier)
    frame_path = save_image(tmp_path / "frame.bmp", draw_pit(draw_surface(1024, 4096), 99, 99))
    (tmp_path / "in").mkdir()
    for index in range(1000):
        (tmp_path / "in" / f"{index}.bmp").hardlink_to(frame_path)
    monitor, store_samples, ray_state = (
        Monitor(),
        [],
        get_state_from_address(ray.get_runtime_context().gcs_address),
    )
    monitor.progress_listeners.append(
        lambda _: store_samples.append(get_memory_info_reply(ray_state).store_stats)
    )
    monitor.progress_listeners.append(
        lambda _: monitor.stage_statistics["merge"].blocked_s > 2 and (tmp_path / "go").touch()
    )
    site = millscan.load_site(tmp_path / "in", queue_mb=16, workers={"source": 2})
    summary = millscan.run(site, tmp_path / "out", recipe="ingot", engine="ray", monitor=monitor)
    assert summary.tally.frames == {"inspected": 1000}
    assert max(sample.object_store_bytes_used for sample in store_samples) < 100 << 20
    assert store_samples[-1].spilled_bytes_total == 0
    assert monitor.stage_statistics["merge"].blocked_s > 2
    assert monitor.stage_statistics["source"].blocked_s > 0


class FaultyExtractor(actors.ExtractActor):
    """An extractor that always crashes on the frame `poison`, and hangs once on `hang`."""

    def process_frames(self, batch_count, *batches):
        for path in (Path(frame.page.path) for frame in batches[0] if frame.status == "inspected"):
            if path.stem == "poison":
                os.kill(os.getpid(), signal.SIGSEGV)
            if path.stem == "hang" and not (marker_file := path.with_suffix(".hung")).exists():
                marker_file.touch()
                time.sleep(600)
        return super().process_frames(batch_count, *batches)


def test_hung_actor_is_replaced_and_poison_frame_is_marked_failed(ray, tmp_path, monkeypatch):
    monkeypatch.setattr(actors, "ExtractActor", FaultyExtractor)
    for name in ("a", "hang", "i", "poison", "x", "y"):
        save_image(tmp_path / "in" / f"{name}.png", draw_surface())
    site = write_site_file(
        tmp_path, {"top": {"source": "in"}}, {"by": "frame"}, hung_after_s=5, workers={"extract": 2}
    )
    summary = millscan.run(site, tmp_path / "out", engine="ray")
    assert summary.tally.frames == {"inspected": 5, "failed": 1}
    assert (
        "poison.png: failed: it kept stopping the extract actor" in summary.tally.loss_messages[0]
    )
    assert [
        row["piece"] for row in read_rows(tmp_path / "out", "pieces") if row["verdict"] != "pass"
    ] == ["poison"]


def test_missing_required_gpu_raises_config_error(ray, archive_directory, tmp_path):
    if ray.cluster_resources().get("GPU"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(millscan.ConfigError, match="GPU"):
        millscan.run(
            millscan.load_site(archive_directory / "site.yaml", device="gpu"), tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()
