"""The set of defect-free frames that a calibration reads."""

import math
from pathlib import Path

from millscan.core.arrays import GrayImage
from millscan.core.errors import ConfigError, UnreadableError
from millscan.core.page import ImagePage
from millscan.datasets.dataset import ProblemLog
from millscan.images.flat_field import FlatField
from millscan.images.listing import iter_pages, walk_frame_files
from millscan.images.reader import ImageReader

MAX_REFERENCE_FRAME_COUNT = 1000


class ReferenceFrameSet:
    """Up to `MAX_REFERENCE_FRAME_COUNT` defect-free frames, sampled evenly from a directory.

    Args:
        directory: The directory of frames.
        bit_depth: The number of significant bits per pixel in the image files, if specified.
        flat_field_path: An image for flat-field correction, if any.

    Attributes:
        usable_pages: The frames that have not been excluded.
        problems: The excluded frames, by reason.

    Raises:
        ConfigError: `directory` does not exist, or the flat-field image is unreadable.
    """

    def __init__(
        self, directory: Path, bit_depth: int | None = None, flat_field_path: Path | None = None
    ) -> None:
        if not directory.exists():
            raise ConfigError(f"{directory} does not exist.")
        pages = [page for file in walk_frame_files(directory) for page in iter_pages(file)]
        self.directory, self.problems = directory, ProblemLog()
        self.usable_pages = pages[:: max(math.ceil(len(pages) / MAX_REFERENCE_FRAME_COUNT), 1)]
        self._reader, self.bit_depth = ImageReader(), bit_depth
        try:
            self._flat_field = flat_field_path and FlatField(
                self._reader.read_first_image(flat_field_path, bit_depth)
            )
        except UnreadableError as error:
            raise ConfigError(f"--flat-field {flat_field_path}: {error}.") from error

    def set_usable_pages(self, pages: list[ImagePage]) -> None:
        """Replace `usable_pages` with `pages`.

        Raises:
            ConfigError: `pages` is empty.
        """
        self.usable_pages = pages
        if not pages:
            error_message = f"{self.directory} contains no usable frame of metal."
            raise ConfigError("\n".join([error_message, *self.problems.format_lines()]))

    def read_frame(self, page: ImagePage) -> GrayImage:
        """Return the (H, W) uint8 image of `page`, with flat-field correction if configured.

        Raises:
            UnreadableError: The page cannot be decoded.
        """
        image = self._reader.read_page(page, self.bit_depth).pixels
        return self._flat_field.correct_image(image) if self._flat_field else image
