"""Tests for external ONNX models, with small graphs that detect dark pixels.

The graphs have the output layouts that Ultralytics and anomalib export.
"""

import json

import cv2
import numpy as np
import onnx
import onnx.parser
import pytest

import millscan
from millscan.config.recipe import Recipe
from millscan.core.boxes import match_boxes
from millscan.finders.detector.tile_merging import merge_across_tiles
from millscan.finders.hashing import compute_models_hash
from millscan.learn.calibration.plan import CalibrationOptions, calibrate_recipe
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_image,
)

INPUT_SIZE_PX = 128
DETECTOR_PROPERTIES = {"names": "{0: 'dent', 1: \"it's a pit\"}", "task": "detect"}
# Computes the bounding box of all dark pixels, as `box` (x0, y0, x1, y1) and `score`.
_BOX_NODES = """
    channel = Slice(images, zero, one, one)
    is_dark = Less(channel, threshold)
    dark_mask = Cast<to=1>(is_dark)
    columns = ReduceMax<axes=[1, 2], keepdims=0>(dark_mask)
    rows = ReduceMax<axes=[1, 3], keepdims=0>(dark_mask)
    score = ReduceMax<axes=[1]>(rows)
    x0 = ArgMax<axis=1>(columns)
    y0 = ArgMax<axis=1>(rows)
    x1 = ArgMax<axis=1, select_last_index=1>(columns)
    y1 = ArgMax<axis=1, select_last_index=1>(rows)
    coordinates = Concat<axis=1>(x0, y0, x1, y1)
    box = Cast<to=1>(coordinates)
    zero_score = Sub(score, score)
"""
_CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, float threshold = {0.3}"
CELLS_GRAPH = f"""(float[1, 3, {INPUT_SIZE_PX}, {INPUT_SIZE_PX}] images)
    => (float[1, 6, 20] output0)
    <{_CONSTANTS}, int64[3] shape = {{1, 6, 20}},
     float[4, 4] to_xywh = {{0.5, 0, -1, 0, 0, 0.5, 0, -1, 0.5, 0, 1, 0, 0, 0.5, 0, 1}}> {{ {_BOX_NODES}
    xywh = MatMul(box, to_xywh)
    cell = Concat<axis=1>(xywh, zero_score, score)
    column = Unsqueeze(cell, two)
    output0 = Expand(column, shape) }}"""
ROWS_GRAPH = f"""(float[n, 3, h, w] images) => (float[n, 1, 6] output0) <{_CONSTANTS}> {{ {_BOX_NODES}
    row = Concat<axis=1>(box, score, score)
    output0 = Unsqueeze(row, one) }}"""
ANOMALY_MAP_GRAPH = f"""(float[n, 3, {INPUT_SIZE_PX}, {INPUT_SIZE_PX}] input)
    => (float[n] pred_score, float[n, 1, h, w] anomaly_map)
    <float white = {{WHITE}}, float score_offset = {{SCORE_OFFSET}},
     int64[1] one = {{1}}, int64[1] two = {{2}}> {{
    preprocessed = PREPROCESSING
    mean_image = ReduceMean<axes=[1]>(preprocessed)
    anomaly_map = Sub(white, mean_image)
    peak = ReduceMax<axes=[1, 2, 3], keepdims=0>(anomaly_map)
    pred_score = Add(peak, score_offset) }}"""


def export_model(path, graph, properties=None):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {graph}')
    onnx.helper.set_model_props(model, properties or {})
    onnx.save(model, path)
    return path


def export_anomaly_model(path, white="1.0", score_offset="0.0", preprocessing="Identity(input)"):
    return export_model(
        path,
        ANOMALY_MAP_GRAPH.replace("WHITE", white)
        .replace("SCORE_OFFSET", score_offset)
        .replace("PREPROCESSING", preprocessing),
    )


