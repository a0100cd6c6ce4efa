"""Merging of the detections of one physical defect across frames and cameras."""

import math
from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL
from millscan.pieces.geometry import CameraTransform, FrameLocation, LineBox, compute_enclosing_box

_PLACEHOLDER_LABELS = {UNKNOWN_LABEL, UNCLASSIFIED_LABEL}
_MIN_CROSS_CAMERA_IOU = 0.25
_MIN_LINE_ASPECT_RATIO = 4  # length over width, for a fragment that may be part of a broken line
# The maximum box area of a misclassified part of a harmless object, relative to the dismissed part.
_MAX_CLIPPED_PART_AREA_RATIO = 0.6


class DefectFragment(NamedTuple):
    """One detection in one frame.

    Attributes:
        camera: The camera's name.
        frame_number: The frame's number in the camera's stream.
        box: The detection's box, extended by any part of the defect that was traced beyond it.
        frame_box: The bounds of the frame itself.
        label: The class label.
        is_dismissed: Whether the detection was classified as harmless.
        measured_box: The bounds of the defect's own pixels. None in a state of an older release.
        area: Its measured or outlined area, if it has one.
        component_id: See `Finds.component_ids`.
    """

    camera: str
    frame_number: int
    box: LineBox
    frame_box: LineBox
    label: str
    is_dismissed: bool
    measured_box: LineBox | None = None
    area: float | None = None
    component_id: int = -1


@dataclass(slots=True)
class Defect:
    """One or more merged detections. Lengths and areas are in line units.

    Attributes:
        key: The camera, frame number and detection index of its first fragment, which form its ID.
        start_location: The frame that contains its lowest y.
        box: The bounding box of all its fragments.
        edge_distance: The distance to the nearer edge of the metal. Infinite if that is unknown.
        fragments: The fragments with which a later frame's detections may still merge.
        label_votes: The summed box area and the maximum score for each label.
        is_dismissed: Whether all its fragments were classified as harmless.
        thumbnail: The JPEG of its largest fragment.
        thumbnail_box_area: The box area of that fragment.
        strength: The maximum anomaly score of its fragments, if any has one.
        joined_keys: The keys of the formerly separate defects that were merged into it.
        has_raised_alarm: Whether an alarm has been sent for it, or for a defect merged into it.
        doubt: The reason why its label is unreliable, if it is.
        max_harmless_size: The longest box side for which a dismissal remains valid.
        outline_area: Its measured or outlined area, if any of its fragments has one.
        measured_box: The bounding box of its fragments' own pixels. None on a line with no scale,
            and in a state of an older release.
    """

    key: tuple[str, int, int]
    start_location: FrameLocation
    box: LineBox
    edge_distance: float
    fragments: list[DefectFragment]
    label_votes: dict[str, tuple[float, float]]
    is_dismissed: bool
    thumbnail: bytes
    thumbnail_box_area: float
    strength: float | None = None
    joined_keys: list[tuple[str, int, int]] = field(default_factory=list)
    has_raised_alarm: bool = False
    doubt: str | None = None
    max_harmless_size: float = math.inf
    outline_area: float | None = None
    measured_box: LineBox | None = None

    @property
    def graded_box(self) -> LineBox:
        """The box that gives its position and size in rows, alarms and grading rules."""
        return self.measured_box or self.box

    @property
    def label(self) -> str:
        """The label with the largest area, where `unknown` counts at a quarter of its area."""
        if len(self.label_votes) == 1:
            return next(iter(self.label_votes))
        # A short fragment at a frame boundary is often unknown, so it is weak evidence.
        return max(
            self.label_votes,
            key=lambda label: self.label_votes[label][0] / (4 if label == UNKNOWN_LABEL else 1),
        )

    @property
    def score(self) -> float:
        """The maximum score among the fragments that have its label."""
        return self.label_votes[self.label][1]

    def merge_defect(self, other: Defect) -> None:
        """Merge `other` into this defect in place.

        The result is dismissed only if both are. Otherwise dismissed fragments extend its box, but
        do not determine its key, label or thumbnail.
        """
        if other.box[1] < self.box[1]:
            self.start_location = other.start_location
        self.outline_area = _compute_merged_area(self, other)
        if self.measured_box or other.measured_box:
            self.measured_box = compute_enclosing_box(self.graded_box, other.graded_box)
        self.box, self.edge_distance = (
            compute_enclosing_box(self.box, other.box),
            min(self.edge_distance, other.edge_distance),
        )
        self.fragments += other.fragments
        self.joined_keys += other.joined_keys
        self.has_raised_alarm |= other.has_raised_alarm
        if other.is_dismissed and not self.is_dismissed:
            return
        if self.is_dismissed and not other.is_dismissed:
            self.key, self.is_dismissed, self.label_votes, self.thumbnail_box_area = (
                other.key,
                False,
                {},
                0,
            )
        self.doubt = self.doubt or other.doubt
        self.max_harmless_size = max(self.max_harmless_size, other.max_harmless_size)
        self.strength = max(self.strength or 0, other.strength or 0) or None
        for label, (area, score) in other.label_votes.items():
            current_area, current_score = self.label_votes.get(label, (0, 0))
            self.label_votes[label] = (current_area + area, max(current_score, score))
        if other.thumbnail_box_area > self.thumbnail_box_area:
            self.thumbnail, self.thumbnail_box_area = other.thumbnail, other.thumbnail_box_area

    def revoke_oversized_dismissal(self) -> None:
        """Relabel a dismissed defect as `unknown` if its merged box exceeds `max_harmless_size`."""
        x0, y0, x1, y1 = self.box
        if self.is_dismissed and max(x1 - x0, y1 - y0) > self.max_harmless_size:
            self.doubt = f"longer than any {self.label} that the model knows"
            self.is_dismissed, self.label_votes = (
                False,
                {UNKNOWN_LABEL: (compute_box_area(self.box), 1 - self.score)},
            )


