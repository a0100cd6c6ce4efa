"""The detections of one frame as a columnar table, and the built-in labels and doubts."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, FloatArray, GrayImage, pack_array, unpack_array

UNCLASSIFIED_LABEL = "unclassified"
"""The label of a detection that no model has classified."""

UNKNOWN_LABEL = "unknown"
"""The label of a detection that is outside the model's training distribution."""

UNREVIEWED_LABEL = "unreviewed"
"""In a labeled dataset, the label of a detection that nobody has reviewed."""

RESERVED_LABELS = frozenset({UNCLASSIFIED_LABEL, UNKNOWN_LABEL, UNREVIEWED_LABEL})

BACKGROUND_LABEL = "background"
"""The label that a reviewer assigns to a false positive."""

UNFAMILIAR_SURFACE_DOUBT = "the surface is unlike those that the model learnt from"
GROSS_DAMAGE_DOUBT = "gross damage that the model did not find"

CANDIDATE_KIND_COUNT = 9
"""The number of candidate kinds of the `adaptive` finder: see `config.adaptive.CANDIDATE_KINDS`."""

ObjectArray = NDArray[np.object_]
BoolArray = NDArray[np.bool_]


class Extraction(NamedTuple):
    """The intermediate result that one finder passes from the extract stage to the merge stage.

    Attributes:
        payload: Finder-specific data.
        candidate_count: The total number of candidates in the frame. If it exceeds the recipe's
            `max_regions`, `payload` does not contain all of them.
        is_output_full: Whether a network's fixed-size output had no row below the threshold, so
            that the number of candidates is unknown.
    """

    payload: Any = None
    candidate_count: int = 0
    is_output_full: bool = False


@dataclass(slots=True, eq=False)
class Finds:
    """The N detections in a frame, with an array for each property. A clean frame has no rows.

    Each pipeline stage fills in its own columns, whose shape is (N,) unless stated otherwise.
    `first + second` concatenates the rows, and returns the other operand itself if one is empty.

    Attributes:
        xyxy: (N, 4) boxes in working pixels.
        measured_xyxy: (N, 4) bounds of the defect's own pixels, which give its size. The merge
            stage sets them, and they contain `xyxy` if the defect cannot be segmented.
        strength: The anomaly score, which is about 1 for a barely detectable anomaly. It is NaN for
            a detection by the `detector` finder.
        strength_by_kind: (N, CANDIDATE_KIND_COUNT) anomaly scores of the `adaptive` finder, before
            its thresholds are applied. They are 0 for other finders.
        labels: The class names.
        scores: The confidence, from 0 to 1.
        dismissed: Whether the detection was classified as harmless.
        doubts: The reason why the model's prediction is unreliable, or None.
        is_nested: Whether the detection lies inside another one's box. It then counts only if the
            enclosing detection is dismissed.
        max_harmless_length_px: The length up to which a dismissed detection may grow over later
            frames and still be harmless, in working pixels.
        edge_distance_px: The distance to the nearer side edge of the metal, in source pixels. It is
            infinite if no edge is in view.
        area_px: The measured area, or else the area within the outline, in working pixels. It is
            NaN if there is only a box.
        component_ids: Equal for detections that are parts of one connected component, such as a
            crack that a finder reported in two parts. It is -1 before the merge stage.
        outlines: The detection's closed contours, each a (point count, 1, 2) array of x and y. It
            is None if there is only a box.
        thumbnails: The JPEG-encoded thumbnails, which are empty until they are created.
        box_features: (N, 5) features, for a model with harmless classes. See
            `millscan.finders.postprocessing.applicability_domain`.
        crops: (N, size, size) classifier inputs, which are discarded after inference.
    """

    xyxy: BoxArray
    measured_xyxy: BoxArray
    strength: FloatArray
    strength_by_kind: FloatArray
    labels: ObjectArray
    scores: FloatArray
    dismissed: BoolArray
    doubts: ObjectArray
    is_nested: BoolArray
    max_harmless_length_px: FloatArray
    edge_distance_px: FloatArray
    area_px: FloatArray
    component_ids: NDArray[np.int32]
    outlines: ObjectArray
    thumbnails: ObjectArray
    box_features: FloatArray
    crops: GrayImage

    @classmethod
    def of(cls, xyxy: Any, strength: Any = 1, by_kind: Any = 0) -> Self:
        """Create unclassified detections from boxes, with scores of `strength / (1 + strength)`.

        Args:
            xyxy: (N, 4) boxes in working pixels, or an empty sequence. The coordinates are
                truncated to integers.
            strength: The anomaly score of each box, or a single value for all.
            by_kind: The `strength_by_kind` row of each box, or a single value for all.

        Raises:
            ValueError: `xyxy` is neither empty nor of shape (N, 4).
        """
        raw_boxes = np.asarray(xyxy)
        if raw_boxes.size and (raw_boxes.ndim != 2 or raw_boxes.shape[1] != 4):
            raise ValueError(
                f"xyxy must have the shape (N, 4) as x0, y0, x1, y1, not {raw_boxes.shape}"
            )
        # NaN is cast to an empty box, which is rejected when a finder's output is validated.
        with np.errstate(invalid="ignore"):
            boxes = raw_boxes.astype(np.int32).reshape(-1, 4)
        row_count = len(boxes)
        strengths = np.full(row_count, strength, np.float32)
        return cls(
            xyxy=boxes,
            measured_xyxy=boxes.copy(),
            strength=strengths,
            strength_by_kind=np.full((row_count, CANDIDATE_KIND_COUNT), by_kind, np.float32),
            labels=np.full(row_count, UNCLASSIFIED_LABEL, object),
            scores=strengths / (1 + strengths),
            dismissed=np.zeros(row_count, bool),
            doubts=np.full(row_count, None, object),
            is_nested=np.zeros(row_count, bool),
            max_harmless_length_px=np.full(row_count, np.inf, np.float32),
            edge_distance_px=np.full(row_count, np.inf, np.float32),
            area_px=np.full(row_count, np.nan, np.float32),
            component_ids=np.full(row_count, -1, np.int32),
            outlines=np.full(row_count, None, object),
            thumbnails=np.full(row_count, b"", object),
            box_features=np.zeros((row_count, 5), np.float32),
            crops=np.empty((row_count, 0, 0), np.uint8),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_finds, tuple(map(pack_array, self._get_columns()))

    def __len__(self) -> int:
        return len(self.xyxy)

    def __add__(self, other: Self) -> Self:
        if not (len(self) and len(other)):
            return self if len(self) else other
        return type(self)(
            *map(np.concatenate, zip(self._get_columns(), other._get_columns(), strict=True))
        )

    def filter_rows(self, rows: NDArray[Any]) -> Self:
        """Return a copy with only the selected `rows`: a boolean mask or an array of indices."""
        return type(self)(*(column[rows] for column in self._get_columns()))

    def _get_columns(self) -> tuple[NDArray[Any], ...]:
        return cast(tuple[NDArray[Any], ...], _COLUMN_GETTER(self))


_COLUMN_GETTER = attrgetter(*(column.name for column in fields(Finds)))


def _unpack_finds(*columns: tuple[Any, ...]) -> Finds:
    """Rebuild `Finds` from one tuple of `unpack_array` arguments per column."""
    return Finds(*(unpack_array(*column) for column in columns))