def draw_dark_boxes(height, width, *boxes):
    image = draw_surface(height, width)
    for x0, y0, x1, y1 in boxes:
        image[y0:y1, x0:x1] = 65
    return image


def detect_defects(image, model, **detect):
    recipe = Recipe(model=model, detect=detect, damage={"enabled": False})
    defects = millscan.inspect(image, recipe).defects
    return np.reshape([find.box for find in defects], (-1, 4)), {find.label for find in defects}


@pytest.mark.parametrize(
    ("graph", "extra_properties"),
    [
        (CELLS_GRAPH, {}),
        (ROWS_GRAPH, {"args": "{'nms': True}", "imgsz": f"[{INPUT_SIZE_PX}, {INPUT_SIZE_PX}]"}),
        (ROWS_GRAPH, {"imgsz": f"[{INPUT_SIZE_PX}, {INPUT_SIZE_PX}]"}),
    ],
    ids=["cells", "rows", "undeclared_rows"],
)
@pytest.mark.parametrize("shape", [(64, 100), (150, 90)])
def test_box_is_mapped_back_to_frame_of_different_size(graph, extra_properties, shape, tmp_path):
    model, defect_box = (
        export_model(tmp_path / "best.ONNX", graph, DETECTOR_PROPERTIES | extra_properties),
        [30, 20, 60, 44],
    )
    boxes, labels = detect_defects(draw_dark_boxes(*shape, defect_box), model)
    assert labels == {"it's a pit"}
    assert boxes == pytest.approx(np.array([defect_box]), abs=2)


def test_scratch_spanning_several_tiles_is_one_detection(tmp_path):
    defect_boxes = np.array([[100, 100, 120, 120], [600, 30, 610, 470], [300, 400, 320, 420]])
    model = export_model(tmp_path / "best.onnx", CELLS_GRAPH, DETECTOR_PROPERTIES)
    boxes, _ = detect_defects(
        draw_dark_boxes(500, 700, *defect_boxes), model, tile_px=(INPUT_SIZE_PX, INPUT_SIZE_PX)
    )
    assert len(boxes) == len(match_boxes(boxes, defect_boxes, 0.75)) == 3
    boxes, _ = detect_defects(
        draw_dark_boxes(500, 700, defect_boxes[1]), model
    )  # both untiled and tiled
    assert len(boxes) == len(match_boxes(boxes, defect_boxes, 0.5)) == 1


@pytest.mark.parametrize("angle", range(5, 180, 17))
def test_slanted_scratch_spanning_several_tiles_is_one_detection(angle, tmp_path):
    model = export_model(tmp_path / "best.onnx", CELLS_GRAPH, DETECTOR_PROPERTIES)
    offset = 190 * np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    start, end = (np.int32(210 + sign * offset).tolist() for sign in (-1, 1))
    image = cv2.line(draw_surface(420, 420), start, end, (60,), 4)
    boxes, _ = detect_defects(image, model, tile_px=(INPUT_SIZE_PX, INPUT_SIZE_PX))
    expected = [[*np.minimum(start, end), *np.maximum(start, end)]]
    assert boxes == pytest.approx(np.array(expected), abs=4)


def test_pit_at_tile_border_stays_separate_from_enclosing_scratch_box():
    tiles = np.array([[0, 0, 128, 128], [100, 0, 228, 128]])
    rows = np.array(
        [
            [10, 10, 128, 70, 0.9, 0, 0],
            [124, 100, 128, 108, 0.8, 0, 0],
            [100, 55, 220, 120, 0.7, 0, 1],
            [124, 100, 132, 108, 0.6, 0, 1],
        ],
        np.float32,
    )
    merged_rows = merge_across_tiles(rows, tiles[rows[:, 6].astype(int)])
    assert merged_rows[:, :4].tolist() == [[10, 10, 220, 120], [124, 100, 132, 108]]


