"""Layout of a piece's defect maps, with the head on the left and the near edge at the top."""

import math
from dataclasses import dataclass

from millscan.pieces.geometry import create_camera_transforms
from millscan.queries.piece_rows import PieceRows, Row

MAP_WIDTH = 1000
_MAP_HEIGHT_RANGE = (110, 440)
_MIN_MARKER_SIZE = 7
Rectangle = tuple[float, float, float, float]  # x, y, width and height in SVG units


@dataclass(frozen=True, slots=True)
class DefectMap:
    """The SVG geometry of one surface's defect map.

    Line coordinates have x across the line and y along it, so they are transposed on the map.

    Attributes:
        title: The name of the face, or of the camera if the line has no scale.
        unit: The unit of the line coordinates, `mm` or `px`.
        height: The height of the plot area in SVG units.
        metal_rectangle: The metal's outline, or None if no metal was detected.
        defect_rectangles: Each defect's row and marker.
        gap_rectangles: Each gap's row and hatched area.
        length_ticks: The SVG x and label of each tick, measured from the head.
        width_ticks: The SVG y and label of each tick, measured from the near edge.
        bounds: The plotted area as x0, y0, x1 and y1 in line coordinates.
        gap_boxes: Each gap's box in line coordinates, clipped to `bounds`.
        metal_size: The metal's width and length in `unit`, or None if no metal was detected.
        width: The width of the plot area in SVG units.
    """

    title: str
    unit: str
    height: float
    metal_rectangle: Rectangle | None
    defect_rectangles: list[tuple[Row, Rectangle]]
    gap_rectangles: list[tuple[Row, Rectangle]]
    length_ticks: list[tuple[float, str]]
    width_ticks: list[tuple[float, str]]
    bounds: tuple[float, ...]
    gap_boxes: list[tuple[float, ...]]
    metal_size: tuple[float, float] | None
    width: float = MAP_WIDTH


def build_defect_maps(piece: PieceRows, defects: list[Row], gaps: list[Row]) -> list[DefectMap]:
    """Return a map in millimeters per face, or in pixels per camera if the line has no scale.

    Args:
        piece: Provides the camera geometry, the frame sizes and the metal's outlines.
        defects: The defect rows to plot.
        gaps: The gap rows to plot.
    """
    line, transforms = piece.setup.line, create_camera_transforms(piece.setup.line)
    camera_sizes = (
        piece.frames.group_by("camera").aggregate([("width", "max"), ("height", "sum")]).to_pylist()
    )
    widths = {row["camera"]: row["width_max"] or 0 for row in camera_sizes}
    row_counts = {row["camera"]: row["height_sum"] or 0 for row in camera_sizes}
    active_cameras = [
        camera
        for camera in transforms
        if camera in widths or any(gap["camera"] == camera for gap in gaps)
    ]

    def compute_field_of_view(camera: str) -> tuple[float, float]:
        """Return the x range of `camera`. One with no image gets the widest camera's width."""
        width = widths.get(camera) or max(widths.values(), default=0)
        return (
            transforms[camera].x_offset,
            transforms[camera].x_offset + width * transforms[camera].x_scale,
        )

    maps, outlines = [], piece.outlines
    for surface_id in dict.fromkeys(transforms[camera].surface_id for camera in active_cameras):
        cameras = [
            camera for camera in active_cameras if transforms[camera].surface_id == surface_id
        ]
        x_limits, outline = (
            [x for camera in cameras for x in compute_field_of_view(camera)],
            outlines.get(surface_id),
        )
        defect_boxes = [
            (defect, _compute_defect_box(defect))
            for defect in defects
            if defect["camera"] in cameras
        ]
        units = ("mm", "mm") if line.has_scale else ("px", "row")
        gap_boxes = [
            (
                gap,
                _get_gap_box(
                    gap,
                    *units,
                    compute_field_of_view(gap["camera"])
                    if any(widths.values())
                    else (-math.inf, math.inf),
                ),
            )
            for gap in gaps
            if gap["camera"] in cameras
        ]
        y_end = max(
            outline[3] if outline else 0,
            *(transforms[camera].to_line_y(row_counts.get(camera, 0)) for camera in cameras),
        )
        bounds = (min(x_limits), 0, max(x_limits) if any(widths.values()) else min(x_limits), y_end)
        maps.append(_build_map(surface_id, units[0], bounds, outline, defect_boxes, gap_boxes))
    return maps


