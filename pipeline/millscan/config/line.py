"""Settings of a production line: its cameras, their geometry, and how frames form pieces."""

import os
from fnmatch import fnmatch
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from millscan.config.products import AttributeSettings, FaceWidths, get_named_groups
from millscan.config.recipe import RecipePath
from millscan.config.settings import (
    STORED_SETTINGS_CONTEXT,
    Name,
    NameList,
    RelativePath,
    SettingsModel,
)
from millscan.core.file_names import READABLE_SUFFIXES, get_suffix

BitDepth = Annotated[int, Field(ge=8, le=16)]
_MmPerPixel = Annotated[float, Field(ge=1e-4, le=100)]
_Features = dict[str, str | None]
_DistanceMm = Annotated[float, Field(ge=-1e6, le=1e6)]


def _reject_url_credentials(url: str) -> str:
    """Return `url`, or raise `ValueError` if it contains "@" anywhere."""
    if "@" in url:
        raise ValueError("must not contain a username or password. Use credentials_env instead")
    return url


class RtspSettings(SettingsModel):
    """The connection to an RTSP video stream."""

    url: Annotated[str, Field(pattern=r"^rtsps?://."), AfterValidator(_reject_url_credentials)]
    credentials_env: str | None = Field(
        default=None, description="The environment variable that contains `name:password`."
    )
    ca_file: RelativePath | None = Field(
        default=None, description="The CA certificates. Default: the system's trust store."
    )


class GenICamSettings(SettingsModel):
    """The connection to a GenICam camera, which is selected by its `serial` number."""

    producer: RelativePath = Field(description="The GenTL producer, a .cti file.")
    serial: str
    features: _Features | tuple[_Features, ...] = Field(
        default_factory=dict,
        description="The feature values to set on each connection. A list of mappings can set the "
        "same feature more than once.",
    )

    def list_feature_assignments(self) -> list[tuple[str, str | None]]:
        """Return the (feature name, value) pairs in order. A command's value may be None."""
        groups = [self.features] if isinstance(self.features, dict) else self.features
        return [assignment for group in groups for assignment in group.items()]


class CameraPluginSettings(SettingsModel):
    """A camera plugin, and the `settings` that are passed to it."""

    name: str = Field(description="An installed entry point in the group `millscan.cameras`.")
    settings: dict[str, str] = Field(default_factory=dict)


class ColumnMask(SettingsModel):
    """A range of a camera's columns, from `left_px`, in which a fixture occludes the metal."""

    name: Name = "fixture"
    left_px: int = Field(ge=0)
    right_px: int = Field(description="The exclusive end of the masked columns.")

    @model_validator(mode="after")
    def _validate_column_range(self) -> Self:
        """Require `right_px` to be greater than `left_px`."""
        if self.right_px <= self.left_px:
            raise ValueError("right_px must be greater than left_px")
        return self


