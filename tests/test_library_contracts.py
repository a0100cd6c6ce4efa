"""Contract tests for the library internals on which the adapter modules depend."""

import asyncio
import logging
import subprocess
import sys
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import UnidentifiedImageError

from millscan.images import tifffile_adapter
from millscan.images.pillow_adapter import PixelLayout, get_pixel_layout, open_image
from tests.helpers import find_free_port, save_image


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"P5 3 1 255 abc", PixelLayout("raw", 11)),
        (b"P5 1 1 4095 ab", PixelLayout("ppm", 12, max_value=4095)),
        (b"P2 1 1 100 7", PixelLayout("ppm_plain", 11, max_value=100)),
    ],
)
def test_pillow_reports_pgm_pixel_layout(content, expected):
    with open_image(BytesIO(content), ["PPM"]) as image:
        assert get_pixel_layout(image) == expected


def test_pillow_reports_padded_bottom_up_bmp_rows(tmp_path):
    path = save_image(tmp_path / "a.bmp", np.zeros((2, 5), np.uint8))
    with path.open("rb") as file, open_image(file) as image:
        assert get_pixel_layout(image) == PixelLayout("raw", 1078, row_stride=8, row_step=-1)


def test_pillow_opens_header_over_its_pixel_limit_only_in_listed_formats():
    header = b"P5 20000 19000 255 "
    with open_image(BytesIO(header), ["PNG", "WEBP", "PPM"]) as image:
        assert image.size == (20000, 19000)
    with pytest.raises(UnidentifiedImageError), open_image(BytesIO(header), ["PNG"]):
        pass


def test_decoder_import_leaves_pillow_and_opencv_settings_unchanged():
    script = """
import cv2, PIL.Image
def get_settings():
    return PIL.Image.MAX_IMAGE_PIXELS, cv2.utils.logging.getLogLevel()
expected = get_settings()
import millscan.images.decoder
assert get_settings() == expected
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_tifffile_exposes_described_shape_and_page_chain(tmp_path):
    stack = np.arange(5, dtype=np.uint8).repeat(64).reshape(5, 8, 8)
    tifffile.imwrite(path := tmp_path / "a.tif", stack, photometric="minisblack")
    with tifffile.TiffFile(path) as file:
        offsets = [page.offset for page in file.pages]
        assert tifffile_adapter.get_described_shape(file.pages.first) == [5, 8, 8]
        assert (tifffile_adapter.read_page_at(file, offsets[3], 3).asarray() == 3).all()
        assert not tifffile_adapter.has_unreadable_next_page(file)
    path.write_bytes(path.read_bytes()[: offsets[3]])
    with tifffile.TiffFile(path) as file:
        assert len(file.pages) == 3
        assert tifffile_adapter.has_unreadable_next_page(file)


@pytest.mark.parametrize("layout", [{"rowsperstrip": 32}, {"tile": (32, 32)}])
def test_truncated_tiff_segment_raises_for_millscan_only_even_with_logging_disabled(
    tmp_path, layout
):
    image = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    tifffile.imwrite(path := tmp_path / "a.tif", image, compression="packbits", **layout)
    with tifffile.TiffFile(path) as file:
        offset, size = file.pages.first.dataoffsets[0], file.pages.first.databytecounts[0]
    content = path.read_bytes()
    path.write_bytes(content[:offset] + bytes(size) + content[offset + size :])
    logging.disable()
    try:
        with tifffile.TiffFile(path) as file:
            with pytest.raises(ValueError, match="truncated"):
                tifffile_adapter.decode_strictly(file.pages.first)
            assert file.asarray().shape == (64, 64)
    finally:
        logging.disable(logging.NOTSET)


def test_harvesters_refreshes_device_list_without_closing_open_device():
    import genicam

    from millscan.ingest.genicam import open_producer
    from millscan.ingest.harvesters_adapter import refresh_devices

    harvester = open_producer(str(Path(genicam.__file__).with_name("viky.cti")))  # opens no socket
    serial_numbers = refresh_devices(harvester)
    with harvester.create(0) as acquirer:
        assert refresh_devices(harvester) == serial_numbers
        assert acquirer.remote_device.node_map.Width.value > 0


@pytest.mark.slow
def test_keras_adam_exposes_momentum_per_variable():
    from millscan.learn.training.keras_adapter import get_momentum, get_variable_index
    from millscan.models.keras_backend import import_keras

    keras = import_keras()
    variables = [keras.Variable(np.zeros(size, np.float32)) for size in (2, 3)]
    optimizer = keras.optimizers.Adam(beta_1=0.5)
    optimizer.apply([keras.ops.ones(2), keras.ops.ones(3) * 4], variables)
    assert get_variable_index(optimizer, variables[1]) == 1
    assert get_momentum(optimizer, variables[1]).numpy().tolist() == [2, 2, 2]


def test_asyncua_exposes_subscriptions_and_their_acknowledgements():
    from asyncua import Client, Server

    from millscan.monitor.alarms import asyncua_adapter

    async def check_contract():
        server, url = Server(), f"opc.tcp://127.0.0.1:{find_free_port()}"
        await server.init()
        server.set_endpoint(url)
        node = await server.nodes.objects.add_variable(1, "value", 0)
        async with server, Client(url, timeout=30) as client, asyncio.timeout(60):
            assert asyncua_adapter.get_subscriptions(server, [node]) == set()
            handler = SimpleNamespace(datachange_notification=lambda *_: None)
            client_subscription = await client.create_subscription(20, handler)
            await client_subscription.subscribe_data_change(client.get_node(node.nodeid))
            (subscription,) = asyncua_adapter.get_subscriptions(server, [node])
            assert asyncua_adapter.is_subscriber_responsive(subscription)
            sequence_number = asyncua_adapter.get_next_notification_number(subscription)
            assert not asyncua_adapter.is_notification_acknowledged(subscription, sequence_number)
            await node.write_value(1)
            while not asyncua_adapter.is_notification_acknowledged(subscription, sequence_number):
                await asyncio.sleep(0.02)

    asyncio.run(check_contract())
