"""Round trips of one image in every layout that the libraries write: it matches or is rejected."""

import itertools
from contextlib import suppress

import av
import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import millscan
from millscan.core.page import ImagePage
from millscan.images.listing import iter_pages
from millscan.images.reader import ImageReader, read_image
from millscan.images.timestamps import count_missing_frames
from tests.helpers import draw_pit, draw_surface, read_rows, run_inline, save_image

# Asymmetric under every rotation and flip, and smooth, so that lossy compression stays accurate.
REFERENCE_IMAGE = cv2.GaussianBlur(draw_pit(draw_surface(48, 80, side_px=10), 25, 12), (0, 0), 1.5)
# By EXIF orientation, the transform from the upright pixels to the stored pixels.
STORAGE_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).T,
    8: lambda pixels: np.rot90(pixels, -1),
}


def verify_if_readable(path, tolerance=1):
    """Return whether `path` is readable. If it is, assert that it matches the reference image."""
    with suppress(millscan.UnreadableError):
        image = read_image(path)
        assert image.shape == REFERENCE_IMAGE.shape, path.name
        assert np.abs(image - REFERENCE_IMAGE.astype(int)).max() <= tolerance, path.name
        return True
    return False


def create_tiff_samples(stored_image, bit_depth, color_model):
    """Return the samples and `imwrite` options that encode an image in one color model."""
    full_scale, dtype = (1 << bit_depth) - 1, np.min_scalar_type((1 << bit_depth) - 1)
    values, opaque = (
        (stored_image / 255 * full_scale).round().astype(dtype),
        np.full(stored_image.shape, full_scale, dtype),
    )
    palette_levels = (
        (np.arange(1 << bit_depth)[::-1] / full_scale * 65535).astype(np.uint16)
        if bit_depth <= 16
        else None
    )
    return {
        "minisblack": (values, {}),
        "miniswhite": (full_scale - values, {}),
        "palette": (full_scale - values, {"colormap": [palette_levels] * 3}),
        "rgb": (np.dstack([values] * 3), {}),
        "rgb+alpha": (np.dstack([*[values] * 3, opaque]), {"extrasamples": [2]}),
        "minisblack+alpha": (np.dstack([values, opaque]), {"extrasamples": [2]}),
        "separated": (np.dstack([*[0 * values] * 3, full_scale - values]), {}),
        "cielab": (np.dstack([values, 0 * values, 0 * values]), {}),
    }[color_model]


@settings(max_examples=400)
@given(
    bit_depth=st.sampled_from([8, 16, 4, 10, 12, 14, 32]),
    color_model=st.sampled_from(["minisblack", "miniswhite", "palette", "rgb", "rgb+alpha",
                                 "minisblack+alpha", "separated", "cielab"]),
    compression=st.sampled_from([None, "lzw", "packbits", "zlib", "zstd", "lzma", "png", "jpeg",
                                 "jpeg2000", "webp", "jpegxl", "lerc"]),
    segment_options=st.sampled_from([{}, {"rowsperstrip": 16}, {"tile": (32, 32)}]),
    orientation=st.integers(1, 8),
    flags=st.tuples(*[st.booleans()] * 4),
)  # fmt: skip
def test_every_tiff_layout_round_trips_or_is_rejected(
    tmp_path_factory, bit_depth, color_model, compression, segment_options, orientation, flags
):
    is_planar, is_bigtiff, use_predictor, is_big_endian = flags
    values, tags = create_tiff_samples(
        STORAGE_TRANSFORMS[orientation](REFERENCE_IMAGE), bit_depth, color_model
    )
    if values.ndim == 3:
        values = np.moveaxis(values, 2, 0) if is_planar else values
        tags["planarconfig"] = "separate" if is_planar else "contig"
    path, is_packed = tmp_path_factory.getbasetemp() / "layout.tif", bit_depth % 8 > 0
    is_big_endian &= not is_packed  # tifffile would write wrong values for any reader
    try:
        tifffile.imwrite(
            path,
            values,
            photometric=color_model.partition("+")[0],
            bitspersample=bit_depth,
            bigtiff=is_bigtiff,
            compression=None if is_packed else compression,
            byteorder=">" if is_big_endian else "<",
            predictor=use_predictor and not is_packed and compression in {"lzw", "zlib"},
            extratags=[(274, "H", 1, orientation)],
            **segment_options,
            **tags,
        )
    except Exception:  # tifffile cannot write this combination
        return
    was_read = verify_if_readable(
        path, 9 if bit_depth == 4 or compression in {"jpeg", "webp", "jpegxl"} else 1
    )
    must_be_readable = (
        bit_depth in {8, 16}
        and color_model != "cielab"
        and compression in {None, "lzw", "packbits", "zlib"}
    )
    assert was_read or not must_be_readable


