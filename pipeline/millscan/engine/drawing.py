"""The stage that `--draw` adds."""

from pathlib import Path

import cv2

from millscan.core.errors import translate_write_errors
from millscan.core.file_names import sanitize_file_name
from millscan.engine.steps import ImageBatch
from millscan.images.draw import draw_finds
from millscan.images.frames import Frame


class DrawingStage:
    """A stage that saves each working image with its detections in `output_directory/drawn`."""

    def __init__(self, output_directory: Path) -> None:
        self._drawing_directory = output_directory / "drawn"

    def process_frames(self, frames: list[Frame], images: ImageBatch) -> None:
        """Write a JPEG file for each of `frames` whose entry in `images` is not None.

        Raises:
            MillscanError: A file cannot be written.
        """
        for frame, image in zip(frames, images, strict=True):
            if image is None:
                continue
            camera_directory = self._drawing_directory.joinpath(
                *map(sanitize_file_name, frame.camera)
            )
            file_name = (
                f"{frame.frame_number:06}-{sanitize_file_name(Path(frame.page.path).stem)}.jpg"
            )
            annotated_image = draw_finds(image, frame.finds, frame.heatmap)
            with translate_write_errors(self._drawing_directory):
                camera_directory.mkdir(parents=True, exist_ok=True)
                (camera_directory / file_name).write_bytes(
                    cv2.imencode(".jpg", annotated_image)[1].tobytes()
                )
