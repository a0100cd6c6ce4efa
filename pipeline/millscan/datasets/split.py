"""Assignment of samples to training and test splits, by CSV file, image lists or directories."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from millscan.config.settings import read_yaml
from millscan.core.csv_reader import read_csv_rows, read_utf8_text
from millscan.core.errors import ConfigError
from millscan.datasets.classes import YAML_SUFFIXES
from millscan.datasets.dataset import Dataset, Sample
from millscan.datasets.matching import SampleIndex

_SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}
_SPLIT_NAME_PATTERN = re.compile(
    rf"({'|'.join(_SPLITS_BY_ALIAS)})(?:[_ -]?(?:images|imgs|set|data|\d{{4}}))?"
)
_REQUIRED_COLUMNS = {"file", "split"}


def parse_split_name(name: str) -> str | None:
    """Return `train`, `val` or `test` for a `name` such as `Train` or `test_images`, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return _SPLITS_BY_ALIAS[match[1]] if match else None


def find_split_files(files: list[Path]) -> set[Path]:
    """Return the split definitions among `files`, which list images without annotating them.

    The result also includes the paths that YOLO data files give for each split.
    """
    csv_files = (
        file
        for file in files
        if file.suffix.lower() == ".csv" and read_csv_rows(file, _REQUIRED_COLUMNS) is not None
    )
    return {*csv_files, *_find_split_sources(files)}


def apply_csv_split(dataset: Dataset, path: Path) -> None:
    """Keep only the samples that a CSV file lists, and assign their splits.

    Args:
        dataset: Modified in place.
        path: A CSV file with the columns `file` (relative to the dataset's root) and `split`, and
            optionally `piece` and `class`. `class` is used only if no image has a label yet.

    Raises:
        ConfigError: The header is missing, a split name is invalid, an image is in two splits, or
            no row matches an image.
    """
    samples_by_name = {
        dataset.format_relative_path(sample.path): sample for sample in dataset.samples
    }
    samples_by_folded_name = {name.casefold(): sample for name, sample in samples_by_name.items()}
    needs_labels, splits_by_path = not dataset.has_image_labels, dict[Path, str]()
    if (rows := read_csv_rows(path, _REQUIRED_COLUMNS)) is None:
        raise ConfigError(f"{path} has no header line with the columns `file` and `split`.")
    for line_number, row in (
        (line_number, row) for line_number, row in rows if row["file"] or row["split"]
    ):
        if not (split_name := _SPLITS_BY_ALIAS.get(row["split"].lower())):
            raise ConfigError(
                f"{path}, line {line_number}: split is {row['split']!r}, not train or test."
            )
        name = dataset.format_relative_path(dataset.root / PureWindowsPath(row["file"]).as_posix())
        sample = samples_by_name.get(name) or samples_by_folded_name.get(name.casefold())
        if sample is None:
            dataset.problems.add("Files in the split with no usable image", row["file"])
            continue
        if splits_by_path.setdefault(sample.path, split_name) != split_name:
            raise ConfigError(
                f"{path}, line {line_number}: {row['file']} is assigned to two splits."
            )
        sample.piece = row.get("piece") or sample.piece
        if needs_labels:
            sample.label = row.get("class") or None
    if not splits_by_path:
        raise ConfigError(
            f"{path} lists no image in {dataset.root}. "
            "The paths in its `file` column must be relative to that directory."
        )
    _assign_splits(dataset, splits_by_path)


def apply_layout_split(dataset: Dataset, files: list[Path]) -> None:
    """Assign the splits of `dataset` by the image lists among `files`, or else by directory names.

    The dataset is left without a split unless one of these defines at least two splits.
    """
    listed_splits: dict[Path, str] = {}
    for split_name, sample in _iter_listed_samples(dataset, files):
        # A training image must not also be used for testing.
        if listed_splits.setdefault(sample.path, split_name) != split_name and "train" in {
            split_name,
            listed_splits[sample.path],
        }:
            listed_splits[sample.path] = "train"
            dataset.problems.add(
                "Images on both sides of the split, only trained on",
                dataset.format_relative_path(sample.path),
            )
    if len(set(listed_splits.values())) > 1:
        for sample in (sample for sample in dataset.samples if sample.path not in listed_splits):
            dataset.problems.add(
                "Images in no list of the split, left out",
                dataset.format_relative_path(sample.path),
            )
        _assign_splits(dataset, listed_splits)
        return
    directory_splits = {
        sample.path: next(
            filter(
                None, map(parse_split_name, dataset.format_relative_path(sample.path).split("/"))
            ),
            "",
        )
        for sample in dataset.samples
    }
    if all(directory_splits.values()) and len(set(directory_splits.values())) > 1:
        _assign_splits(dataset, directory_splits)


def _assign_splits(dataset: Dataset, splits_by_path: dict[Path, str]) -> None:
    """Keep only the samples in `splits_by_path`, and assign each to `train` or `test`.

    `val` becomes the test split if there is no other. Otherwise it is merged into `train`, because
    training draws its own validation set.
    """
    test_split_name = "test" if "test" in splits_by_path.values() else "val"
    dataset.samples = [sample for sample in dataset.samples if sample.path in splits_by_path]
    for sample in dataset.samples:
        sample.split = "test" if splits_by_path[sample.path] == test_split_name else "train"


def _find_split_sources(files: list[Path]) -> dict[Path, str]:
    """Return the split name of each image list or image directory that defines a split.

    These are the text files named after a split, and the paths in YOLO data files.
    """
    stems_by_text_file = {
        file: file.stem.lower().removeprefix("autosplit_")
        for file in files
        if file.suffix.lower() == ".txt"
    }
    sources = {
        file: split_name
        for file, stem in stems_by_text_file.items()
        if (split_name := parse_split_name(stem))
    }
    # Pascal VOC's `trainval` is the training split only if there is no separate `train` list.
    trainval_split = "" if "train" in sources.values() else "train"
    sources |= {
        file: trainval_split for file, stem in stems_by_text_file.items() if stem == "trainval"
    }
    text_files_by_name = {file.name: file for file in stems_by_text_file}
    for data_file in (file for file in files if file.suffix.lower() in YAML_SUFFIXES):
        for key, value in read_yaml(data_file).items():
            for name in (
                (value if isinstance(value, list) else [value])
                if value and key in _SPLITS_BY_ALIAS
                else ()
            ):
                sources[
                    text_files_by_name.get(
                        PureWindowsPath(str(name)).name, data_file.parent / str(name)
                    )
                ] = _SPLITS_BY_ALIAS[key]
    return sources


def _iter_listed_samples(dataset: Dataset, files: list[Path]) -> Iterator[tuple[str, Sample]]:
    """Yield (split name, sample) for each sample that a split source among `files` includes."""
    sample_index = SampleIndex(dataset.samples)
    for source, split_name in _find_split_sources(files).items():
        if source.is_file():
            names = filter(None, map(str.strip, read_utf8_text(source).splitlines()))
            samples = [sample_index.find_by_image_name(source, name) for name in names]
        else:
            samples = [sample for sample in dataset.samples if sample.path.is_relative_to(source)]
        yield from ((split_name, sample) for sample in samples if sample and split_name)
