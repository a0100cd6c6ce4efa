"""Settings changes during a live run or between runs, and appending to growing archives."""

import json
import shutil

import numpy as np
import pytest

import millscan
from millscan.core import resources
from millscan.results.reload_requests import request_reload
from tests.cameras import PLACEHOLDER_CAMERA_SETTINGS
from tests.helpers import (
    count_written_frames,
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_in_thread,
    run_inline,
    save_as_frames,
    save_image,
    wait_until,
    write_site_file,
    write_yaml,
)  # fmt: skip
from tests.images.test_files import write_video

NO_DELAY_SETTINGS = {"live": {"settle_s": 0}, "commit_every_s": 0}


def write_recipe_with_rule(path, verdict, **settings):
    grading = {"unknown": "pass", "rules": [{"name": "mark", "verdict": verdict}]}
    return write_yaml(path, {"grading": grading, **settings})


def draw_pitted_plate(seed=0):
    return draw_pit(
        draw_pit(draw_surface(1024, 512, side_px=40, end_px=60, seed=seed), 200, 130), 300, 900
    )


def read_and_verify_piece_results(output_directory):
    """Assert one recipe per piece and no duplicate frame. Return each (verdict, defect count)."""
    recipe_hashes = {
        row["pass_id"]: row["recipe_hash"] for row in read_rows(output_directory, "pieces")
    }
    for row in (
        row
        for table_name in ("frames", "defects")
        for row in read_rows(output_directory, table_name)
    ):
        assert recipe_hashes.get(row["pass_id"], row["recipe_hash"]) == row["recipe_hash"]
    frame_keys = [(row["camera"], row["frame"]) for row in read_rows(output_directory, "frames")]
    assert len(set(frame_keys)) == len(frame_keys)
    return [(row["verdict"], row["defects"]) for row in read_rows(output_directory, "pieces")]


def test_frame_with_two_pieces_is_inspected_under_each_piece_product(tmp_path, fake_cameras):
    """One frame shows the first piece's tail and the second piece's head, each with a pit."""
    belt = np.vstack(
        [draw_surface(640, 512, side_px=40, end_px=70, seed=seed) for seed in range(3)]
    )
    for y in (540, 740, 1400):
        draw_pit(belt, 250, y)
    frames = np.split(np.vstack([belt, draw_surface(384, 512, side_px=256)]), 6)
    write_recipe_with_rule(tmp_path / "a.yaml", "rework")
    write_recipe_with_rule(tmp_path / "b.yaml", "reject", shrink=1)
    products = {"a": {"recipe": "a.yaml"}, "b": {"recipe": "b.yaml"}}
    site = write_site_file(
        tmp_path,
        {"top": PLACEHOLDER_CAMERA_SETTINGS},
        {"by": "belt"},
        products=products,
        **NO_DELAY_SETTINGS,
    )
    with run_in_thread(site, output_directory := tmp_path / "out") as monitor:
        monitor.announce_piece("mill", "first", {"product": "A"})
        fake_cameras.send("top", frames[0])
        wait_until(lambda: count_written_frames(monitor))
        monitor.announce_piece("mill", "second", {"product": "b", "order": "7"})
        fake_cameras.send("top", *frames[1:])
        wait_until(lambda: count_written_frames(monitor) == 6)
    assert read_and_verify_piece_results(output_directory) == [
        ("rework", 1),
        ("reject", 1),
        ("hold", 1),
    ]
    first_piece, second_piece, third_piece = read_rows(output_directory, "pieces")
    assert (first_piece["piece"], second_piece["piece"], third_piece["rule"]) == (
        "first",
        "second",
        "unknown product: no product",
    )
    assert json.loads(second_piece["attributes"]) == {"order": "7", "product": "b"}
    assert [row["frame"] for row in read_rows(output_directory, "defects")] == [1, 1, 3]
    assert len({row["defect_id"] for row in read_rows(output_directory, "defects")}) == 3