def _compute_merged_area(first: Defect, second: Defect) -> float | None:
    """Estimate the area of the union of two defects. One that has no area counts by its box."""
    if first.outline_area is None and second.outline_area is None:
        return None
    areas = [
        defect.outline_area or compute_box_area(defect.graded_box) for defect in (first, second)
    ]
    duplicate_area = sum(
        _compute_duplicate_area(*pair) for pair in product(first.fragments, second.fragments)
    )
    return min(
        max(sum(areas) - duplicate_area, *areas),
        compute_box_area(compute_enclosing_box(first.graded_box, second.graded_box)),
    )


def _compute_duplicate_area(a: DefectFragment, b: DefectFragment) -> float:
    """Estimate the area that both fragments include: in two cameras' overlap, or in one frame."""
    box_a, box_b = a.measured_box or a.box, b.measured_box or b.box
    shared_box = (
        _intersect_boxes(box_a, box_b)
        if a.camera == b.camera
        else _intersect_boxes(a.frame_box, b.frame_box)
    )
    return min(
        compute_box_area(_intersect_boxes(box, shared_box))
        * (area / compute_box_area(box) if area else 1)
        for box, area in ((box_a, a.area), (box_b, b.area))
    )


def compute_box_area(box: LineBox) -> float:
    """Return the area of `box`, or 0 if its width or length is negative."""
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


