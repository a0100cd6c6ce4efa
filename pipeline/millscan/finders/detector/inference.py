"""Tiled inference of a native detector on working images of any size."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.config.site import Device
from millscan.core.arrays import FloatArray, GrayImage
from millscan.finders.detector import boxes
from millscan.finders.detector.boxes import Detections
from millscan.finders.detector.collinear_merging import MIN_FRAGMENT_SCORE_FRACTION
from millscan.finders.detector.preprocessing import PREPROCESSOR
from millscan.finders.tiled_inference import ImageTile, predict_tile_maps, split_into_tiles
from millscan.images.region import Region
from millscan.models.loading import load_dense_network
from millscan.models.network import BatchedDenseNetwork, DenseNetwork


class NativeDetectorBackend:
    """The `DetectorBackend` for a detector that millscan trained into `model_directory`."""

    parameter_groups: tuple[str, ...] = ("detector",)
    benefits_from_gpu = True
    min_ranking_score = 0.0

    def __init__(self, model_directory: Path) -> None:
        self._model_directory = model_directory

    def load(self, device: Device) -> str:
        """Load the network on `device`, and return a description of the device in use."""
        self._network = load_dense_network(self._model_directory, device)
        return self._network.device

    def detect_batch(
        self,
        images: Sequence[GrayImage],
        regions: Sequence[Region],
        min_score: float,
        max_count: int,
    ) -> list[Detections]:
        """Run `detect_in_images` with the loaded network. `regions` is ignored."""
        return detect_in_images(images, self._network, min_score, max_count)


def detect_in_image(
    image: GrayImage, network: DenseNetwork, min_score: float, max_count: int = 300
) -> Detections:
    """Return the detections in a single `image`. The arguments are as in `detect_in_images`."""
    return detect_in_images([image], network, min_score, max_count)[0]


def detect_in_images(
    images: Sequence[GrayImage], network: DenseNetwork, min_score: float, max_count: int
) -> list[Detections]:
    """Return the detections in each image, by descending score.

    Args:
        images: (H, W) uint8 working images of any size. A GPU processes their tiles in batches.
        network: The detector network.
        min_score: The confidence threshold, between 0 and 1.
        max_count: The maximum number of detections per image.

    Raises:
        FloatingPointError: The network's output contains NaN or infinity.
    """
    tiles, min_fragment_score = split_into_tiles(images), min_score * MIN_FRAGMENT_SCORE_FRACTION
    candidates_by_image: list[list[FloatArray]] = [[] for _ in images]
    for tile, (cells, cell_indices) in zip(
        tiles, _predict_tile_cells(tiles, network, min_fragment_score), strict=True
    ):
        rows, centers = boxes.decode_boxes(
            cells,
            cell_indices,
            PREPROCESSOR.compute_padded_shape(tile.pixels.shape),
            min_fragment_score,
        )
        if tile.pixels.shape != images[tile.image_index].shape:
            core_start, core_end = zip(tile.core_column_range, tile.core_row_range, strict=True)
            rows = rows[((centers[:, :2] >= core_start) & (centers[:, :2] < core_end)).all(axis=1)]
            rows[:, :4] += (tile.left, tile.top) * 2
        candidates_by_image[tile.image_index].append(rows)
    return [
        boxes.apply_non_max_suppression(np.vstack(rows), image.shape, min_score, max_count)
        for image, rows in zip(images, candidates_by_image, strict=True)
    ]


def _predict_tile_cells(
    tiles: list[ImageTile], network: DenseNetwork, min_score: float
) -> Iterator[tuple[FloatArray, NDArray[Any] | None]]:
    """Yield each tile's output cells, including all above `min_score`, and their indices.

    The indices are None when all cells of the tile are yielded.
    """
    if not isinstance(network, BatchedDenseNetwork):
        yield from (
            (boxes.flatten_output_maps(output_maps), None)
            for output_maps in predict_tile_maps(tiles, network, PREPROCESSOR)
        )
        return
    top_k_outputs = network.predict_images(
        [tile.pixels for tile in tiles], PREPROCESSOR, boxes.select_top_k_cells
    )
    for tile, (cells, cell_indices) in zip(tiles, top_k_outputs, strict=True):
        if (
            len(cells) == boxes.TOP_K_CELL_COUNT
            and boxes.compute_score_mask(cells, min_score).any(axis=1).all()
        ):
            # All top-k cells exceed `min_score`, so others may too. Rerun for the full maps.
            yield (
                boxes.flatten_output_maps(next(predict_tile_maps([tile], network, PREPROCESSOR))),
                None,
            )
        else:
            yield cells, cell_indices