def test_reload_applies_from_next_piece_and_invalid_edit_is_rejected(tmp_path):
    (tmp_path / "in").mkdir()
    recipe, output_directory = (
        write_recipe_with_rule(tmp_path / "r.yaml", "rework"),
        tmp_path / "out",
    )
    site = write_site_file(tmp_path, {"top": {"watch": "in"}}, recipe="r.yaml", **NO_DELAY_SETTINGS)
    with run_in_thread(site, output_directory) as monitor:
        save_as_frames(draw_pitted_plate()[:512], tmp_path / "in" / "a")
        wait_until(lambda: count_written_frames(monitor) == 2)
        write_recipe_with_rule(recipe, "reject", shrink=4)
        assert request_reload(output_directory) is None
        for apply_edit, expected_message in (
            (lambda: write_recipe_with_rule(recipe, "scrap"), "r.yaml: grading.rules.0.verdict"),
            (
                lambda: (
                    write_recipe_with_rule(recipe, "pass")
                    and write_site_file(tmp_path, {"top": {"watch": "."}}, **NO_DELAY_SETTINGS)
                ),
                "needs a restart",
            ),
        ):
            apply_edit()
            assert expected_message in request_reload(output_directory)
        for frame_number, frame in enumerate(np.split(draw_pitted_plate(), 4)[2:], 3):
            save_image(tmp_path / "in" / "a" / f"{frame_number}.bmp", frame)
        wait_until(lambda: count_written_frames(monitor) == 4)
        for seed, name in enumerate("bc", 1):
            save_as_frames(draw_pitted_plate(seed), tmp_path / "in" / name)
        wait_until(lambda: count_written_frames(monitor) == 12)
    assert read_and_verify_piece_results(output_directory) == [("rework", 2), ("reject", 2)]
    with pytest.raises(millscan.MillscanError, match="No run is writing"):
        request_reload(output_directory)


def run_until_frame_count(site, output_directory, frame_count):
    with run_in_thread(site, output_directory) as monitor:
        wait_until(lambda: count_written_frames(monitor) == frame_count)


def test_piece_open_at_restart_keeps_its_recipe_after_model_is_deleted(tmp_path):
    shutil.copytree(resources.MODELS_DIRECTORY / "ingot", tmp_path / "model")
    recipe, output_directory = (
        write_recipe_with_rule(tmp_path / "r.yaml", "rework", model="model"),
        tmp_path / "out",
    )
    site = write_site_file(tmp_path, {"top": {"watch": "in"}}, recipe="r.yaml", **NO_DELAY_SETTINGS)
    save_as_frames(draw_pitted_plate()[:512], tmp_path / "in" / "a")
    run_until_frame_count(site, output_directory, 2)
    original_manifest = json.loads((output_directory / "millscan-run.json").read_text())
    shutil.rmtree(tmp_path / "model")
    write_recipe_with_rule(recipe, "reject")
    for frame_number, frame in enumerate(np.split(draw_pitted_plate(), 4)[2:], 3):
        save_image(tmp_path / "in" / "a" / f"{frame_number}.bmp", frame)
    for seed, name in enumerate("bc", 1):
        save_as_frames(draw_pitted_plate(seed), tmp_path / "in" / name)
    run_until_frame_count(site, output_directory, 12)
    assert read_and_verify_piece_results(output_directory)[1] == ("reject", 2)
    assert (
        read_rows(output_directory, "pieces")[0]["recipe_hash"] == original_manifest["recipe_hash"]
    )
    assert {row["run"] for row in read_rows(output_directory, "frames")} == {
        original_manifest["run"]
    }


def test_camera_change_continues_results_and_interrupted_piece_is_incomplete(tmp_path):
    strip_images, output_directory = (
        (draw_surface(1024, 512, side_px=40, seed=seed) for seed in range(9)),
        tmp_path / "out",
    )
    cameras = {"top": {"watch": "top"}}
    frames = np.split(next(strip_images), 4)
    for frame_number in (1, 2):
        save_image(tmp_path / "top" / "a" / f"{frame_number}.bmp", frames[frame_number - 1])
    run_until_frame_count(
        write_site_file(tmp_path, cameras, **NO_DELAY_SETTINGS), output_directory, 2
    )
    cameras["low"] = {"watch": "low", "face": "bottom"}
    for camera in cameras:
        for frame_number, frame in enumerate(np.split(next(strip_images), 4)[2:], 3):
            save_image(tmp_path / camera / "a" / f"{frame_number}.bmp", frame)
        for name in "bc":
            save_as_frames(next(strip_images), tmp_path / camera / name)
    run_until_frame_count(
        write_site_file(tmp_path, cameras, **NO_DELAY_SETTINGS), output_directory, 22
    )
    run_until_frame_count(
        write_site_file(tmp_path, {"low": cameras["low"]}, **NO_DELAY_SETTINGS),
        output_directory,
        22,
    )
    results = [(row["piece"], row["verdict"]) for row in read_rows(output_directory, "pieces")]
    assert results == [("a", "incomplete"), ("a", "incomplete"), ("b", "pass"), ("c", "incomplete")]
    read_and_verify_piece_results(output_directory)


