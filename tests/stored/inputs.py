"""The input frames of `format-3.tar.xz`, which are drawn again rather than stored.

The stored results hold checksums of these frames, so any change here invalidates that archive.
"""

import json

import cv2
import numpy as np

FRAME_HEIGHT = 256


def draw_metal(height, width, seed, *, side_px=0, end_px=0):
    """Return metal at gray level 160, surrounded by belt at 20, with sensor noise."""
    image = np.full((height, width), 20.0)
    image[end_px : height - end_px, side_px : width - side_px] = 160
    return (image + np.random.default_rng(seed).normal(0, 2, image.shape)).astype(np.uint8)


def draw_pits(image, centers, radius=7):
    for center in centers:
        cv2.circle(image, center, radius, (50,), cv2.FILLED)
    return image


def write_frames(directory, image, *, indices=None):
    """Cut `image` into frames, and write those in `indices` (default: all) as numbered files."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(np.split(image, len(image) // FRAME_HEIGHT)):
        if indices is None or index in indices:
            cv2.imwrite(directory / f"{index + 1:03}.bmp", frame)


def draw_belt(seed):
    """Return three plates of four frames. In each, a scratch crosses two frame boundaries."""
    plates = []
    for index in range(3):
        plate = draw_metal(1024, 960, seed + index, side_px=60, end_px=150)
        cv2.line(plate, (700, 400), (720, 800), (60,), 5)
        plates.append(draw_pits(plate, [(200, 220), (480, 330), (300, 700)]))
    return np.vstack(plates)


def write_replay_frames(root):
    """Write a belt line with two overlapping cameras, and a line of coils of two products."""
    belt = draw_belt(seed=0)
    write_frames(root / "in/left", belt[:, :544])
    write_frames(root / "in/right", belt[:, 416:])

    first = draw_pits(draw_metal(512, 2048, seed=10), [(500, 100)])
    write_frames(root / "in/coils/coil-1", first)
    # Enough finished defects for the resume state to store them in blocks.
    second = draw_metal(3072, 2048, seed=11)
    draw_pits(second, [(x, y) for y in range(64, 3072, 128) for x in range(130, 1800, 120)])
    cv2.line(second, (1900, 1900), (1910, 2900), (60,), 6)
    write_frames(root / "in/coils/coil-2", second, indices=set(range(12)) - {2})
    for name, alloy in (("coil-1", "3104"), ("coil-2", "8011")):
        (root / "in/coils" / name / "order.json").write_text(json.dumps({"alloy": alloy}))


def write_live_frames(root, indices):
    """Add the frames in `indices`, of twelve, to the watched directory."""
    write_frames(root / "watched", draw_belt(seed=20), indices=indices)


def write_class_images(directory):
    """Write 32 x 32 training images of two classes."""
    for label, centers in (("good", []), ("pit", [(16, 16)])):
        (directory / label).mkdir(parents=True)
        for seed in range(24):
            image = draw_pits(draw_metal(32, 32, seed + 100 * len(centers)), centers, 3 + seed % 5)
            cv2.imwrite(directory / label / f"{seed}.png", image)
