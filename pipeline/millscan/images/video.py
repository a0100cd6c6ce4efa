"""Sequential video decoding. Seeking is inexact, so it is never used."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from millscan.core.errors import UnreadableError
from millscan.core.page import ImagePage, get_size_error_message
from millscan.images.layout import DecodedPixels
from millscan.images.timestamps import count_missing_frames

# A playlist with a video suffix could contain URLs.
_LOCAL_ONLY_OPTIONS = {"protocol_whitelist": "file"}
_TRUNCATED_MESSAGE = "the video ends before its stated length"
_MAX_REORDERED_FRAMES = 4  # frames that may be presented before a frame that they reference


def list_frames(path: str) -> Iterator[ImagePage]:
    """List the frames of the video at `path`, with its timestamp gaps, without decoding them.

    If the video is truncated, unreadable or unsupported, the last page has an `error_message`.
    """
    timestamps: list[float | None] = []
    keyframe_flags: list[bool] = []
    error_message, frame_rate = None, None
    try:
        with av.open(path, options=_LOCAL_ONLY_OPTIONS) as container:
            stream, *extra_streams = _get_video_streams(container)
            if size_error_message := get_size_error_message(stream.cctx.width, stream.cctx.height):
                return iter([ImagePage(path, error_message=size_error_message)])
            packet_count, end_s, frame_rate = 0, 0.0, stream.guessed_rate
            for packet in container.demux():
                timestamp = None
                if packet.pts is not None and packet.time_base:
                    timestamp = float(packet.pts * packet.time_base)
                    end_s = max(end_s, timestamp + float((packet.duration or 0) * packet.time_base))
                if packet.stream is stream and packet.size:
                    packet_count += 1
                    if not packet.is_discard:
                        timestamps.append(timestamp)
                        keyframe_flags.append(packet.is_keyframe)
            tolerance_s = 1.5 / float(frame_rate or 1)
            ends_early = end_s + tolerance_s < (container.duration or 0) / av.time_base
            # AVI's frame count includes dropped frames. Some containers declare only a duration.
            frame_count = packet_count + (
                _find_gaps(timestamps, keyframe_flags, frame_rate)[0].sum()
                * (container.format.name == "avi")
            )
            if not timestamps or (frame_count < stream.frames if stream.frames else ends_early):
                error_message = _TRUNCATED_MESSAGE
            elif extra_streams:
                error_message = (
                    "the video has a second picture track. Save each as a file of its own"
                )
    except av.FFmpegError, ValueError, AttributeError:
        error_message = _TRUNCATED_MESSAGE if timestamps else "not a readable video"
    page_count = len(timestamps) + bool(error_message)
    gaps = zip(
        *(column.tolist() for column in _find_gaps(timestamps, keyframe_flags, frame_rate)),
        strict=True,
    )
    pages = (ImagePage(path, index, page_count, None, *gap) for index, gap in enumerate(gaps))
    return chain(
        pages, [ImagePage(path, page_count - 1, page_count, error_message)] if error_message else []
    )


def _find_gaps(
    timestamps: list[float | None], keyframe_flags: list[bool], frame_rate: Any
) -> tuple[Any, Any]:
    """Return each frame's count of missing predecessors, and whether it may reference one.

    The inputs are in decoding order, and both result arrays are in presentation order.
    """
    missing_counts, may_reference_missing = (
        np.zeros(len(timestamps), int),
        np.zeros(len(timestamps), bool),
    )
    if len(timestamps) < 2 or None in timestamps:
        return missing_counts, may_reference_missing
    timestamp_array = np.array(timestamps, float)
    order = np.argsort(timestamp_array, kind="stable")
    missing_counts[1:] = count_missing_frames(np.diff(timestamp_array[order]), frame_rate)
    gop_starts = np.r_[np.flatnonzero(np.array(keyframe_flags)[order]), len(timestamps)]
    reorder_depth = _MAX_REORDERED_FRAMES if (np.diff(order) < 0).any() else 0
    for gap_index in np.flatnonzero(missing_counts):
        may_reference_missing[
            max(gap_index - reorder_depth, 0) : gop_starts[np.searchsorted(gop_starts, gap_index)]
        ] = True
    may_reference_missing[gop_starts[:-1]] = False
    return missing_counts, may_reference_missing


def _get_video_streams(container: InputContainer) -> list[Any]:
    """Return the video streams of `container`, excluding cover art."""
    return [
        stream
        for stream in container.streams.video
        if not stream.disposition & Disposition.attached_pic
    ]


class VideoCursor:
    """A forward-only reader of the video at `path`.

    Attributes:
        next_frame_index: The lowest index that can still be read.
    """

    def __init__(self, path: str) -> None:
        self._frames = _decode_video_file(path)
        self.next_frame_index = 0

    def read_frame(self, index: int) -> DecodedPixels:
        """Advance to frame `index`, and return its pixels and its white level, if that is known.

        Raises:
            UnreadableError: The frame is corrupt or references a corrupt frame, or `index` is below
                `next_frame_index` or past the end.
        """
        frame = None
        while self.next_frame_index <= index:
            frame = next(self._frames, None)
            self.next_frame_index += 1
        if frame is None:
            raise UnreadableError("the frame is damaged, or builds on one that is")
        return to_gray_pixels(frame), 0xFFFF if 8 < frame.format.components[0].bits < 16 else None


def to_gray_pixels(frame: av.VideoFrame) -> NDArray[Any]:
    """Convert `frame` to upright (H, W) grayscale: uint16 if it has over 8 bits, or else uint8."""
    is_high_bit_depth = frame.format.components[0].bits > 8
    pixels = frame.to_ndarray(format="gray16le" if is_high_bit_depth else "gray")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def decode_video_frames(container: InputContainer) -> Iterator[av.VideoFrame | None]:
    """Yield the frames of `container`, with None from a corrupt frame until the next keyframe."""
    stream = _get_video_streams(container)[0]
    # By default a decoder conceals errors, and the concealed area would pass as clean metal.
    stream.cctx.options = {"err_detect": "crccheck+bitstream+explode"}
    stream.cctx.thread_count = 1
    is_corrupt = False
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            is_corrupt = True
            yield None
            continue
        for frame in frames:
            assert isinstance(frame, av.VideoFrame)
            is_corrupt = (
                (is_corrupt and not frame.key_frame) or frame.is_corrupt or packet.is_corrupt
            )
            yield None if is_corrupt else frame


def _decode_video_file(path: str) -> Iterator[av.VideoFrame | None]:
    """Yield the video's frames, with None for a corrupt one. An FFmpeg error ends it silently."""
    with (
        suppress(av.FFmpegError),
        av.open(path, options=_LOCAL_ONLY_OPTIONS) as container,
    ):
        yield from decode_video_frames(container)
