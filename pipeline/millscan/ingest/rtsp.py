"""Image acquisition from an RTSP stream."""

import ssl
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any
from urllib.parse import quote

import av
import numpy as np

from millscan.config.alarms import read_credentials
from millscan.config.line import RtspSettings
from millscan.images.timestamps import count_missing_frames
from millscan.images.video import decode_video_frames, to_gray_pixels
from millscan.ingest.stream import Grab

_TIMEOUT_S = 5.0
_TIMESTAMP_WINDOW_FRAMES = 32


def build_authenticated_url(settings: RtspSettings) -> str:
    """Return the URL in `settings` with its credentials. It must never be logged or stored.

    Raises:
        ConfigError: The variable that `credentials_env` names is not set to `name:password`.
    """
    if settings.credentials_env is None:
        return settings.url
    username, password = read_credentials(settings.credentials_env)
    return settings.url.replace(
        "://", f"://{quote(username, safe='')}:{quote(password, safe='')}@", 1
    )


def connect_camera(settings: RtspSettings, *, detect_gaps: bool) -> Generator[Grab | None]:
    """Open an RTSP stream over TCP, and yield its frames as `iter_grabs` does.

    Args:
        settings: The stream's URL, credentials and CA file.
        detect_gaps: Whether to report gaps in the timestamps as missed frames.

    Raises:
        ConnectionError: The connection fails or is lost. The message does not contain the URL.
    """
    options = {"rtsp_transport": "tcp", "analyzeduration": "500000", "tls_verify": "1"}
    # PyAV's default path for the system's CA certificates is that of its build machine.
    if ca_file := settings.ca_file or ssl.get_default_verify_paths().cafile:
        options["ca_file"] = str(ca_file)
    try:
        with av.open(
            build_authenticated_url(settings), options=options, timeout=_TIMEOUT_S
        ) as container:
            yield from iter_grabs(
                decode_video_frames(container), container.streams.video[0].guessed_rate, detect_gaps
            )
    except av.FFmpegError as error:
        hint = ". Check its address and `ca_file`" * settings.url.startswith("rtsps")
        raise ConnectionError(f"{error.strerror}{hint}") from None  # `error` contains the URL


def iter_grabs(
    frames: Iterable[av.VideoFrame | None], frame_rate: Any, detect_gaps: bool
) -> Iterator[Grab | None]:
    """Convert decoded video frames to grayscale grabs.

    Args:
        frames: The decoded frames, with None for each corrupt one.
        frame_rate: The stream's nominal frames per second, or None if unknown.
        detect_gaps: Whether to report gaps in the timestamps as missed frames.

    Yields:
        A `Grab` per frame, or None for a corrupt frame before the first valid one. It has no pixels
        if the frame is corrupt, or if it is between a gap and the next key frame and so may
        reference a lost frame.
    """
    timestamps: deque[float] = deque(maxlen=_TIMESTAMP_WINDOW_FRAMES)
    has_started = needs_key_frame = False
    untimed_count = 0  # frames since the last one with a timestamp
    for frame in frames:
        if frame is None:  # a stream that is joined between key frames starts with corrupt frames
            untimed_count += has_started
            yield Grab(None) if has_started else None
            continue
        missed = 0
        if detect_gaps and frame.time is not None:
            timestamps.append(frame.time)
            missed = max(
                int(count_missing_frames(np.diff(timestamps), frame_rate)[-1:].sum())
                - untimed_count,
                0,
            )
        has_started, untimed_count = True, 0 if frame.pts is not None else untimed_count + 1
        needs_key_frame = (needs_key_frame or missed > 0) and not frame.key_frame
        if needs_key_frame:
            yield Grab(None, missed=missed)
        else:
            pixels = to_gray_pixels(frame)
            yield Grab(pixels, (1 << 8 * pixels.itemsize) - 1, missed)
