"""A simulated milled ingot on its belt: its outline, texture and defects.

Positions are scene coordinates in pixels. x runs across the belt, and y along it from the first row
of the scene.
"""

from dataclasses import dataclass, field
from typing import Self, cast

import cv2
import numpy as np
from numpy.random import Generator

from millscan.core.arrays import FloatArray
from millscan.simulation.ingot_defects import (
    GENERATORS_BY_CLASS,
    DefectPatch,
    generate_slag_inclusion,
    generate_smooth_noise,
    sample_log_uniform,
)

_SAMPLES_PER_PX = 8  # oversampling of the texture profile
_PROFILE_LENGTH_PX = 1 << 14  # a power of two, so that indices wrap with a bit mask
_CLEARANCE_PX = 40  # between a defect and the ingot's edge or another defect


@dataclass(frozen=True, slots=True, eq=False)
class IngotDefect:
    """A defect patch at a position in the scene.

    Attributes:
        label: The class, which may be a harmless one.
        x: The position of the patch's first column.
        y: The position of the patch's first row.
        patch: The defect's appearance.
    """

    label: str
    x: int
    y: int
    patch: DefectPatch

    @classmethod
    def from_box_corner(cls, label: str, x: int, y: int, patch: DefectPatch) -> Self:
        """Create a `label` defect with the top-left corner of `patch.mask`'s box at (`x`, `y`)."""
        left, top, _, _ = cv2.boundingRect(patch.mask.view(np.uint8))
        return cls(label, x - left, y - top, patch)

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        """The bounding box of the defect's mask, in scene coordinates."""
        left, top, width, height = cv2.boundingRect(self.patch.mask.view(np.uint8))
        return self.x + left, self.y + top, self.x + left + width, self.y + top + height


@dataclass(frozen=True, slots=True, eq=False)
class MillingTexture:
    """The arcs that a face mill leaves: nearly transverse in the middle, and steep near the sides.

    Attributes:
        profile: The brightness along the direction of travel, at 8 samples per pixel, with unit
            standard deviation.
        center_x: The x position of the cutter's axis.
        radius_px: The radius of the arcs. It is negative if they open the other way.
        strength: The amplitude, as a fraction of the metal's brightness.
        back_cut_strength: The relative amplitude of the crossing arcs from the cutter's trailing
            side.
        rotation_rad: The rotation of the whole pattern.
        mottle_strength_and_size: The amplitude, and the feature size in pixels, of an isotropic
            roughness that the camera adds.
    """

    profile: FloatArray
    center_x: float
    radius_px: float
    strength: float
    back_cut_strength: float
    rotation_rad: float = 0
    mottle_strength_and_size: tuple[float, float] = (0, 4)

    @classmethod
    def create_random(cls, rng: Generator, left_x: float, right_x: float) -> Self:
        """Create a random texture for metal that extends from `left_x` to `right_x`."""
        pitch_px = sample_log_uniform(rng, 6, 36)
        sample_count = _PROFILE_LENGTH_PX * _SAMPLES_PER_PX

        def generate_noise(feature_size_px: float) -> FloatArray:
            """Return `sample_count` values of smooth 1-D noise."""
            return generate_smooth_noise(rng, (1, sample_count), feature_size_px * _SAMPLES_PER_PX)[
                0
            ]

        phase = np.cumsum(1 + rng.uniform(0, 0.2) * generate_noise(300.0), dtype=np.float64)
        phase *= 2 * np.pi / (pitch_px * _SAMPLES_PER_PX)
        ridges = np.sin(phase) + rng.uniform(0, 0.5) * np.sin(2 * phase + rng.uniform(0, 6))
        profile = ridges * (1 + rng.uniform(0, 0.35) * generate_noise(pitch_px * 3))
        profile += rng.uniform(0, 0.5) * generate_noise(sample_log_uniform(rng, 2, 8))
        width = right_x - left_x
        return cls(
            (profile / profile.std()).astype(np.float32),
            center_x=(left_x + right_x) / 2 + rng.uniform(-0.04, 0.04) * width,
            radius_px=width * sample_log_uniform(rng, 0.58, 1.6) * rng.choice([-1, 1]),
            strength=sample_log_uniform(rng, 0.012, 0.085),
            back_cut_strength=float(rng.choice([0, 0, rng.uniform(0.1, 0.6)])),
            rotation_rad=float(rng.choice([0, 0, 0, rng.uniform(-1.57, 1.57)])),
            mottle_strength_and_size=(
                float(rng.choice([0, rng.uniform(0, 0.035)])),
                sample_log_uniform(rng, 2, 12),
            ),
        )

    def render_pattern(self, x: FloatArray, y: FloatArray) -> FloatArray:
        """Return the (len(y), len(x)) relative brightness change at columns `x` and rows `y`."""
        arc_offset = np.sqrt(np.maximum(self.radius_px**2 - (x - self.center_x) ** 2, 0)) * np.sign(
            self.radius_px
        )
        cos, sin = np.cos(self.rotation_rad), np.sin(self.rotation_rad)
        x_indices = ((arc_offset * cos + x * sin) * _SAMPLES_PER_PX).astype(np.int32)
        y_indices = (y * cos * _SAMPLES_PER_PX).astype(np.int32)[:, None]
        index_mask = len(self.profile) - 1
        pattern = self.profile.take((y_indices + x_indices) & index_mask)
        if self.back_cut_strength:
            pattern += np.float32(self.back_cut_strength) * self.profile.take(
                (y_indices - x_indices) & index_mask
            )
        return cast(FloatArray, pattern * np.float32(self.strength))


