"""Nearest-neighbor novelty scoring of the most suspect crops of a frame.

A pretrained encoder produces a token for each patch of a crop. A patch's novelty is the distance
from its token to the nearest one in a memory bank of tokens from defect-free metal.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import cv2
import numpy as np
from threadpoolctl import ThreadpoolController

from millscan.config.site import Device
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import ConfigError
from millscan.core.parameters import declare_parameter
from millscan.finders.segmentation.inference import MASKED_LOGIT
from millscan.images.cells import CELL_PX
from millscan.images.tiling import split_evenly
from millscan.models.loading import load_patch_encoder
from millscan.models.metadata import MEMORY_BANK_DIRECTORY, MEMORY_BANK_FILE
from millscan.models.network import PatchEncoder

CROP_SHAPE_CELLS = declare_parameter("novelty.crop_shape_cells", (32, 64))
PATCH_SIZE_CELLS = declare_parameter("novelty.patch_size_cells", 4)
# Crops are resized to this, so that one of the encoder's 14-pixel patches covers 16 working pixels.
INPUT_SHAPE_PX = declare_parameter("novelty.input_shape_px", (112, 224))
_MAX_CROPS_PER_FRAME = declare_parameter("novelty.max_crops_per_frame", 8)
_CROP_OVERLAP_CELLS = declare_parameter("novelty.crop_overlap_cells", 8)
# The standard deviation of the Gaussian blur of the tokens.
_POOLING_SIGMA_PATCHES = declare_parameter("novelty.pooling_sigma_patches", 0.8)
# The standard deviation of the Gaussian blur of the distance maps.
_SMOOTHING_SIGMA_CELLS = declare_parameter("novelty.smoothing_sigma_cells", 2)

_get_threadpool_controller = cache(ThreadpoolController)

CropOrigin = tuple[int, int]
"""The row and column of a crop's top-left cell."""

# Blending weights fall toward a crop's border, where a patch lacks context.
_WEIGHT_RAMPS = [
    np.minimum(np.arange(side) + 1, side - np.arange(side)).clip(0, _CROP_OVERLAP_CELLS)
    for side in CROP_SHAPE_CELLS
]
_BLEND_WEIGHTS = np.outer(*_WEIGHT_RAMPS).astype(np.float32) ** 2


def select_crop_origins(logits: FloatArray) -> list[CropOrigin]:
    """Return the origins of the crops with the highest peaks in the per-cell map `logits`.

    The crops are taken from an overlapping grid, by descending peak. There are at most
    `_MAX_CROPS_PER_FRAME`, and none is entirely outside the ROI.
    """
    starts = [
        split_evenly(length, side, side - _CROP_OVERLAP_CELLS)
        for length, side in zip(logits.shape, CROP_SHAPE_CELLS, strict=True)
    ]
    max_logits = {(y, x): logits[_to_crop_slices((y, x))].max() for y, x in product(*starts)}
    ranked_origins = sorted(max_logits, key=max_logits.__getitem__, reverse=True)
    return [
        (y, x) for y, x in ranked_origins[:_MAX_CROPS_PER_FRAME] if max_logits[y, x] > MASKED_LOGIT
    ]


def extract_input_crops(image: GrayImage, origins: list[CropOrigin]) -> GrayImage:
    """Return the (N, *INPUT_SHAPE_PX) uint8 encoder inputs for the crops of `image` at `origins`.

    A crop that extends beyond the working image is padded by reflection.
    """
    inputs = np.empty((len(origins), *INPUT_SHAPE_PX), np.uint8)
    height, width = (side * CELL_PX for side in CROP_SHAPE_CELLS)
    for target, (y, x) in zip(inputs, origins, strict=True):
        crop = image[y * CELL_PX : y * CELL_PX + height, x * CELL_PX : x * CELL_PX + width]
        padding = (0, height - crop.shape[0], 0, width - crop.shape[1])
        padded_crop = cv2.copyMakeBorder(crop, *padding, cv2.BORDER_REFLECT)
        target[:] = cv2.resize(padded_crop, INPUT_SHAPE_PX[::-1], interpolation=cv2.INTER_AREA)
    return inputs


def project_tokens(tokens: FloatArray, projection: FloatArray) -> FloatArray:
    """Reduce the tokens' dimension, and blur each with its neighbors.

    Args:
        tokens: (N, rows, columns, C) encoder outputs.
        projection: A (C, D) matrix.

    Returns:
        (N, rows, columns, D) patch embeddings.
    """
    projected = (tokens.reshape(-1, len(projection)) @ projection).reshape(*tokens.shape[:3], -1)
    return np.stack([cv2.GaussianBlur(crop, (3, 3), _POOLING_SIGMA_PATCHES) for crop in projected])


