"""The values derived from a setup for the cameras that see one piece."""

from collections.abc import Iterable

from millscan.config.grading import GradingSettings
from millscan.config.setup import Setup
from millscan.pieces.defects import DefectMerger
from millscan.pieces.geometry import (
    compute_max_pixel_size,
    compute_position_tolerance,
    create_camera_transforms,
)


class SetupContext:
    """A setup with its camera transforms, recipes, merge rules and grading rules.

    Args:
        setup: The setup of one line for one product.
        cameras: The names of the cameras that see a piece; by default all the line's. With
            `by: frame`, a piece has only one.

    Attributes:
        line: The setup's line settings.
        transforms: By camera name.
        recipes: By camera name.
        tolerance: The maximum offset between two observations of a point, in line units.
        defect_merger: Merges the detections of these cameras.
        cameras_by_grading: For each rule set, the cameras whose defects it grades.
        defers_alarms: Whether a tail crop, a maximum size or an edge in another camera's view can
            delay a defect's alarm until a later frame.
    """

    def __init__(self, setup: Setup, cameras: Iterable[str] | None = None) -> None:
        self.setup, self.line = setup, setup.line
        line_transforms = create_camera_transforms(setup.line)
        self.transforms = {name: line_transforms[name] for name in cameras or line_transforms}
        self.recipes = {name: setup.get_recipe(name).recipe for name in self.transforms}
        self.tolerance = compute_position_tolerance(setup.line, self.transforms)
        gap_px = max(
            setup.get_recipe(name).gap_px * recipe.shrink for name, recipe in self.recipes.items()
        )
        self.defect_merger = DefectMerger(
            self.transforms, self.tolerance, gap_px * compute_max_pixel_size(self.transforms)
        )
        self.cameras_by_grading: dict[GradingSettings, list[str]] = {}
        for name, recipe in self.recipes.items():
            self.cameras_by_grading.setdefault(recipe.grading, []).append(name)
        edge_zones = {"edge", "centre"} if len(self.transforms) > 1 else set()
        self.defers_alarms = any(
            grading.crop_tail_mm
            or any(rule.has_max_size or rule.zone in edge_zones for rule in grading.rules)
            for grading in self.cameras_by_grading
        )