@pytest.mark.parametrize(
    ("second_row", "expected"), [("row", "overloaded"), ("padding", "inspected")]
)
def test_full_output_in_one_tile_overloads_frame(second_row, expected, tmp_path):
    graph = ROWS_GRAPH.replace("float[n, 1, 6]", "float[n, 2, 6]").replace(
        "output0 = Unsqueeze(row, one)",
        f"""padding = Sub(row, row)
        first = Unsqueeze(row, one)
        second = Unsqueeze({second_row}, one)
        output0 = Concat<axis=1>(first, second)""",
    )
    model = export_model(tmp_path / "m.onnx", graph, DETECTOR_PROPERTIES | {"imgsz": "128"})
    inspector = millscan.Inspector(Recipe(model=model, detect={"tile_px": (128, 128)}))
    inspection = inspector.inspect(draw_dark_boxes(128, 400, [30, 20, 60, 44]))
    assert (inspection.status, bool(inspection.defects)) == (expected, True)
    assert inspector.inspect(draw_surface(128, 400)).status == "inspected"


def export_thresholded_model(path, pixel_threshold, image_threshold, input_size_px=64):
    """Export a model that resizes its input to 64 x 64, and scores a pixel by its darkness."""
    return export_model(
        path,
        f"""(float[n, 3, {input_size_px}, {input_size_px}] input) => (float[n] pred_score,
        bool[n] pred_label, float[n, 1, h, w] anomaly_map, bool[n, 1, h, w] pred_mask)
        <float white = {{1.0}}, int64[4] size = {{1, 3, 64, 64}},
         float pixel_limit = {{{pixel_threshold}}}, float image_limit = {{{image_threshold}}}> {{
        resized = Resize<mode="linear">(input, , , size)
        mean_image = ReduceMean<axes=[1]>(resized)
        anomaly_map = Sub(white, mean_image)
        pred_score = ReduceMax<axes=[1, 2, 3], keepdims=0>(anomaly_map)
        pred_label = Greater(pred_score, image_limit)
        pred_mask = Greater(anomaly_map, pixel_limit) }}""",
    )


@pytest.mark.parametrize(
    ("thresholds", "score", "min_score", "expected_count"),
    [
        ((0.3, 0.3), 0.4, None, 1),
        ((0.7, 0.3), 0.4, None, 1),
        ((0.3, 0.7), 0.4, None, 1),
        ((0.7, 0.7), 0.65, None, 0),
        ((0.7, 0.7), 0.65, 0.6, 1),
    ],
)
def test_anomaly_model_decides_with_its_own_thresholds(
    thresholds, score, min_score, expected_count, tmp_path
):
    image = np.full((128, 128), 200, np.uint8)
    image[40:60, 40:60] = 255 * (1 - score)
    model = export_thresholded_model(tmp_path / "m.onnx", *thresholds)
    assert len(detect_defects(image, model, min_score=min_score)[0]) == expected_count


@pytest.mark.parametrize("input_size_px", [64, 256])
@pytest.mark.parametrize("column", range(100, 104))
def test_thin_scratch_is_antialiased_in_any_column(column, input_size_px, tmp_path):
    image = np.full((256, 256), 135, np.uint8)
    image[80:160, column] = 65
    model = export_thresholded_model(tmp_path / "m.onnx", 0.5, 0.5, input_size_px)
    assert len(detect_defects(image, model, tile_px=(256, 256))[0]) == 1


def test_anomaly_map_and_image_level_score_both_yield_detections(tmp_path):
    defect_boxes = np.array([[100, 100, 120, 120], [600, 30, 610, 270]])
    boxes, labels = detect_defects(
        draw_dark_boxes(300, 700, *defect_boxes), export_anomaly_model(tmp_path / "a.onnx")
    )
    assert (len(boxes), len(match_boxes(boxes, defect_boxes, 0.9)), labels) == (
        2,
        2,
        {"unclassified"},
    )
    assert not len(
        detect_defects(draw_surface(INPUT_SIZE_PX, INPUT_SIZE_PX), tmp_path / "a.onnx")[0]
    )
    assert len(
        detect_defects(
            draw_surface(INPUT_SIZE_PX, INPUT_SIZE_PX),
            export_anomaly_model(tmp_path / "b.onnx", score_offset="0.3"),
        )[0]
    )


