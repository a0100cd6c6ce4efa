"""Resumable training: a dry run, periodic checkpoints and an atomically created result."""

import hashlib
import json
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from millscan.core.errors import ConfigError, translate_write_errors
from millscan.learn.training.fit import run_training_steps
from millscan.learn.training.options import ProgressCallback, TrainingOptions

FORMAT = 1
CHECKPOINT_INTERVAL_S = 30.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.02  # a large network is therefore checkpointed less often
_DRY_RUN_STEP_COUNT, _DRY_RUN_ITEM_COUNT = 2, 48
_MAX_SHORT_RUN_STEPS = 100  # a run this short has no dry run and no end-of-phase checkpoints


def get_checkpoint_path(output_directory: Path) -> Path:
    """Return the path of the checkpoint, kept beside `output_directory` until training ends."""
    return output_directory.absolute().with_name(
        f"{output_directory.absolute().name}.checkpoint.npz"
    )


def compute_training_hash(options: TrainingOptions, step_count: int, data: Iterable[Any]) -> str:
    """Return a SHA-256 hex digest of the inputs that a resumed run must share with its checkpoint.

    Args:
        options: `credit` and `harmless` are excluded, since they do not affect the weights.
        step_count: The total number of training steps.
        data: The training data, as arrays or strings.
    """
    options_json = options.model_dump_json(exclude={"credit", "harmless"})
    digest = hashlib.sha256(f"{FORMAT} {step_count} {options_json}".encode())
    for item in data:
        digest.update(np.ascontiguousarray(item).data)
    return digest.hexdigest()


@contextmanager
def _lock_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Lock a hidden directory beside `output_directory`, and yield a path in it for the model.

    The directory is removed on exit, along with anything that a killed run left there.
    """
    staging_directory = output_directory.absolute().with_name(
        f".{output_directory.absolute().name}.training"
    )
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging_directory / "lock").acquire(timeout=0)
    except Timeout as error:
        raise ConfigError(
            f"Another training run is writing {output_directory}. "
            "Wait for it, or choose another --out."
        ) from error
    with lock:
        try:
            yield staging_directory / "model"
        finally:
            shutil.rmtree(staging_directory)


def _recreate_directory(directory: Path) -> Path:
    """Delete `directory` with its contents, create it empty and return it."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory


