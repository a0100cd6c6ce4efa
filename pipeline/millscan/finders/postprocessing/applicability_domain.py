"""The applicability domain of a model: the range of its training data, in which it is trusted.

A network receives every detection resized to one size, and is confident even on out-of-distribution
inputs. Training therefore also records simple statistics: the features of the most extreme examples
of each class, and the range of the surface features. They are stored in the model directory, as
`experience.json`.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from millscan.config.recipe import RegionSettings
from millscan.config.settings import SettingsModel
from millscan.core.arrays import BoxArray, FloatArray, GrayImage, jit_compile, to_read_only
from millscan.core.errors import ConfigError
from millscan.core.finds import UNFAMILIAR_SURFACE_DOUBT, BoolArray, Finds
from millscan.core.parameters import declare_parameter
from millscan.images.cells import CELL_PX
from millscan.images.region import Region, find_region
from millscan.images.tile_statistics import TileStatistics, measure_tiles

FORMAT = 1
APPLICABILITY_DOMAIN_FILE = "experience.json"

BoxFeatures = tuple[float, float, float, float, float]
"""A box's longer and shorter side in working pixels, then three contrasts relative to the
surrounding metal: of its darkest pixel, of its brightest pixel, and its standard deviation.
"""

# The word that a doubt uses for each exceeded feature.
_FEATURE_COMPARATIVES = ("longer", "wider", "darker", "brighter", "rougher")
# Differences up to these are insignificant, so they are added to each example's features.
_FEATURE_TOLERANCES = declare_parameter(
    "domain.feature_tolerances", np.array([4, 4, 0.05, 0.05, 0.01], np.float32)
)
# The ratio of a limit to its example, for a class with very many examples.
_LIMIT_MARGIN_FACTOR = declare_parameter("domain.limit_margin_factor", 1.2)
# These derive a second limit from each limit, for larger boxes of lower contrast.
_FAINT_LIMIT_FACTORS = declare_parameter(
    "domain.faint_limit_factors", np.array([2, 2, 0.6, 0.6, 0.6], np.float32)
)
# The second limit is kept only if its dark and bright contrasts are at most this.
_MAX_FAINT_CONTRAST = declare_parameter("domain.max_faint_contrast", 0.75)
# The factor that widens the range of each surface feature, for very many training images.
_SURFACE_MARGIN_FACTOR = declare_parameter("domain.surface_margin_factor", 1.4)
# The width of the ring around a box in which the background level is measured.
_BACKGROUND_RING_PX = declare_parameter("domain.background_ring_px", 3)
# Gray levels added before a ratio is computed.
_LEVEL_OFFSET = declare_parameter("domain.level_offset", 8)


class ApplicabilityDomain(SettingsModel):
    """The limits of the box and surface features on which a model was trained."""

    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    limits: dict[str, tuple[BoxFeatures, ...]] = Field(
        description="By class. A detection is in the domain if one limit bounds all its features."
    )
    endless: tuple[str, ...] = Field(
        default=(), description="Classes with an example that spans the full height of a frame."
    )
    surface: tuple[tuple[float, float], ...] | None = Field(
        default=None, description="The range of each value of `compute_surface_features`."
    )

    def is_surface_in_domain(self, tile_statistics: TileStatistics) -> bool:
        """Return whether the surface features of a frame's `tile_statistics` are all in range.

        The result is also True if no range is recorded, or the frame has too little metal.
        """
        features = compute_surface_features(tile_statistics)
        return self.surface is None or not any(
            value < low or value > high
            for value, (low, high) in zip(features.tolist(), self.surface, strict=True)
        )

    def compute_limit_ratios(self, label: str, box_features: FloatArray) -> FloatArray:
        """Divide the (5,) `box_features` by the best-fitting limit of the class `label`.

        Returns:
            (5,) ratios, where above 1 is out of the domain. Zeros if the class has no limits.
        """
        if (limits := self._limit_arrays.get(label)) is None:
            return np.zeros(5, np.float32)
        ratios = box_features[:, None] / limits
        return ratios[:, ratios.max(axis=0).argmin()]

    def is_within_any_class(self, labels: Iterable[str], box_features: FloatArray) -> BoolArray:
        """Return an (N,) mask of the (N, 5) `box_features` within a limit of any of `labels`.

        A class without limits accepts all features.
        """
        limits = [self._limit_arrays.get(label, np.full((5, 1), np.inf)) for label in labels]
        return (
            np.count_nonzero((box_features[:, :, None] <= np.hstack(limits)).all(axis=1), axis=1)
            > 0
        )

    @cached_property
    def _limit_arrays(self) -> dict[str, FloatArray]:
        """The limits of each class that has any, as a (5, K) array."""
        return {
            label: np.array(rows, np.float32).T.copy()
            for label, rows in self.limits.items()
            if rows
        }

    def get_max_length_px(self, label: str) -> float:
        """Return the maximum in-domain length of the class `label`, in working pixels.

        It is infinite if the class has no limits or is in `endless`.
        """
        limits = self._limit_arrays.get(label)
        return math.inf if limits is None or label in self.endless else float(limits[0].max())

    def save(self, model_directory: Path) -> None:
        """Write the domain to `experience.json` in `model_directory`."""
        (model_directory / APPLICABILITY_DOMAIN_FILE).write_text(
            self.model_dump_json() + "\n", "utf-8"
        )


class ApplicabilityDomainBuilder:
    """An accumulator that builds an `ApplicabilityDomain` from training images."""

    def __init__(self) -> None:
        self._box_features_by_label: dict[str, list[FloatArray]] = {}
        self._full_height_labels: set[str] = set()
        self._surface_features: list[FloatArray] = []

    def add_image(
        self,
        image: GrayImage,
        xyxy: BoxArray,
        labels: Sequence[str | None],
        region_settings: RegionSettings,
    ) -> None:
        """Record the surface features of one image, and the box features of its examples.

        Args:
            image: An (H, W) uint8 working image.
            xyxy: The (N, 4) boxes of its examples, in working pixels.
            labels: The class of each box. A box whose label is None is skipped.
            region_settings: The settings for computing the image's ROI.
        """
        region = find_region(image, region_settings)
        surface_features = compute_surface_features(measure_tiles(image, region, region_settings))
        self._surface_features += [surface_features] if np.isfinite(surface_features).all() else []
        for label, box, box_features in zip(
            labels, xyxy, compute_box_features(image, xyxy, region), strict=True
        ):
            if label:
                self._box_features_by_label.setdefault(label, []).append(box_features)
                self._full_height_labels |= (
                    {label} if box[3] - box[1] >= 0.95 * len(image) else set()
                )

    def build(self) -> ApplicabilityDomain:
        """Return the domain of all added images, with margins that are wider for fewer samples."""
        limits = {
            label: _compute_class_limits(np.array(self._box_features_by_label[label]))
            for label in sorted(self._box_features_by_label)
        }
        surface = None
        if self._surface_features:
            margin_factor = _SURFACE_MARGIN_FACTOR + 1 / math.sqrt(len(self._surface_features))
            low, high = np.quantile(self._surface_features, [0.002, 0.998], axis=0)
            surface = (
                np.c_[np.maximum(low / margin_factor - 0.002, 0), high * margin_factor + 0.002]
                .round(4)
                .tolist()
            )
        return ApplicabilityDomain(
            limits=limits, endless=tuple(sorted(self._full_height_labels)), surface=surface
        )


def read_applicability_domain(
    model_directory: Path, harmless_classes: Iterable[str]
) -> ApplicabilityDomain:
    """Read the `experience.json` in `model_directory`.

    If the file does not exist, return a default domain, in which a detection of `harmless_classes`
    can be dismissed only if it is small or has low contrast.

    Raises:
        ConfigError: The file is corrupt or has a newer format.
    """
    path = model_directory / APPLICABILITY_DOMAIN_FILE
    if not path.exists():
        small_limit, faint_limit = (48, 48, 9, 9, 9), (256, 256, 0.7, 0.7, 0.25)
        return ApplicabilityDomain(
            limits=dict.fromkeys(harmless_classes, (small_limit, faint_limit))
        )
    try:
        return ApplicabilityDomain.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise ConfigError(
            f"{path} is damaged, or is from a newer millscan. Restore it, or upgrade millscan."
        ) from error


def flag_out_of_domain_finds(
    finds: Finds,
    domain: ApplicabilityDomain,
    fallback_label: str,
    *,
    is_in_domain: bool,
    row_mask: BoolArray | None = None,
) -> None:
    """Set a doubt, in place, on each labeled detection outside a model's applicability domain.

    A defect keeps its class. A dismissed detection with a doubt becomes a defect, labeled
    `fallback_label` and scored `1 - score`. One that stays dismissed gets `max_harmless_length_px`.

    Args:
        finds: The detections, with their labels and `box_features`.
        domain: The applicability domain of the model that labeled them.
        fallback_label: The label for an unrecognized detection. Rows that have it are skipped.
        is_in_domain: Whether the frame's surface is in the domain. If not, all rows get a doubt.
        row_mask: An (N,) mask of the rows to check. None means all.
    """
    for i in range(len(finds)) if row_mask is None else np.flatnonzero(row_mask):
        if (label := finds.labels[i]) == fallback_label:
            continue
        ratios = domain.compute_limit_ratios(label, finds.box_features[i])
        if not is_in_domain:
            finds.doubts[i] = UNFAMILIAR_SURFACE_DOUBT
        elif ratios.max() > 1:
            finds.doubts[i] = (
                f"{_FEATURE_COMPARATIVES[ratios.argmax()]} than any such {label} "
                "that the model knows"
            )
        if finds.dismissed[i] and finds.doubts[i]:
            finds.labels[i], finds.dismissed[i] = fallback_label, False
            finds.scores[i] = 1 - finds.scores[i]
        elif finds.dismissed[i]:
            finds.max_harmless_length_px[i] = domain.get_max_length_px(label)


def compute_surface_features(tile_statistics: TileStatistics) -> FloatArray:
    """Return the (4,) surface features of the frame that `tile_statistics` describes.

    They are its noise, texture along y, total texture and non-uniformity, each as a standard
    deviation relative to the gray level. They are NaN if the frame has too little metal.
    """
    return np.sqrt(tile_statistics.median_features[1:])


def compute_box_features(image: GrayImage, xyxy: BoxArray, region: Region) -> FloatArray:
    """Return an (N, 5) float32 array with the `BoxFeatures` of each box.

    Args:
        image: An (H, W) uint8 working image.
        xyxy: (N, 4) boxes, in working pixels.
        region: The ROI. Pixels beyond the metal's sides, such as the belt, are ignored.
    """
    box_features = np.empty((len(xyxy), 5), np.float32)
    _write_box_features(
        to_read_only(image),
        to_read_only(xyxy.astype(np.int32)),
        to_read_only(region.edge_columns),
        box_features,
    )
    return box_features


def _compute_class_limits(box_features: FloatArray) -> tuple[BoxFeatures, ...]:
    """Return the Pareto front of one class's examples, with a margin that is wider for fewer."""
    limits = (box_features + _FEATURE_TOLERANCES) * np.float32(
        _LIMIT_MARGIN_FACTOR + 2 / math.sqrt(len(box_features))
    )
    # Low-contrast defects have no sharp outline, so their boxes vary most and may be larger.
    faint_limits = limits * _FAINT_LIMIT_FACTORS
    is_faint = faint_limits[:, 2:4].max(axis=1) <= _MAX_FAINT_CONTRAST
    pareto_front = np.empty((0, 5), np.float32)
    for i in np.argsort(-np.log(limits).sum(axis=1), kind="stable"):
        if (limits[i] <= pareto_front).all(axis=1).any():
            continue
        # In a large class, an isolated outlier is probably mislabeled, so it is skipped.
        if len(box_features) < 200 or np.count_nonzero((box_features[i] <= limits).all(axis=1)) > 1:
            pareto_front = np.vstack(
                [pareto_front, limits[i], *[faint_limits[i]] * int(is_faint[i])]
            )
    return tuple(
        map(tuple, (pareto_front if len(pareto_front) else limits).astype(float).round(2).tolist())
    )