@dataclass(frozen=True, slots=True, eq=False)
class SimulatedIngot:
    """A slightly rotated rectangular ingot.

    Attributes:
        left_x: The position of the left edge at the head.
        right_x: The position of the right edge at the head.
        head_y: The position of the leading end at the left edge.
        tail_y: The position of the trailing end at the left edge.
        skew: The slope of the side edges, in pixels of x per pixel of y.
        texture: The milling pattern.
        defects: The ground truth, to which the `add_` methods append.
    """

    left_x: float
    right_x: float
    head_y: float
    tail_y: float
    skew: float
    texture: MillingTexture
    defects: list[IngotDefect] = field(default_factory=list)

    @classmethod
    def create_random(
        cls, rng: Generator, belt_width: int, head_y: float, tail_y: float, max_skew: float = 0.03
    ) -> Self:
        """Create a defect-free ingot with random skew, and with belt visible on both sides.

        Args:
            rng: The source of randomness.
            belt_width: The width in pixels that the cameras cover together.
            head_y: The position of the leading end.
            tail_y: The position of the trailing end.
            max_skew: The maximum absolute `skew`.
        """
        left_x, right_x = rng.uniform(0.04, 0.14) * belt_width, rng.uniform(0.86, 0.96) * belt_width
        skew = rng.uniform(-1, 1) * min(max_skew, 0.03 * belt_width / (tail_y - head_y))
        return cls(
            left_x,
            right_x,
            head_y,
            tail_y,
            skew,
            MillingTexture.create_random(rng, left_x, right_x),
        )

    def compute_metal_alpha(self, x: FloatArray, y: FloatArray) -> FloatArray:
        """Return the (len(y), len(x)) alpha mask of the metal at columns `x` and rows `y`.

        It is 1 on the metal, and falls to 0 over a 3-pixel bevel.
        """
        x_shift = (self.skew * (y - self.head_y))[:, None]
        y_shift = self.skew * (x - self.left_x)
        side_distance = (self.right_x - self.left_x) / 2 - np.abs(
            x - (self.left_x + self.right_x) / 2 - x_shift
        )
        end_distance = (self.tail_y - self.head_y) / 2 - np.abs(
            (y - (self.head_y + self.tail_y) / 2)[:, None] + y_shift
        )
        return cast(FloatArray, (np.minimum(side_distance, end_distance) / 3).clip(0, 1))

    def add_random_defects(self, rng: Generator, count: int) -> None:
        """Add up to `count` defects of random classes, clear of the edges and of each other."""
        for label in rng.choice(list(GENERATORS_BY_CLASS), count).tolist():
            self.add_defect_at_random_position(rng, label, GENERATORS_BY_CLASS[label](rng))

    def add_periodic_defects(self, rng: Generator, period_px: float) -> None:
        """Repeat one slag inclusion every `period_px` rows, as a damaged cutter or roll would."""
        patch = generate_slag_inclusion(rng)
        x = int(self.left_x + rng.uniform(0.2, 0.8) * (self.right_x - self.left_x))
        for y in np.arange(self.head_y + 200, self.tail_y - 300, period_px):
            self.defects.append(IngotDefect.from_box_corner("slag_inclusion", x, round(y), patch))

    def add_defect_at_random_position(self, rng: Generator, label: str, patch: DefectPatch) -> None:
        """Add `patch` as a defect of class `label`, clear of the edges and of other defects.

        It is skipped if it does not fit on the ingot, or if 20 random positions are all occupied.
        """
        _, _, width, height = cv2.boundingRect(patch.mask.view(np.uint8))
        boxes = np.array([defect.xyxy for defect in self.defects]).reshape(-1, 4)
        x_shift = self.skew * (self.tail_y - self.head_y)
        y_margin = _CLEARANCE_PX + abs(self.skew) * (self.right_x - self.left_x)
        min_xy = np.array([self.left_x + max(x_shift, 0) + _CLEARANCE_PX, self.head_y + y_margin])
        max_xy = np.array([self.right_x + min(x_shift, 0) - _CLEARANCE_PX, self.tail_y - y_margin])
        max_xy -= (width, height)
        if not width or (max_xy <= min_xy).any():
            return
        for start in rng.uniform(min_xy, max_xy, (20, 2)).astype(int):
            end = start + np.array([width, height]) + _CLEARANCE_PX
            if not ((boxes[:, :2] < end) & (start - _CLEARANCE_PX < boxes[:, 2:])).all(1).any():
                self.defects.append(
                    IngotDefect.from_box_corner(label, int(start[0]), int(start[1]), patch)
                )
                return
