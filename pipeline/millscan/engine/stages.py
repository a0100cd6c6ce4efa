"""Assignment of a recipe's steps to pipeline stages, shared by both engines and the API."""

import logging
from collections.abc import Iterable

import numpy as np

from millscan.config.recipe import Recipe
from millscan.config.site import Device
from millscan.core.finds import Extraction
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.engine.steps import (
    ClassifyStep,
    ExtractStep,
    ImageBatch,
    InspectionStep,
    MergeStep,
    NoveltyStep,
    RegionStep,
)
from millscan.finders.ensemble import FinderEnsemble
from millscan.images.frames import Frame

STAGE_NAMES = ("region", "extract", "merge", "classify")
"""The stages between the source and the writer, in order, as named in `workers` and the metrics."""

_DETAIL_PREFIXES = {
    "region": "FindRegion",
    "extract": "Extract",
    "merge": "Merge",
    "classify": "Classify",
}
"""Each stage's prefix in the `detail` column of a failed frame."""

_log = logging.getLogger("millscan")


def assign_steps(ensemble: FinderEnsemble) -> dict[str, list[type[InspectionStep]]]:
    """Return the step classes that each stage runs for `ensemble`. A stage may have none.

    A memory bank needs a large network, so it runs in the classify stage, and the merge step
    follows it there.
    """
    steps: dict[str, list[type[InspectionStep]]] = {
        "region": [RegionStep],
        "extract": [ExtractStep],
        "merge": [],
        "classify": [],
    }
    if ensemble.memory_bank_finders:
        steps["classify"] += [NoveltyStep, MergeStep]
    else:
        steps["merge"].append(MergeStep)
    if ensemble.classifier:
        steps["classify"].append(ClassifyStep)
    return steps


class PipelineStage:
    """The steps that one pool runs for one recipe. An exception fails only its own frame.

    Args:
        name: One of `STAGE_NAMES`.
        recipe: The recipe to run. The constructor loads its networks for this stage.
        device: The device on which to run the networks.
        thread_count: The number of threads that a network may use on a CPU.
    """

    def __init__(
        self, name: str, recipe: Recipe, device: Device = "cpu", thread_count: int = 1
    ) -> None:
        self._name, self._ensemble = name, FinderEnsemble(recipe)
        self._steps = [
            step_class(self._ensemble, device, thread_count)
            for step_class in assign_steps(self._ensemble)[name]
        ]
        self.device = next((step.device for step in self._steps if step.device), None)
        """A description of the inference device, or None if the stage runs no network."""

    def process_frames(self, frames: list[Frame], images: ImageBatch) -> None:
        """Set this stage's fields of `frames` in place, from their working `images`.

        If a batched step raises, each frame is retried separately. A frame that raises on its own
        is marked as failed, and later steps skip it.
        """
        for step in self._steps:
            pending = [
                (frame, image)
                for frame, image in zip(frames, images, strict=True)
                if frame.status is not FrameStatus.FAILED
                and (image is not None or not step.needs_pixels)
            ]
            if step.is_batched and len(pending) > 1:
                try:
                    step.process_batch(
                        [frame for frame, _ in pending], [image for _, image in pending]
                    )
                    continue
                except Exception as error:
                    _log.warning(
                        "A batch of %d frames failed in the %s stage. Retrying with batch size 1: %r",
                        len(pending),
                        self._name,
                        error,
                    )
            for frame, image in pending:
                try:
                    step.process_batch([frame], [image])
                except Exception as error:
                    prefix, frame.finds = _DETAIL_PREFIXES[self._name], None
                    frame.record_loss(
                        FrameStatus.FAILED, f"{prefix}: {type(error).__name__}: {error}"
                    )

    def warm_up(self) -> None:
        """Load the compiled code with a synthetic frame, so that no real frame waits for it."""
        if self._name == "classify":  # already warmed up by loading its networks
            return
        image = np.full((128, 128), 200, np.uint8)
        image[30:36, 30:36] = image[:, :16] = 20
        frame = Frame(("", ""), 0, 0, ImagePage(""), width=128, height=128)
        frame.extractions = [Extraction()] * len(self._ensemble.finders)
        for stage in (PipelineStage("region", self._ensemble.recipe), self):
            stage.process_frames([frame], [image])


def create_stages(
    recipe: Recipe,
    device: Device = "cpu",
    thread_count: int = 1,
    stage_names: Iterable[str] = STAGE_NAMES,
) -> dict[str, PipelineStage]:
    """Return the stages of `recipe` by name and in order, with their networks loaded.

    Both engines, the Python API and calibration create their stages here.

    Args:
        recipe: The recipe to run.
        device: The device for the stages that can use a GPU. The others use the CPU.
        thread_count: The number of threads that a network may use on a CPU.
        stage_names: The subset of `STAGE_NAMES` to create.
    """
    gpu_stage_names = FinderEnsemble(recipe).select_gpu_stages(device) if device != "cpu" else set()
    return {
        name: PipelineStage(
            name, recipe, device if name in gpu_stage_names else "cpu", thread_count
        )
        for name in stage_names
    }
