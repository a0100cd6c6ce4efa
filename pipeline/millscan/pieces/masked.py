"""Coverage gaps for the x ranges of a piece that are masked in every camera."""

from millscan.images.masks import compute_masked_range
from millscan.pieces.camera_coverage import CameraCoverage, CoverageGap
from millscan.pieces.setup_context import SetupContext

MASKED_REASON_PREFIX = "masked: "
_OVER_LIMIT_SUFFIX = ", which hides more than pieces.max_masked_share allows"
_XRange = tuple[float, float]


def is_allowed_gap(reason: str) -> bool:
    """Return whether a gap's `reason` is a mask within the limit, so that its piece can pass."""
    return reason.startswith(MASKED_REASON_PREFIX) and not reason.endswith(_OVER_LIMIT_SUFFIX)


def compute_masked_gaps(
    coverages: dict[str, CameraCoverage], context: SetupContext
) -> tuple[list[CoverageGap], float]:
    """Find the x ranges of metal that no camera saw unmasked.

    Args:
        coverages: The piece's coverage by camera name.
        context: The piece's setup, with the cameras' masks and `pieces.max_masked_share`.

    Returns:
        One gap per range, and their fraction of the metal's width over all surfaces.
    """
    if not any(camera.masks for camera in context.line.cameras.values()):
        return [], 0
    gaps, total_masked_width, total_metal_width = [], 0.0, 0.0
    for surface_id in dict.fromkeys(
        transform.surface_id for transform in context.transforms.values()
    ):
        surface_coverages = [
            coverage
            for name, coverage in coverages.items()
            if context.transforms[name].surface_id == surface_id
        ]
        if not (
            metal_boxes := [
                coverage.metal_box for coverage in surface_coverages if coverage.metal_box
            ]
        ):
            continue
        x0, y0, x1, y1 = (
            aggregate(box[i] for box in metal_boxes)
            for i, aggregate in enumerate((min, min, max, max))
        )
        masks_by_camera = {
            coverage.camera: compute_mask_ranges(coverage, context)
            for coverage in surface_coverages
        }
        # The ranges that a camera sees unmasked, and later also those that already have a gap.
        excluded_ranges = [
            x_range
            for coverage in surface_coverages
            if coverage.field_x_range
            for x_range in _subtract_ranges(
                coverage.field_x_range, [x_range for _, x_range in masks_by_camera[coverage.camera]]
            )
        ]
        surface_gaps = []
        for camera, masks in masks_by_camera.items():
            for name, (left, right) in masks:
                if left < x1 and right > x0:
                    # A metal edge behind the mask may lie anywhere in it, so the full mask counts.
                    for x_range in _subtract_ranges((left, right), excluded_ranges):
                        surface_gaps.append(
                            CoverageGap(camera, y0, y1, MASKED_REASON_PREFIX + name, x_range)
                        )
                    excluded_ranges.append((left, right))
        masked_width = sum(gap.x_range[1] - gap.x_range[0] for gap in surface_gaps if gap.x_range)
        suffix = _OVER_LIMIT_SUFFIX * (
            masked_width > context.line.pieces.max_masked_share * (x1 - x0)
        )
        gaps += [gap._replace(reason=gap.reason + suffix) for gap in surface_gaps]
        total_masked_width, total_metal_width = (
            total_masked_width + masked_width,
            total_metal_width + x1 - x0,
        )
    return gaps, min(total_masked_width / total_metal_width, 1) if total_metal_width else 0


def compute_mask_ranges(
    coverage: CameraCoverage, context: SetupContext
) -> list[tuple[str, _XRange]]:
    """Return the name and the x range on the line of each of one camera's masks."""
    if coverage.field_x_range is None:
        return []
    camera, (left, right) = coverage.camera, coverage.field_x_range
    transform, shrink, mask_ranges = context.transforms[camera], context.recipes[camera].shrink, []
    for mask in context.line.cameras[camera].masks:
        start, end = (
            min(column * shrink * transform.x_scale, right - left)
            for column in compute_masked_range(mask, shrink)
        )
        mask_ranges.append(
            (
                mask.name,
                (right - end, right - start) if transform.mirrored else (left + start, left + end),
            )
        )
    return mask_ranges


def _subtract_ranges(x_range: _XRange, excluded_ranges: list[_XRange]) -> list[_XRange]:
    """Return the parts of `x_range` outside `excluded_ranges`, dropping empty parts."""
    parts = [x_range]
    for left, right in excluded_ranges:
        parts = [
            part
            for start, end in parts
            for part in ((start, min(end, left)), (max(start, right), end))
        ]
        parts = [(start, end) for start, end in parts if end - start > 1e-6]
    return parts
