"""Conversion between a camera's pixel coordinates and line coordinates."""

from dataclasses import dataclass

from millscan.config.line import Line

_MIN_TOLERANCE_PX = 8  # source pixels; applies if the cameras' alignment is unknown or finer

LineBox = tuple[float, float, float, float]
"""(x0, y0, x1, y1) in line units: millimeters, or pixels on a line with no scale."""


@dataclass(frozen=True, slots=True)
class FrameLocation:
    """A frame's identity, and its position in its camera's stream.

    Attributes:
        camera: The camera's name.
        frame_number: The frame's number in the stream, from 0.
        source: The escaped path of its file, if it has one.
        page_index: Its index within that file.
        time_us: Its timestamp, if known.
        top_row: The stream row of its first pixel row.
        width: In source pixels. 0 if unknown.
        height: In source pixels. Estimated for a lost frame.
    """

    camera: str
    frame_number: int
    source: str | None
    page_index: int
    time_us: int | None
    top_row: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class CameraTransform:
    """The mapping from one camera's source pixels to line coordinates.

    Attributes:
        x_scale: Line units per pixel column.
        y_scale: Line units per pixel row.
        x_offset: The lowest x of the field of view.
        y_lag: The distance by which the camera lags along the line, which is subtracted from y.
        mirrored: Whether pixel columns run opposite to x.
        face: The face of the piece that the camera sees.
        surface_id: An ID shared by the cameras whose positions are comparable.
    """

    x_scale: float
    y_scale: float
    x_offset: float
    y_lag: float
    mirrored: bool
    face: str
    surface_id: str

    def to_line_y(self, row: float) -> float:
        """Return the y on the line of `row` in the camera's stream."""
        return row * self.y_scale - self.y_lag

    def to_line_box(self, location: FrameLocation, pixel_box: LineBox) -> LineBox:
        """Convert `pixel_box`, in source pixels of the frame at `location`, to line coordinates."""
        x0, y0, x1, y1 = pixel_box
        if self.mirrored:
            x0, x1 = location.width - x1, location.width - x0
        x0, x1 = self.x_offset + x0 * self.x_scale, self.x_offset + x1 * self.x_scale
        return x0, self.to_line_y(location.top_row + y0), x1, self.to_line_y(location.top_row + y1)

    def to_pixel_box(self, location: FrameLocation, line_box: LineBox) -> tuple[int, int, int, int]:
        """Convert `line_box` to source pixels of the frame at `location`, without clipping it."""
        x0, x1 = (round((x - self.x_offset) / self.x_scale) for x in line_box[::2])
        if self.mirrored:
            x0, x1 = location.width - x1, location.width - x0
        y0, y1 = (round((y + self.y_lag) / self.y_scale) - location.top_row for y in line_box[1::2])
        return x0, y0, x1, y1


def create_camera_transforms(line: Line) -> dict[str, CameraTransform]:
    """Return the transforms of `line` by camera name. With no scale, a pixel is one line unit."""
    return {
        name: CameraTransform(
            x_scale=camera.mm_per_px or 1,
            y_scale=camera.mm_per_row or camera.mm_per_px or 1,
            x_offset=camera.offset_mm,
            y_lag=camera.lag_mm,
            mirrored=camera.mirrored,
            face=camera.face,
            surface_id=camera.face if line.has_scale else name,
        )
        for name, camera in line.cameras.items()
    }


def compute_max_pixel_size(transforms: dict[str, CameraTransform]) -> float:
    """Return the longest pixel side among `transforms`, in line units."""
    return max(max(transform.x_scale, transform.y_scale) for transform in transforms.values())


def compute_position_tolerance(line: Line, transforms: dict[str, CameraTransform]) -> float:
    """Return the maximum offset between two observations of a point, in mm (pixels if unscaled).

    Args:
        line: If it has a scale, the result is at least `line.pieces.join_mm`.
        transforms: By camera name. The result is at least 8 pixels of the coarsest camera.
    """
    return max(
        line.pieces.join_mm * line.has_scale, _MIN_TOLERANCE_PX * compute_max_pixel_size(transforms)
    )


def compute_enclosing_box(a: LineBox, b: LineBox) -> LineBox:
    """Return the smallest box that contains both `a` and `b`."""
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])
