import os
import struct
import zlib

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import millscan
from millscan.images.listing import iter_pages, walk_frame_files
from millscan.images.reader import ImageReader, read_image
from tests.helpers import draw_pit, draw_surface, read_rows, run_inline, save_image


@pytest.fixture
def pitted_image():
    """A frame of metal on a belt, with two pits."""
    return draw_pit(draw_pit(draw_surface(side_px=40), 200, 60), 380, 190)


def read_boxes_by_piece(output_directory):
    boxes_by_piece = {}
    for row in read_rows(output_directory, "defects"):
        boxes_by_piece.setdefault(row["piece"], []).append(
            (row["x0"], row["y0"], row["x1"], row["y1"])
        )
    return boxes_by_piece


def test_defects_are_identical_across_file_formats(tmp_path, pitted_image):
    uint16_image = pitted_image.astype(np.uint16)
    for name, image in {
        "8.png": pitted_image,
        "8.bmp": pitted_image,
        "8.pgm": pitted_image,
        "16.tif": uint16_image * 257,
        "12.tif": uint16_image << 4,
        "10.png": uint16_image << 2,
        "rgb.png": np.dstack([pitted_image] * 3),
        "rgb.bmp": np.dstack([pitted_image] * 3),
    }.items():
        save_image(tmp_path / "in" / name.replace(".", "-") / name, image)
    palette = Image.fromarray(255 - pitted_image).convert("P")
    palette.putpalette([level for index in range(256) for level in [255 - index] * 3])
    palette.save(tmp_path / "in" / "palette.bmp")
    assert run_inline(tmp_path / "in", tmp_path / "out").complete
    boxes_by_piece = read_boxes_by_piece(tmp_path / "out")
    assert len(boxes_by_piece) == 9
    assert all(
        boxes == boxes_by_piece["palette"] and len(boxes) == 2 for boxes in boxes_by_piece.values()
    )


def test_dark_frame_uses_bit_depth_of_sibling_frames(tmp_path, pitted_image):
    for index, image in enumerate([draw_surface(side_px=256), pitted_image]):
        save_image(tmp_path / "in" / f"{index}.png", image.astype(np.uint16) * 16 + image % 13)
    run_inline(tmp_path / "in", tmp_path / "out")
    statuses_and_depths = [
        (row["status"], row["bit_depth"]) for row in read_rows(tmp_path / "out", "frames")
    ]
    assert statuses_and_depths == [("no_metal", 12), ("inspected", 12)]


def test_ambiguous_bit_depth_error_names_bit_depth_setting(tmp_path, pitted_image):
    save_image(tmp_path / "in" / "1.png", pitted_image.astype(np.uint16) * 257)
    save_image(tmp_path / "in" / "2.png", pitted_image.astype(np.uint16) * 16)
    (loss_message,) = run_inline(tmp_path / "in", tmp_path / "out").tally.loss_messages
    assert "2.png" in loss_message
    assert "bit_depth" in loss_message
    assert np.array_equal(read_image(tmp_path / "in" / "2.png", bit_depth=12), pitted_image)
    with pytest.raises(millscan.UnreadableError, match="too large for 12 bits"):
        read_image(tmp_path / "in" / "1.png", bit_depth=12)


def test_files_are_read_in_natural_order_and_non_images_are_skipped(tmp_path, pitted_image):
    input_directory = tmp_path / "Bänder 铝锭"
    for name in ("10.Tif", "2.BMP", "1.png"):
        save_image(input_directory / name, pitted_image)
    for name in ("Thumbs.db", "._1.png", "notes.txt"):
        (input_directory / name).write_text("not a frame")
    (input_directory / "loop").symlink_to(input_directory)
    summary = run_inline(input_directory, tmp_path / "out")
    assert [row["piece"] for row in read_rows(tmp_path / "out", "frames")] == ["1", "2", "10"]
    assert summary.complete
    assert summary.skipped == {".db": 1, ".txt": 1}


def test_file_with_non_utf8_name_is_read(tmp_path, pitted_image):
    save_image(tmp_path / "in" / os.fsdecode(b"B\xe4nder.png"), pitted_image)
    assert run_inline(tmp_path / "in", tmp_path / "out", draw=True).complete
    assert list(read_boxes_by_piece(tmp_path / "out")) == ["B\\xe4nder"]


def test_output_directory_inside_input_is_skipped(tmp_path, pitted_image):
    save_image(tmp_path / "1.png", pitted_image)
    run_inline(tmp_path, tmp_path / "first", draw=True)
    assert run_inline(tmp_path, tmp_path / "second").new_frames == 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "pgm"])
