"""The export of simulated ingots as an archive: frames, COCO labels and a site file."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import yaml

from millscan.core.errors import require_empty_directory
from millscan.core.runtime import get_cpu_count, increase_mmap_threshold
from millscan.datasets.dataset import LabeledBox
from millscan.datasets.formats import build_coco_annotation, build_coco_categories
from millscan.simulation.ingot_defects import GENERATORS_BY_CLASS, HARMLESS_GENERATORS
from millscan.simulation.line import MM_PER_PX, SimulationSettings, simulate_ingot_pass

BACKGROUND_CLASS = "texture_background"
_JsonObject = dict[str, Any]


def write_simulated_archive(
    output_directory: Path,
    settings: SimulationSettings,
    report_progress: Callable[[float], None] = lambda _: None,
) -> None:
    """Simulate ingots, and write their frames, `labels.json` and `site.yaml`.

    Args:
        output_directory: A new or empty directory.
        settings: The number and size of the frames, the defect rates and the seed.
        report_progress: Called with the completed fraction after each ingot.

    Raises:
        ConfigError: `output_directory` is not empty.
    """
    require_empty_directory(output_directory)
    increase_mmap_threshold()
    lines = range(1, settings.lines + 1)
    ingot_keys = list(product(lines, range(1, settings.ingots + 1)))
    coco_document: _JsonObject = {
        "info": {
            "description": "Simulated milled ingots",
            "background": BACKGROUND_CLASS,
            "simulation": settings.model_dump(),
        },
        "categories": build_coco_categories(GENERATORS_BY_CLASS, HARMLESS_GENERATORS),
    }
    images, annotations, defects, pieces = (
        coco_document.setdefault(key, []) for key in ("images", "annotations", "marks", "pieces")
    )
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        results = pool.map(partial(_write_ingot, output_directory, settings), ingot_keys)
        for completed_count, (frames, ingot_defects, piece) in enumerate(results, 1):
            defects += ingot_defects
            pieces.append(piece)
            for image, boxes in frames:
                images.append({"id": len(images) + 1} | image)
                for box in boxes:
                    annotations.append({"id": len(annotations) + 1, "image_id": len(images)} | box)
            report_progress(completed_count / len(ingot_keys))
    (output_directory / "labels.json").write_text(json.dumps(coco_document), encoding="utf-8")
    site = {
        "recipe": "ingot",
        "lines": {
            f"line-{number}": settings.build_line_settings(f"line-{number}") for number in lines
        },
    }
    (output_directory / "site.yaml").write_text(
        yaml.safe_dump(site, sort_keys=False), encoding="utf-8"
    )


def _write_ingot(
    output_directory: Path, settings: SimulationSettings, ingot_key: tuple[int, int]
) -> tuple[list[tuple[_JsonObject, list[_JsonObject]]], list[_JsonObject], _JsonObject]:
    """Write the frames of the ingot whose (line number, ingot number) is `ingot_key`.

    Returns:
        The COCO image and annotations of each frame, a record of each complete defect with the
        column names of the `defects` table, and a record of the ingot's dimensions in mm.
    """
    line_number, ingot_number = ingot_key
    piece, ingot_pass = (
        f"ingot-{line_number}-{ingot_number:04}",
        simulate_ingot_pass(settings, line_number, ingot_number),
    )
    frames = []
    for index, camera, frame in ingot_pass.render_frames():
        path = Path(f"line-{line_number}", camera, piece, f"{index + 1:04}.{settings.format}")
        (output_directory / path.parent).mkdir(parents=True, exist_ok=True)
        (output_directory / path).write_bytes(cv2.imencode(path.suffix, frame.image)[1].tobytes())
        height, width = frame.image.shape
        image = {"file_name": path.as_posix(), "width": width, "height": height, "piece": piece}
        boxes = [
            build_coco_annotation(LabeledBox(label, (x0, y0, x1, y1)), list(GENERATORS_BY_CLASS))
            for (x0, y0, x1, y1), label in zip(frame.xyxy.tolist(), frame.labels, strict=True)
        ]
        frames.append((image, boxes))
    defects = []
    for defect in ingot_pass.ingot.defects:
        x0, y0, x1, y1 = (value * MM_PER_PX for value in defect.xyxy)
        geometry = {
            "x_mm": (x0 + x1) / 2,
            "y_mm": (y0 + y1) / 2,
            "width_mm": x1 - x0,
            "length_mm": y1 - y0,
        }
        defects.append(
            {"line": f"line-{line_number}", "piece": piece, "label": defect.label} | geometry
        )
    ingot = ingot_pass.ingot
    size_px = {"width_mm": ingot.right_x - ingot.left_x, "length_mm": ingot.tail_y - ingot.head_y}
    return (
        frames,
        defects,
        {"piece": piece} | {key: value * MM_PER_PX for key, value in size_px.items()},
    )
