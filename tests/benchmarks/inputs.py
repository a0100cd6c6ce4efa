"""Inputs for the `features` and `review` benchmarks."""

import json
import os
from functools import cache

import av
import cv2
import numpy as np
import tifffile

import millscan
from millscan.results.labels import LabelStore
from tests.benchmarks.common import create_hard_links, simulate_benchmark_frames
from tests.helpers import draw_pit, draw_surface, read_rows, save_image, write_yaml


class BenchmarkInputs:
    """A factory of inputs in `root_directory`. Each public method's result is cached.

    The `write_…` and `create_…` methods return the path of the file or directory.
    """

    def __init__(self, root_directory):
        self.root_directory = root_directory
        for name, method in vars(BenchmarkInputs).items():
            if not name.startswith("_"):
                setattr(self, name, cache(method.__get__(self)))

    def simulate_ingot_images(self):
        """Return eight simulated 4096 x 1024 images."""
        return [frame.image for frame in simulate_benchmark_frames(8)]

    def _write_linked_archive(self, name, images, extension, file_count):
        """Save `images` once, and return a directory of `file_count` hard links to them."""
        paths = [
            save_image(self.root_directory / "originals" / f"{name}-{i}.{extension}", image)
            for i, image in enumerate(images)
        ]
        return create_hard_links(
            paths, self.root_directory / f"{name}-{extension}-{file_count}", file_count
        )[0].parent

    def write_frames(self, extension, frame_count):
        """Write `frame_count` files of 4096 x 1024 pixels, in the format that `extension` names."""
        return self._write_linked_archive(
            "frames", self.simulate_ingot_images(), extension, frame_count
        )

    def write_multipage_tiff(self, page_count):
        """Write a TIFF file with `page_count` pages of 4096 x 1024 pixels."""
        path = self.root_directory / f"pages-{page_count}.tif"
        tifffile.imwrite(
            path,
            (self.simulate_ingot_images()[i % 8] for i in range(page_count)),
            shape=(page_count, 1024, 4096),
            dtype="u1",
            photometric="minisblack",
        )
        return path

    def write_video(self, frame_count):
        """Write a Motion JPEG video with `frame_count` frames of 4096 x 1024 pixels."""
        with av.open(path := self.root_directory / f"video-{frame_count}.avi", "w") as container:
            stream = container.add_stream("mjpeg", 25, width=4096, height=1024, pix_fmt="yuvj420p")
            stream.cctx.bit_rate = 200_000_000
            encoded_frames = [
                bytes(stream.encode(av.VideoFrame.from_ndarray(image, "gray"))[0])
                for image in self.simulate_ingot_images()
            ]
            for i in range(frame_count):
                packet = av.Packet(encoded_frames[i % 8])
                packet.stream, packet.pts, packet.dts = stream, i, i
                container.mux(packet)
        return path

    def write_wide_frames(self, frame_count):
        """Write `frame_count` PGM files of 16,384 x 1024 pixels, with 12-bit values in 16 bits."""
        images = [
            np.tile(image, 4).astype(np.uint16) << 4 for image in self.simulate_ingot_images()[1:3]
        ]
        return self._write_linked_archive("wide", images, "pgm", frame_count)

    def crop_small_images(self):
        """Return 200 x 200 crops of the simulated images."""
        return [
            image[300:500, x : x + 200]
            for image in self.simulate_ingot_images()
            for x in range(700, 3300, 200)
        ]

    def write_small_images(self, image_count):
        """Write `image_count` JPEG files of 200 x 200 pixels."""
        return self._write_linked_archive("small", self.crop_small_images(), "jpg", image_count)

    def draw_crowded_frame(self, pit_count, seed=0):
        """Return a 4096 x 2048 image with `pit_count` pits on a jittered grid."""
        rng, image = np.random.default_rng(seed), draw_surface(2048, 4096)
        grid_points = np.mgrid[60:4040:88, 60:1990:88].reshape(2, -1).T
        for x, y in rng.permutation(grid_points)[:pit_count] + rng.integers(-5, 6, (pit_count, 2)):
            draw_pit(image, x, y, int(rng.integers(5, 9)))
        return image

    def write_crowded_frames(self, pit_count):
        """Write ten identical frames with `pit_count` pits each."""
        return self._write_linked_archive(
            f"crowded-{pit_count}", [self.draw_crowded_frame(pit_count)], "bmp", 10
        )

    def write_directory_tree(self, file_count):
        """Write `file_count` images of 32 x 32 pixels, 1,000 per subdirectory."""
        for coil_index in range(file_count // 1000):
            directory = self.root_directory / f"tree-{file_count}" / f"coil-{coil_index}"
            first_path = save_image(directory / "0.png", draw_surface(32, 32))
            for i in range(1, 1000):
                os.link(first_path, f"{directory}/{i}.png")
        return directory.parent

    def write_labeled_dataset(self, image_count):
        """Write `image_count` small images in two class directories, each with one LabelMe box."""
        for i in range(image_count):
            image, label = self.crop_small_images()[i % 100].copy(), ("pit", "dent")[i % 2]
            cv2.circle(image, (100, 100), 9, (40 + 200 * (i % 2),), cv2.FILLED)
            path = save_image(
                self.root_directory / f"labelled-{image_count}" / label / f"{i}.jpg", image
            )
            shape = {"label": label, "shape_type": "rectangle", "points": [91, 91, 110, 110]}
            path.with_suffix(".json").write_text(json.dumps({"shapes": [shape]}))
        return path.parents[1]

    def create_results(self, defects, seed=0, *, continuous=False):
        """Create the results of a run with about `defects` rows of defects, 1,000 per frame.

        The frames form one coil if `continuous`, and otherwise each frame is a piece.
        """
        name = f"marked-{seed}-{continuous}"
        frame_directory = self._write_linked_archive(
            name, [self.draw_crowded_frame(1000, seed)], "bmp", defects // 1000
        )
        output_directory = self.root_directory / f"results-{name}-{defects}"
        site = millscan.load_site(frame_directory, continuous=continuous, camera={"mm_per_px": 0.3})
        assert (
            millscan.run(site, output_directory, engine="inline").tally.defects.total()
            >= 0.98 * defects
        )
        return output_directory

    def create_reviewed_results(self, defect_count):
        """Label a tenth of the defects in the directory of `create_results(defect_count)`."""
        label_store = LabelStore(output_directory := self.create_results(defect_count))
        label_store.ensure_schema()
        defect_ids = [row["defect_id"] for row in read_rows(output_directory, "defects")][
            : defect_count // 10
        ]
        label_store.assign_labels(
            "benchmark",
            {defect_id: ("pit", "dent")[i % 2] for i, defect_id in enumerate(defect_ids)},
        )
        return output_directory

    def write_grading_recipe(self):
        """Write a recipe whose only rule rejects a piece with 50 defects within 100 mm."""
        rule = {"name": "crowded", "verdict": "reject", "min_count": 50, "per_length_mm": 100}
        return write_yaml(self.root_directory / "rules.yaml", {"grading": {"rules": [rule]}})
