"""A small synthetic archive with ground truth, and a helper that runs the review server."""

import os
import re
import subprocess
from contextlib import contextmanager

import cv2
import numpy as np

from tests.helpers import MILLSCAN_COMMAND, draw_pit, draw_surface, save_as_frames

FRAME_HEIGHT = 256


def write_plates(directory, plate_count):
    """Write two-frame plates with pits, scratches and harmless stains.

    Return each plate's ground truth by name, as a list of (label, x, y).
    """
    ground_truth = {}
    for plate_index in range(plate_count):
        rng, image = (
            np.random.default_rng(plate_index),
            draw_surface(2 * FRAME_HEIGHT, 768, seed=plate_index),
        )
        name = f"plate-{plate_index:02}"
        ground_truth[name] = []
        for x, y in np.mgrid[130:700:250, 128:512:FRAME_HEIGHT].reshape(2, -1).T.tolist():
            label = rng.choice(["pit", "scratch", "stain"]) if plate_index % 3 else "stain"
            x += int(rng.integers(-30, 30))
            if label == "pit":
                draw_pit(image, x, y, int(rng.integers(6, 11)))
            elif label == "scratch":
                cv2.line(image, (x, y - 60), (x + int(rng.integers(-20, 20)), y + 60), (215,), 4)
            else:
                cv2.circle(image, (x, y), int(rng.integers(22, 34)), (132,), cv2.FILLED)
            ground_truth[name].append((str(label), x, y))
        save_as_frames(image, directory / name, FRAME_HEIGHT)
    return ground_truth


def get_ground_truth_label(defect, ground_truth):
    """Return the label of the annotation nearest to the center of `defect`."""
    x, y = (defect["x0"] + defect["x1"]) / 2, defect["row"] + (defect["y1"] - defect["y0"]) / 2
    return min(
        ground_truth[defect["piece"]],
        key=lambda annotation: np.hypot(annotation[1] - x, annotation[2] - y),
    )[0]


@contextmanager
def run_review_server(output_directory, **environment):
    """Run `millscan serve` on a free loopback port, and yield its base URL and process."""
    command = [*MILLSCAN_COMMAND, "serve", str(output_directory), "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0], process
        finally:
            process.kill()
