"""The observed extent of each face of a piece, combined from the cameras that image that face."""

from dataclasses import dataclass
from functools import reduce

from millscan.pieces.camera_coverage import WIDTH_STEP_FRACTION, CameraCoverage
from millscan.pieces.geometry import CameraTransform, LineBox, compute_enclosing_box


@dataclass(frozen=True, slots=True)
class FaceExtent:
    """What the cameras of one surface saw of a finished piece, in line units.

    Attributes:
        surface_id: The face's name, or the camera's on a line with no scale.
        metal_box: The bounds of the metal that they saw.
        coverages: Those of the cameras that the piece passed under, from near to far.
        outer_coverages: For the near and the far side, the camera whose view ends the face's
            combined field of view. None where the metal stayed clear of that camera.
    """

    surface_id: str
    metal_box: LineBox
    coverages: list[CameraCoverage]
    outer_coverages: tuple[CameraCoverage | None, CameraCoverage | None]

    @property
    def width(self) -> float:
        """The extent of the metal across the line."""
        return self.metal_box[2] - self.metal_box[0]

    @property
    def length(self) -> float:
        """The extent of the metal along the line."""
        return self.metal_box[3] - self.metal_box[1]

    @property
    def are_ends_in_view(self) -> bool:
        """Whether every camera saw both the head and the tail."""
        return all(
            coverage.is_head_in_view and coverage.is_tail_in_view for coverage in self.coverages
        )

    def has_visible_edge(self, side: int) -> bool:
        """Return whether the edge on `side` (0 near, 1 far) was in view along any of the piece."""
        outer_coverage = self.outer_coverages[side]
        return outer_coverage is None or outer_coverage.is_edge_in_view[side]


def measure_faces(
    coverages: dict[str, CameraCoverage], transforms: dict[str, CameraTransform], tolerance: float
) -> list[FaceExtent]:
    """Return the extent of each surface on which any camera saw metal.

    Args:
        coverages: By camera name, for the cameras that sent frames of the piece.
        transforms: By camera name, for all the cameras that should have.
        tolerance: The maximum offset between two observations of a point, in line units.
    """
    faces = []
    for surface_id in dict.fromkeys(transform.surface_id for transform in transforms.values()):
        cameras = sorted(
            (name for name in transforms if transforms[name].surface_id == surface_id),
            key=lambda name: transforms[name].x_offset,
        )
        on_piece = {
            name: coverages[name]
            for name in cameras
            if name in coverages
            and not is_camera_beside_piece(name, coverages, transforms, tolerance)
        }
        boxes = [coverages[name].metal_box for name in cameras if name in coverages]
        if metal_boxes := [box for box in boxes if box]:
            outer_coverages = on_piece.get(cameras[0]), on_piece.get(cameras[-1])
            metal_box = reduce(compute_enclosing_box, metal_boxes)
            faces.append(FaceExtent(surface_id, metal_box, [*on_piece.values()], outer_coverages))
    return faces


def is_camera_beside_piece(
    camera: str,
    coverages: dict[str, CameraCoverage],
    transforms: dict[str, CameraTransform],
    tolerance: float,
) -> bool:
    """Return whether `camera` saw little or no metal, and a neighbor saw the piece's edge."""
    camera_coverage = coverages.get(camera)
    if camera_coverage is None or camera_coverage.field_x_range is None:
        return False
    left, right = camera_coverage.field_x_range
    negligible_width = WIDTH_STEP_FRACTION * (right - left)
    if (
        camera_coverage.metal_box
        and camera_coverage.metal_box[2] - camera_coverage.metal_box[0] > negligible_width
    ):
        return False
    surface_id = transforms[camera].surface_id
    neighbors = [
        (coverage.metal_box, coverage.field_x_range)
        for name, coverage in coverages.items()
        if name != camera
        and coverage.metal_box
        and coverage.field_x_range
        and transforms[name].surface_id == surface_id
    ]
    if not neighbors:
        return False
    metal_right, field_right = max((box[2], field_range[1]) for box, field_range in neighbors)
    metal_left, field_left = min((box[0], field_range[0]) for box, field_range in neighbors)
    is_piece_to_left = metal_right < min(left + negligible_width, field_right - tolerance / 2)
    return is_piece_to_left or metal_left > max(
        right - negligible_width, field_left + tolerance / 2
    )
