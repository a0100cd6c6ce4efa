"""Tests of view faults: a piece passes only if the camera's image was usable."""

import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import millscan
from tests.helpers import (
    count_written_frames,
    read_rows,
    run_cli,
    run_in_thread,
    run_inline,
    save_as_frames,
    save_image,
    wait_until,
    write_site_file,
)
from tests.scenes import (
    COLUMN_INDICES,
    METAL_LEFT_PX,
    METAL_RIGHT_PX,
    VIEW_FAULT_CASES,
    add_occlusion,
    add_sensor_noise,
    draw_milled_surface,
    grade_among_clean_pieces,
)

CAMERAS = {"top": {"source": "in", "mm_per_px": 1}}
FOURTH_PIECE_INCOMPLETE = ["pass"] * 3 + ["incomplete", "pass"]


def compute_verdicts(directory, pieces=None, **options):
    run_inline(
        write_site_file(directory, CAMERAS, {"by": "folder"} | (pieces or {})),
        directory / "out",
        **options,
    )
    return [piece["verdict"] for piece in read_rows(directory / "out", "pieces")]


@pytest.mark.slow
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_each_view_fault_sets_its_status_and_affects_only_its_piece(tmp_path, is_calibrated):
    recipe = None
    if is_calibrated:
        for seed in range(2):
            save_as_frames(
                add_sensor_noise(draw_milled_surface(), 10 + seed), tmp_path / "good" / str(seed)
            )
        recipe = tmp_path / "mill.yaml"
        assert run_cli("calibrate", tmp_path / "good", "--out", recipe).returncode == 0
        assert (
            millscan.inspect(add_sensor_noise(draw_milled_surface(60))[:256], recipe).status
            == "unlit"
        )
    images = {
        name: apply_fault(draw_milled_surface())
        for name, (apply_fault, _) in VIEW_FAULT_CASES.items()
    }
    images["frozen"] = np.tile(add_sensor_noise(draw_milled_surface(), 9)[:256], (3, 1))
    images["blank"] = np.full((768, 1152), 128, np.uint8)
    assert grade_among_clean_pieces(tmp_path, images, recipe) == dict.fromkeys(
        images, FOURTH_PIECE_INCOMPLETE
    )
    statuses = {(frame["line"], frame["status"]) for frame in read_rows(tmp_path / "out", "frames")}
    expected = {(name, status) for name, (_, status) in VIEW_FAULT_CASES.items()}
    assert expected | {("frozen", "frozen"), ("blank", "blank")} <= statuses


def test_steam_leaves_gap_of_matching_size_and_position(tmp_path):
    save_as_frames(
        add_sensor_noise(add_occlusion(draw_milled_surface(), x=600, y=400, radius=100)),
        tmp_path / "in" / "a",
    )
    assert compute_verdicts(tmp_path) == ["incomplete"]
    (gap,), (piece,) = read_rows(tmp_path / "out", "gaps"), read_rows(tmp_path / "out", "pieces")
    gap_box = [gap[key] for key in ("left_px", "start_row", "right_px", "end_row")]
    assert gap_box == pytest.approx([500, 300, 700, 500], abs=64)
    assert 0.88 < piece["coverage"] < 0.97


def test_baseline_does_not_adapt_to_slow_fade(tmp_path):
    for number in range(40):
        save_as_frames(
            add_sensor_noise(draw_milled_surface() * 0.975**number, number)[:256],
            tmp_path / "in" / f"{number:02}",
        )
    verdicts = compute_verdicts(tmp_path)
    assert verdicts[:15] == ["pass"] * 15
    assert verdicts[28:] == ["incomplete"] * 12


@pytest.mark.parametrize(("new_products", "later_verdict"), [([], "incomplete"), (["d"], "pass")])
def test_darker_product_passes_if_listed_in_new_products(tmp_path, new_products, later_verdict):
    for seed, name in enumerate("abcde"):
        save_as_frames(
            add_sensor_noise(draw_milled_surface(200 if name < "d" else 90), seed),
            tmp_path / "in" / name,
        )
    assert (
        compute_verdicts(tmp_path, {"new_products": new_products})
        == ["pass"] * 3 + [later_verdict] * 2
    )


def test_new_product_on_belt_is_identified_by_first_file(tmp_path):
    belt = np.full((256, 1152), 18)
    ingots = [
        section
        for level in (200, 200, 200, 90, 90)
        for section in (belt, draw_milled_surface(level))
    ]
    save_as_frames(add_sensor_noise(np.vstack([*ingots, belt])), tmp_path / "in")
    assert compute_verdicts(tmp_path, {"by": "belt", "new_products": "14.bmp"}) == ["pass"] * 5


def test_accept_command_resets_baseline_of_live_line(tmp_path):
    def send_frame(name, level):
        frame_count = count_written_frames(monitor)
        save_image(
            tmp_path / "in" / name / "1.bmp",
            add_sensor_noise(draw_milled_surface(level), frame_count)[:256],
        )
        wait_until(lambda: count_written_frames(monitor) > frame_count)

    (tmp_path / "in").mkdir()
    site = write_site_file(
        tmp_path, {"top": {"watch": "in"}}, live={"settle_s": 0}, commit_every_s=0
    )
    with run_in_thread(site, tmp_path / "out") as monitor:
        for name, level in zip("abcd", (200, 200, 200, 90), strict=True):
            send_frame(name, level)
        assert run_cli("accept", tmp_path / "out", "--line", "other").returncode == 2
        assert run_cli("accept", tmp_path / "out").returncode == 0
        wait_until(lambda: not any((tmp_path / "out" / ".accept").iterdir()))
        send_frame("e", 90)
        send_frame("f", 90)
    assert [
        row["verdict"] for row in read_rows(tmp_path / "out", "pieces")
    ] == FOURTH_PIECE_INCOMPLETE


