import signal
import subprocess
import sys

import numpy as np
import pytest

import millscan
from millscan.datasets.load import load_dataset
from millscan.learn.training.detector.train import train_detector
from millscan.learn.training.options import TrainingOptions
from millscan.models.keras_backend import load_keras_model
from tests.finders.test_detector import labeled_dataset_directory  # noqa: F401

pytestmark = pytest.mark.slow


OPTIONS = TrainingOptions(task="detect", steps=8)
SELF_KILLING_SCRIPT = f"""
import os, sys
from pathlib import Path
from millscan.datasets.load import load_dataset
from millscan.learn.training import training_run
from millscan.learn.training.detector.train import train_detector
from millscan.learn.training.options import TrainingOptions

def kill_at_halfway(message, fraction):
    if message.startswith("Training") and fraction == 0.5:
        os.kill(os.getpid(), 9)

training_run.CHECKPOINT_INTERVAL_S, training_run._MAX_CHECKPOINT_TIME_FRACTION = 0, 1
train_detector(load_dataset(Path(sys.argv[1])), Path(sys.argv[2]), {OPTIONS!r}, kill_at_halfway)
"""


def test_killed_training_resumes_to_same_weights(labeled_dataset_directory, tmp_path):  # noqa: F811
    output_directory, messages = tmp_path / "model", []
    with subprocess.Popen(
        [sys.executable, "-c", SELF_KILLING_SCRIPT, labeled_dataset_directory, output_directory]
    ) as process:
        train_detector(
            load_dataset(labeled_dataset_directory),
            reference_directory := tmp_path / "reference",
            OPTIONS,
        )
    assert (process.returncode, output_directory.exists()) == (-signal.SIGKILL, False)

    with pytest.raises(millscan.ConfigError, match=r"model\.checkpoint\.npz holds a training"):
        train_detector(
            load_dataset(labeled_dataset_directory),
            output_directory,
            OPTIONS.model_copy(update={"seed": 1}),
        )
    train_detector(
        load_dataset(labeled_dataset_directory),
        output_directory,
        OPTIONS,
        lambda message, _: messages.append(message),
    )
    assert "Resuming at step 4 of 8" in messages
    assert sum(message.startswith("Training") for message in messages) == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "reference"]
    resumed_weights, expected_weights = (
        np.concatenate([weight.ravel() for weight in load_keras_model(directory).get_weights()])
        for directory in (output_directory, reference_directory)
    )
    assert np.allclose(resumed_weights, expected_weights, atol=1e-3)
