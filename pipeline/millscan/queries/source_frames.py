"""Lookup of the source frames that show a detection, and of the detections in a frame."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count

import numpy as np

from millscan.config.line import Line
from millscan.core.arrays import GrayImage
from millscan.core.errors import UnreadableError
from millscan.core.file_names import unescape_path
from millscan.core.page import ImagePage
from millscan.images.crops import encode_thumbnail
from millscan.images.flat_field import FlatField
from millscan.images.health import compute_frame_checksum
from millscan.images.listing import iter_pages
from millscan.images.reader import ImageReader, read_image
from millscan.images.scale import shrink_boxes, shrink_image
from millscan.pieces.geometry import FrameLocation, create_camera_transforms
from millscan.queries.catalog import ResultCatalog, Row


class SourceFrameService:
    """The mapping between detections and the frames that show them, and access to source images.

    Args:
        catalog: The run's catalog.
    """

    def __init__(self, catalog: ResultCatalog) -> None:
        self._catalog = catalog
        self._reader, self._lock = ImageReader(), threading.Lock()
        self._load_flat_field = lru_cache(
            lambda path, bit_depth: FlatField(read_image(path, bit_depth))
        )
        self._list_pages = lru_cache(maxsize=4)(lambda path: list(iter_pages(ImagePage(path))))

    def iter_frames_for_find(self, find: Row) -> Iterator[tuple[Row, list[int]]]:
        """Yield each frame, of any camera, that shows part of the catalog row `find`.

        Yields:
            The frame's row, and the box (x0, y0, x1, y1) in its pixels, clipped to it.
        """
        self._catalog.load_frames_and_finds(find["day"], find["line"], find["pass_id"])
        for camera in self._get_line(find).cameras:
            if (synced_number := self._find_synced_frame_number(find, camera)) is None:
                continue
            for step, first_number in ((-1, synced_number - 1), (1, synced_number)):
                for number in count(first_number, step):
                    frame = self._catalog.get_frame(find["line"], camera, number, find["day"])
                    if frame is None or (box := self._project_box(find, frame)) is None:
                        break
                    if clipped_box := _clip_box(box, frame):
                        yield frame, clipped_box
                    if box[1] >= 0 if step < 0 else box[3] <= (frame["height"] or 0):
                        break

    def iter_finds_in_frame(self, frame: Row) -> Iterator[tuple[Row, list[int]]]:
        """Yield each detection visible in `frame`, whichever frame or camera it starts in.

        Yields:
            Its row in `reviewed`, and its box (x0, y0, x1, y1) in the frame's pixels, clipped.
        """
        line, height, transforms = (
            frame["line"],
            frame["height"],
            create_camera_transforms(self._get_line(frame)),
        )
        if self._get_line(frame).pieces.by == "belt":  # it may also show the next piece's head
            self._catalog.get_frame(line, frame["camera"], frame["frame"] + 1, frame["day"])
        frame_transform = transforms[frame["camera"]]
        for camera, transform in transforms.items() if height else ():
            if (synced_number := self._find_synced_frame_number(frame, camera)) is None:
                continue
            # The frame's row range in that camera, padded by one frame for unequal heights.
            top, bottom = (
                (frame_transform.to_line_y(row) + transform.y_lag) / transform.y_scale
                for row in (-height, 2 * height)
            )
            candidates = self._catalog.query_rows(
                """SELECT * FROM reviewed WHERE line = ? AND camera = ? AND frame BETWEEN ? AND ?
                AND y1 + (frame - ?) * ? > ?""",
                line,
                camera,
                synced_number + (top - self._catalog.max_find_end_row) // height,
                synced_number + bottom // height,
                synced_number,
                height,
                top,
            )
            for find in candidates:
                if (box := self._project_box(find, frame)) and (
                    clipped_box := _clip_box(box, frame)
                ):
                    yield find, clipped_box

    def read_image(self, frame: Row) -> GrayImage:
        """Return the (H, W) uint8 source image of the row `frame`, with any flat field applied.

        Raises:
            UnreadableError: The frame was lost, or its file is missing or has other content now.
        """
        if not frame["source"] or not frame["width"]:
            raise UnreadableError(f"this frame was {frame['status']}")
        path = unescape_path(frame["source"])
        if not path.is_file():
            raise UnreadableError(
                f"{frame['source']} is gone. A stream's frames are kept only with live.record"
            )
        camera = self._get_line(frame).cameras[frame["camera"]]
        with self._lock:
            pages = self._list_pages(str(path))
            page = pages[min(frame["page"], len(pages) - 1)]
            image = self._reader.read_page(
                replace(page, index=frame["page"]), camera.bit_depth
            ).pixels
        # Skip the checksum of an unmodified file, since another decoder may round differently.
        is_modified = abs(path.stat().st_mtime - frame["time"].timestamp()) > 1e-5
        if image.shape != (frame["height"], frame["width"]) or (
            is_modified and compute_frame_checksum(image) != frame["checksum"]
        ):
            raise UnreadableError(f"{frame['source']} is no longer the picture that was inspected")
        return (
            self._load_flat_field(camera.flat_field, camera.bit_depth).correct_image(image)
            if camera.flat_field
            else image
        )

    def create_thumbnail(self, frame: Row, image: GrayImage, box: list[int]) -> bytes:
        """Return the JPEG thumbnail that a run would have stored for a box.

        Args:
            frame: The frame's row, whose recipe gives the `shrink` factor.
            image: Its full-size image, from `read_image`.
            box: x0, y0, x1, y1 in the pixels of `image`.
        """
        setup = self._catalog.setup_store.get_setup(frame["line"], frame["setup"])
        shrink_factor = setup.get_recipe(frame["camera"]).recipe.shrink
        return encode_thumbnail(
            shrink_image(image, shrink_factor),
            shrink_boxes(np.array([box]), shrink_factor)[0].tolist(),
        )

    def _get_line(self, row: Row) -> Line:
        """Return the line settings of the setup with which `row` was inspected."""
        return self._catalog.setup_store.get_setup(row["line"], row["setup"]).line

    def _project_box(self, find: Row, frame: Row) -> tuple[int, ...] | None:
        """Return the unclipped box of `find` in the pixels of `frame`, or None if unrelated."""
        line, transforms = find["line"], create_camera_transforms(self._get_line(find))
        box = (find["x0"], find["y0"], find["x1"], find["y1"])
        if (frame["camera"], frame["frame"]) == (find["camera"], find["frame"]):
            return box
        if frame["camera"] not in transforms:
            return None
        find_transform, frame_transform, by = (
            transforms[find["camera"]],
            transforms[frame["camera"]],
            self._get_line(find).pieces.by,
        )
        if (
            by == "frame"
            or find["kind"] == "drawn"
            or frame_transform.surface_id != find_transform.surface_id
        ):
            return None
        start_frame, synced_number = (
            self._catalog.get_frame(line, find["camera"], find["frame"], find["day"]),
            self._find_synced_frame_number(find, frame["camera"]),
        )
        if (
            start_frame is None
            or synced_number is None
            or (by != "belt" and frame["pass_id"] != find["pass_id"])
        ):
            return None
        (offset,) = self._catalog.query_rows(
            """SELECT total(coalesce(height, ?) * span) AS rows FROM frames
            WHERE line = ? AND camera = ? AND frame >= ? AND frame < ?""",
            start_frame["height"],
            line,
            frame["camera"],
            *sorted((synced_number, frame["frame"])),
        )
        top_row = int(offset["rows"]) * (1 if frame["frame"] > synced_number else -1)
        return frame_transform.to_pixel_box(
            _to_frame_location(frame, top_row),
            find_transform.to_line_box(_to_frame_location(start_frame, 0), box),
        )

    def _find_synced_frame_number(self, row: Row, camera: str) -> int | None:
        """Return the number of the frame of `camera` that started together with the frame of `row`.

        `row` is a frame or a detection. The result is None if `camera` has no frame in its pass.
        """
        by = self._get_line(row).pieces.by
        if camera == row["camera"] or by == "belt":
            return int(row["frame"])
        query = (
            "SELECT min(frame) AS first FROM frames WHERE line = ? AND pass_id = ? AND camera = ?"
        )
        source_first_number, target_first_number = (
            self._catalog.query_rows(query, row["line"], row["pass_id"], name)[0]["first"]
            for name in (row["camera"], camera)
        )
        return (
            None
            if target_first_number is None
            else int(row["frame"] + target_first_number - source_first_number)
        )


def _to_frame_location(frame: Row, top_row: int) -> FrameLocation:
    """Return the location of `frame` at `top_row`, without a source file or a height."""
    return FrameLocation(
        frame["camera"], frame["frame"], None, 0, None, top_row, frame["width"] or 0, 0
    )


def _clip_box(box: tuple[int, ...], frame: Row) -> list[int] | None:
    """Return the part of `box` inside `frame`, or None if that is empty."""
    width, height = frame["width"] or 0, frame["height"] or 0
    x0, y0, x1, y1 = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    return [x0, y0, x1, y1] if x1 > x0 and y1 > y0 else None