def test_repeated_appends_match_single_run(tmp_path):
    source_directory, output_directory = tmp_path / "in", tmp_path / "out"
    for seed, name in enumerate(("p1", "p2", "p3")):
        save_as_frames(draw_pitted_plate(seed), source_directory / name)
        assert (
            run_inline(source_directory, output_directory, continuous=True, append=True).new_frames
            == 4
        )
    assert (
        run_inline(
            source_directory / ".." / "in", output_directory, continuous=True, append=True
        ).new_frames
        == 0
    )
    run_inline(source_directory, tmp_path / "whole", continuous=True)
    assert read_all_tables(output_directory) == read_all_tables(tmp_path / "whole")


def test_append_handles_new_recipe_earlier_names_extended_piece_and_deleted_files(tmp_path):
    source_directory, output_directory = tmp_path / "in", tmp_path / "out"
    save_as_frames(draw_pitted_plate(), source_directory / "m")
    save_as_frames(draw_pitted_plate(1)[:512], source_directory / "n")
    run_inline(source_directory, output_directory, continuous=True)
    strict_recipe = write_recipe_with_rule(tmp_path / "r.yaml", "reject")
    with pytest.raises(millscan.ConfigError, match="--append"):
        run_inline(source_directory, output_directory, continuous=True, recipe=strict_recipe)
    save_as_frames(draw_pitted_plate(2), source_directory / "a")
    for frame_number, frame in enumerate(np.split(draw_pitted_plate(1), 4)[2:], 3):
        save_image(source_directory / "n" / f"{frame_number}.bmp", frame)
    shutil.rmtree(source_directory / "m")
    assert (
        run_inline(
            source_directory, output_directory, continuous=True, recipe=strict_recipe, append=True
        ).new_frames
        == 6
    )
    results = [
        (row["piece"], row["verdict"], row["frames"], bool(row["continues"]))
        for row in read_rows(output_directory, "pieces")
    ]
    assert results == [
        ("m", "hold", 4, False),
        ("n", "incomplete", 2, False),
        ("n", "hold", 4, True),
        ("a", "reject", 4, False),
    ]

    save_image(source_directory / "n" / "5.bmp", draw_surface(256, 512, side_px=40))
    run_inline(
        source_directory, output_directory, continuous=True, recipe=strict_recipe, append=True
    )
    assert read_rows(output_directory, "pieces")[-1]["verdict"] == "incomplete"
    sources = [row["source"] for row in read_rows(output_directory, "frames")]
    assert len(sources) == len(set(sources)) == 13


def test_append_resumes_within_video(tmp_path):
    from tests.results.test_store import create_stopping_monitor

    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in" / "b.mp4", "libx264", "yuv420p")
    assert not run_inline(
        tmp_path / "in", tmp_path / "out", monitor=create_stopping_monitor(1)
    ).finished
    save_image(tmp_path / "in" / "a.png", draw_surface())
    assert run_inline(tmp_path / "in", tmp_path / "out", append=True).finished
    pieces = [row["piece"] for row in read_rows(tmp_path / "out", "pieces")]
    assert pieces == [*(f"b#{page}" for page in range(12)), "a"]


def read_verdicts(output_directory):
    return [
        (row["piece"], row["verdict"], bool(row["continues"]))
        for row in read_rows(output_directory, "pieces")
    ]


@pytest.mark.parametrize(
    ("boundary", "resume_number", "expected"),
    [("folder", 1005, "reject"), ("belt", 1005, "reject"), ("belt", 1007, "incomplete")],
)
def test_append_continues_coil_after_its_earlier_files_are_deleted(
    tmp_path, boundary, resume_number, expected
):
    coil = draw_surface(2048, 512, side_px=40)
    frames = np.split(draw_pit(coil, 200, 300) if expected == "reject" else coil, 8)
    write_recipe_with_rule(tmp_path / "r.yaml", "reject")
    for start_number, batch in ((1001, frames[:4]), (resume_number, frames[4:])):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        for frame_number, frame in enumerate(batch, start_number):
            save_image(tmp_path / "in" / "c1" / f"{frame_number}.bmp", frame)
        site = write_site_file(
            tmp_path, {"top": {"source": "in"}}, {"by": boundary}, recipe="r.yaml"
        )
        run_inline(site, tmp_path / "out", append=True)
    assert read_verdicts(tmp_path / "out")[-1][1:] == (expected, True)