PILLOW_FORMATS = [
    ("png", {}), ("bmp", {}), ("dib", {}), ("ppm", {}), ("jpg", {"quality": 98}),
    ("jpg", {"quality": 98, "progressive": True}), ("webp", {"lossless": True}),
    *(("tif", {"compression": name}) for name in ("raw", "tiff_lzw", "packbits", "jpeg")),
]  # fmt: skip


@pytest.mark.parametrize(("suffix", "options"), PILLOW_FORMATS)
def test_every_pillow_layout_round_trips_or_is_rejected(tmp_path, suffix, options):
    readable_modes = set()
    modes = ("L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I;16B", "I", "F")
    orientations = [1] if suffix in {"bmp", "dib", "ppm"} else STORAGE_TRANSFORMS
    for mode, orientation in itertools.product(modes, orientations):
        stored_image = np.ascontiguousarray(STORAGE_TRANSFORMS[orientation](REFERENCE_IMAGE))
        if options.get("compression") == "jpeg" and mode not in {"L", "RGB", "YCbCr"}:
            continue  # libtiff can corrupt its memory with these modes
        image = Image.fromarray(stored_image).convert(mode[:1] if mode.startswith("I") else mode)
        if mode.startswith("I") and suffix not in {"webp", "jpg"}:
            image = Image.fromarray(stored_image.astype(np.int32) * 257).convert(mode)
        exif, path = Image.Exif(), tmp_path / f"{mode}-{orientation}.{suffix}"
        exif[274] = orientation
        try:
            image.save(path, exif=exif, **options)
        except OSError, ValueError:
            continue
        readable_modes |= (
            {mode} if verify_if_readable(path, 12 if "jp" in f"{suffix}{options}" else 1) else set()
        )
    assert readable_modes >= {"L", "RGB"} or suffix == "dib"


def test_every_opencv_layout_round_trips(tmp_path):
    images = [
        REFERENCE_IMAGE,
        np.dstack([REFERENCE_IMAGE] * 3),
        np.dstack([*[REFERENCE_IMAGE] * 3, np.full_like(REFERENCE_IMAGE, 255)]),
    ]
    for i, (image, suffix) in enumerate(itertools.product(images, ("png", "tif", "bmp"))):
        assert verify_if_readable(save_image(tmp_path / f"{i}.{suffix}", image))
        assert suffix == "bmp" or verify_if_readable(
            save_image(tmp_path / f"deep{i}.{suffix}", image * np.uint16(257))
        )


@pytest.mark.parametrize("white_level", [100, 255, 1000, 1023, 4095, 65535])
@pytest.mark.parametrize("is_ascii", [False, True])
def test_pgm_is_scaled_by_declared_white_level(tmp_path, white_level, is_ascii):
    values = (
        (REFERENCE_IMAGE / 255 * white_level).round().astype(">u2" if white_level > 255 else "u1")
    )
    body = " ".join(map(str, values.ravel())).encode() + b"\n" if is_ascii else values.tobytes()
    (tmp_path / "a.pgm").write_bytes(
        b"P%d\n80 48\n%d\n" % (2 if is_ascii else 5, white_level) + body
    )
    assert verify_if_readable(tmp_path / "a.pgm", 2)
    if not is_ascii:
        (tmp_path / "a.pgm").write_bytes((tmp_path / "a.pgm").read_bytes() * 2)
        assert not verify_if_readable(tmp_path / "a.pgm")