@pytest.mark.parametrize("size_fraction", [0, 0.5])
def test_truncated_file_is_unreadable_and_run_continues(
    tmp_path, pitted_image, suffix, size_fraction
):
    truncated_path = save_image(tmp_path / "in" / f"1.{suffix}", pitted_image)
    os.truncate(truncated_path, int(truncated_path.stat().st_size * size_fraction))
    save_image(tmp_path / "in" / "2.png", pitted_image)
    summary = run_inline(tmp_path / "in", tmp_path / "out")
    assert summary.tally.frames == {"unreadable": 1, "inspected": 1}
    assert str(truncated_path) in summary.tally.loss_messages[0]
    assert read_rows(tmp_path / "out", "pieces")[0]["verdict"] == "incomplete"
    assert not summary.complete


def test_jpeg_with_missing_scan_data_is_unreadable(tmp_path, pitted_image):
    path = save_image(tmp_path / "1.jpg", pitted_image)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + content[-2:])
    with pytest.raises(millscan.UnreadableError):
        read_image(path)


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 0, 0, 0, 0)
    chunks = [
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        for body in (header, b"IDAT")
    ]
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    with pytest.raises(millscan.UnreadableError, match="past the limit"):
        read_image(tmp_path / "huge.png")


def test_every_page_and_every_row_of_tiff_is_inspected(tmp_path):
    pages = [draw_surface(), draw_surface(seed=1), draw_pit(draw_surface(37, seed=2), 100, 36)]
    with tifffile.TiffWriter(tmp_path / "stack.tif") as writer:
        for page in pages:
            writer.write(page, contiguous=False)
    run_inline(tmp_path / "stack.tif", tmp_path / "out")
    assert [(row["page"], row["height"]) for row in read_rows(tmp_path / "out", "frames")] == [
        (0, 256),
        (1, 256),
        (2, 37),
    ]
    assert [(row["frame"], row["y1"]) for row in read_rows(tmp_path / "out", "defects")] == [
        (2, 37)
    ]


def test_truncated_tiff_reports_missing_pages(tmp_path):
    path = tmp_path / "stack.tif"
    cv2.imwritemulti(str(path), [draw_surface(seed=seed) for seed in range(4)])
    os.truncate(path, int(path.stat().st_size * 0.6))
    assert run_inline(path, tmp_path / "out").tally.frames == {"inspected": 2, "unreadable": 1}


def write_video(path, codec, pixel_format, frame_count=12):
    """Write a video in which frame i has one pit, at x = 30 + 36 * i, and return `path`."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 10, width=512, height=256, pix_fmt=pixel_format)
        for i in range(frame_count):
            frame = av.VideoFrame.from_ndarray(
                draw_pit(draw_surface(seed=i), 30 + 36 * i, 128), "gray"
            )
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


VIDEO_FORMATS = [
    ("a.mkv", "ffv1", "gray"),
    ("a.avi", "mjpeg", "yuvj420p"),
    ("a.mp4", "libx264", "yuv420p"),
]


@pytest.mark.parametrize(("name", "codec", "pixel_format"), VIDEO_FORMATS)
def test_video_is_read_frame_by_frame(tmp_path, name, codec, pixel_format):
    assert run_inline(write_video(tmp_path / name, codec, pixel_format), tmp_path / "out").complete
    detected_frames = {
        row["frame"]
        for row in read_rows(tmp_path / "out", "defects")
        if row["x0"] < 30 + 36 * row["frame"] < row["x1"]
    }
    assert detected_frames == set(range(12))


@pytest.mark.parametrize(("name", "codec", "pixel_format"), VIDEO_FORMATS)
def test_truncated_video_reports_unreadable_frame(tmp_path, name, codec, pixel_format):
    path = write_video(tmp_path / name, codec, pixel_format)
    os.truncate(path, int(path.stat().st_size * 0.7))
    assert run_inline(path, tmp_path / "out").tally.frames["unreadable"] >= 1


def test_every_sample_format_matches_pillow(data_directory):
    reader, page_count = ImageReader(), 0
    for page in (
        page for file in walk_frame_files(data_directory / "formats") for page in iter_pages(file)
    ):
        decoded = reader.read_page(page)
        with Image.open(page.path) as image:
            image.seek(page.index)
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):
            is_packed = "12bit.cropped" in page.path
            expected = np.asarray(upright).astype(int) >> (
                4 if is_packed else decoded.bit_depth - 8
            )
        else:
            luma, alpha = np.moveaxis(np.asarray(upright.convert("RGBA").convert("LA")), 2, 0)
            expected = luma * (alpha / 255)
        assert np.abs(decoded.pixels - expected.astype(int)).mean() < 1.5, page.path
        page_count += 1
    assert page_count == 32


def test_non_utf8_video_metadata_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.avi", "mjpeg", "yuvj420p")
    content = path.read_bytes()
    assert b"Lavf" in content  # the muxer's name, in the container's metadata
    path.write_bytes(content.replace(b"Lavf", b"L\xe4vf"))
    assert run_inline(path, tmp_path / "out").tally.frames == {"inspected": 12}
