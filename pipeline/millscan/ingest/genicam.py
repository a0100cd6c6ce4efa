"""Image acquisition from a GenICam line-scan camera, through the harvesters library."""

import threading
import time
from collections.abc import Generator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from millscan.config.line import GenICamSettings
from millscan.core.errors import ConfigError
from millscan.ingest.harvesters_adapter import refresh_devices
from millscan.ingest.pixel_formats import BIT_DEPTH_BY_PIXEL_FORMAT, unpack_pixels
from millscan.ingest.stream import Grab

_COMMAND_TIMEOUT_S = 10
_BUFFER_COUNT = 32
_MAX_GIGE_FRAME_ID = 0xFFFF  # GigE Vision 1 counts from 1 to this value, then wraps around
_producer_lock = threading.Lock()


@cache
def open_producer(path: str) -> Any:
    """Load the GenTL producer (.cti file) at `path`, and return its `Harvester`.

    A process can load a producer only once, so the result is cached and shared by its cameras.

    Raises:
        ConfigError: The `genicam` extra is not installed, or the producer cannot be loaded.
    """
    try:
        from harvesters.core import Harvester
    except ImportError as error:
        raise ConfigError("A GenICam camera needs the `genicam` extra installed.") from error
    harvester = Harvester()
    try:
        harvester.add_file(path, check_validity=True)
    except OSError as error:
        raise ConfigError(f"genicam.producer: {path} cannot be loaded: {error}") from error
    return harvester


def connect_camera(settings: GenICamSettings) -> Generator[Grab | None]:
    """Open and configure the camera in `settings`, and yield its frames, or None while it is idle.

    Raises:
        ConnectionError: The camera is not found, a feature cannot be set, or the pixel format is
            unsupported. A lost connection raises the driver's own exception.
    """
    acquirer = _create_acquirer(settings)
    try:
        node_map = acquirer.remote_device.node_map
        for name, value_text in settings.list_feature_assignments():
            set_feature(node_map, name, value_text)
        acquirer.num_buffers = _BUFFER_COUNT
        acquirer.start()
        yield from iter_grabs(acquirer)
    finally:
        acquirer.destroy()


def set_feature(node_map: Any, name: str, value_text: str | None) -> None:
    """Set a GenICam feature, or execute it and wait up to 10 s if it is a command.

    Args:
        node_map: The camera's GenApi node map.
        name: The feature's name.
        value_text: The value, which is parsed as the feature's type. An integer may be hexadecimal
            ("0x1F"). None is valid only for a command.

    Raises:
        ConnectionError: The feature does not exist, rejects the value or times out.
    """
    try:
        feature = getattr(node_map, name)
        if hasattr(feature, "execute"):
            feature.execute()
            deadline = time.monotonic() + _COMMAND_TIMEOUT_S
            while not feature.is_done():
                if time.monotonic() > deadline:
                    raise TimeoutError("the command does not finish")
                time.sleep(0.01)
        elif value_text is None:
            raise ValueError("it needs a value")
        elif (value_type := type(feature.value)) is int and value_text.lower().startswith("0x"):
            feature.value = int(value_text, 16)
        else:
            feature.value = TypeAdapter(value_type).validate_python(value_text)
    except Exception as error:  # GenApi's exceptions have no narrower common base class
        raise ConnectionError(
            f"the feature {name} cannot be set to {value_text}: {error}"
        ) from error


def iter_grabs(acquirer: Any) -> Generator[Grab | None]:
    """Yield the frames of a started `acquirer`, or None after each 0.5 s without one.

    An incomplete buffer yields a `Grab` without pixels. Buffers are fetched raw, because harvesters
    decodes several pixel formats incorrectly.

    Raises:
        ConnectionError: The pixel format is unsupported.
    """
    node_map, incomplete_events = acquirer.remote_device.node_map, list[Any]()
    # `try_fetch` returns None for an incomplete buffer and for a timeout. Only this event differs.
    acquirer.add_callback(acquirer.Events.INCOMPLETE_BUFFER, _create_listener(incomplete_events))
    last_frame_id, incomplete_count = None, 0
    while True:
        buffer = acquirer.try_fetch(timeout=0.5, is_raw=True)
        if buffer is not None:
            try:
                frame_id, (pixels, white_level) = buffer.frame_id, _decode_buffer(buffer, node_map)
            finally:
                buffer.parent.queue_buffer(buffer)
            missed_count = (
                0
                if last_frame_id is None
                else max(count_missed_frames(last_frame_id, frame_id) - incomplete_count, 0)
            )
            last_frame_id, incomplete_count = frame_id, 0
            yield Grab(pixels, white_level, missed_count)
        elif incomplete_events:
            incomplete_events.clear()
            incomplete_count += 1
            yield Grab(None)
        else:
            node_map.Width.get_value(ignore_cache=True)  # raises if the camera is disconnected
            yield None


