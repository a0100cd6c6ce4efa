"""Single-image results of the Python API, with their table and notebook representations."""

import base64
import html
import secrets
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import cv2

from millscan.core.arrays import GrayImage
from millscan.core.finds import Finds
from millscan.core.status import FrameStatus
from millscan.images.draw import draw_finds

if TYPE_CHECKING:
    import pyarrow as pa

# Results hold no pixels, so that a program can keep millions of them. Each entry here is (image ID,
# working image, shrink).
_recent_images: deque[tuple[int, GrayImage, int]] = deque(maxlen=8)


def cache_working_image(working_image: GrayImage, shrink: int) -> int:
    """Cache an image for notebook display, and return its ID. Only the latest eight are kept.

    Args:
        working_image: (H, W) uint8 image, already downscaled.
        shrink: The downscaling factor from the input image to `working_image`.
    """
    _recent_images.append((image_id := secrets.randbits(62), working_image, shrink))
    return image_id


@dataclass(frozen=True, slots=True)
class Find:
    """One detection. Coordinates are in pixels of the input image, from its top left corner.

    Attributes:
        x0: The left edge of the bounding box, inclusive.
        y0: The top edge, inclusive.
        x1: The right edge, exclusive.
        y1: The bottom edge, exclusive.
        label: The predicted class. It is "unclassified" if no model assigned one, and "unknown" if
            the detection is unlike the model's training data.
        score: The confidence in `label`, from 0 to 1. For "unclassified" it is `strength / (1 +
            strength)`, and for "unknown" the probability that the detection is not harmless.
        strength: The anomaly score, where 1 is the detection threshold before any calibration. None
            for a detection by a detector model.
        doubt: The reason why `label` is unreliable, or None.
        area_px: The defect's measured area, or else that inside its outline, in pixels. None if it
            cannot be separated from the texture and has no outline.
    """

    x0: int
    y0: int
    x1: int
    y1: int
    label: str
    score: float
    strength: float | None = None
    doubt: str | None = None
    area_px: float | None = None

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The bounding box as `(x0, y0, x1, y1)`, with `x1` and `y1` exclusive."""
        return self.x0, self.y0, self.x1, self.y1


@dataclass(frozen=True, slots=True)
class Inspection:
    """The result of inspecting one image.

    In a notebook it displays the image with its boxes. A result holds no pixels, so only the eight
    most recent ones can do that.

    Attributes:
        status: The frame status, a string enum such as "inspected", "no_metal" or "clipped". An
            empty `defects` means defect-free metal only if this is "inspected".
        detail: The reason why the image was not fully inspected, or None.
        defects: The detections that count as defects.
        dismissed: The detections that were classified as harmless.
    """

    status: FrameStatus
    detail: str | None
    defects: list[Find]
    dismissed: list[Find]
    _image_id: int = field(default=0, repr=False, compare=False)

    def to_arrow(self) -> pa.Table:
        """Return a table with one row per detection: first `defects`, then `dismissed`.

        The columns are the fields of `Find`, and the boolean `dismissed`.
        """
        import pyarrow as pa

        string_type, float_type = pa.string(), pa.float64()
        schema = pa.schema(
            [
                *((coordinate, pa.int64()) for coordinate in ("x0", "y0", "x1", "y1")),
                ("label", string_type),
                ("score", float_type),
                ("strength", float_type),
                ("doubt", string_type),
                ("area_px", float_type),
                ("dismissed", pa.bool_()),
            ]
        )
        groups = ((False, self.defects), (True, self.dismissed))
        rows = [
            asdict(find) | {"dismissed": is_dismissed}
            for is_dismissed, finds in groups
            for find in finds
        ]
        return pa.Table.from_pylist(rows, schema)

    def to_pandas(self) -> Any:
        """Return the table of `to_arrow` as a DataFrame. pandas must be installed."""
        return self.to_arrow().to_pandas()

    def _repr_html_(self) -> str:
        """Return notebook HTML: a caption, and the annotated image if it is still cached."""
        counts = f"Defects: {len(self.defects)}, dismissed: {len(self.dismissed)}"
        caption = html.escape(". ".join(filter(None, [self.status, self.detail, counts])))
        for image_id, working_image, shrink in list(_recent_images):
            if image_id == self._image_id:
                all_finds = [*self.defects, *self.dismissed]
                finds = Finds.of(
                    [[coordinate // shrink for coordinate in find.box] for find in all_finds]
                )
                finds.labels[:], finds.scores[:] = (
                    [find.label for find in all_finds],
                    [find.score for find in all_finds],
                )
                finds.dismissed[len(self.defects) :] = True
                jpeg_base64 = base64.b64encode(
                    cv2.imencode(".jpg", draw_finds(working_image, finds))[1].tobytes()
                )
                return (
                    f'<p>{caption}</p><img alt="Detections" '
                    f'src="data:image/jpeg;base64,{jpeg_base64.decode()}">'
                )
        return f"<p>{caption}. Inspect the image again to display it.</p>"
