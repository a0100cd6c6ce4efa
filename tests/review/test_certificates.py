"""Tests that a certificate claims no more than the evidence of the whole piece."""

import os
import re
import time

import numpy as np
import pytest

import millscan
from millscan.reports.certificate import write_certificate
from millscan.results.labels import LabelStore
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    write_site_file,
    write_yaml,
)
from tests.review.test_desk import extract_text, get_piece_key, post_decision
from tests.review.test_server import create_client

CAMERAS = {"top": {"source": "in", "mm_per_px": 1}}


def inspect_plate(tmp_path, pit_ys, grading, damaged_index=None, **settings):
    """Inspect the piece `a`, whose metal spans y = 64 to 1984, and return the output directory."""
    image = draw_surface(2048, side_px=40, end_px=64)
    for y in pit_ys:
        draw_pit(image, 200, y)
    paths = save_as_frames(image, tmp_path / "in" / "a", 128)
    if damaged_index is not None:
        paths[damaged_index].write_bytes(b"")
    write_yaml(tmp_path / "r.yaml", {"grading": grading})
    run_inline(write_site_file(tmp_path, CAMERAS, recipe="r.yaml", **settings), tmp_path / "out")
    return tmp_path / "out"


def read_certificate(output_directory, min_length_m=0.01):
    write_certificate(output_directory, path := output_directory / "c.html", "a", min_length_m)
    return extract_text(path.read_text())


def select_certified(output_directory, ys):
    """Return those of `ys`, in image rows, that lie within a good length."""
    lengths = re.findall(
        r"(\d\.\d+) (\d\.\d+) \d\.\d+ \d+ pass", read_certificate(output_directory)
    )
    ranges = 1000 * np.array(lengths, float) + 64
    return [y for y in ys if any(start < y < end for start, end in ranges)]


def test_series_is_cut_out_on_both_sides_of_gap_with_its_missed_marks(tmp_path):
    mark_ys = list(range(180, 1950, 180))
    grading = {"unknown": "pass", "rules": [{"name": "a", "verdict": "reject", "repeating": True}]}
    output_directory = inspect_plate(tmp_path, set(mark_ys) - {1620}, grading, damaged_index=7)
    assert select_certified(output_directory, [*mark_ys, 270, 960]) == [270]


def test_every_window_and_cropped_end_is_cut_out(tmp_path):
    pit_ys = [300, 420, 540, 900, 1400, 1520]
    rule = {"name": "a", "verdict": "rework", "min_count": 2, "per_length_mm": 260}
    grading = {"unknown": "pass", "rules": [rule], "crop_head_mm": 100, "crop_tail_mm": 100}
    output_directory = inspect_plate(tmp_path, pit_ys, grading)
    assert select_certified(output_directory, [100, 200, *pit_ys, 1950]) == [200, 900]


def test_piece_with_doubt_has_no_good_lengths(tmp_path):
    output_directory = inspect_plate(tmp_path, [], {}, products={"can": {}})
    assert "no good lengths, because the entire piece is in" in read_certificate(output_directory)


@pytest.mark.parametrize("change", ["label", "clear", "undo", "regrade"])
def test_release_lapses_when_evidence_changes(tmp_path, change):
    output_directory = inspect_plate(tmp_path, [400], {})
    client, labels = create_client(output_directory), LabelStore(output_directory)
    defect_id = read_rows(output_directory, "defects")[0]["defect_id"]
    action_id = labels.assign_labels("Ann", {defect_id: "background"}).action_id
    post_decision(client, get_piece_key(output_directory, "a"), "release")
    assert "released" in read_certificate(output_directory)
    assert "waiting" not in read_certificate(output_directory)
    if change == "undo":
        labels.undo_action("Ann", action_id)
    elif change == "regrade":
        rules = write_yaml(tmp_path / "strict.yaml", {"grading": {"unknown": "reject"}})
        millscan.regrade(output_directory, output_directory := tmp_path / "strict", rules)
    else:
        labels.assign_labels("Ann", {defect_id: "crack" if change == "label" else ""})
    text = read_certificate(output_directory)
    assert "awaiting a decision" in text and "released" not in text
    client = create_client(output_directory)
    assert re.search("a mill .* waiting", extract_text(client.get("/decide").text))
    post_decision(client, get_piece_key(output_directory, "a"), "release")
    assert "waiting" not in read_certificate(output_directory)


@pytest.mark.parametrize("tier", ["rows_days", "pictures_days"])
def test_piece_continued_after_retention_is_not_certified_beyond_its_rows(tmp_path, tier):
    image = draw_pit(draw_surface(1024, side_px=40), 200, 200)
    paths = save_as_frames(image, tmp_path / "in" / "a", 128)
    later_frames = {path: path.read_bytes() for path in paths[4:]}
    for path in paths:
        os.utime(path, (time.time() - 10 * 86_400,) * 2)
    for path in later_frames:
        path.unlink()
    write_yaml(tmp_path / "r.yaml", {"grading": {"unknown": "reject"}})
    site, output_directory = write_site_file(tmp_path, CAMERAS, recipe="r.yaml"), tmp_path / "out"
    run_inline(site, output_directory, append=True)
    for path, content in later_frames.items():
        path.write_bytes(content)
    run_inline(millscan.load_site(site, retention={tier: 5}), output_directory, append=True)
    text = read_certificate(output_directory)
    lenient = write_yaml(tmp_path / "lenient.yaml", {"grading": {"unknown": "pass"}})
    verdict_counts = millscan.regrade(output_directory, tmp_path / "again", lenient)
    if tier == "rows_days":
        assert "no good lengths, because retention" in text
        assert verdict_counts == {"reject": 2}
    else:
        assert select_certified(output_directory, [164, 264, 900]) == [164, 900]
        assert "reject" not in verdict_counts
    assert extract_text(create_client(output_directory).get("/").text).count("a mill") == 1