@jit_compile
def _write_box_features(
    image: GrayImage, xyxy: BoxArray, edge_columns: Any, features: FloatArray
) -> None:
    """Fill the (N, 5) `features`. The background level is the median of a ring around each box."""
    height, width = image.shape
    for i in range(len(xyxy)):
        x0, y0, x1, y1 = xyxy[i]
        min_level, max_level, level_sum, square_sum, count = 255, 0, 0, 0, 0
        ring_histogram = np.zeros(256, np.int32)
        for y in range(max(y0 - _BACKGROUND_RING_PX, 0), min(y1 + _BACKGROUND_RING_PX, height)):
            # The metal's column range, excluding the cells that contain its edges.
            nearby_edges = edge_columns[max(y // CELL_PX - 2, 0) : y // CELL_PX + 3]
            left, right = nearby_edges[:, 0].max() * CELL_PX, nearby_edges[:, 1].min() * CELL_PX
            left, right = left + CELL_PX * (left > 0), right - CELL_PX * (right < width)
            is_box_row = y0 <= y < y1
            for x in range(
                max(x0 - _BACKGROUND_RING_PX, left), min(x1 + _BACKGROUND_RING_PX, right, width)
            ):
                level = image[y, x]
                if is_box_row and x0 <= x < x1:
                    min_level, max_level = min(min_level, level), max(max_level, level)
                    level_sum, square_sum, count = (
                        level_sum + level,
                        square_sum + level**2,
                        count + 1,
                    )
                else:
                    ring_histogram[level] += 1
        mean = level_sum / max(count, 1)
        background = (
            np.searchsorted(ring_histogram.cumsum(), ring_histogram.sum() / 2)
            if ring_histogram.any()
            else mean
        )
        features[i, 0], features[i, 1] = max(x1 - x0, y1 - y0), min(x1 - x0, y1 - y0)
        features[i, 2] = max(np.log((background + _LEVEL_OFFSET) / (min_level + _LEVEL_OFFSET)), 0)
        features[i, 3] = max(np.log((max_level + _LEVEL_OFFSET) / (background + _LEVEL_OFFSET)), 0)
        features[i, 4] = np.sqrt(max(square_sum / max(count, 1) - mean**2, 0)) / (
            background + _LEVEL_OFFSET
        )