class Camera(SettingsModel):
    """One camera's input, image corrections and geometry.

    Attributes:
        masks: The column ranges to exclude from inspection.
        mirrored: Whether the first column is at the far side of the line.
        face: The name of the face of the piece that the camera images.
    """

    # Exactly one of these five inputs must be set.
    source: RelativePath | None = Field(
        default=None, description="An image file, directory or video file to replay."
    )
    watch: RelativePath | None = Field(
        default=None, description="A directory to watch for new files."
    )
    rtsp: RtspSettings | None = None
    genicam: GenICamSettings | None = None
    plugin: CameraPluginSettings | None = None

    files: str | None = Field(default=None, description="A file name glob, such as cam1_*.")
    bit_depth: BitDepth | None = Field(
        default=None, description="The significant bits in 16-bit frames."
    )
    flat_field: RelativePath | None = Field(
        default=None, description="An image of uniform metal, for flat-field correction."
    )
    masks: tuple[ColumnMask, ...] = Field(default=(), max_length=32)
    recipe: RecipePath | None = Field(default=None, description="Overrides the piece's recipe.")
    node: str | None = Field(
        default=None, description="The `millscan-node` label of the camera's machine."
    )

    mm_per_px: _MmPerPixel | None = Field(
        default=None, description="The pixel size across the line."
    )
    mm_per_row: _MmPerPixel | None = Field(
        default=None, description="The pixel size along the line. Default: `mm_per_px`."
    )
    offset_mm: _DistanceMm = Field(
        default=0,
        description="The distance across the line from its datum to the near side of the view.",
    )
    lag_mm: _DistanceMm = Field(
        default=0,
        description="The distance that a point travels before this camera images it, relative to "
        "the others.",
    )
    mirrored: bool = False
    face: Name = "top"

    @model_validator(mode="after")
    def _validate_camera(self, info: ValidationInfo) -> Self:
        """Require exactly one frame source, and `mm_per_px` if other mm settings are used.

        Also validates the paths, unless `node` is set or stored settings are being loaded.
        """
        if sum(map(bool, (self.source, self.watch, self.rtsp, self.genicam, self.plugin))) != 1:
            raise ValueError("set exactly one of source, watch, rtsp, genicam and plugin")
        if self.mm_per_px is None and (self.mm_per_row or self.offset_mm or self.lag_mm):
            raise ValueError("mm_per_row, offset_mm and lag_mm need mm_per_px")
        # The paths of a camera that has a `node` are validated on that node.
        if self.node is None and info.context is not STORED_SETTINGS_CONTEXT:
            self.validate_paths()
        return self

    def validate_paths(self) -> None:
        """Raise `ValueError` if a path is missing, or `source` has an unsupported suffix."""
        producer = self.genicam.producer if self.genicam else None
        paths = {"source": self.source, "flat_field": self.flat_field}
        paths["rtsp.ca_file"] = self.rtsp.ca_file if self.rtsp else None
        for key, path in (paths | {"genicam.producer": producer}).items():
            if path and not path.exists():
                raise ValueError(f"{key} {path} does not exist")
        if (
            self.source
            and self.source.is_file()
            and get_suffix(str(self.source)) not in READABLE_SUFFIXES
        ):
            raise ValueError(
                f"source {self.source} has an unsupported suffix. "
                f"Supported suffixes: {' '.join(sorted(READABLE_SUFFIXES))}"
            )

    def matches_file_pattern(self, path: str) -> bool:
        """Return whether the file name in `path` matches `files`, ignoring case. True if unset."""
        return not self.files or fnmatch(path.rpartition(os.sep)[2].lower(), self.files.lower())

    @property
    def is_live(self) -> bool:
        """Whether the input is a watched directory or a stream, as opposed to a stored archive."""
        return self.source is None

    @property
    def is_stream(self) -> bool:
        """Whether the camera delivers pixels instead of files, and therefore cannot be paused."""
        return bool(self.rtsp or self.genicam or self.plugin)

    @property
    def root_directory(self) -> Path | None:
        """The directory that file and piece names are relative to, or None for a stream."""
        path = self.source or self.watch
        return path.parent if path and path.is_file() else path


def _validate_piece_pattern(pattern: str) -> str:
    """Return `pattern`, or raise `ValueError` if it has no group named `piece`."""
    if "piece" not in get_named_groups(pattern):
        raise ValueError("must contain the named group (?P<piece>...)")
    return pattern


class PieceSettings(SettingsModel):
    """The `pieces` section of a line: how frames form pieces, and what a complete piece requires.

    Attributes:
        by: What a piece is: each `frame`, each directory (`folder`), consecutive files with the
            same `piece` group in `pattern`, or the metal between two lengths of empty `belt`.
        counter_step: The increment between consecutive file numbers.
    """

    by: Literal["frame", "folder", "pattern", "belt"] = "frame"
    pattern: Annotated[str, AfterValidator(_validate_piece_pattern)] | None = Field(
        default=None,
        description="A regular expression that is searched for in a file's path, with the named "
        "group `piece` and optionally `counter`.",
    )
    counter: Literal["auto", "always", "within", "none"] = Field(
        default="auto",
        description="Whether a skipped file number indicates a lost frame. `auto`: except with "
        "`by: frame`. `within`: only within a piece.",
    )
    counter_step: int = Field(default=1, ge=1)
    counter_wraps: bool = Field(
        default=False, description="Whether the counter may wrap around to 0 or 1 within a piece."
    )
    min_gap_mm: float = Field(
        default=100,
        gt=0,
        description="The length of empty belt that separates two pieces; in rows if unscaled.",
    )
    length_mm: float | None = Field(
        default=None, gt=0, description="The minimum expected length of a piece."
    )
    width_mm: FaceWidths | None = Field(
        default=None, description="The minimum expected width of a piece, or of each face."
    )
    end_marker: str | None = Field(
        default=None,
        min_length=1,
        description="A glob for the file that ends a piece, such as *.done.",
    )
    new_products: NameList = Field(
        default=(), description="The name of the first piece or file of each product."
    )
    join_mm: float = Field(default=3, ge=0, description="The cameras' alignment tolerance.")
    max_masked_share: float = Field(
        default=0,
        ge=0,
        le=0.5,
        description="The maximum fraction of a passing piece's width that masks may hide.",
    )
    dismissed_pictures: int = Field(
        default=50,
        ge=0,
        description="The maximum number of dismissed detections with a thumbnail, per piece.",
    )

    def get_min_width_mm(self, face: str) -> float | None:
        """Return the minimum expected width of `face` in millimeters, or None if it is not set."""
        return self.width_mm.get(face) if isinstance(self.width_mm, dict) else self.width_mm

    @model_validator(mode="after")
    def _validate_pattern_mode(self) -> Self:
        """Require `pattern` if `by` is "pattern", and reject it otherwise."""
        if (self.by == "pattern") != (self.pattern is not None):
            raise ValueError("`by: pattern` and `pattern` must be set together")
        return self

    def is_end_marker(self, path: str) -> bool:
        """Return whether the file name in `path` matches `end_marker`, ignoring case."""
        return self.end_marker is not None and fnmatch(
            path.rpartition(os.sep)[2].lower(), self.end_marker.lower()
        )


