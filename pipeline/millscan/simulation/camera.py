"""A simulated line-scan camera and its lighting, which render an ingot as labeled frames."""

from dataclasses import dataclass
from typing import Self, cast

import cv2
import numpy as np
from numpy.random import Generator

from millscan.core.arrays import BoxArray, FloatArray, GrayImage
from millscan.simulation.ingot import SimulatedIngot
from millscan.simulation.ingot_defects import generate_smooth_noise, sample_log_uniform


@dataclass(frozen=True, slots=True, eq=False)
class SimulatedFrame:
    """A rendered frame and its ground truth.

    Attributes:
        image: (H, W) uint8 pixels.
        xyxy: (N, 4) boxes of the visible part of each defect, in frame pixels.
        labels: The class of each box.
    """

    image: GrayImage
    xyxy: BoxArray
    labels: list[str]


@dataclass(frozen=True, slots=True, eq=False)
class SimulatedCamera:
    """The lighting, optics and mounting position of one camera.

    Attributes:
        illumination_profile: (W,) gray level of defect-free metal in each column.
        belt_level: The gray level of the belt in the brightest column.
        noise_std: The standard deviation of the sensor noise, in gray levels.
        blur_sigma_px: The sigma of the lens's Gaussian blur.
        offset_px: The x position of the first column on the belt.
        lag_px: The number of rows by which it sees a point later than the first camera.
    """

    illumination_profile: FloatArray
    belt_level: float
    noise_std: float
    blur_sigma_px: float
    offset_px: int = 0
    lag_px: int = 0

    @classmethod
    def create_random(cls, rng: Generator, width: int, offset_px: int = 0, lag_px: int = 0) -> Self:
        """Create a camera with random illumination, belt level, noise and blur.

        Args:
            rng: The source of randomness.
            width: The frame width in pixels.
            offset_px: The x position of the first column on the belt.
            lag_px: The number of rows by which it trails the first camera.
        """
        normalized_x = np.linspace(-1, 1, width, dtype=np.float32)
        gain = 1 - rng.uniform(0, 0.3) * (normalized_x - rng.uniform(-0.2, 0.2)) ** 2
        gain *= 1 + rng.uniform(0, 0.04) * generate_smooth_noise(rng, (1, width), 500)[0]
        gain *= (
            1
            + rng.uniform(0, 0.008)
            * generate_smooth_noise(rng, (1, width), sample_log_uniform(rng, 1, 6))[0]
        )
        metal_level = rng.uniform(95, 200)
        belt_level = metal_level * rng.uniform(0.03, 0.17)
        noise_std, blur_sigma_px = sample_log_uniform(rng, 1.2, 6), rng.uniform(0.3, 1)
        return cls(
            (metal_level * gain).astype(np.float32),
            belt_level,
            noise_std,
            blur_sigma_px,
            offset_px,
            lag_px,
        )

    def render_frame(
        self, rng: Generator, ingot: SimulatedIngot, first_row: int, height: int
    ) -> SimulatedFrame:
        """Render one frame of an ingot.

        Args:
            rng: The source of the surface variation and the sensor noise.
            ingot: The ingot on the belt.
            first_row: The y position of the frame's first row, before `lag_px` is subtracted.
            height: The number of rows.
        """
        width, first_row = len(self.illumination_profile), first_row - self.lag_px
        x = np.arange(self.offset_px, self.offset_px + width, dtype=np.float32)
        y = np.arange(first_row, first_row + height, dtype=np.float32)
        reflectance = ingot.texture.render_pattern(x, y)
        reflectance *= 1 + 0.18 * generate_smooth_noise(rng, reflectance.shape, 260)
        reflectance += 1 + 0.012 * generate_smooth_noise(rng, reflectance.shape, 180)
        mottle_strength, mottle_size_px = ingot.texture.mottle_strength_and_size
        if mottle_strength:
            reflectance += np.float32(mottle_strength) * generate_smooth_noise(
                rng, reflectance.shape, mottle_size_px
            )

        boxes, labels = [], []
        for defect in ingot.defects:
            patch_x, patch_y = defect.x - self.offset_px, defect.y - first_row
            patch_height, patch_width = defect.patch.brightness_delta.shape
            x0, y0 = max(patch_x, 0), max(patch_y, 0)
            x1, y1 = min(patch_x + patch_width, width), min(patch_y + patch_height, height)
            if x1 <= x0 or y1 <= y0:
                continue
            visible_slices = np.s_[y0 - patch_y : y1 - patch_y, x0 - patch_x : x1 - patch_x]
            roi = reflectance[y0:y1, x0:x1]
            roi += (roi - 1) * defect.patch.texture_delta[visible_slices]
            roi *= (1 + defect.patch.brightness_delta[visible_slices]).clip(0.03)
            box_x, box_y, box_width, box_height = cv2.boundingRect(
                defect.patch.mask[visible_slices].astype(np.uint8)
            )
            if box_width:
                boxes.append(
                    (x0 + box_x, y0 + box_y, x0 + box_x + box_width, y0 + box_y + box_height)
                )
                labels.append(defect.label)

        belt_profile = self.illumination_profile * np.float32(
            self.belt_level / self.illumination_profile.max()
        )
        intensity = belt_profile + ingot.compute_metal_alpha(x, y) * (
            reflectance * self.illumination_profile - belt_profile
        )
        intensity = cast(FloatArray, cv2.GaussianBlur(intensity, (5, 5), self.blur_sigma_px))
        intensity += np.float32(self.noise_std) * rng.standard_normal(intensity.shape, np.float32)
        image = cast(GrayImage, cv2.convertScaleAbs(intensity.clip(0)))
        return SimulatedFrame(image, np.array(boxes, np.int32).reshape(-1, 4), labels)
