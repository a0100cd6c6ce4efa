"""The metadata and files of a model: a directory that millscan wrote, or an external ONNX file."""

import json
from pathlib import Path

from millscan.config.settings import parse_settings
from millscan.core.errors import ConfigError
from millscan.models.metadata import (
    MEMORY_BANK_DIRECTORY,
    MEMORY_BANK_FILE,
    METADATA_FILE,
    ONNX_FILE,
    ClassifierMetadata,
    DetectorMetadata,
    ExternalOnnxMetadata,
    LearntMetadata,
    ModelMetadata,
)

_METADATA_CLASS_BY_TASK: dict[str, type[ModelMetadata]] = {
    "detect": DetectorMetadata,
    "learnt": LearntMetadata,
}


def read_model_metadata(model_path: Path) -> ModelMetadata:
    """Read and validate the metadata of the model directory or external ONNX file `model_path`.

    Raises:
        ConfigError: `model_path` is not a supported model, its metadata is invalid, or a file that
            inference requires is missing.
    """
    if model_path.is_file():
        from millscan.models.external_onnx import read_external_onnx_metadata

        return read_external_onnx_metadata(model_path)
    for name in (METADATA_FILE, ONNX_FILE):
        if not (model_path / name).is_file():
            raise ConfigError(f"{model_path} is not a millscan model: it has no {name}.")
    try:
        content = json.loads((model_path / METADATA_FILE).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{model_path / METADATA_FILE}: not valid JSON: {error}") from error
    task = str(content.get("task")) if isinstance(content, dict) else ""
    metadata = parse_settings(
        _METADATA_CLASS_BY_TASK.get(task, ClassifierMetadata), content, model_path / METADATA_FILE
    )
    if missing_files := [
        file for file in list_inference_files(model_path, metadata) if not file.is_file()
    ]:
        raise ConfigError(f"The model in {model_path} is not whole: {missing_files[0]} is missing.")
    return metadata


def list_inference_files(model_path: Path, metadata: ModelMetadata) -> list[Path]:
    """Return the files, other than `model.json`, that determine a model's results on a CPU.

    Args:
        model_path: A model directory or an external ONNX file.
        metadata: That model's metadata.
    """
    if isinstance(metadata, ExternalOnnxMetadata):
        return [model_path, *(model_path.parent / name for name in metadata.data_files)]
    memory_bank_files = (
        (ONNX_FILE, MEMORY_BANK_FILE)
        if isinstance(metadata, LearntMetadata) and metadata.novelty
        else ()
    )
    return [
        model_path / ONNX_FILE,
        *(model_path / MEMORY_BANK_DIRECTORY / name for name in memory_bank_files),
    ]


def list_model_files(model_path: Path) -> list[Path]:
    """Return all the files that a copy of the model at `model_path` requires.

    For a directory, these are its non-hidden files, recursively. For an ONNX file, they are the
    file itself and its external data files.
    """
    if model_path.suffix.lower() == ".onnx" and model_path.is_file():
        return list_inference_files(model_path, read_model_metadata(model_path))
    paths = [model_path] if model_path.is_file() else sorted(model_path.rglob("*"))
    return [
        path
        for path in paths
        if path.is_file() and "/." not in f"/{path.relative_to(model_path.parent)}"
    ]
