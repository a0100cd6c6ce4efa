"""GenTL and RTSP frame handling, with fakes for the input that no simulated camera produces."""

from fractions import Fraction
from itertools import islice
from types import SimpleNamespace as Fake

import av
import numpy as np
import pytest
from genicam.genapi import AbstractPort, EAccessMode, NodeMap
from harvesters.core import ImageAcquirer
from harvesters.util.pfnc import Dictionary, dict_by_names

from millscan.config.line import GenICamSettings
from millscan.ingest import genicam, rtsp
from millscan.ingest.pixel_formats import BIT_DEPTH_BY_PIXEL_FORMAT, unpack_pixels
from tests.helpers import draw_surface


def pack_pixels(pixels, pixel_format):
    """Pack `pixels` bit by bit, as the PFNC and GigE Vision standards specify."""
    bit_depth, values = BIT_DEPTH_BY_PIXEL_FORMAT[pixel_format], pixels.ravel().tolist()
    if pixel_format.endswith("Packed"):
        low_bits = bit_depth - 8
        pairs = zip(values[::2], values[1::2], strict=True)
        return bytes(
            byte
            for first, second in pairs
            for byte in (
                first >> low_bits,
                first % (1 << low_bits) + second % (1 << low_bits) * 16,
                second >> low_bits,
            )
        )
    storage_bits = bit_depth if pixel_format.endswith("p") else 8 if bit_depth == 8 else 16
    bitstream = sum(value << storage_bits * i for i, value in enumerate(values))
    return bitstream.to_bytes(-(-storage_bits * len(values) // 8), "little")


@pytest.mark.parametrize("pixel_format", BIT_DEPTH_BY_PIXEL_FORMAT)
@pytest.mark.parametrize("padding_bytes", [0, 3])
def test_unpack_pixels_supports_each_pixel_format(pixel_format, padding_bytes):
    pixels = np.random.default_rng(0).integers(
        1 << BIT_DEPTH_BY_PIXEL_FORMAT[pixel_format], size=(4, 6)
    )
    payload = b"".join(
        pack_pixels(run, pixel_format) + bytes(padding_bytes)
        for run in (pixels if padding_bytes else [pixels])
    )
    assert np.array_equal(
        unpack_pixels(np.frombuffer(payload, np.uint8), pixel_format, 6, 4, padding_bytes), pixels
    )
    # Cross-check the formats that harvesters decodes correctly.
    if pixel_format in {"Mono10p", "Mono12p", "Mono12Packed"} and not padding_bytes:
        harvesters_pixels = Dictionary.get_proxy(pixel_format).expand(
            np.frombuffer(payload, np.uint8)
        )
        assert np.array_equal(harvesters_pixels, pixels.ravel())


class FakeAcquirer:
    """A fake `ImageAcquirer`. Each buffer is a dict of overrides, or None if incomplete."""

    Events = ImageAcquirer.Events
    remote_device = Fake(node_map=None)

    def __init__(self, *buffers):
        self.buffers, self.requeued_buffers = iter(buffers), []

    def add_callback(self, _, callback):
        self.callback = callback

    def try_fetch(self, **_):
        if (overrides := next(self.buffers)) is None:
            return self.callback.emit(self)
        defaults = {"payload_type": 1, "pixel_format": dict_by_names["Mono8"], "image_offset": 0,
                    "padding_x": 0, "width": 4, "height": 8, "delivered_image_height": 0,
                    "raw_buffer": bytes(32), "size_filled": 32}  # fmt: skip
        return Fake(parent=Fake(queue_buffer=self.requeued_buffers.append), **defaults | overrides)


def test_short_incomplete_and_skipped_buffers_are_each_reported_once():
    short_buffer = {"frame_id": 5, "delivered_image_height": 3, "size_filled": 12}
    acquirer = FakeAcquirer({"frame_id": 1}, None, short_buffer, {"frame_id": 6, "size_filled": 12})
    grabs = [
        (grab.pixels is not None and len(grab.pixels), grab.missed)
        for grab in islice(genicam.iter_grabs(acquirer), 4)
    ]
    assert grabs == [(8, 0), (False, 0), (3, 2), (False, 0)]
    assert len(acquirer.requeued_buffers) == 3


def test_unsupported_pixel_format_is_rejected_by_name():
    acquirer = FakeAcquirer({"frame_id": 1, "pixel_format": dict_by_names["BayerRG8"]})
    with pytest.raises(ConnectionError, match="BayerRG8"):
        next(genicam.iter_grabs(acquirer))


DEVICE_XML = """<RegisterDescription xmlns="http://www.genicam.org/GenApi/Version_1_1" ModelName="a"
 VendorName="a" StandardNameSpace="None" SchemaMajorVersion="1" SchemaMinorVersion="1"
 SchemaSubMinorVersion="0" MajorVersion="1" MinorVersion="0" SubMinorVersion="0" ToolTip="a"
 ProductGuid="00000000-0000-0000-0000-000000000001" VersionGuid="00000000-0000-0000-0000-000000000002">
<Category Name="Root"><pFeature>Selector</pFeature></Category>
<Command Name="UserSetLoad"><pValue>Load</pValue><CommandValue>7</CommandValue></Command>
<IntReg Name="Load"><Address>0</Address><Length>1</Length><AccessMode>WO</AccessMode>
 <pPort>Device</pPort><Endianess>LittleEndian</Endianess></IntReg>
<IntReg Name="Selector"><Address>1</Address><Length>1</Length><AccessMode>RW</AccessMode>
 <pPort>Device</pPort><Endianess>LittleEndian</Endianess></IntReg>
<Port Name="Device"/></RegisterDescription>"""


def test_features_support_commands_hex_values_and_repeated_names():
    register_writes = []

    class FakePort(AbstractPort):
        def get_access_mode(self):
            return EAccessMode.RW

        def is_open(self):
            return True

        def read(self, address, length):
            return bytes(length)

        def write(self, address, value):
            register_writes.append((address, value[0]))

    node_map, port = NodeMap(), FakePort()
    node_map.load_xml_from_string(DEVICE_XML)
    node_map.connect(port, "Device")
    feature_groups = [{"UserSetLoad": None, "Selector": "0x1F"}, {"Selector": "010"}]
    for assignment in GenICamSettings(
        producer="a.cti", serial="1", features=feature_groups
    ).list_feature_assignments():
        genicam.set_feature(node_map, *assignment)
    assert register_writes == [(0, 7), (1, 31), (1, 10)]
    with pytest.raises(ConnectionError, match="Gian"):
        genicam.set_feature(node_map, "Gian", "1")


def test_timestamp_gap_drops_frames_until_next_key_frame():
    def create_frame(pts):
        frame = av.VideoFrame.from_ndarray(draw_surface(16, 16), "gray")
        frame.pts, frame.time_base, frame.key_frame = pts, Fraction(1, 25), pts % 5 == 0
        return frame

    frames = [*map(create_frame, (0, 1, 3, 4, 5)), None, create_frame(7)]
    grabs = [
        (grab.missed, grab.pixels is not None)
        for grab in rtsp.iter_grabs(frames, 25, detect_gaps=True)
    ]
    assert grabs == [(0, True), (0, True), (1, False), (0, False), (0, True), (0, False), (0, True)]
    assert not any(grab.missed for grab in rtsp.iter_grabs(frames, 25, detect_gaps=False))
