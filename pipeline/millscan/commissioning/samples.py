"""Sampling of a few pieces' frames from each camera of a line. Nothing is written to disk."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, islice

import numpy as np

from millscan.config.job import Job
from millscan.config.products import PieceAttributes
from millscan.config.site import CameraKey
from millscan.core.arrays import GrayImage
from millscan.core.errors import MillscanError, UnreadableError
from millscan.images.bit_depth import to_8_bits
from millscan.images.frames import Frame
from millscan.images.reader import ImageReader
from millscan.ingest import ingestor
from millscan.ingest.archive import CameraArchive

_MAX_PIECES, _MAX_FRAMES_PER_PIECE = 4, 16
_MAX_PIXELS_PER_PIECE = 48_000_000  # For each camera.


@dataclass(slots=True)
class PieceSample:
    """The sampled frames of one piece, or of one section of the belt.

    Attributes:
        piece_name: The piece's name. It is empty for frames grabbed from streams.
        attributes: The piece's attributes, which select its product.
        images_by_camera: Each camera's (H, W) source images, in order.
    """

    piece_name: str
    attributes: PieceAttributes = field(default_factory=dict)
    images_by_camera: dict[str, list[GrayImage]] = field(default_factory=dict)


def collect_samples(
    job: Job, line_name: str, timeout_s: float
) -> tuple[list[PieceSample], dict[str, str]]:
    """Sample frames from each camera of a line, except those assigned to a `node`.

    Args:
        job: The site and its setups.
        line_name: The line to sample.
        timeout_s: The maximum time to grab frames from streams, which are read concurrently.

    Returns:
        The nonempty samples, and an error message by name for each camera that had a fault.
    """
    cameras, faults = job.site.lines[line_name].cameras, dict[str, str]()
    samples: dict[str, PieceSample] = {}
    grabbed_frames: dict[str, list[tuple[float, GrayImage]]] = {}

    def sample_camera(name: str) -> None:
        """Add the camera's frames to `grabbed_frames` or `samples`, and any error to `faults`."""
        try:
            if cameras[name].is_stream:
                _grab_stream_frames(
                    job, (line_name, name), timeout_s, grabbed_frames.setdefault(name, []), faults
                )
            else:
                _read_file_samples(job, (line_name, name), samples, faults)
        except Exception as error:  # Each camera driver has its own exception types.
            faults[name] = str(error) or type(error).__name__

    local_names = [name for name, camera in cameras.items() if not camera.node]
    threads = [
        threading.Thread(target=sample_camera, args=(name,), daemon=True)
        for name in local_names
        if cameras[name].is_stream
    ]
    for thread in threads:
        thread.start()
    for name in (name for name in local_names if not cameras[name].is_stream):
        sample_camera(name)
    for thread in threads:
        thread.join(timeout_s + 30)
    if streams := {name: list(frames) for name, frames in grabbed_frames.items() if frames}:
        samples["now"] = PieceSample("", images_by_camera=_synchronize_streams(streams))
    for name in local_names:
        if not any(sample.images_by_camera.get(name) for sample in samples.values()):
            faults.setdefault(
                name,
                f"no frame arrived within {timeout_s:g} s. "
                "Check that the line is running and that the trigger works.",
            )
    return [sample for sample in samples.values() if any(sample.images_by_camera.values())], faults


def _read_file_samples(
    job: Job, camera_key: CameraKey, samples: dict[str, PieceSample], faults: dict[str, str]
) -> None:
    """Add an archive's first pieces, or a watched directory's latest pieces, to `samples`."""
    camera, reader = job.site.get_cameras()[camera_key], ImageReader()
    if camera.watch and not camera.watch.is_dir():
        raise MillscanError(f"{camera.watch} is not a directory")
    archive = CameraArchive(camera_key, job.site)
    frames = (
        frame for file in archive.iter_files() for frame in archive.sequencer.create_frames(file)
    )
    groups = _group_frames(frames, on_belt=job.site.lines[camera_key[0]].pieces.by == "belt")
    selected_groups = list(
        deque(groups, _MAX_PIECES) if camera.watch else islice(groups, _MAX_PIECES)
    )
    if not selected_groups:
        raise MillscanError(f"{camera.source or camera.watch} contains no frames")
    for group_key, group_frames in selected_groups:
        sample = samples.setdefault(
            group_key, PieceSample(group_frames[0].piece, group_frames[0].attributes)
        )
        images = sample.images_by_camera[camera_key[1]] = []
        for frame in group_frames:
            if not frame.page.path or sum(image.size for image in images) > _MAX_PIXELS_PER_PIECE:
                break
            try:
                images.append(np.array(reader.read_page(frame.page, camera.bit_depth).pixels))
            except (UnreadableError, OSError) as error:
                faults[camera_key[1]] = f"{frame.page.path} cannot be read: {error}"
                break


def _group_frames(frames: Iterator[Frame], *, on_belt: bool) -> Iterator[tuple[str, list[Frame]]]:
    """Yield the key and first frames of each piece, or of each fixed-length section of a belt."""

    def get_group_key(frame: Frame) -> str:
        """Return the frame's piece name or, on a belt, the index of its block of frames."""
        return str(frame.frame_number // _MAX_FRAMES_PER_PIECE) if on_belt else frame.piece

    return (
        (key, list(islice(group, _MAX_FRAMES_PER_PIECE)))
        for key, group in groupby(frames, get_group_key)
    )


def _grab_stream_frames(
    job: Job,
    camera_key: CameraKey,
    timeout_s: float,
    frames: list[tuple[float, GrayImage]],
    faults: dict[str, str],
) -> None:
    """Append (monotonic time, image) pairs to `frames` until the timeout or a size limit.

    A dropped frame records a fault and clears `frames`, so that they stay consecutive.
    """
    deadline, configured_bit_depth = (
        time.monotonic() + timeout_s,
        job.site.get_cameras()[camera_key].bit_depth,
    )
    with closing(ingestor.create_connector(job, camera_key)()) as camera:
        for grab in camera:
            now = time.monotonic()
            if grab and (grab.pixels is None or grab.missed):
                faults[camera_key[1]] = (
                    "frames are being dropped. Check the cable, and the packet size against the MTU"
                )
                frames.clear()
            if grab and grab.pixels is not None:
                bit_depth = (
                    configured_bit_depth
                    if grab.white == 0xFFFF and configured_bit_depth
                    else math.ceil(math.log2(grab.white))
                )
                frames.append((now, np.array(to_8_bits(grab.pixels, bit_depth))))
            if (
                now > deadline
                or sum(image.size for _, image in frames) > 2 * _MAX_PIXELS_PER_PIECE
                or len(frames) > 4 * _MAX_FRAMES_PER_PIECE
            ):
                return


def _synchronize_streams(
    streams: dict[str, list[tuple[float, GrayImage]]],
) -> dict[str, list[GrayImage]]:
    """Return each camera's images from the one closest in time to the latest stream's start."""
    start_time = max(frames[0][0] for frames in streams.values())
    start_indices = {
        name: int(np.argmin([abs(grab_time - start_time) for grab_time, _ in frames]))
        for name, frames in streams.items()
    }
    return {
        name: [image for _, image in frames[start_indices[name] :]]
        for name, frames in streams.items()
    }