def count_missed_frames(last_frame_id: int, frame_id: int) -> int:
    """Count the frames that the camera numbered between `last_frame_id` and `frame_id`.

    A 16-bit GigE Vision wraparound is accounted for. Any other decrease counts as one frame.
    """
    if frame_id > last_frame_id:
        return frame_id - last_frame_id - 1
    has_wrapped = (
        _MAX_GIGE_FRAME_ID - 1000 < last_frame_id <= _MAX_GIGE_FRAME_ID and frame_id < 1000
    )
    return (
        max(frame_id - 1, 0) + _MAX_GIGE_FRAME_ID - last_frame_id
        if has_wrapped
        else int(frame_id != last_frame_id)
    )


def _create_listener(events: list[Any]) -> Any:
    """Return a harvesters callback that appends each event's context to `events`."""
    from harvesters.core import Callback

    class Listener(Callback):  # type: ignore[misc]
        def emit(self, context: Any = None) -> None:
            """Append `context` to `events`."""
            events.append(context)

    return Listener()


def _create_acquirer(settings: GenICamSettings) -> Any:
    """Open the camera `settings.serial`, or raise `ConnectionError` listing those found."""
    with _producer_lock:
        harvester = open_producer(str(settings.producer))
        serial_numbers = refresh_devices(harvester)
        if settings.serial in serial_numbers:
            return harvester.create(serial_numbers.index(settings.serial))
    raise ConnectionError(
        f"no camera {settings.serial} among: {', '.join(serial_numbers) or 'none'}"
    )


def _decode_buffer(buffer: Any, node_map: Any) -> tuple[Any, int]:
    """Return a GenTL buffer's pixels and white level, or (None, 0) if the buffer is truncated."""
    from genicam.gentl import PAYLOADTYPE_INFO_IDS, GenericException
    from harvesters.util.pfnc import dict_by_ints

    def read_property(source: Any, name: str) -> int:
        """Return the integer property `name`, or 0 if the producer does not implement it."""
        with suppress(GenericException):
            return int(getattr(source, name))
        return 0

    if buffer.payload_type == PAYLOADTYPE_INFO_IDS.PAYLOAD_TYPE_MULTI_PART:
        image, property_names = buffer.parts[0], ("data_format", "data_offset", "x_padding")
    else:
        image, property_names = buffer, ("pixel_format", "image_offset", "padding_x")
    format_code, offset, padding_bytes = (read_property(image, name) for name in property_names)
    pixel_format = (
        dict_by_ints.get(format_code, hex(format_code))
        if format_code
        else node_map.PixelFormat.value
    )
    if pixel_format not in BIT_DEPTH_BY_PIXEL_FORMAT:
        raise ConnectionError(
            f"PixelFormat is {pixel_format}. Set one of {', '.join(BIT_DEPTH_BY_PIXEL_FORMAT)}"
        )
    width = read_property(image, "width") or node_map.Width.value
    # A line-scan camera ends a piece with a short frame, and the rest of the buffer is stale.
    row_count = (
        read_property(image, "delivered_image_height")
        or read_property(image, "height")
        or node_map.Height.value
    )
    payload = np.frombuffer(buffer.raw_buffer, np.uint8)[
        offset : read_property(buffer, "size_filled") or None
    ]
    try:
        return (
            unpack_pixels(payload, pixel_format, width, row_count, padding_bytes),
            (1 << BIT_DEPTH_BY_PIXEL_FORMAT[pixel_format]) - 1,
        )
    except ValueError:
        return None, 0