@pytest.mark.slow
def test_inline_and_ray_engines_grade_identically_with_external_model(tmp_path):
    model = export_model(tmp_path / "best.onnx", CELLS_GRAPH, DETECTOR_PROPERTIES)
    save_image(tmp_path / "in/a.png", draw_dark_boxes(128, 128, [30, 20, 60, 44]))
    save_image(tmp_path / "in/b.png", draw_surface(128, 128, seed=1))
    run_inline(tmp_path / "in", tmp_path / "inline", model=model)
    process = run_cli(
        "run", tmp_path / "in", "--model", model, "--out", tmp_path / "ray", "--engine", "ray"
    )
    assert process.returncode == 0, process.stderr
    assert [row["verdict"] for row in read_rows(tmp_path / "ray", "pieces")] == ["hold", "pass"]
    assert read_all_tables(tmp_path / "ray") == read_all_tables(tmp_path / "inline")


def test_calibration_raises_anomaly_threshold_above_reference_frame_scores(tmp_path):
    for seed in range(6):
        save_image(
            tmp_path / f"good/{seed}.png",
            draw_pit(draw_surface(INPUT_SIZE_PX, INPUT_SIZE_PX, seed=seed), 60, 60, 2),
        )
    base_recipe = millscan.load_recipe(model=export_anomaly_model(tmp_path / "a.onnx"))
    calibration = calibrate_recipe(
        ReferenceFrameSet(tmp_path / "good", None, None),
        base_recipe,
        tmp_path / "m",
        CalibrationOptions(0),
    )
    assert calibration.recipe.detect.min_score > 1 - 50 / 255


def test_model_hash_covers_external_weight_files(tmp_path):
    hashes = []
    for score_offset in (0, 0.3):
        model = onnx.load(export_anomaly_model(tmp_path / "a.onnx"))
        model.graph.initializer[1].CopyFrom(
            onnx.numpy_helper.from_array(np.float32(score_offset), "score_offset")
        )
        (tmp_path / "a.data").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "a.data", "size_threshold": 0}
        onnx.save(model, tmp_path / "a.onnx", **options)
        hashes.append(compute_models_hash(millscan.load_recipe(model=tmp_path / "a.onnx")))
    assert hashes[0] != hashes[1]


@pytest.mark.parametrize(
    ("create_model", "expected_message"),
    [
        (
            lambda path: export_model(path, CELLS_GRAPH, DETECTOR_PROPERTIES | {"task": "obb"}),
            "upright",
        ),
        (
            lambda path: export_model(path, CELLS_GRAPH, {"names": json.dumps(list("abc"))}),
            "another shape",
        ),
        (
            lambda path: export_model(path, "(float[1, 9] x) => (float[1, 9] y) { y = Relu(x) }"),
            "(1, 9)",
        ),
        (lambda path: export_anomaly_model(path, white="30.0"), "not scaled"),
        (
            lambda path: export_anomaly_model(path, preprocessing="Slice(input, one, two, one)"),
            "centre crop",
        ),
    ],
)
def test_unsupported_network_is_rejected_with_expected_shapes(
    create_model, expected_message, tmp_path
):
    with pytest.raises(millscan.ConfigError, match=r"4 \+ classes, cells") as error_info:
        millscan.Inspector(model=create_model(tmp_path / "m.onnx"))
    assert expected_message in str(error_info.value)


def test_invalid_onnx_file_is_rejected(tmp_path):
    (tmp_path / "m.onnx").write_text("version 1")
    with pytest.raises(millscan.ConfigError, match="cannot be loaded as ONNX"):
        millscan.Inspector(model=tmp_path / "m.onnx")
