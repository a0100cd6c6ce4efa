"""Conversion of a reviewed results directory to a labeled dataset, and its export to COCO."""

import hashlib
import json
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import cv2

from millscan.core.errors import ConfigError, create_directory_atomically
from millscan.core.file_names import sanitize_file_name
from millscan.core.finds import BACKGROUND_LABEL, UNREVIEWED_LABEL
from millscan.datasets.dataset import Dataset, LabeledBox, Sample
from millscan.datasets.formats import build_coco_annotation, build_coco_categories
from millscan.queries.catalog import ResultCatalog
from millscan.queries.source_frames import SourceFrameService
from millscan.results.labels import LabelStore
from millscan.results.run_manifest import read_run_manifest

_TEST_FRACTION = 0.2  # of the pieces
_MAX_FRAMES_PER_LABEL = 16  # so that one long scratch cannot dominate the dataset


def load_reviewed_dataset(results_directory: Path) -> Dataset:
    """Return the frames in `results_directory` that have a reviewed detection, split by piece.

    The other detections in those frames are labeled `UNREVIEWED_LABEL`.

    Raises:
        ConfigError: The directory contains no results, or no labels.
    """
    read_run_manifest(results_directory)
    catalog = (
        ResultCatalog(results_directory, track_latest=False)
        if LabelStore(results_directory).path.exists()
        else None
    )
    labeled_finds = (
        catalog.query_rows("SELECT * FROM reviewed WHERE given IS NOT NULL") if catalog else []
    )
    if not catalog or not labeled_finds:
        raise ConfigError(
            f"{results_directory} contains results, but no labels. "
            f"Label some detections with: millscan serve {results_directory}"
        )
    source_frames = SourceFrameService(catalog)
    for day in {find["day"] for find in labeled_finds}:
        catalog.load_frames_and_finds(day)
    frames = {
        (frame["line"], frame["camera"], frame["frame"]): frame
        for find in labeled_finds
        for frame, _ in islice(source_frames.iter_frames_for_find(find), _MAX_FRAMES_PER_LABEL)
    }
    samples = [
        Sample(
            Path(frame["source"]),
            boxes=[
                LabeledBox(find["given"] or UNREVIEWED_LABEL, (x0, y0, x1, y1))
                for find, (x0, y0, x1, y1) in source_frames.iter_finds_in_frame(frame)
            ],
            piece=frame["piece"],
            image_loader=partial(source_frames.read_image, frame),
        )
        for _, frame in sorted(frames.items())
    ]
    _split_by_piece(samples)
    latest_find = max(labeled_finds, key=lambda find: (find["day"], find["frame"]))
    reviewers = ", ".join(sorted({find["who"] for find in labeled_finds}))
    return Dataset(
        results_directory,
        samples,
        harmless_classes={BACKGROUND_LABEL, *catalog.manifest["harmless"]},
        metadata={"description": f"{len(labeled_finds):,} finds of a run, labelled by {reviewers}"},
        recipe=catalog.setup_store.get_setup(latest_find["line"], latest_find["setup"])
        .get_recipe(latest_find["camera"])
        .recipe,
    )


def _split_by_piece(samples: list[Sample]) -> None:
    """Assign splits by a hash of the piece name, so that they are stable as labels are added.

    No split is assigned if either one would be empty.
    """
    hashes = {
        piece: hashlib.sha256(str(piece).encode()).digest()[0] / 256
        for piece in {sample.piece for sample in samples}
    }
    test_pieces = {piece for piece, piece_hash in hashes.items() if piece_hash < _TEST_FRACTION}
    if len(test_pieces) < len(hashes) and test_pieces:
        for sample in samples:
            sample.split = "test" if sample.piece in test_pieces else "train"


def export_coco(results_directory: Path, output_directory: Path) -> Dataset:
    """Write the labeled frames as PNG files with a COCO `labels.json`, and return their dataset.

    Args:
        results_directory: A results directory with reviewed detections.
        output_directory: The directory to create. If it exists, it must be empty.

    Raises:
        ConfigError: There is no readable labeled frame, or `output_directory` is not empty.
    """
    dataset = load_reviewed_dataset(results_directory)
    classes = sorted({box.label for sample in dataset.samples for box in sample.boxes})
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    with create_directory_atomically(output_directory) as staging_directory:
        for image_id, image in enumerate(dataset.read_samples(), 1):
            sample = image.sample
            file_name = f"{sample.split or 'images'}/{image_id:06}-{sanitize_file_name(sample.path.stem)}.png"
            (staging_directory / file_name).parent.mkdir(exist_ok=True)
            (staging_directory / file_name).write_bytes(
                cv2.imencode(".png", image.image)[1].tobytes()
            )
            height, width = image.image.shape
            images.append(
                {
                    "id": image_id,
                    "file_name": file_name,
                    "width": width,
                    "height": height,
                    "piece": sample.piece,
                }
            )
            for box in sample.boxes:
                id_fields = {"id": len(annotations) + 1, "image_id": image_id}
                annotations.append(id_fields | build_coco_annotation(box, classes))
        if not images:
            raise dataset.create_no_samples_error()
        content = {
            "info": dataset.metadata,
            "categories": build_coco_categories(classes, dataset.harmless_classes),
            "images": images,
            "annotations": annotations,
        }
        (staging_directory / "labels.json").write_text(json.dumps(content), "utf-8")
    return dataset
