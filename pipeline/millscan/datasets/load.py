"""Dataset loading, with detection of the directory layout."""

import re
from collections import defaultdict
from pathlib import Path

from millscan.core.errors import ConfigError
from millscan.core.file_names import IMAGE_SUFFIXES, RUN_MANIFEST_FILE
from millscan.datasets.annotations import LABEL_SUFFIXES, SUPPORTED_FORMATS_TEXT, AnnotationLoader
from millscan.datasets.dataset import DEFECT_FREE_CLASS_NAMES, Dataset, Sample
from millscan.datasets.matching import MASK_DIRECTORY_NAMES, partition_images_and_masks
from millscan.datasets.split import apply_csv_split, apply_layout_split, parse_split_name
from millscan.images.listing import walk_frame_files

_RASTER_SUFFIXES = IMAGE_SUFFIXES | {".gif"}  # GIF is accepted only for masks
_GENERIC_DIRECTORY_NAMES = {
    "image",
    "images",
    "img",
    "imgs",
    "jpegimages",
    "data",
    "json",
    "xml",
    "imagesets",
}
_CLASS_PREFIX_PATTERN = re.compile(r"(.*?[^\W\d_].*?)[ _-]\(?\d+\)?")  # such as `scratch_1`


def load_dataset(
    root: Path, split_path: Path | None = None, *, require_labels: bool = True
) -> Dataset:
    """Index the images under `root`, with their classes and boxes. Only masks are decoded.

    Args:
        root: A dataset directory, or a results directory with reviewed detections.
        split_path: A CSV file with the columns `file` and `split`. None means that the split is
            inferred from the layout.
        require_labels: If False, a dataset with no labels is accepted as entirely defect-free.

    Raises:
        ConfigError: `root` has no usable images or lacks required labels, a file that may label
            several images is unreadable, or `split_path` is invalid.
    """
    root = root.absolute()
    if not root.is_dir():
        raise ConfigError(f"{root} is not a directory.")
    if (root / RUN_MANIFEST_FILE).exists():
        from millscan.datasets.reviewed import load_reviewed_dataset

        if split_path:
            raise ConfigError(
                f"--split does not apply to {root}: a results directory is split by piece."
            )
        return load_reviewed_dataset(root)
    files = [
        Path(file.path)
        for file in walk_frame_files(root, suffixes=_RASTER_SUFFIXES | LABEL_SUFFIXES)
    ]
    label_files = [path for path in files if path.suffix.lower() in LABEL_SUFFIXES]
    raster_files = [path for path in files if path.suffix.lower() in _RASTER_SUFFIXES]
    loader = AnnotationLoader(root, label_files)
    image_paths, mask_paths = partition_images_and_masks(
        raster_files, root, loader.get_referenced_image_names()
    )
    if not image_paths:
        raise ConfigError(f"{root} holds no images.")
    dataset = Dataset(root, [Sample(path) for path in image_paths])
    directory_classes = _assign_image_labels(dataset)
    loader.attach_labels(dataset, mask_paths)
    samples_with_boxes = [sample for sample in dataset.samples if sample.boxes]
    if 2 * sum(
        sample.label in {box.label for box in sample.boxes} for sample in samples_with_boxes
    ) < len(samples_with_boxes):
        # Most image labels match no box label, so the directories are lines or days, not classes.
        for sample in dataset.samples:
            sample.label = None
    else:
        dataset.declared_classes |= directory_classes

    if split_path:
        apply_csv_split(dataset, split_path)
    loader.resolve_unlabeled_samples()
    if not split_path:
        apply_layout_split(dataset, label_files)
    has_labels = dataset.has_image_labels or dataset.has_boxes
    if not dataset.samples or (
        not has_labels and len(dataset.samples) < len(image_paths) and not split_path
    ):
        raise dataset.create_no_samples_error()
    if not (has_labels or require_labels):
        dataset.problems.add("No labels were found, so every frame counts as clean", root.name)
    elif not has_labels:
        raise ConfigError(
            "\n".join([
                f"No labels found in {root}. Expected one directory per class, file names such as "
                f"scratch_1.jpg, or {SUPPORTED_FORMATS_TEXT}.",
                *dataset.problems.format_lines(),
            ])
        )  # fmt: skip
    _finalize_dataset(dataset)
    return dataset


def _assign_image_labels(dataset: Dataset) -> set[str]:
    """Label each image by its directory, or else by the prefix of its file name.

    Returns:
        The names of all class directories, including empty ones.
    """
    class_directories = []
    for sample in dataset.samples:
        parts = sample.path.relative_to(dataset.root).parent.parts
        depth = next((i for i, part in enumerate(parts) if _is_possible_class_name(part)), None)
        class_directories.append(
            None if depth is None else dataset.root.joinpath(*parts[: depth + 1])
        )
    if len({directory.name for directory in class_directories if directory}) > 1:
        for sample, directory in zip(dataset.samples, class_directories, strict=True):
            sample.label = directory.name if directory else None
            image_directory = sample.path.parent
            if (
                directory
                and image_directory != directory
                and _is_possible_class_name(image_directory.name)
            ):
                kind = "Inner folders, taken as part of the class above them"
                dataset.problems.add(kind, dataset.format_relative_path(image_directory))
        return {
            path.name
            for parent in {directory.parent for directory in class_directories if directory}
            for path in parent.iterdir()
            if path.is_dir() and path.name[0] not in "._" and _is_possible_class_name(path.name)
        }
    matches = [_CLASS_PREFIX_PATTERN.fullmatch(sample.path.stem) for sample in dataset.samples]
    if 1 < len({match[1] for match in matches if match}) <= len(matches) / 2:
        for sample, match in zip(dataset.samples, matches, strict=True):
            sample.label = match[1] if match else None
    return set()


def _is_possible_class_name(directory_name: str) -> bool:
    """Return False for the name of a generic, mask or split directory."""
    return not (
        directory_name.lower() in _GENERIC_DIRECTORY_NAMES | MASK_DIRECTORY_NAMES
        or parse_split_name(directory_name)
    )


def _finalize_dataset(dataset: Dataset) -> None:
    """Mark defect-free classes as harmless, and record empty classes and pieces in both splits."""
    used_classes = {sample.label for sample in dataset.samples if sample.label}
    used_classes |= {box.label for sample in dataset.samples for box in sample.boxes}
    for name in sorted(dataset.declared_classes - used_classes):
        dataset.problems.add("Empty classes, left out", name)
    dataset.harmless_classes |= {
        name for name in used_classes if name.lower() in DEFECT_FREE_CLASS_NAMES
    }
    splits_by_piece = defaultdict(set)
    for sample in dataset.samples:
        splits_by_piece[sample.piece].add(sample.split)
    for piece in (piece for piece, splits in splits_by_piece.items() if piece and len(splits) > 1):
        dataset.problems.add("Pieces on both sides of the split, which flatters the score", piece)
