"""A simulated milling line, as in the ingot paper: side-by-side cameras over successive ingots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field

from millscan.config.settings import SettingsModel
from millscan.simulation.camera import SimulatedCamera, SimulatedFrame
from millscan.simulation.ingot import SimulatedIngot

MM_PER_PX = 0.315
_OVERLAP_FRACTION = 1 / 16  # of the frame width, shared with the neighboring camera
_LAG_FRACTION = 1 / 64  # of the frame height, by which every second camera trails


class SimulationSettings(SettingsModel):
    """The size and content of a simulation. `width` and `height` are a frame's, in pixels."""

    seed: int = Field(default=0, ge=0)
    lines: int = Field(default=1, ge=1, le=1000)
    cameras: int = Field(default=1, ge=1, le=8, description="Side-by-side cameras per line.")
    ingots: int = Field(default=4, ge=1, le=100_000, description="Ingots per line.")
    frames: int = Field(default=4, ge=1, le=100_000, description="Frames per ingot and camera.")
    width: int = Field(default=4096, ge=256, le=16_384)
    height: int = Field(default=1024, ge=64, le=16_384)
    marks: float = Field(
        default=2, ge=0, le=200, description="Mean defects per frame, including harmless ones."
    )
    repeats: float = Field(
        default=0, ge=0, le=1, description="Fraction of ingots with a periodic defect."
    )
    format: Literal["bmp", "png", "jpg", "tif"] = "bmp"

    def compute_camera_offsets(self) -> dict[str, tuple[int, int]]:
        """Return each camera's (x offset, lag) in pixels, by camera name."""
        pitch_px = self.width - int(self.width * _OVERLAP_FRACTION)
        lag_px = int(self.height * _LAG_FRACTION)
        return {f"camera-{i + 1}": (i * pitch_px, i % 2 * lag_px) for i in range(self.cameras)}

    def build_line_settings(self, line_directory: str, input_key: str = "source") -> dict[str, Any]:
        """Build the site file's entry for one simulated line.

        Args:
            line_directory: The parent of the camera directories, relative to the site file.
            input_key: The camera key for its directory: `source` (replay) or `watch` (live).
        """
        cameras = {
            name: {
                input_key: f"{line_directory}/{name}",
                "mm_per_px": MM_PER_PX,
                "offset_mm": round(offset_px * MM_PER_PX, 3),
                "lag_mm": round(lag_px * MM_PER_PX, 3),
            }
            for name, (offset_px, lag_px) in self.compute_camera_offsets().items()
        }
        return {"pieces": {"by": "folder"}, "cameras": cameras}


@dataclass(frozen=True, slots=True, eq=False)
class IngotPass:
    """The pass of one ingot under a line's cameras, from before its head to after its tail.

    Attributes:
        ingot: The ingot, with its ground-truth defects.
        cameras: By camera name.
        settings: Provides the number and height of the frames.
        rng: The source of the rendering noise. Rendering advances it.
    """

    ingot: SimulatedIngot
    cameras: dict[str, SimulatedCamera]
    settings: SimulationSettings
    rng: Generator

    def render_frames(self) -> Iterator[tuple[int, str, SimulatedFrame]]:
        """Yield (frame index, camera name, frame), ordered by frame index and then by camera."""
        height = self.settings.height
        for index in range(self.settings.frames):
            for name, camera in self.cameras.items():
                yield index, name, camera.render_frame(self.rng, self.ingot, index * height, height)


def simulate_ingot_pass(
    settings: SimulationSettings,
    line_number: int,
    ingot_number: int,
    cameras: dict[str, SimulatedCamera] | None = None,
) -> IngotPass:
    """Create the pass of an ingot with random texture and defects. The result is deterministic.

    Args:
        settings: The frame geometry, the defect rates and the base seed.
        line_number: Part of the random seed.
        ingot_number: Part of the random seed.
        cameras: Cameras to reuse, by name. If None, the pass gets new ones with random lighting.
    """
    rng = np.random.default_rng([settings.seed, line_number, ingot_number])
    defects_per_frame = settings.marks * rng.uniform(0, 2)
    height, camera_offsets = settings.height, settings.compute_camera_offsets()
    head_y, tail_y = (
        rng.uniform(0.05, 0.35) * height,
        (settings.frames - rng.uniform(0.05, 0.35)) * height,
    )
    belt_width = max(offset_px for offset_px, _ in camera_offsets.values()) + settings.width
    end_margin_px = min(head_y, settings.frames * height - tail_y) - max(
        lag_px for _, lag_px in camera_offsets.values()
    )
    ingot = SimulatedIngot.create_random(
        rng, belt_width, head_y, tail_y, max_skew=min(0.03, 0.7 * end_margin_px / belt_width)
    )
    if settings.repeats and rng.random() < settings.repeats:
        ingot.add_periodic_defects(rng, rng.uniform(300, 450))
    ingot.add_random_defects(
        rng, int(rng.poisson(defects_per_frame * settings.frames * settings.cameras))
    )
    cameras = cameras or {
        name: SimulatedCamera.create_random(rng, settings.width, *offset_and_lag)
        for name, offset_and_lag in camera_offsets.items()
    }
    return IngotPass(ingot, cameras, settings, rng)
