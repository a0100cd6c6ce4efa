"""Inspection and classification of single images, with the same stages that a run uses."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import Recipe
from millscan.core.arrays import GrayImage
from millscan.core.errors import ConfigError, UnreadableError
from millscan.core.page import ImagePage, get_size_error_message
from millscan.core.runtime import get_cpu_count, increase_mmap_threshold
from millscan.core.status import FrameStatus
from millscan.engine.inspection import Find, Inspection, cache_working_image
from millscan.engine.stages import create_stages
from millscan.finders.ensemble import FinderEnsemble
from millscan.finders.postprocessing.label_assignment import assign_labels
from millscan.finders.recipes import load_recipe
from millscan.images.bit_depth import infer_bit_depth, to_8_bits
from millscan.images.crops import extract_full_image_crop
from millscan.images.frames import Frame
from millscan.images.reader import read_image
from millscan.images.scale import shrink_image
from millscan.images.view_faults import collect_fault_masks, find_view_faults
from millscan.models.loading import load_classifier_network

ImageInput = NDArray[Any] | str | Path
"""An image file's path, or a uint8 or uint16 array: (H, W) grayscale, or (H, W, 3) BGR."""


@dataclass(frozen=True, slots=True)
class Answer:
    """The classification of one image.

    Attributes:
        label: The predicted class, or the model's fallback label ("unknown" or "unclassified") if
            the image is unlike the training data.
        score: The probability of `label`, from 0 to 1. For an image unlike the training data, it is
            the probability that the image is not harmless.
        harmless: Whether a run would dismiss it: the image resembles the training data, and the
            harmless classes together reach the `dismiss_above` probability.
    """

    label: str
    score: float
    harmless: bool


