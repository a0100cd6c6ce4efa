"""The position of each frame on its piece."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from millscan.pieces.geometry import CameraTransform, FrameLocation, create_camera_transforms
from millscan.queries.piece_rows import PieceRows, Row


class PositionedFrame(NamedTuple):
    """A frame with its position on a piece.

    Attributes:
        frame: Its row in the `frames` table.
        location: Its size, and its `top_row` counted from the top of the piece's first frame.
        transform: Its camera's geometry.
    """

    frame: Row
    location: FrameLocation
    transform: CameraTransform


def compute_frame_positions(piece: PieceRows, frames: Iterable[Row]) -> Iterator[PositionedFrame]:
    """Yield the position on `piece` of each of the rows `frames`, by camera and then by number.

    A lost frame is assumed to have the size of its neighbors. On a belt, rows are counted from the
    frame in which the piece started, which may be stored under another piece.
    """
    transforms, is_belt = (
        create_camera_transforms(piece.setup.line),
        piece.setup.line.pieces.by == "belt",
    )
    sorted_frames = sorted(frames, key=lambda frame: frame["frame"])
    for camera, transform in transforms.items():
        camera_frames = [frame for frame in sorted_frames if frame["camera"] == camera]
        width, height = next(
            ((frame["width"], frame["height"]) for frame in camera_frames if frame["width"]), (0, 0)
        )
        top_row = 0
        for frame in camera_frames:
            width, height = frame["width"] or width, frame["height"] or height
            has_stored_position = frame["row"] is not None and (
                not is_belt or frame["pass_id"] in piece.pass_ids
            )
            top_row = frame["row"] if has_stored_position else top_row
            row_count = height * frame["span"]
            yield PositionedFrame(
                frame,
                FrameLocation(camera, frame["frame"], None, 0, None, top_row, width, row_count),
                transform,
            )
            top_row += row_count