def test_append_reads_previously_truncated_file_and_late_camera_files(
    tmp_path,
):
    output_directory, cameras = (
        tmp_path / "out",
        {"top": {"source": "top"}, "low": {"source": "low", "face": "bottom"}},
    )
    for seed, name in enumerate("abc"):
        save_as_frames(
            draw_surface(512, 512, side_px=40, end_px=60, seed=seed), tmp_path / "top" / name
        )
    full_content = (truncated_file := tmp_path / "top" / "a" / "2.bmp").read_bytes()
    truncated_file.write_bytes(full_content[:5000])
    save_as_frames(draw_surface(512, 512, side_px=40, end_px=60, seed=5), tmp_path / "low" / "a")
    run_inline(site := write_site_file(tmp_path, cameras), output_directory)
    truncated_file.write_bytes(full_content)
    for seed, name in enumerate("bc", 6):
        save_as_frames(
            draw_surface(512, 512, side_px=40, end_px=60, seed=seed), tmp_path / "low" / name
        )
    assert run_inline(site, output_directory, append=True).new_frames == 5
    assert {piece: verdict for piece, verdict, _ in read_verdicts(output_directory)} == {
        "a": "incomplete",
        "b": "pass",
        "c": "pass",
    }


def test_coil_remainder_is_incomplete_after_repeated_camera_changes(tmp_path):
    frames, output_directory = np.split(draw_surface(1024, 512, side_px=40), 4), tmp_path / "out"
    (tmp_path / "low").mkdir()
    one_camera, two_cameras = (
        {"top": {"watch": "top"}},
        {"top": {"watch": "top"}, "low": {"watch": "low", "face": "bottom"}},
    )
    for frame_number in (1, 2):
        save_image(tmp_path / "top" / "a" / f"{frame_number}.bmp", frames[frame_number - 1])
    for cameras in (one_camera, two_cameras):
        run_until_frame_count(
            write_site_file(tmp_path, cameras, **NO_DELAY_SETTINGS), output_directory, 2
        )
    for frame_number in (3, 4):
        save_image(tmp_path / "top" / "a" / f"{frame_number}.bmp", frames[frame_number - 1])
    save_as_frames(draw_surface(256, 512, side_px=40, seed=1), tmp_path / "top" / "b")
    run_until_frame_count(
        write_site_file(tmp_path, one_camera, **NO_DELAY_SETTINGS), output_directory, 5
    )
    assert read_verdicts(output_directory) == [("a", "incomplete", False)] * 2


def test_announcement_follows_leading_camera_survives_restart_and_holds_if_ambiguous(
    tmp_path, fake_cameras
):
    pieces = [draw_surface(768, 512, side_px=40, end_px=130, seed=seed) for seed in range(3)]
    empty_belt = draw_surface(768, 512, side_px=256)
    leading_frames, lagging_frames = (
        np.split(np.vstack(sections), 12)
        for sections in ([*pieces, empty_belt], [empty_belt[:512], *pieces, empty_belt[:256]])
    )
    cameras = {
        "late": PLACEHOLDER_CAMERA_SETTINGS | {"lag_mm": 512, "face": "bottom"},
        "lead": PLACEHOLDER_CAMERA_SETTINGS,
    }
    site, output_directory = (
        write_site_file(tmp_path, cameras, {"by": "belt"}, **NO_DELAY_SETTINGS),
        tmp_path / "out",
    )
    with run_in_thread(site, output_directory) as monitor:
        monitor.announce_piece("mill", "first")
        wait_until(lambda: "first" in (output_directory / ".resume.json").read_text())
    with run_in_thread(site, output_directory) as monitor:
        for frame_number in range(12):
            for name in {2: ["second"], 5: ["third", "fourth"]}.get(frame_number, ()):
                monitor.announce_piece("mill", name)
            fake_cameras.send("lead", leading_frames[frame_number])
            fake_cameras.send("late", lagging_frames[frame_number])
    results = [(row["piece"], row["rule"]) for row in read_rows(output_directory, "pieces")]
    assert results == [
        ("first", None),
        ("second", None),
        ("fourth", "unknown piece: third was announced before its head too"),
    ]