class TrainingRun:
    """A checkpointed, resumable training run that produces one model directory.

    Args:
        model: A compiled Keras model. Its variables and optimizer state are checkpointed.
        step_count: The total number of steps, over all phases.
        output_directory: The model directory, which is created only when training succeeds.
        training_hash: From `compute_training_hash`. A checkpoint with another hash is rejected.
        on_progress: Called with a status message and the fraction of steps completed.
    """

    def __init__(
        self,
        model: Any,
        step_count: int,
        output_directory: Path,
        training_hash: str,
        on_progress: ProgressCallback,
    ) -> None:
        model.optimizer.build(model.trainable_variables)
        self._model, self._variables = model, [*model.variables, *model.optimizer.variables]
        self._step_count, self._output_directory, self._on_progress = (
            step_count,
            output_directory,
            on_progress,
        )
        self._checkpoint_path, self._is_dry_run = get_checkpoint_path(output_directory), False
        self._metadata: dict[str, Any] = {"identity": training_hash, "seconds": 0}
        self._start_time = time.monotonic()
        self._next_checkpoint_time = self._start_time + CHECKPOINT_INTERVAL_S

    @property
    def elapsed_s(self) -> int:
        """The training time so far, including the time before any interruption."""
        return round(self._metadata["seconds"] + time.monotonic() - self._start_time)

    def run_training[Result](self, train_and_export: Callable[[Path], Result]) -> Result:
        """Run or resume the training, move the model into place and delete the checkpoint.

        Args:
            train_and_export: Trains through this object's methods and writes the model into the
                empty directory that it receives. A new run of over 100 steps calls it twice:
                first as a dry run of a few steps, so that an error in any phase occurs early.

        Returns:
            The result of the last call to `train_and_export`.

        Raises:
            ConfigError: Another run holds the lock, or the checkpoint is damaged or was made with
                different data or options.
        """
        with (
            translate_write_errors(self._checkpoint_path.parent),
            _lock_staging_directory(self._output_directory) as model_directory,
        ):
            if self._checkpoint_path.exists():
                self._restore_checkpoint()
            elif self._step_count > _MAX_SHORT_RUN_STEPS:
                self._execute_dry_run(train_and_export, model_directory)
            result = train_and_export(_recreate_directory(model_directory))
            model_directory.replace(self._output_directory)
            self._checkpoint_path.unlink(missing_ok=True)
        return result

    def train_until_step(
        self, generate_batches: Callable[[int], Iterator[Any]], end_step: int
    ) -> None:
        """Train until `end_step` steps have been completed in total. A dry run takes two steps.

        Args:
            generate_batches: Takes a zero-based step, and returns the batches from that step on.
            end_step: If a resumed run has already reached it, nothing is done.
        """
        if self._is_dry_run:
            run_training_steps(
                self._model, generate_batches(0), range(_DRY_RUN_STEP_COUNT), lambda *_: None
            )
        elif self._current_step < end_step:
            steps = range(self._current_step, end_step)
            run_training_steps(
                self._model, generate_batches(steps.start), steps, self._handle_step_end
            )
            if self._step_count > _MAX_SHORT_RUN_STEPS:
                self._save_checkpoint()

    def measure_once[Result](self, key: str, measure: Callable[[], Result]) -> Result:
        """Return a measurement taken between two phases, cached in the checkpoint.

        Later steps would change it, so a resumed run reuses it. A dry run does not cache it.

        Args:
            key: The name under which the result is stored.
            measure: Computes the result, which must be JSON-serializable.
        """
        if self._is_dry_run:
            return measure()
        if key not in self._metadata:
            self._metadata[key] = measure()
        return self._metadata[key]

    def get_subsample_slice(self, item_count: int) -> slice:
        """Return a slice of all `item_count` items, or of an evenly spaced subset in a dry run."""
        return slice(
            None, None, max(item_count // _DRY_RUN_ITEM_COUNT, 1) if self._is_dry_run else 1
        )

    def report_phase(self, message: str) -> None:
        """Report `message` for a phase that takes no training steps, except in a dry run."""
        if not self._is_dry_run:
            self._on_progress(message, self._current_step / self._step_count)

    @property
    def _current_step(self) -> int:
        """The number of optimizer steps so far, including those restored from a checkpoint."""
        return int(self._model.optimizer.iterations.numpy())

    def _execute_dry_run(
        self, train_and_export: Callable[[Path], Any], model_directory: Path
    ) -> None:
        """Call `train_and_export` in dry-run mode, and then restore the variables' values.

        `model_directory` is emptied first.
        """
        self._on_progress("Dry run", 0)
        initial_values, self._is_dry_run = self._get_variable_values(), True
        train_and_export(_recreate_directory(model_directory))
        self._set_variable_values(initial_values)
        self._is_dry_run = False

    def _handle_step_end(self, step: int, loss: float) -> None:
        """Save a checkpoint if one is due, and report the loss and the completed fraction."""
        if time.monotonic() >= self._next_checkpoint_time:
            self._save_checkpoint()
        self._on_progress(f"Training, loss {loss:.3f}", step / self._step_count)

    def _save_checkpoint(self) -> None:
        """Atomically write the variables and metadata, and schedule the next checkpoint."""
        start_time, temporary_path = time.monotonic(), self._checkpoint_path.with_suffix(".part")
        with temporary_path.open("wb") as file:
            metadata_json = json.dumps(self._metadata | {"seconds": self.elapsed_s})
            np.savez(file, *self._get_variable_values(), notes=metadata_json)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self._checkpoint_path)
        self._next_checkpoint_time = start_time + max(
            CHECKPOINT_INTERVAL_S, (time.monotonic() - start_time) / _MAX_CHECKPOINT_TIME_FRACTION
        )

    def _restore_checkpoint(self) -> None:
        """Load the variables and metadata from the checkpoint, and report the resumed step.

        Raises `ConfigError` if the file is damaged, or is from other data or options.
        """
        recovery_hint = "Delete that file to start again, or choose another --out."
        try:
            with np.load(self._checkpoint_path) as checkpoint:
                metadata = json.loads(str(checkpoint["notes"]))
                if metadata["identity"] != self._metadata["identity"]:
                    raise ConfigError(
                        f"{self._checkpoint_path} holds a training run with different data or "
                        f"options. {recovery_hint}"
                    )
                self._set_variable_values(
                    [checkpoint[f"arr_{i}"] for i in range(len(self._variables))]
                )
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise ConfigError(f"{self._checkpoint_path} is damaged. {recovery_hint}") from error
        self._metadata = metadata
        self.report_phase(f"Resuming at step {self._current_step:,} of {self._step_count:,}")

    def _get_variable_values(self) -> list[Any]:
        return [variable.numpy() for variable in self._variables]

    def _set_variable_values(self, values: list[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