@dataclass(frozen=True, slots=True)
class DefectMerger:
    """The rules that decide which detections are fragments of one defect.

    Attributes:
        transforms: By camera name.
        tolerance: The maximum offset between two observations of a point, in line units.
        max_gap: The longest break that is bridged within one defect, in line units.
    """

    transforms: dict[str, CameraTransform]
    tolerance: float
    max_gap: float

    def merge_defects(self, open_defects: list[Defect], new_defects: list[Defect]) -> list[Defect]:
        """Merge one frame's detections into the open defects, and return the new open defects.

        Args:
            open_defects: The defects that may still grow, oldest first. Of two that match, the
                older one is updated in place and the newer one is dropped.
            new_defects: One single-fragment defect per detection.
        """
        defects = open_defects + new_defects
        if not new_defects or len(defects) < 2:
            return defects
        boxes = np.array([_compute_fragment_bounds(defect) for defect in defects])
        new_boxes = boxes[len(open_defects) :, None]
        distances = np.maximum(
            new_boxes[..., :2] - boxes[:, 2:], boxes[:, :2] - new_boxes[..., 2:]
        ).max(axis=2)
        candidate_pairs = np.argwhere(
            np.tril(distances <= max(self.max_gap, self.tolerance), len(open_defects) - 1)
        )
        matched_pairs = [
            (len(open_defects) + i, j)
            for i, j in candidate_pairs.tolist()
            if any(
                self._is_same_defect(*pair)
                for pair in product(new_defects[i].fragments, defects[j].fragments)
            )
        ]
        parents = list(range(len(defects)))
        for pair in matched_pairs:
            target_index, source_index = sorted(_find_root(parents, index) for index in pair)
            if target_index != source_index:
                self._dismiss_clipped_part(defects[target_index], defects[source_index])
                if source_index < len(open_defects) and not (
                    defects[target_index].is_dismissed or defects[source_index].is_dismissed
                ):
                    # An alarm may already have been sent under this key.
                    defects[target_index].joined_keys.append(defects[source_index].key)
                defects[target_index].merge_defect(defects[source_index])
                parents[source_index] = target_index
        return [defect for index, defect in enumerate(defects) if parents[index] == index]

    def finalize_defects(
        self, open_defects: list[Defect], completed_position: float
    ) -> tuple[list[Defect], list[Defect]]:
        """Return the defects that may still grow, and those that are final.

        Args:
            open_defects: Their fragments that no later detection can reach are removed in place.
            completed_position: The y that every camera has passed, in line units.
        """
        min_end_y = completed_position - max(self.max_gap, self.tolerance)
        for defect in open_defects:
            defect.fragments = [
                fragment for fragment in defect.fragments if fragment.box[3] >= min_end_y
            ]
        return (
            [defect for defect in open_defects if defect.fragments],
            [defect for defect in open_defects if not defect.fragments],
        )

    def _dismiss_clipped_part(self, first: Defect, second: Defect) -> None:
        """Dismiss one of two matched defects, in place, if it is only the tip of the other.

        A frame boundary can separate a few rows from an insect or a chip, and those alone resemble
        a crack or a pit. The tip must be the smaller, weaker part, and add nothing to the width.
        """
        main, tip = (first, second) if first.is_dismissed else (second, first)
        if not main.is_dismissed or tip.is_dismissed or tip.doubt:
            return
        is_across_boundary = all(
            self._touches_frame_border(fragment, 1) for fragment in tip.fragments
        ) and not {fragment[:2] for fragment in tip.fragments} <= {
            fragment[:2] for fragment in main.fragments
        }
        if (
            is_across_boundary
            and main.box[0] - self.tolerance <= tip.box[0]
            and tip.box[2] <= main.box[2] + self.tolerance
            and tip.box[3] - tip.box[1] <= main.box[3] - main.box[1]
            and compute_box_area(tip.box)
            <= _MAX_CLIPPED_PART_AREA_RATIO * compute_box_area(main.box)
            and (tip.strength or math.inf) < (main.strength or 0)
        ):
            tip.is_dismissed, tip.label_votes, tip.max_harmless_size = True, {}, 0

    def _is_same_defect(self, a: DefectFragment, b: DefectFragment) -> bool:
        """Return whether two fragments should be merged into one defect.

        They must be on the same surface, and a dismissed fragment must not be much wider than an
        undismissed one. Across cameras, they must touch, and either overlap in the shared view or
        share a label at a frame border. Within a frame, they must share a label and be collinear,
        nested or one component. Across frames, they must share a label within `max_gap`, or touch
        at the frame borders.
        """
        if self.transforms[a.camera].surface_id != self.transforms[b.camera].surface_id:
            return False
        x_gap = max(a.box[0] - b.box[2], b.box[0] - a.box[2])
        y_gap = max(a.box[1] - b.box[3], b.box[1] - a.box[3])
        is_touching, has_same_label = max(x_gap, y_gap) <= self.tolerance, a.label == b.label
        # A short fragment beyond a frame's border is easily dismissed in error, but a wide patch of
        # surface texture is not.
        dismissed, other = (a, b) if a.is_dismissed else (b, a)
        if (
            a.is_dismissed != b.is_dismissed
            and _compute_width(dismissed) > 1.5 * _compute_width(other) + 2 * self.tolerance
        ):
            return False
        if a.camera != b.camera:
            is_truncated = self._touches_frame_border(a, 0) or self._touches_frame_border(b, 0)
            return is_touching and (
                self._overlaps_in_shared_view(a, b) or (has_same_label and is_truncated)
            )
        # Within a frame, the merge stage compares centers, and misses these three cases.
        if a.frame_number == b.frame_number:
            is_collinear = x_gap <= 0 and -self.tolerance <= y_gap <= self.max_gap
            is_broken_line = is_collinear and (_is_elongated(a) or _is_elongated(b))
            is_nested = compute_box_area(_intersect_boxes(a.box, b.box)) >= 0.9 * min(
                compute_box_area(a.box), compute_box_area(b.box)
            )
            return has_same_label and (
                is_broken_line
                or a.component_id == b.component_id >= 0
                or (is_nested and a.label not in _PLACEHOLDER_LABELS)
            )
        if has_same_label and max(x_gap, y_gap) <= self.max_gap:
            return True
        return is_touching and self._touches_frame_border(a, 1) and self._touches_frame_border(b, 1)

    def _touches_frame_border(self, fragment: DefectFragment, axis: int) -> bool:
        """Return whether `fragment` is within `tolerance` of a border on `axis` (0: x, 1: y)."""
        start_margin, end_margin = (
            fragment.box[axis] - fragment.frame_box[axis],
            fragment.frame_box[axis + 2] - fragment.box[axis + 2],
        )
        return min(start_margin, end_margin) <= self.tolerance

    def _overlaps_in_shared_view(self, a: DefectFragment, b: DefectFragment) -> bool:
        """Return whether two cameras' boxes reach the minimum IoU in the area that both see."""
        shared_view = _intersect_boxes(self._pad_box(a.frame_box), self._pad_box(b.frame_box))
        box_a, box_b = (
            _intersect_boxes(self._pad_box(a.box), shared_view),
            _intersect_boxes(self._pad_box(b.box), shared_view),
        )
        intersection_area = compute_box_area(_intersect_boxes(box_a, box_b))
        return intersection_area > _MIN_CROSS_CAMERA_IOU * (
            compute_box_area(box_a) + compute_box_area(box_b) - intersection_area
        )

    def _pad_box(self, box: LineBox) -> LineBox:
        """Expand `box` by `self.tolerance` on each side."""
        return (
            box[0] - self.tolerance,
            box[1] - self.tolerance,
            box[2] + self.tolerance,
            box[3] + self.tolerance,
        )


def _compute_fragment_bounds(defect: Defect) -> LineBox:
    """Return the box that encloses `defect.box` and the boxes of all its fragments."""
    return reduce(
        compute_enclosing_box, (fragment.box for fragment in defect.fragments), defect.box
    )


def _find_root(parents: list[int], index: int) -> int:
    """Return the root of `index` in the union-find forest `parents`."""
    while parents[index] != index:
        index = parents[index]
    return index


def _intersect_boxes(a: LineBox, b: LineBox) -> LineBox:
    """Return the intersection, whose edges are inverted if the boxes are disjoint."""
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def _compute_width(fragment: DefectFragment) -> float:
    return fragment.box[2] - fragment.box[0]


def _is_elongated(fragment: DefectFragment) -> bool:
    """Return whether the y extent is at least `_MIN_LINE_ASPECT_RATIO` times the x extent."""
    return fragment.box[3] - fragment.box[1] >= _MIN_LINE_ASPECT_RATIO * _compute_width(fragment)