def compute_nearest_distances(memory_bank: FloatArray, patches: FloatArray) -> FloatArray:
    """Return each patch's Euclidean distance to its nearest neighbor, as (N, rows, columns).

    Args:
        memory_bank: (M, D) reference embeddings.
        patches: (N, rows, columns, D) query embeddings.
    """
    queries = patches.reshape(-1, memory_bank.shape[1]).astype(np.float32)
    similarities = queries @ memory_bank.T
    similarities -= np.square(memory_bank).sum(axis=1) / 2
    squared_distances = np.square(queries).sum(axis=1) - 2 * similarities.max(axis=1)
    return np.asarray(np.sqrt(squared_distances.clip(0)).reshape(patches.shape[:-1]), np.float32)


def stitch_distance_maps(
    distances: FloatArray, origins: list[CropOrigin], map_shape: tuple[int, ...]
) -> FloatArray:
    """Smooth and blend the crops' distances into one per-cell map, which is NaN outside all crops.

    Args:
        distances: (N, rows, columns) patch distances.
        origins: The origin of each crop.
        map_shape: The shape of the result, in cells.
    """
    sums, weights = np.zeros((2, *np.maximum(map_shape, CROP_SHAPE_CELLS)), np.float32)
    for crop_distances, origin in zip(distances, origins, strict=True):
        cell_distances = cv2.GaussianBlur(
            cv2.resize(crop_distances, CROP_SHAPE_CELLS[::-1]), (0, 0), _SMOOTHING_SIGMA_CELLS
        )
        sums[_to_crop_slices(origin)] += _BLEND_WEIGHTS * cell_distances
        weights[_to_crop_slices(origin)] += _BLEND_WEIGHTS
    with np.errstate(invalid="ignore"):
        return np.asarray(sums / weights)[: map_shape[0], : map_shape[1]]


def _to_crop_slices(origin: CropOrigin) -> tuple[slice, slice]:
    """Return the (row, column) slices, in cells, of the crop whose top left is `origin`."""
    return np.s_[
        origin[0] : origin[0] + CROP_SHAPE_CELLS[0], origin[1] : origin[1] + CROP_SHAPE_CELLS[1]
    ]


@dataclass(frozen=True, slots=True, eq=False)
class PatchMemoryBank:
    """A pretrained patch encoder with reference embeddings of defect-free metal.

    Attributes:
        encoder: The network that produces a C-dimensional token for each patch.
        projection: The (C, D) matrix that reduces tokens to embeddings.
        embeddings: The (M, D) reference embeddings.
    """

    encoder: PatchEncoder
    projection: FloatArray
    embeddings: FloatArray

    @classmethod
    def load(cls, model_directory: Path, device: Device, thread_count: int) -> Self:
        """Load the memory bank and encoder of a `learnt` model.

        Args:
            model_directory: The model directory, which contains `MEMORY_BANK_DIRECTORY`.
            device: The device for the encoder: "cpu", "gpu" or "auto".
            thread_count: The number of threads for inference on the CPU.

        Raises:
            ConfigError: The memory bank file is missing or corrupt.
        """
        path = model_directory / MEMORY_BANK_DIRECTORY / MEMORY_BANK_FILE
        try:
            with np.load(path) as archive:
                projection, embeddings = archive["projection"], archive["bank"]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise ConfigError(f"{path} cannot be loaded: {error}") from error
        return cls(load_patch_encoder(path.parent, device, thread_count), projection, embeddings)

    @property
    def device(self) -> str:
        """A description of the encoder's device, for the run summary."""
        return self.encoder.device

    def compute_novelty_map(self, image: GrayImage, logits: FloatArray) -> FloatArray:
        """Return the novelty of each cell, which is NaN outside the selected crops.

        Args:
            image: An (H, W) uint8 working image.
            logits: Its per-cell defect logits, which select the crops. At least one cell must be
                inside the ROI.
        """
        origins = select_crop_origins(logits)
        tokens = self.encoder(extract_input_crops(image, origins))
        # BLAS rounding depends on the thread count, so use one thread for reproducible results.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            distances = compute_nearest_distances(
                self.embeddings, project_tokens(tokens, self.projection)
            )
        return stitch_distance_maps(distances, origins, logits.shape)
