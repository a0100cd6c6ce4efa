"""Sites: the lines and cameras to inspect, and the runtime settings for processing them."""

from datetime import datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, model_validator

from millscan.config.alarms import AlarmSettings
from millscan.config.line import Camera, Line
from millscan.config.products import PieceAttributes, Product
from millscan.config.recipe import RecipePath
from millscan.config.settings import (
    Name,
    NameList,
    RelativePath,
    SettingsModel,
    parse_settings,
    read_yaml,
)
from millscan.core.errors import ConfigError

FORMAT = 1

CameraKey = tuple[str, str]
"""A camera's identifier: (line name, camera name)."""

Device = Literal["auto", "cpu", "gpu"]
_PoolSize = Annotated[int, Field(ge=1, le=1024)] | None
_DayCount = Annotated[int, Field(ge=1, le=36_500)] | None
# A value without a time zone is interpreted as local time.
_AwareDatetime = Annotated[datetime, AfterValidator(datetime.astimezone)]


class WorkerSettings(SettingsModel):
    """The number of actors in each stage's pool. None derives it from the available CPUs."""

    source: _PoolSize = None
    region: _PoolSize = None
    extract: _PoolSize = None
    merge: _PoolSize = None
    classify: _PoolSize = None


class ReplaySettings(SettingsModel):
    """The `replay` section of a site: filters on an archive's pieces, and the replay rate."""

    lines: NameList | None = None
    pieces: NameList | None = None
    since: _AwareDatetime | None = Field(
        default=None, description="Compared with the time of a piece's first file, as is `until`."
    )
    until: _AwareDatetime | None = None
    pace: Annotated[float, Field(gt=0)] | Literal["recorded"] | None = Field(
        default=None,
        description="Frames per second per camera, or `recorded` to follow the files' timestamps. "
        "Default: unlimited.",
    )


class LiveSettings(SettingsModel):
    """The `live` section of a site: buffering, timeouts and recording for live cameras."""

    backlog: int = Field(
        default=256, ge=1, description="The maximum number of a stream's frames queued on disk."
    )
    settle_s: float = Field(
        default=1,
        ge=0,
        description="The time for which a new file must be unchanged before it is read.",
    )
    silent_after_s: float = Field(
        default=30,
        gt=0,
        description="The timeout after which a silent camera is `stopped` or `dead`.",
    )
    close_after_s: float = Field(
        default=600,
        gt=0,
        description="The timeout after which a stopped line's open piece is closed.",
    )
    record: RelativePath | None = Field(
        default=None, description="The directory in which to record the streams' frames."
    )
    record_budget_gb: float | None = Field(
        default=None, gt=0, description="The size limit of all cameras' recordings in total."
    )


class RetentionSettings(SettingsModel):
    """The `retention` section of a site: the retention period of each type of result.

    A period is the number of days after the day of the result. None retains it indefinitely.
    """

    pictures_days: _DayCount = None
    rows_days: _DayCount = Field(
        default=None, description="For frames, detections, gaps and repeats."
    )
    verdicts_days: _DayCount = None

    @model_validator(mode="after")
    def _validate_period_order(self) -> Self:
        """Require `pictures_days <= rows_days <= verdicts_days`, ignoring unset periods."""
        periods = [self.pictures_days, self.rows_days, self.verdicts_days]
        if (finite_periods := list(filter(None, periods))) != sorted(finite_periods):
            raise ValueError("the periods must satisfy pictures_days <= rows_days <= verdicts_days")
        return self