def test_directory_of_unrelated_images_has_no_baseline(tmp_path):
    for number, level in enumerate([220, 220, 220, 70, 70]):
        save_image(
            tmp_path / "in" / f"{number}.png", add_sensor_noise(draw_milled_surface(level))[:256]
        )
    assert compute_verdicts(tmp_path, {"by": "frame"}) == ["pass"] * 5


@pytest.mark.parametrize("surround", ["true", "bright"])
def test_backlit_dark_metal_is_inspected_to_its_edges(tmp_path, surround):
    clean = draw_milled_surface(45, belt_level=300)
    notched = cv2.circle(clean.copy(), (METAL_LEFT_PX, 400), 14, 300, -1)
    for index, image in enumerate(
        [clean, cv2.circle(clean.copy(), (600, 400), 5, 300, -1), notched]
    ):
        save_as_frames(add_sensor_noise(image, index), tmp_path / "in" / str(index))
    (tmp_path / "r.yaml").write_text(f"region: {{surround: {surround}}}")
    assert compute_verdicts(tmp_path, recipe=tmp_path / "r.yaml") == ["pass", "hold", "hold"]


@pytest.mark.parametrize(
    ("pieces", "expected_verdict"),
    [({}, "incomplete"), ({"width_mm": 400}, "pass"), ({"width_mm": 900}, "incomplete")],
)
def test_mostly_saturated_frame_passes_only_at_expected_width(tmp_path, pieces, expected_verdict):
    image = np.where((COLUMN_INDICES > 400) & (COLUMN_INDICES < 800), draw_milled_surface(), 300)
    save_as_frames(add_sensor_noise(image), tmp_path / "in" / "a")
    assert compute_verdicts(tmp_path, pieces) == [expected_verdict]


@pytest.mark.parametrize("dark_rows", [np.s_[768:1280], np.s_[256:768]], ids=["middle", "head"])
def test_dark_metal_section_is_not_classified_as_belt(tmp_path, dark_rows):
    image = np.vstack([draw_milled_surface()] * 3)
    image[:256] = image[-256:] = 18
    image[dark_rows, METAL_LEFT_PX:METAL_RIGHT_PX] *= 0.27
    save_as_frames(add_sensor_noise(image), tmp_path / "in")
    assert compute_verdicts(tmp_path, {"by": "belt"}, recipe="ingot") == ["incomplete"]


@pytest.mark.slow
@given(
    faults=st.lists(
        st.tuples(
            st.sampled_from([*VIEW_FAULT_CASES, "frozen", "lost", "truncated"]), st.integers(0, 2)
        ),
        max_size=4,
    ),
    piece_fault=st.none() | st.sampled_from(list(VIEW_FAULT_CASES)),
    recipe=st.sampled_from(["default", "ingot", "strip"]),
    x=st.integers(250, 900),
    y=st.integers(30, 740),
)
def test_piece_with_hole_never_passes_under_view_faults_and_frame_losses(
    tmp_path_factory, faults, piece_fault, recipe, x, y
):
    directory = tmp_path_factory.mktemp("line")
    image = cv2.circle(draw_milled_surface(), (x, y), 14, 15, -1)
    image = VIEW_FAULT_CASES[piece_fault][0](image) if piece_fault else image
    for name, frame_index in faults:
        if name in VIEW_FAULT_CASES:
            frame_rows = np.s_[256 * frame_index : 256 * frame_index + 256]
            image[frame_rows] = VIEW_FAULT_CASES[name][0](image.astype("f4"))[frame_rows]
    paths = []
    for piece in range(5):
        for path in save_as_frames(
            add_sensor_noise(image if piece == 3 else draw_milled_surface(), piece),
            directory / "in" / str(piece),
        ):
            paths.append(path.rename(path.with_stem(f"{len(paths) + 1:04}")))
    for name, frame_index in sorted(faults):
        path = paths[9 + frame_index]
        if name == "frozen":
            shutil.copy(paths[8 + frame_index], path)
        elif name == "truncated" and path.exists():
            path.write_bytes(path.read_bytes()[:9000])
        elif name == "lost":
            path.unlink(missing_ok=True)
    run_inline(write_site_file(directory, CAMERAS), directory / "out", recipe=recipe)
    verdicts = {
        piece["piece"]: piece["verdict"] for piece in read_rows(directory / "out", "pieces")
    }
    assert (verdicts["1"], verdicts.get("3") != "pass") == ("pass", True)


@pytest.mark.slow
def test_view_fault_false_positive_rate_is_low_on_real_frames(data_directory):
    inspector = millscan.Inspector()
    paths = [
        *(data_directory / "severstal" / "clean").iterdir(),
        *(data_directory / "fabric" / "good").iterdir(),
    ]
    assert np.mean([inspector.inspect(path).status != "inspected" for path in paths]) <= 0.03
