"""The source stage: decoding of frames, and downscaling before they enter the pipeline."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from millscan.config.line import Camera
from millscan.config.setup import Setup
from millscan.config.site import Site
from millscan.core.arrays import GrayImage
from millscan.core.errors import MillscanError, UnreadableError
from millscan.core.status import FrameStatus
from millscan.images.fingerprint import has_file_changed
from millscan.images.flat_field import FlatField
from millscan.images.frames import Frame
from millscan.images.health import compute_frame_checksum
from millscan.images.masks import fill_masked_columns
from millscan.images.reader import ImageReader, read_image
from millscan.images.scale import shrink_image

_FlatFieldKey = tuple[Path, int | None, int]  # (file, bit depth, shrink)


class FrameSource:
    """The stage that decodes the frames of the cameras in `site` into working images."""

    def __init__(self, site: Site) -> None:
        self._cameras, self._reader = site.get_cameras(), ImageReader()
        self._empty_directory_timeout_s = site.live.close_after_s
        self._setups: dict[str, Setup] = {}
        self._flat_fields: dict[_FlatFieldKey, FlatField] = {}

    def load_setups(self, setups: Iterable[Setup]) -> None:
        """Replace the loaded setups with `setups`. This may be called from another thread."""
        self._setups, self._flat_fields = {setup.id: setup for setup in setups}, {}

    def read_images(self, frames: list[Frame], max_bytes: int) -> list[GrayImage | None]:
        """Decode a prefix of `frames`, and return its working images.

        Args:
            frames: Updated in place. A frame that cannot be read is marked as lost, and also as
                postponed if its camera's directory is unavailable.
            max_bytes: Reading stops after the frame that brings the images' total size to this.

        Returns:
            An (H, W) uint8 image for each frame of the prefix, or None for a signal or a lost
            frame.

        Raises:
            MillscanError: A replay's source directory is unavailable.
        """
        images: list[GrayImage | None] = []
        for frame in frames:
            image = None
            try:
                if not (frame.signal or frame.status.is_loss):
                    image = self._read_working_image(frame)
                    max_bytes -= image.nbytes
                    if frame.fingerprint and has_file_changed(frame.page.path, frame.fingerprint):
                        frame.record_loss(
                            FrameStatus.DROPPED, "it was overwritten before it was read"
                        )
                        image = None
            except (UnreadableError, OSError) as error:
                frame.is_postponed = self._is_directory_unavailable(frame)
                frame.record_loss(
                    FrameStatus.UNREADABLE, getattr(error, "strerror", None) or str(error)
                )
            except MemoryError:
                frame.record_loss(FrameStatus.FAILED, "there was not enough free memory to read it")
            except Exception as error:  # a decoder error on a malformed file must not end the run
                frame.record_loss(FrameStatus.UNREADABLE, f"{type(error).__name__}: {error}")
            images.append(image)
            if max_bytes <= 0:
                break
        return images

    def _is_directory_unavailable(self, frame: Frame) -> bool:
        """Return whether the camera's whole directory is missing. In a replay, raise instead."""
        camera = self._cameras[frame.camera]
        if camera.root_directory is None:
            return False
        try:
            with os.scandir(camera.root_directory) as entries:
                # An unmounted network share leaves an empty directory, but so may the system that
                # writes the frames.
                has_timed_out = (
                    camera.watch
                    and time.time() - frame.arrival_time > self._empty_directory_timeout_s
                )
                is_unavailable = next(entries, None) is None and not has_timed_out
        except OSError:
            is_unavailable = True
        if is_unavailable and camera.source:
            raise MillscanError(
                f"{camera.root_directory} is gone. Restore or remount that directory, "
                "then run the same command again."
            )
        return is_unavailable

    def _read_working_image(self, frame: Frame) -> GrayImage:
        """Decode the frame's file, and return its working image.

        Sets the frame's `time_us` (the file's mtime), `bit_depth`, `is_depth_inferred` and
        `checksum`.
        """
        camera = self._setups[frame.setup_id].line.cameras[frame.camera[1]]
        frame.time_us = Path(frame.page.path).stat().st_mtime_ns // 1000
        decoded_image = self._reader.read_page(frame.page, camera.bit_depth)
        frame.bit_depth, frame.is_depth_inferred = (
            decoded_image.bit_depth,
            decoded_image.is_depth_inferred,
        )
        frame.checksum = compute_frame_checksum(decoded_image.pixels)
        return self.create_working_image(frame, decoded_image.pixels)

    def create_working_image(self, frame: Frame, full_image: GrayImage) -> GrayImage:
        """Return `full_image` downscaled, flat-field corrected and masked for the frame's setup.

        Args:
            frame: Selects the setup and camera. Its `height` and `width` are set, and its
                `masked_columns` if the camera has masks.
            full_image: (H, W) uint8 image at full resolution.
        """
        setup, camera_name = self._setups[frame.setup_id], frame.camera[1]
        camera, shrink = (
            setup.line.cameras[camera_name],
            setup.get_recipe(camera_name).recipe.shrink,
        )
        frame.height, frame.width = full_image.shape
        image = self._correct_flat_field(shrink_image(full_image, shrink), camera, shrink)
        if camera.masks:
            frame.masked_columns = fill_masked_columns(image, camera.masks, shrink)
        return image

    def _correct_flat_field(self, image: GrayImage, camera: Camera, shrink: int) -> GrayImage:
        """Apply the camera's flat field, cached per `shrink`. Without one, return `image`."""
        if camera.flat_field is None:
            return image
        key, flat_fields = (camera.flat_field, camera.bit_depth, shrink), self._flat_fields
        if key not in flat_fields:
            flat_fields[key] = FlatField(
                shrink_image(read_image(camera.flat_field, camera.bit_depth), shrink)
            )
        return flat_fields[key].correct_image(image)