class Line(SettingsModel):
    """A production line: cameras that image the same pieces, and the settings that they share."""

    cameras: dict[Name, Camera] = Field(min_length=1)
    pieces: PieceSettings = PieceSettings()
    recipe: RecipePath | None = Field(default=None, description="Overrides the site's recipe.")
    attributes: AttributeSettings = AttributeSettings()
    products: NameList | None = Field(
        default=None, description="The line's products. Default: all of the site's."
    )

    @property
    def has_scale(self) -> bool:
        """Whether the cameras have `mm_per_px`, so that positions are in millimeters."""
        return any(camera.mm_per_px for camera in self.cameras.values())

    @model_validator(mode="after")
    def _validate_line(self) -> Self:
        """Reject inconsistent camera, piece and attribute settings.

        The cameras must be all scaled or all unscaled, and all replayed or all live on one node.
        Sizes in mm need a scale, and each face in `pieces.width_mm` needs a camera. `pieces.by`
        must be compatible with streams and `attributes.file`. Scaled cameras must differ in `face`
        or `offset_mm`, unless each frame is a piece.
        """
        for key in ("length_mm", "width_mm"):
            if getattr(self.pieces, key) and not self.has_scale:
                raise ValueError(f"pieces.{key} requires the cameras' mm_per_px")
        if (self.attributes.width_from or self.attributes.length_from) and not self.has_scale:
            raise ValueError("attributes.width_from and length_from require the cameras' mm_per_px")
        if self.attributes.file and self.pieces.by == "belt":
            raise ValueError("attributes.file cannot be used with `pieces.by: belt`")
        faces = {camera.face for camera in self.cameras.values()}
        if isinstance(widths := self.pieces.width_mm, dict) and (
            unknown_faces := set(widths) - faces
        ):
            raise ValueError(f"pieces.width_mm: no camera has the face {min(unknown_faces)}")
        if self.has_scale and not all(camera.mm_per_px for camera in self.cameras.values()):
            raise ValueError("set mm_per_px for every camera of the line, or for none")
        if len({camera.is_live for camera in self.cameras.values()}) > 1:
            raise ValueError("the cameras of one line must be all live or all replayed")
        if len({camera.node for camera in self.cameras.values() if camera.is_live}) > 1:
            raise ValueError("the live cameras of one line must be on the same node")
        has_stream = any(camera.is_stream for camera in self.cameras.values())
        if has_stream and self.pieces.by in {"folder", "pattern"}:
            raise ValueError("a stream has no file names: set pieces.by to belt or frame")
        if not self.has_scale or self.pieces.by == "frame":
            return self
        for (name, camera), (other_name, other_camera) in combinations(self.cameras.items(), 2):
            if (camera.face, camera.offset_mm) == (other_camera.face, other_camera.offset_mm):
                raise ValueError(
                    f"cameras {name} and {other_name} have the same face and offset_mm. "
                    "Change offset_mm or face for one of them"
                )
        return self
