"""Routing of frames to their recipe's stage, so that one batch can mix recipes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from millscan.config.grading import GradingSettings
from millscan.config.setup import Setup
from millscan.config.site import Device
from millscan.core.status import FrameStatus
from millscan.engine.stages import PipelineStage, create_stages
from millscan.engine.steps import ImageBatch
from millscan.finders.hashing import serialize_non_default_settings
from millscan.images.frames import Frame


class StageRouter:
    """One pipeline stage for all recipes of a run.

    Args:
        stage_name: One of `STAGE_NAMES`.
        device: The device on which to run networks.
        thread_count: The number of threads that a network may use on a CPU.
    """

    def __init__(self, stage_name: str, device: Device = "cpu", thread_count: int = 1) -> None:
        self._stage_name, self._device, self._thread_count = stage_name, device, thread_count
        self._stages_by_recipe: dict[tuple[str, ...], PipelineStage] = {}
        # Keyed by (setup ID, camera name).
        self._stages_by_camera: dict[tuple[str, str], PipelineStage] = {}

    @property
    def device(self) -> str | None:
        """A description of the inference devices, or None if the stage runs no network."""
        return (
            "; ".join(
                sorted({stage.device for stage in self._stages_by_recipe.values() if stage.device})
            )
            or None
        )

    def load_setups(
        self,
        setups: Iterable[Setup],
        warm_up_context: Callable[[], AbstractContextManager[None]] | None = nullcontext,
    ) -> None:
        """Replace the loaded setups. This may be called from another thread.

        Args:
            setups: All setups to serve. Recipes that differ only in name and grading rules share
                their networks, and networks that are already loaded are reused.
            warm_up_context: Returns the context in which each new stage is warmed up. With None
                there is no warm-up, and the first frame loads the compiled code.
        """
        stages_by_recipe: dict[tuple[str, ...], PipelineStage] = {}
        stages_by_camera = {}
        for setup in setups:
            for camera in setup.line.cameras:
                hashed_recipe = setup.get_recipe(camera)
                recipe = hashed_recipe.recipe.model_copy(update={"grading": GradingSettings()})
                recipe_key = (
                    serialize_non_default_settings(recipe),
                    hashed_recipe.model_hash,
                    hashed_recipe.method_hash,
                )
                if (
                    stage := stages_by_recipe.get(recipe_key)
                    or self._stages_by_recipe.get(recipe_key)
                ) is None:
                    stage = create_stages(
                        recipe, self._device, self._thread_count, [self._stage_name]
                    )[self._stage_name]
                    if warm_up_context:
                        with warm_up_context():
                            stage.warm_up()
                stages_by_camera[setup.id, camera] = stages_by_recipe[recipe_key] = stage
        self._stages_by_recipe, self._stages_by_camera = stages_by_recipe, stages_by_camera

    def process_frames(self, frames: list[Frame], images: ImageBatch | None) -> None:
        """Run each frame through the stage of its own recipe.

        Args:
            frames: Updated in place. A frame whose setup is not loaded is marked as failed.
            images: Their working images. None or empty if the stage needs no pixels.
        """
        indices_by_stage: dict[PipelineStage, list[int]] = defaultdict(list)
        for i, frame in enumerate(frames):
            if stage := self._stages_by_camera.get((frame.setup_id, frame.camera[1])):
                indices_by_stage[stage].append(i)
            elif frame.page.path:  # the writer will requeue this frame
                frame.record_loss(
                    FrameStatus.FAILED, "its settings were replaced while it was under way"
                )
        for stage, indices in indices_by_stage.items():
            stage.process_frames(
                [frames[i] for i in indices], [images[i] if images else None for i in indices]
            )