@pytest.mark.parametrize(("max_sample_value", "expected_level"), [(4095, 160 // 4), (1000, 160)])
def test_dark_tiff_keeps_declared_bit_depth(tmp_path, max_sample_value, expected_level):
    dark_image = np.full((8, 8), 160 * 4, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", dark_image, extratags=[(281, "H", 1, max_sample_value)])
    assert read_image(tmp_path / "a.tif").max() == expected_level


@pytest.mark.parametrize(
    "name", ["LA.png", "RGBA.png", "RGBA.webp", "RGBA.tif", "LA.tif", "L.png", "P.png"]
)
def test_transparent_pixels_read_as_black(tmp_path, name):
    image, alpha = REFERENCE_IMAGE.copy(), np.full_like(REFERENCE_IMAGE, 255)
    image[:, :10], alpha[:, :10] = 255, 0
    mode = name.partition(".")[0]
    if "A" in mode:
        Image.fromarray(np.dstack([image, alpha])).convert(mode).save(
            tmp_path / name, lossless=True
        )
    else:
        Image.fromarray(image).convert(mode).save(tmp_path / name, transparency=255)
    assert np.array_equal(read_image(tmp_path / name), image * (alpha > 0))


@pytest.mark.parametrize("compression", ["lzw", "packbits", "zlib", "jpeg"])
@pytest.mark.parametrize("start_fraction", [0.1, 0.25, 0.5])
def test_tiff_with_partially_zeroed_strip_is_rejected(tmp_path, compression, start_fraction):
    tifffile.imwrite(
        path := tmp_path / "a.tif", draw_surface(), compression=compression, rowsperstrip=64
    )
    with tifffile.TiffFile(path) as file:
        offset, size = file.pages[0].dataoffsets[1], file.pages[0].databytecounts[1]
    with path.open("r+b") as file:
        file.seek(offset + int(start_fraction * size))
        file.write(bytes(size // 2))
    with pytest.raises(millscan.UnreadableError, match="damaged"):
        read_image(path)


def read_page_values(path):
    """Return each page's error message, or else the value of its first pixel."""
    return [
        page.error_message or int(ImageReader().read_page(page).pixels[0, 0])
        for page in iter_pages(ImagePage(str(path)))
    ]


@pytest.mark.parametrize("options", [{"imagej": True, "metadata": {"axes": "TYX"}}, {}])
def test_single_header_stack_yields_every_frame_and_reports_truncation(tmp_path, options):
    stack = np.arange(5, dtype=np.uint8)[:, None, None] + np.zeros((32, 32), np.uint8)
    tifffile.imwrite(path := tmp_path / "a.tif", stack, truncate=True, **options)
    assert read_page_values(path) == [0, 1, 2, 3, 4]
    path.write_bytes(path.read_bytes()[:-1500])
    assert read_page_values(path) == [0, 1, 2, "the TIFF file is cut short or damaged"]


def test_channel_stack_and_ambiguous_polarity_are_rejected(tmp_path):
    stack = np.full((2, 2, 32, 32), 600, np.uint16)
    for flavor in ("ome", "imagej"):
        tifffile.imwrite(
            path := tmp_path / "a.tif", stack, metadata={"axes": "TCYX"}, **{flavor: True}
        )
        assert "channels" in read_page_values(path)[0]
    tifffile.imwrite(path, stack[0], imagej=True, metadata={"mode": "grayscale"})
    assert len(read_page_values(path)) == 2
    tifffile.imwrite(path, stack[0], ome=True, metadata={"axes": "TYX", "SignificantBits": 12})
    assert read_page_values(path) == [600 >> 4] * 2
    tifffile.imwrite(path, stack[0, 0], photometric="miniswhite")
    assert not verify_if_readable(path)


def test_full_black_cmyk_page_reads_as_black(tmp_path):
    cmyk_image = np.full((8, 8, 4), (0, 0, 0, 255), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", cmyk_image, photometric="separated")
    assert read_image(tmp_path / "a.tif").max() == 0


def test_all_zero_alpha_channel_is_treated_as_padding(tmp_path):
    assert verify_if_readable(
        save_image(
            tmp_path / "a.bmp",
            np.dstack([REFERENCE_IMAGE, REFERENCE_IMAGE, REFERENCE_IMAGE, 0 * REFERENCE_IMAGE]),
        )
    )


def test_thumbnails_are_skipped_and_page_beyond_4_gb_is_read(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif", bigtiff=True) as file:
        file.write(np.full((8, 8), 9, np.uint8), subfiletype=1)
        file.write(shape=(70_000, 70_000), dtype=np.uint8, subfiletype=1)  # a sparse region
        file.write(np.full((32, 32), 7, np.uint8))
    assert read_page_values(path) == [7]
    path.unlink()


def test_out_of_memory_is_not_reported_as_corruption(tmp_path, monkeypatch):
    save_image(tmp_path / "in/a.png", REFERENCE_IMAGE)
    monkeypatch.setattr(cv2, "imdecode", lambda *_: np.empty(1 << 60, np.uint8))
    assert (
        "not enough free memory"
        in run_inline(tmp_path / "in", tmp_path / "out").tally.loss_messages[0]
    )


def write_video(path, codec, timestamps, frame_rate=25, dropped_indices=(), rotation_degrees=0):
    """Write a video and return `path`. Packets at `dropped_indices` are encoded but not stored."""
    with av.open(str(path), "w") as file:
        pixel_format = {"ffv1": "gray", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        options = (
            {"x264-params": "keyint=6:scenecut=0:bframes=0:qp=4"} if codec == "libx264" else {}
        )
        stream = file.add_stream(
            codec, frame_rate, options, width=128, height=64, pix_fmt=pixel_format
        )
        if rotation_degrees:
            stream.set_display_rotation(rotation_degrees)
        frames = [
            av.VideoFrame.from_ndarray(draw_surface(64, 128, seed=timestamp), "gray")
            for timestamp in timestamps
        ]
        for frame, timestamp in zip(frames, timestamps, strict=True):
            frame.pts = timestamp
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        file.mux([packet for i, packet in enumerate(packets) if i not in dropped_indices])
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mkv", "ffv1"), ("a.avi", "mjpeg"), ("a.mp4", "libx264"), ("a.mov", "mjpeg")],
)
@pytest.mark.parametrize(
    "timestamps", [[*range(6), *range(12, 18)], [*range(6), 7, 9, 11, 13, 15, 17]]
)
def test_video_timestamp_gaps_are_reported_as_dropped_frames(tmp_path, name, codec, timestamps):
    path = write_video(tmp_path / name, codec, timestamps)
    assert run_inline(path, tmp_path / "out", continuous=True).tally.frames["dropped"] == 6
    frames = read_rows(tmp_path / "out", "frames")
    assert [row["frame"] for row in frames if row["status"] != "dropped"] == timestamps
    assert read_rows(tmp_path / "out", "pieces")[0]["verdict"] == "incomplete"


def test_frames_that_reference_dropped_frame_are_unreadable(tmp_path):
    run_inline(
        write_video(tmp_path / "a.mkv", "libx264", range(12), dropped_indices=[3]), tmp_path / "out"
    )
    statuses = [row["status"] for row in read_rows(tmp_path / "out", "frames")]
    assert statuses == [*["inspected"] * 3, "dropped", *["unreadable"] * 2, *["inspected"] * 6]


def test_timestamp_jitter_is_not_reported_as_loss(tmp_path):
    timestamps = [0, 40, 84, 118, 160, 222, 240, 277, 321, 360]
    path = write_video(tmp_path / "a.mkv", "ffv1", timestamps, frame_rate=1000)
    assert run_inline(path, tmp_path / "out").tally.frames == {"inspected": 10}


@pytest.mark.parametrize(
    ("timestamps", "frame_rate"),
    [
        (np.arange(100) / 30 // 0.015625 * 0.015625, 30),  # the Windows timer resolution
        ((np.arange(100) / 700).round(3), 1000),
        (np.r_[0:40, [44.9] * 5, 45:100] / 25, 25),  # a stall, and then a burst
    ],
)
def test_coarse_or_stalling_clock_neither_causes_nor_hides_missing_frames(timestamps, frame_rate):
    assert not count_missing_frames(np.diff(timestamps), frame_rate).any()
    assert count_missing_frames(
        np.diff(np.delete(timestamps, range(70, 76))), frame_rate
    ).sum() in {5, 6}


def test_video_display_rotation_is_applied(tmp_path):
    unrotated, rotated = (
        read_image(write_video(tmp_path / f"{angle}.mov", "mjpeg", [0], rotation_degrees=angle))
        for angle in (0, 90)
    )
    assert np.array_equal(rotated, np.rot90(unrotated))
