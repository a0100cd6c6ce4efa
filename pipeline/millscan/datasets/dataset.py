"""The data model of a labeled image dataset, and the log of the problems found in it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import cv2
import numpy as np

from millscan.config.recipe import Recipe
from millscan.core.arrays import BoxArray, FloatArray, GrayImage
from millscan.core.errors import ConfigError, UnreadableError
from millscan.core.finds import BACKGROUND_LABEL, UNREVIEWED_LABEL
from millscan.images.reader import ImageReader

SplitName = Literal["train", "test"]
DEFECT_FREE_CLASS_NAMES = frozenset({"background", "clean", "free", "good", "normal", "ok"})
MAX_BOXES_PER_IMAGE = 10_000
TOO_MANY_BOXES_MESSAGE = f"over {MAX_BOXES_PER_IMAGE:,} boxes in one image"
_ASPECT_RATIO_TOLERANCE = 0.02  # relative difference between the x and y scale factors
_CLIP_TOLERANCE_PX = (
    2  # annotation tools differ on whether the right and bottom edges are inclusive
)
_UNIT_OCTAGON = np.array(
    [(np.cos(angle), np.sin(angle)) for angle in np.arange(8) * np.pi / 4], np.float32
)


class LabeledBox(NamedTuple):
    """A ground-truth bounding box.

    Attributes:
        label: The class name.
        xyxy: The left, top, right and bottom edges.
        is_normalized: Whether the coordinates are fractions of the image size instead of pixels.
        outline: (N, 2) x and y vertices of the convex hull, in the units of `xyxy`. None if the
            annotation is only a box.
    """

    label: str
    xyxy: tuple[float, float, float, float]
    is_normalized: bool = False
    outline: FloatArray | None = None

    @classmethod
    def from_points(
        cls, label: str, points: Any, radius: float = 0, *, is_normalized: bool = False
    ) -> Self:
        """Return the bounding box and convex hull of a set of points.

        Args:
            label: The class name.
            points: x and y coordinates, in any shape that can be reshaped to (N, 2).
            radius: The distance by which each point is dilated, in the units of `points`.
            is_normalized: Whether `points` are fractions of the image size instead of pixels.

        Raises:
            ValueError: `points` is empty, or has a coordinate that is not finite.
        """
        coordinates = np.asarray(points, np.float32).reshape(-1, 2)
        if not np.isfinite(coordinates).all() or not len(coordinates):
            raise ValueError("a shape with no place")
        dilated_points = cv2.convexHull(coordinates) + np.float32(radius) * _UNIT_OCTAGON
        # Dilation must not extend a shape past the top or left image border.
        outline = np.maximum(dilated_points.reshape(-1, 2), np.minimum(coordinates.min(axis=0), 0))
        outline = cv2.convexHull(outline)[:, 0]
        x0, y0, x1, y1 = np.r_[outline.min(axis=0), outline.max(axis=0)].tolist()
        return cls(label, (x0, y0, x1, y1), is_normalized, outline)


@dataclass(slots=True)
class Sample:
    """One image and its annotations, before the image is decoded.

    Attributes:
        path: The image file.
        label: The image-level class, if any.
        boxes: The ground-truth boxes.
        piece: The name of the piece that the image shows, if known.
        split: The split that the image is in. None if the dataset has no split.
        image_loader: Returns the pixels of a frame that `path` alone does not identify.
        mask_paths: The mask files from which `boxes` were extracted.
        declared_size: The (width, height) in pixels that the annotations state.
    """

    path: Path
    label: str | None = None
    boxes: list[LabeledBox] = field(default_factory=list)
    piece: str | None = None
    split: SplitName | None = None
    image_loader: Callable[[], GrayImage] | None = None
    mask_paths: Sequence[Path] = ()
    declared_size: tuple[float, float] | None = None


class ProblemLog:
    """The non-fatal problems in a dataset, as the affected files or classes grouped by kind."""

    def __init__(self) -> None:
        self._names_by_kind: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, kind: str, name: object) -> None:
        """Record the file or class `name` under the description `kind`. Duplicates are ignored."""
        self._names_by_kind[kind][str(name)] = None

    def format_lines(self) -> list[str]:
        """Return one line per kind of problem, with its count and its first five names."""
        return [
            f"{kind} ({len(names)}): {', '.join(list(names)[:5])}{', ...' * (len(names) > 5)}"
            for kind, names in self._names_by_kind.items()
        ]


@dataclass(frozen=True, slots=True, eq=False)
class LoadedSample:
    """A sample with its decoded image, and its boxes in that image's pixels.

    Attributes:
        sample: The sample that was read.
        image: (H, W) uint8 image.
        xyxy: (N, 4) int32 ground-truth boxes, clipped to the image.
        labels: The class of each row of `xyxy`.
        unreviewed_xyxy: (M, 4) int32 regions to ignore, such as unreviewed detections. They are
            neither defects nor background.
        outlines: For each row of `xyxy`, the (K, 2) vertices of its convex hull, or None.
    """

    sample: Sample
    image: GrayImage
    xyxy: BoxArray
    labels: list[str]
    unreviewed_xyxy: BoxArray
    outlines: list[FloatArray | None]


@dataclass(slots=True)
class Dataset:
    """An index of labeled images.

    Attributes:
        root: The directory that the dataset was loaded from.
        samples: The usable samples.
        problems: The problems found while loading and reading.
        harmless_classes: The classes that are not defects.
        background_class: The class of a candidate that matches no ground-truth box.
        declared_classes: The classes that the layout declares, with or without samples.
        metadata: Descriptive fields, such as COCO's `info`.
        recipe: The recipe that detected the boxes, if they come from a run.
    """

    root: Path
    samples: list[Sample]
    problems: ProblemLog = field(default_factory=ProblemLog)
    harmless_classes: set[str] = field(default_factory=set)
    background_class: str = BACKGROUND_LABEL
    declared_classes: set[str] = field(default_factory=set)
    metadata: dict[str, object] = field(default_factory=dict)
    recipe: Recipe | None = None

    @property
    def has_boxes(self) -> bool:
        """Whether any sample has a box."""
        return any(sample.boxes for sample in self.samples)

    @property
    def has_image_labels(self) -> bool:
        """Whether any sample has an image-level class."""
        return any(sample.label for sample in self.samples)

    @property
    def is_split(self) -> bool:
        """Whether the samples are assigned to training and test splits."""
        return any(sample.split for sample in self.samples)

    def select_split(self, split_name: SplitName) -> Self:
        """Return a shallow copy with only the samples in `split_name`, or self if unsplit.

        Raises:
            ConfigError: That split is empty.
        """
        if not self.is_split:
            return self
        samples = [sample for sample in self.samples if sample.split == split_name]
        if not samples:
            raise ConfigError(f"The `{split_name}` split of {self.root} contains no images.")
        return replace(self, samples=samples)

    def merge_training_samples(self, other: Dataset) -> None:
        """Add the training samples and harmless classes of `other` to this dataset.

        Samples of a piece that is in this dataset's test split are skipped.

        Raises:
            ConfigError: Only one of the datasets has image-level labels, or the training split of
                `other` is empty.
        """
        if other.has_image_labels != self.has_image_labels:
            raise ConfigError(
                f"{other.root} and {self.root} cannot be merged: only one has image-level labels."
            )
        split_name: SplitName | None = "train" if self.is_split else None
        test_pieces = {sample.piece for sample in self.samples if sample.split == "test"} - {None}
        new_samples = (
            sample
            for sample in other.select_split("train").samples
            if sample.piece not in test_pieces
        )
        self.samples += [replace(sample, split=split_name) for sample in new_samples]
        self.harmless_classes |= other.harmless_classes

    def create_no_samples_error(self) -> ConfigError:
        """Return the error to raise when every sample was excluded, which lists the reasons."""
        return ConfigError(
            "\n".join([f"No usable images in {self.root}.", *self.problems.format_lines()])
        )

    def format_relative_path(self, path: Path) -> str:
        """Return `path` with forward slashes, and relative to `root` if it is under it."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def read_samples(self, bit_depth: int | None = None) -> Iterator[LoadedSample]:
        """Decode and yield each usable sample. Skipped samples are recorded in `problems`.

        Args:
            bit_depth: The number of significant bits per pixel in the image files, if specified.
        """
        reader = ImageReader()
        for sample in self.samples:
            name = self.format_relative_path(sample.path)
            try:
                image = (
                    sample.image_loader()
                    if sample.image_loader
                    else reader.read_first_image(sample.path, bit_depth)
                )
            except UnreadableError as error:
                self.problems.add("Damaged images, or missing ones, left out", f"{name} ({error})")
                continue
            size = np.array(image.shape[::-1] * 2)
            if (scale := self._compute_label_scale(sample, size)) is None:
                continue
            scaled_xyxy = np.array(
                [
                    np.multiply(box.xyxy, size if box.is_normalized else scale)
                    for box in sample.boxes
                ]
            ).reshape(-1, 4)
            clipped_xyxy = scaled_xyxy.clip(0, size)
            if not (clipped_xyxy[:, 2:] > clipped_xyxy[:, :2]).all():
                self.problems.add("Images with an empty box or one outside them, left out", name)
                continue
            if (abs(clipped_xyxy - scaled_xyxy) > _CLIP_TOLERANCE_PX).any():
                self.problems.add("Images with a box partly outside them, which was trimmed", name)
            xyxy = np.c_[np.floor(clipped_xyxy[:, :2] + 0.01), np.ceil(clipped_xyxy[:, 2:] - 0.01)]
            xyxy[:, :2] = np.minimum(xyxy[:, :2], size[:2] - 1)
            xyxy[:, 2:] = np.maximum(xyxy[:, 2:], xyxy[:, :2] + 1)
            boxes, is_reviewed = (
                xyxy.astype(np.int32),
                np.array([box.label != UNREVIEWED_LABEL for box in sample.boxes], bool),
            )
            reviewed_boxes = [box for box in sample.boxes if box.label != UNREVIEWED_LABEL]
            outlines = [_scale_outline(box, size[:2], scale[:2]) for box in reviewed_boxes]
            labels = [box.label for box in reviewed_boxes]
            yield LoadedSample(
                sample, image, boxes[is_reviewed], labels, boxes[~is_reviewed], outlines
            )

    def _compute_label_scale(self, sample: Sample, size: Any) -> Any:
        """Return the (4,) factors from the declared size to `size`, which is (W, H, W, H).

        Returns None if the sample has boxes and the two aspect ratios differ.
        """
        scale = size / np.tile(sample.declared_size or size[:2], 2)
        if sample.boxes and (scale != 1).any():
            declared_size = "{:g} x {:g}".format(*(size / scale)[:2])
            name = (
                f"{self.format_relative_path(sample.path)} "
                f"({size[0]} x {size[1]}, labelled at {declared_size})"
            )
            if abs(scale[0] / scale[1] - 1) > _ASPECT_RATIO_TOLERANCE:
                self.problems.add("Images of another shape than their labels state, left out", name)
                return None
            self.problems.add(
                "Images of another size than their labels state, which were scaled", name
            )
        return scale


def _scale_outline(box: LabeledBox, size: Any, scale: Any) -> FloatArray | None:
    """Return the outline of `box` in image pixels, clipped to `size`, or None if it has none."""
    if box.outline is None:
        return None
    return np.asarray(
        (box.outline * (size if box.is_normalized else scale)).clip(0, size), np.float32
    )
