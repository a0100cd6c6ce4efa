"""Construction of the DINOv2 stage: its patch encoder and memory bank of defect-free patches."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import MillscanError
from millscan.core.runtime import get_cpu_count
from millscan.finders.postprocessing.memory_bank import INPUT_SHAPE_PX, compute_nearest_distances
from millscan.learn.training.export import (
    EXPORT_MISMATCH_MESSAGE,
    save_keras_and_onnx,
    suppress_quantizer_warnings,
)
from millscan.models.loading import load_patch_encoder
from millscan.models.metadata import ONNX_FILE
from millscan.models.network import PatchEncoder

DEFAULT_ENCODER_WEIGHTS = "timm/vit_small_patch14_dinov2.lvd142m"
# The transformer blocks whose tokens are used. Later blocks cost time and did not improve recall.
_FEATURE_BLOCKS = (4, 8)
_MIN_COSINE_SIMILARITY = 0.9  # the mean over tokens, between the quantized and the float encoder
_PCA_COMPONENT_COUNT = 128
_WHITENING_EXPONENT = 0.3  # each component is divided by its relative variance to this power
_CORESET_SIZE, _MAX_CANDIDATE_COUNT = 3000, 100_000  # in patches
_RANDOM_PROJECTION_DIMENSIONS = 48  # of the space in which the coreset is selected


def export_patch_encoder(
    weights_path: Path, output_directory: Path, crops: GrayImage
) -> PatchEncoder:
    """Save the pretrained encoder for Keras and as 8-bit quantized ONNX, and load it for the CPU.

    Args:
        weights_path: The safetensors file of DINOv2-small.
        output_directory: The directory to create.
        crops: (N, *INPUT_SHAPE_PX) uint8 inputs on which the quantized encoder is verified.

    Raises:
        ConfigError: `weights_path` is not such a file.
        MillscanError: The quantized encoder disagrees with the original.
    """
    from onnxruntime import quantization

    from millscan.learn.training.networks.dino import build_dino_encoder

    model = build_dino_encoder(weights_path, INPUT_SHAPE_PX, _FEATURE_BLOCKS)
    output_directory.mkdir()
    save_keras_and_onnx(model, output_directory)
    with suppress_quantizer_warnings():
        quantization.quantize_dynamic(
            output_directory / ONNX_FILE,
            output_directory / ONNX_FILE,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # prevents accumulator overflow on a CPU without VNNI
            extra_options={"MatMulConstBOnly": True},
        )
    encoder = load_patch_encoder(output_directory, thread_count=get_cpu_count())
    if (
        not (encoder(crops) * np.asarray(model(crops))).sum(axis=-1).mean()
        >= _MIN_COSINE_SIMILARITY
    ):
        raise MillscanError(EXPORT_MISMATCH_MESSAGE)
    return encoder


def fit_pca_projection(tokens: FloatArray) -> FloatArray:
    """Return a float32 (C, K) projection onto the K <= 128 principal components, partly whitened.

    Args:
        tokens: (..., C) encoder outputs for defect-free frames.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(tokens.reshape(-1, tokens.shape[-1]).T))
    top_components = np.s_[: -_PCA_COMPONENT_COUNT - 1 : -1]
    gains = (eigenvalues[top_components] / eigenvalues[-1]).clip(1e-6) ** -_WHITENING_EXPONENT
    return np.ascontiguousarray(eigenvectors[:, top_components] * gains, np.float32)


def select_coreset(embeddings: Sequence[FloatArray], rng: Generator) -> FloatArray:
    """Return a float32 (M, K) subset that covers the patches, by greedy farthest-point sampling.

    Args:
        embeddings: One (..., K) array of patch embeddings per frame.
        rng: Draws the candidates, and the random projection in which distances are measured.
    """
    all_embeddings = np.vstack([array.reshape(-1, array.shape[-1]) for array in embeddings])
    candidates = all_embeddings[rng.permutation(len(all_embeddings))[:_MAX_CANDIDATE_COUNT]].astype(
        np.float32
    )
    projected = (
        rng.standard_normal((_RANDOM_PROJECTION_DIMENSIONS, candidates.shape[1]), np.float32)
        @ candidates.T
    )
    # `min_distances` is half the squared distance to the nearest selected candidate.
    half_squared_norms, min_distances = (
        np.square(projected).sum(axis=0) / 2,
        np.full(len(candidates), np.inf, np.float32),
    )
    selected_indices = [0]
    for _ in range(min(_CORESET_SIZE, len(candidates) // 4)):
        last_index = selected_indices[-1]
        np.minimum(
            min_distances,
            half_squared_norms
            + half_squared_norms[last_index]
            - projected[:, last_index] @ projected,
            out=min_distances,
        )
        selected_indices.append(int(min_distances.argmax()))
    return np.asarray(candidates[selected_indices])


def compute_out_of_fold_distances(
    embeddings: Sequence[FloatArray],
    folds: NDArray[np.intp],
    is_inlier: NDArray[np.bool_],
    rng: Generator,
) -> list[FloatArray]:
    """Return each frame's nearest-neighbor distances to a memory bank built from the other folds.

    Args:
        embeddings: One (crops, rows, columns, K) array of patch embeddings per frame.
        folds: (frames,) fold of each frame.
        is_inlier: (frames,) mask of the frames that may contribute to a memory bank.
        rng: Used for coreset selection.

    Returns:
        One float32 (crops, rows, columns) array per frame.
    """
    banks_by_fold = {
        fold: select_coreset(list(compress(embeddings, is_inlier & (folds != fold))), rng)
        for fold in np.unique(folds)
    }
    return [
        compute_nearest_distances(banks_by_fold[fold], frame_embeddings)
        for frame_embeddings, fold in zip(embeddings, folds, strict=True)
    ]
