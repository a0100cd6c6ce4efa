"""Settings of the `adaptive` finder."""

from typing import Annotated, Literal

from pydantic import Field

from millscan.config.settings import SettingsModel

_Strength = Annotated[float, Field(ge=0.5)]


class MinStrengthSettings(SettingsModel):
    """The anomaly score threshold for each kind of candidate, which `millscan calibrate` sets."""

    dark_spots: _Strength = 1
    bright_spots: _Strength = 1
    dark_lines: _Strength = 1
    bright_lines: _Strength = 1
    dark_patches: _Strength = 1
    bright_patches: _Strength = 1
    dark_clusters: _Strength = 1
    bright_clusters: _Strength = 1
    edges: _Strength = 1


CANDIDATE_KINDS = tuple(MinStrengthSettings.model_fields)


class AdaptiveSettings(SettingsModel):
    """The `adaptive` section of a recipe. Sizes are in working pixels."""

    tuning: Literal["general", "milled"] = Field(
        default="general",
        description="The preset. `milled` is for a bright, uniform surface with a regular texture.",
    )
    min_strength: MinStrengthSettings = MinStrengthSettings()
    second_opinion: bool = Field(
        default=False,
        description="Use the bundled segmentation network to add detections, and to suppress "
        "false positives from lighting and texture.",
    )
    edges: bool = Field(default=True, description="Detect cracks and notches in the metal's edges.")
    gap_px: float = Field(
        default=21, ge=0, le=200, description="The maximum gap between specks of one cluster."
    )
    margin_px: int = Field(
        default=3, ge=0, le=50, description="The padding around a box. A small box gets less."
    )