def _get_gap_box(
    gap: Row, x_unit: str, y_unit: str, default_x_range: tuple[float, float]
) -> tuple[float, ...]:
    """Return the gap's box in line coordinates. The units are the suffixes of its columns."""
    x_range = gap[f"left_{x_unit}"], gap[f"right_{x_unit}"]
    left, right = default_x_range if None in x_range else x_range
    return left, gap[f"start_{y_unit}"], right, gap[f"end_{y_unit}"]


def _compute_defect_box(defect: Row) -> tuple[float, ...]:
    """Return the defect's box in line coordinates: millimeters, or pixels if it has no scale."""
    if defect["x_mm"] is None:
        return (
            defect["x0"],
            defect["row"],
            defect["x1"],
            defect["row"] + defect["y1"] - defect["y0"],
        )
    half_width, half_length = defect["width_mm"] / 2, defect["length_mm"] / 2
    return (
        defect["x_mm"] - half_width,
        defect["y_mm"] - half_length,
        defect["x_mm"] + half_width,
        defect["y_mm"] + half_length,
    )


def _build_map(
    title: str,
    unit: str,
    bounds: tuple[float, ...],
    outline: list[float] | None,
    defect_boxes: list[tuple[Row, tuple[float, ...]]],
    gap_boxes: list[tuple[Row, tuple[float, ...]]],
) -> DefectMap:
    """Convert boxes in line coordinates to a map, extending `bounds` in y to contain them all."""
    left, right = bounds[0], max(bounds[2], bounds[0] + 1)
    boxes = [bounds, tuple(outline or bounds), *(box for _, box in defect_boxes + gap_boxes)]
    start, end = min(box[1] for box in boxes), max(box[3] for box in boxes)
    end = max(end, start + 1)
    map_height = min(
        max(MAP_WIDTH * (right - left) / (end - start), _MAP_HEIGHT_RANGE[0]), _MAP_HEIGHT_RANGE[1]
    )
    length_scale, width_scale = MAP_WIDTH / (end - start), map_height / (right - left)

    def to_rectangle(box: tuple[float, ...], min_size: float = 0) -> Rectangle:
        """Convert an xyxy `box` to a map's (x, y, width, height), with travel along x.

        The box is clipped to `left` and `right`, and each side is at least `min_size` map units.
        """
        x0, x1 = max(box[0], left), min(box[2], right)
        width, height = (
            max((box[3] - box[1]) * length_scale, min_size),
            max((x1 - x0) * width_scale, min_size),
        )
        x, y = ((box[1] + box[3]) / 2 - start) * length_scale, ((x0 + x1) / 2 - left) * width_scale
        return round(x - width / 2, 1), round(y - height / 2, 1), round(width, 1), round(height, 1)

    edge_x, head_y = outline[:2] if outline else (0, 0)
    return DefectMap(
        title,
        unit,
        round(map_height),
        to_rectangle(tuple(outline)) if outline else None,
        [(row, to_rectangle(box, _MIN_MARKER_SIZE)) for row, box in defect_boxes],
        [(row, to_rectangle(box, 2)) for row, box in gap_boxes],
        _compute_ticks(start - head_y, end - head_y, length_scale, 8),
        _compute_ticks(left - edge_x, right - edge_x, width_scale, 4)
        if bounds[2] > bounds[0]
        else [],
        (left, start, right, end),
        [(max(x0, left), y0, min(x1, right), y1) for _, (x0, y0, x1, y1) in gap_boxes],
        (outline[2] - outline[0], outline[3] - outline[1]) if outline else None,
    )


def _compute_ticks(
    min_value: float, max_value: float, scale: float, max_intervals: int
) -> list[tuple[float, str]]:
    """Return each tick's SVG offset and label, at a step of 1, 2 or 5 times a power of ten."""
    magnitude = 10.0 ** math.floor(math.log10((max_value - min_value) / max_intervals))
    step = next(
        magnitude * multiplier
        for multiplier in (1, 2, 5, 10)
        if (max_value - min_value) / (magnitude * multiplier) <= max_intervals
    )
    values = (
        i * step for i in range(math.ceil(min_value / step), math.floor(max_value / step) + 1)
    )
    return [(round((value - min_value) * scale, 1), f"{value:,.10g}") for value in values]