class Inspector:
    """A recipe and its networks, loaded once to inspect many images on the CPU.

    Args:
        recipe: A `Recipe`, a built-in recipe's name or a recipe file's path. None means the recipe
            that `model` was trained with if it has one, and otherwise "default".
        model: A built-in model's name or a model's path. It replaces the recipe's model.
        threads: The number of CPU threads for inference. None means one per available core.

    Attributes:
        recipe: The resolved recipe.

    Raises:
        ConfigError: `recipe` or `model` is missing or invalid.
    """

    def __init__(
        self,
        recipe: Recipe | str | Path | None = None,
        model: str | Path | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        increase_mmap_threshold()
        self.recipe = recipe = load_recipe(recipe, model)
        self._stages = list(create_stages(recipe, thread_count=threads or get_cpu_count()).values())

    def warm_up(self) -> None:
        """Load the compiled code now, so that the first call to `inspect` does not wait for it."""
        for stage in self._stages:
            stage.warm_up()

    def inspect(self, image: ImageInput, *, bit_depth: int | None = None) -> Inspection:
        """Detect and classify the defects in one image.

        Images are independent of each other, so camera faults that need a baseline of earlier
        frames are not detected.

        Args:
            image: An image file's path, or a uint8 or uint16 array of shape (H, W), or (H, W, 3) in
                OpenCV's BGR order. Color is converted to grayscale.
            bit_depth: The number of significant bits in a 16-bit image, such as 12. None infers it
                from the pixel values.

        Returns:
            The detections, in pixels of `image`. Check `status` too: an image that could not be
            inspected may have no defects, and an error in a stage gives "failed" instead of
            raising.

        Raises:
            UnreadableError: The file cannot be decoded, the array's shape, dtype or size is not
                supported, or the bit depth is ambiguous or too small for the pixel values.
        """
        frame, working_image = self._run_stages(_to_gray_image(image, bit_depth))
        finds_by_dismissal: dict[bool, list[Find]] = {False: [], True: []}
        if (frame_finds := frame.finds) is not None:
            boxes = np.minimum(
                frame_finds.xyxy * self.recipe.shrink, np.array([frame.width, frame.height] * 2)
            )
            for i, (x0, y0, x1, y1) in enumerate(boxes.tolist()):
                strength = (
                    None if np.isnan(frame_finds.strength[i]) else float(frame_finds.strength[i])
                )
                prediction = (
                    frame_finds.labels[i],
                    float(frame_finds.scores[i]),
                    strength,
                    frame_finds.doubts[i],
                )
                area_px = float(frame_finds.area_px[i]) * self.recipe.shrink**2
                find = Find(x0, y0, x1, y1, *prediction, None if np.isnan(area_px) else area_px)
                finds_by_dismissal[bool(frame_finds.dismissed[i])].append(find)
        return Inspection(
            frame.status,
            frame.detail,
            finds_by_dismissal[False],
            finds_by_dismissal[True],
            cache_working_image(working_image, self.recipe.shrink),
        )

    def inspect_to_frame(self, gray: GrayImage) -> Frame:
        """Inspect `gray`, an (H, W) uint8 image, and return the pipeline's internal `Frame`.

        Its boxes are in working pixels. Unlike `inspect`, this may change between releases.
        """
        return self._run_stages(gray)[0]

    def _run_stages(self, image: GrayImage) -> tuple[Frame, GrayImage]:
        """Run every stage on `image`, and return its frame and its working image."""
        frame = Frame(("", ""), 0, 0, ImagePage(""), width=image.shape[1], height=image.shape[0])
        working_image = shrink_image(image, self.recipe.shrink)
        for stage in self._stages:
            stage.process_frames([frame], [working_image])
        if frame.tiles and frame.status is FrameStatus.INSPECTED:
            fault_masks = collect_fault_masks(frame.tiles, self.recipe, is_width_known=False)
            frame.record_view_faults(find_view_faults(frame.tiles, frame.finds, fault_masks))
        return frame, working_image


def inspect(
    image: ImageInput,
    recipe: Recipe | str | Path | None = None,
    *,
    model: str | Path | None = None,
    bit_depth: int | None = None,
) -> Inspection:
    """Detect and classify the defects in one image.

    Each call loads the recipe and its networks. For many images, reuse an `Inspector`.

    Args:
        image: An image file's path, or a uint8 or uint16 array of shape (H, W), or (H, W, 3) in
            OpenCV's BGR order. Color is converted to grayscale.
        recipe: A `Recipe`, a built-in recipe's name or a recipe file's path. None means the recipe
            that `model` was trained with if it has one, and otherwise "default".
        model: A built-in model's name or a model's path. It replaces the recipe's model.
        bit_depth: The number of significant bits in a 16-bit image, such as 12. None infers it from
            the pixel values.

    Returns:
        The detections, in pixels of `image`. An empty `defects` means defect-free metal only if
        `status` is "inspected".

    Raises:
        ConfigError: `recipe` or `model` is missing or invalid.
        UnreadableError: The file cannot be decoded, the array's shape, dtype or size is not
            supported, or the bit depth is ambiguous or too small for the pixel values.
    """
    return Inspector(recipe, model).inspect(image, bit_depth=bit_depth)


class Classifier:
    """A whole-image classifier, for images that each show one defect or surface feature.

    It runs on the CPU, and does not search for defects. Use `Inspector` to locate them in a frame.

    Args:
        model: A built-in classifier's name, or the path of a classifier's model directory.

    Raises:
        ConfigError: `model` is missing, invalid or not a classifier.
    """

    def __init__(self, model: str | Path) -> None:
        recipe = load_recipe(model=model)
        if not (classifier := FinderEnsemble(recipe).classifier):
            raise ConfigError(
                f"{model} is a detector, which finds defects in frames. Use `run` or `inspect`."
            )
        self._metadata, self._settings = classifier.model_metadata, recipe.classify
        self._network = load_classifier_network(
            classifier.model_directory, thread_count=get_cpu_count()
        )

    def classify(
        self, images: Iterable[ImageInput], *, bit_depth: int | None = None
    ) -> list[Answer]:
        """Classify `images`, and return one `Answer` for each, in order.

        Args:
            images: Image files' paths, or uint8 or uint16 arrays of shape (H, W), or (H, W, 3) in
                OpenCV's BGR order. Sizes may differ: each is resized to the model's input size.
            bit_depth: The number of significant bits in 16-bit images, such as 12. None infers it
                from each image's pixel values.

        Raises:
            UnreadableError: A file cannot be decoded, an array's shape, dtype or size is not
                supported, or a bit depth is ambiguous or too small for the pixel values.
        """
        crops = [
            extract_full_image_crop(_to_gray_image(image, bit_depth), self._metadata.crop)
            for image in images
        ]
        if not crops:
            return []
        assignments = assign_labels(*self._network(np.stack(crops)), self._metadata, self._settings)
        return list(
            map(
                Answer,
                assignments.labels,
                assignments.scores.tolist(),
                assignments.is_dismissed.tolist(),
                strict=True,
            )
        )


def _to_gray_image(image: ImageInput, bit_depth: int | None) -> GrayImage:
    """Read or convert `image` to (H, W) uint8, or raise `UnreadableError`."""
    if isinstance(image, str | Path):
        try:
            return read_image(image, bit_depth)
        except UnreadableError as error:
            raise UnreadableError(f"{image}: {error}.") from error
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_color = pixels.ndim == 3 and pixels.shape[2] in {3, 4}
    if not pixels.size or not (pixels.ndim == 2 or is_color):
        raise UnreadableError(f"An image has the shape (H, W) or (H, W, 3), not {pixels.shape}.")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise UnreadableError(f"An image holds uint8 or uint16 values, not {pixels.dtype}.")
    if size_error_message := get_size_error_message(pixels.shape[1], pixels.shape[0]):
        raise UnreadableError(f"{size_error_message}.")
    if is_color:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    if bit_depth is None:
        bit_depth = infer_bit_depth(pixels, lambda: 8) if pixels.dtype == np.uint16 else 8
    return to_8_bits(pixels, bit_depth)
