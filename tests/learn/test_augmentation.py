from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from millscan.datasets.dataset import Dataset, LabeledBox, Sample
from millscan.learn.training.detector.augmentation import MosaicGenerator
from millscan.learn.training.detector.images import has_oriented_class, read_training_images
from millscan.learn.training.detector.train import compute_default_step_count


def create_line_images(endpoints):
    """Return images with one dark line each: too many for the class to be rare and get pasted."""
    samples = []
    for i in range(48):
        line = endpoints[i % len(endpoints)]
        pixels = cv2.line(np.full((160, 160), 160, np.uint8), line[:2], line[2:], (20,), 5)
        boxes = [LabeledBox.from_points("line", np.add(line, 0.5), radius=3)]
        samples.append(Sample(Path(str(i)), boxes=boxes, image_loader=lambda pixels=pixels: pixels))
    return read_training_images(Dataset(Path(), samples), ("line",), 1, None, lambda _: None)


def test_polygon_box_stays_tight_after_rotation_and_clipping():
    mosaics, targets = next(
        MosaicGenerator(create_line_images([(40, 40, 120, 120)]), 96, 0).generate_batches(
            60, 0, light_augmentation=True
        )
    )
    aspect_ratios = []
    for mosaic, (box, *_) in zip(mosaics, targets, strict=True):
        if box[4] == 0:
            x, y, width, height = cv2.boundingRect(np.uint8(mosaic < -1.2))
            assert box[:4] == pytest.approx([x, y, x + width, y + height], abs=7)
            aspect_ratios.append(width / height)
    assert min(aspect_ratios) < 0.3 < 3 < max(aspect_ratios)


def test_oriented_class_disables_rotation():
    vertical_line_images = create_line_images([(80, 30, 84, 130)])
    assert has_oriented_class(vertical_line_images)
    _, targets = next(
        MosaicGenerator(vertical_line_images, 192, 0).generate_batches(
            40, 0, light_augmentation=True
        )
    )
    assert (targets[:, 0, 3] - targets[:, 0, 1] > 3 * (targets[:, 0, 2] - targets[:, 0, 0])).all()


def test_batch_is_determined_by_step():
    generator = MosaicGenerator(create_line_images([(40, 40, 120, 120)]), 96, 0)
    third_batch = next(islice(generator.generate_batches(2, 0, light_augmentation=False), 2, None))
    assert np.array_equal(
        third_batch[0], next(generator.generate_batches(2, 2, light_augmentation=False))[0]
    )


def test_image_with_many_boxes_keeps_all_targets():
    boxes = [
        LabeledBox("pit", (x, y, x + 4, y + 4)) for x in range(9, 90, 8) for y in range(9, 90, 8)
    ]
    sample = Sample(Path("a"), boxes=boxes, image_loader=lambda: np.full((99, 99), 160, np.uint8))
    images = read_training_images(Dataset(Path(), [sample]), ("pit",), 1, None, lambda _: None)
    _, targets = next(
        MosaicGenerator(images, 192, 0).generate_batches(4, 0, light_augmentation=True)
    )
    assert (targets[..., 4] == 0).sum(axis=1).min() >= len(boxes)


def test_default_step_count_increases_with_image_and_piece_counts():
    assert (
        compute_default_step_count(20, 20)
        < compute_default_step_count(300, 50)
        < compute_default_step_count(300, 300)
        < compute_default_step_count(4000, 4000)
    )


def test_unreviewed_box_is_erased_from_training_image():
    pixels = np.full((99, 99), 160, np.uint8)
    pixels[10:20, 10:20] = pixels[50:60, 50:60] = 20
    boxes = [LabeledBox("pit", (10, 10, 20, 20)), LabeledBox("unreviewed", (50, 50, 60, 60))]
    dataset = Dataset(Path(), [Sample(Path("a"), boxes=boxes, image_loader=lambda: pixels)])
    (training_image,) = read_training_images(dataset, ("pit",), 1, None, lambda _: None)
    assert (
        training_image.image[15, 15],
        training_image.image[55, 55],
        len(training_image.boxes),
    ) == (20, 160, 1)