class Site(SettingsModel):
    """An installation: its lines and products, and the runtime settings for inspecting them.

    Attributes:
        format: The version of the file format.
        recipe: The default recipe of all lines.
        device: The inference device. `auto` uses a GPU if one is usable, and otherwise the CPU.
        commit_every_s: The interval at which results are committed to disk.
    """

    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    recipe: RecipePath | None = None
    lines: dict[Name, Line] = Field(min_length=1)
    products: dict[Name, Product] = Field(default_factory=dict, max_length=1000)
    time_zone: ZoneInfo | None = Field(
        default=None, description="Default: this machine's time zone."
    )
    shifts: dict[Name, time] = Field(default_factory=dict, description="Start times by shift name.")
    retention: RetentionSettings = RetentionSettings()
    replay: ReplaySettings = ReplaySettings()
    live: LiveSettings = LiveSettings()
    alarms: AlarmSettings = AlarmSettings()
    workers: WorkerSettings = WorkerSettings()
    device: Device = "auto"
    queue_mb: int = Field(
        default=128,
        ge=1,
        le=1 << 16,
        description="The size limit of the pixel data queued between two stages.",
    )
    hung_after_s: float = Field(
        default=300, gt=0, description="The timeout after which an unresponsive actor is replaced."
    )
    commit_every_s: float = Field(default=5, ge=0, le=3600)

    @model_validator(mode="after")
    def _validate_product_references(self) -> Self:
        """Reject a product that names an unknown camera, or a line with an unknown product."""
        cameras = {name for line in self.lines.values() for name in line.cameras}
        for name, product in self.products.items():
            if unknown_names := set(product.cameras) - cameras:
                raise ValueError(
                    f"products.{name}.cameras: no line has a camera {min(unknown_names)}"
                )
        for name, line in self.lines.items():
            if unknown_names := set(line.products or ()) - set(self.products):
                raise ValueError(
                    f"lines.{name}.products: the site has no product {min(unknown_names)}"
                )
        return self

    @model_validator(mode="after")
    def _validate_replay_lines(self) -> Self:
        """Reject names in `replay.lines` that are not lines of the site."""
        if unknown_names := set(self.replay.lines or ()) - set(self.lines):
            raise ValueError(
                f"replay.lines: the site has no line {unknown_names.pop()}. "
                f"Its lines are: {', '.join(self.lines)}"
            )
        return self

    def get_selected_lines(self) -> dict[str, Line]:
        """Return the lines to run, by name: those in `replay.lines`, or all if it is not set."""
        selected_names = self.replay.lines or self.lines
        return {name: line for name, line in self.lines.items() if name in selected_names}

    def get_cameras(self) -> dict[CameraKey, Camera]:
        """Return the cameras of the selected lines, by (line name, camera name)."""
        return {
            (line_name, name): camera
            for line_name, line in self.get_selected_lines().items()
            for name, camera in line.cameras.items()
        }

    def get_line_products(self, line_name: str) -> dict[str, Product]:
        """Return the products of the line `line_name` by name, in their order of matching."""
        product_names = self.lines[line_name].products
        return {
            name: product
            for name, product in self.products.items()
            if product_names is None or name in product_names
        }

    def select_product(self, line_name: str, attributes: PieceAttributes) -> str | None:
        """Return the first product of the line `line_name` that matches `attributes`, or None."""
        products = self.get_line_products(line_name).items()
        return next(
            (name for name, product in products if product.matches_attributes(name, attributes)),
            None,
        )

    def get_recipe_path(
        self, line_name: str, product: Product, camera_name: str | None = None
    ) -> Path | None:
        """Return the most specific recipe that is set, or None for the default recipe.

        Args:
            line_name: The name of a line.
            product: The piece's product, or an empty one.
            camera_name: The name of a camera. None selects the piece's main recipe.
        """
        line = self.lines[line_name]
        camera = line.cameras.get(camera_name or "")
        paths = [product.cameras.get(camera_name or ""), camera.recipe if camera else None]
        return next(filter(None, [*paths, product.recipe, line.recipe, self.recipe]), None)

    def list_stream_cameras(self) -> list[CameraKey]:
        """Return the keys of the selected cameras that deliver pixels instead of files."""
        return [key for key, camera in self.get_cameras().items() if camera.is_stream]

    def list_alarm_lines(self) -> list[str]:
        """Return the names of the lines that publish alarms: none unless a protocol is configured.

        Only live lines are included, because a replay must never signal the plant.
        """
        live_lines = {
            line_name: None
            for (line_name, _), camera in self.get_cameras().items()
            if camera.is_live
        }
        return list(live_lines) if self.alarms.configured_protocols else []

    @property
    def is_live(self) -> bool:
        """Whether any selected camera is live, so that the run continues until it is stopped."""
        return any(camera.is_live for camera in self.get_cameras().values())


def load_site(
    source: Site | str | Path,
    *,
    continuous: bool = False,
    camera: dict[str, Any] | None = None,
    **changes: Any,
) -> Site:
    """Load a site, apply overrides, and return the validated result.

    An override whose value is None is ignored.

    Args:
        source: A `Site`, or the path of its YAML file. The path of an image, directory or video
            gives a site with the single camera `camera-1` on `line-1`.
        continuous: Whether consecutive frames form pieces. It changes `pieces.by` from `frame` to
            `folder`, or to `belt` on a line with a stream camera.
        camera: Settings to override on every camera.
        **changes: Top-level settings to override. A dict is merged into the existing section.

    Raises:
        ConfigError: `source` does not exist, or the settings are invalid.
    """
    origin: Path | str = "Options"
    if isinstance(source, Site):
        content = source.model_dump()
    elif (path := Path(source).expanduser()).suffix.lower() in {".yaml", ".yml"}:
        content = parse_settings(Site, read_yaml(path), path).model_dump()
    elif path.exists():
        content = {"lines": {"line-1": {"cameras": {"camera-1": {"source": path}}}}}
    else:
        raise ConfigError(f"{path} does not exist.")
    for line in content["lines"].values():
        if continuous and line.setdefault("pieces", {}).get("by", "frame") == "frame":
            has_stream = any(
                not (settings.get("source") or settings.get("watch"))
                for settings in line["cameras"].values()
            )
            line["pieces"]["by"] = "belt" if has_stream else "folder"
        for settings in line["cameras"].values():
            settings |= _drop_none_values(camera or {})
    for key, value in _drop_none_values(changes).items():
        content[key] = (
            content.get(key, {}) | _drop_none_values(value) if isinstance(value, dict) else value
        )
    return parse_settings(Site, content, origin)


def _drop_none_values(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
