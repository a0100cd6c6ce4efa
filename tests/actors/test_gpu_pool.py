"""Batch merging in a pool that runs on a GPU."""

from functools import partial

import pytest
import ray

import millscan
from millscan_actors.coordinator import RayCoordinator
from tests.helpers import draw_pit, draw_surface, read_all_tables, save_as_frames, write_site_file

pytestmark = pytest.mark.slow


def test_gpu_pool_merges_queued_batches_from_all_cameras(tmp_path, monkeypatch):
    """Ray is configured with one GPU. If Keras finds none, inference falls back to the CPU."""
    for seed, camera_name in enumerate(("top", "bottom")):
        coil = draw_surface(256 * 40, 512, seed=seed)
        for y in range(100, len(coil), 700):
            draw_pit(coil, 100 + y % 300, y, 12)
        save_as_frames(coil, tmp_path / camera_name, 256)
    cameras = {
        camera_name: {"source": camera_name, "face": camera_name}
        for camera_name in ("top", "bottom")
    }
    site = write_site_file(tmp_path, cameras, {"by": "folder"}, recipe="strip")
    monkeypatch.setattr(ray, "init", partial(ray.init, num_gpus=1))
    original_submit, batch_counts = RayCoordinator._submit_batches, []

    def count_and_submit_batches(self, pool, worker, batches):
        batch_counts.extend([len(batches)] * pool.is_on_gpu)
        original_submit(self, pool, worker, batches)

    monkeypatch.setattr(RayCoordinator, "_submit_batches", count_and_submit_batches)
    monkeypatch.setattr("millscan_actors.batching._MAX_BATCH_FRAMES", 2)
    summary = millscan.run(site, tmp_path / "ray", engine="ray", draw=True)
    millscan.run(site, tmp_path / "inline", engine="inline")
    assert max(batch_counts) > 1 and summary.tally.defects.total() and not summary.restarts
    assert read_all_tables(tmp_path / "ray") == read_all_tables(tmp_path / "inline")
