"""Separation of masks from images, and matching of label files and masks to their images."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from millscan.core.errors import ConfigError
from millscan.core.file_names import IMAGE_SUFFIXES
from millscan.datasets.dataset import Sample

MASK_DIRECTORY_NAMES = frozenset({
    "mask", "masks", "ground_truth", "gt", "annotations", "labels",
    "segmentationclass", "segmentationclasspng",
})  # fmt: skip
# Instance masks and visualizations, which exports write next to the class masks.
_IGNORED_DIRECTORY_PATTERN = re.compile(r"segmentation(object.*|.*visualization)")
_MASK_SUFFIX_PATTERN = re.compile(r"[_-](mask|gt|seg|label)[_-]?\d*$", re.IGNORECASE)
UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}[-_]+")


def get_directory_names(path: Path, root: Path) -> list[str]:
    """Return the lowercase names of the directories between `root` and the file `path`."""
    return [part.lower() for part in path.relative_to(root).parent.parts]


def partition_images_and_masks(
    paths: list[Path], root: Path, referenced_names: set[str]
) -> tuple[list[Path], list[Path]]:
    """Return the image paths and the mask paths.

    A file is a mask if it is in a mask directory, has a stem that ends like `_mask`, or is a PNG
    next to an image that has the same stem and another format.

    Args:
        paths: The raster files under `root`.
        root: The dataset's root directory.
        referenced_names: The lowercase file names that label files refer to as images. The PNG
            rule does not apply to them.
    """
    paths = [
        path
        for path in paths
        if not any(map(_IGNORED_DIRECTORY_PATTERN.fullmatch, get_directory_names(path, root)))
    ]
    non_png_base_paths = {path.with_suffix("") for path in paths if path.suffix.lower() != ".png"}
    stems = {path.stem for path in paths}

    def is_mask(path: Path) -> bool:
        """Return whether `path` is a mask, by its directory, its suffix or as an image's sidecar.

        A sidecar is a PNG with the stem of a non-PNG image, and is not in `referenced_names`.
        """
        if any(
            name in MASK_DIRECTORY_NAMES or name.endswith("_masks")
            for name in get_directory_names(path, root)
        ):
            return True
        image_stem, suffix_count = _MASK_SUFFIX_PATTERN.subn("", path.stem)
        if path.stem.lower().endswith("_mask") or (suffix_count and image_stem in stems):
            return True
        is_sidecar = path.suffix.lower() == ".png" and path.with_suffix("") in non_png_base_paths
        return is_sidecar and path.name.lower() not in referenced_names

    mask_paths = set(filter(is_mask, paths))
    image_paths = [
        path for path in paths if path not in mask_paths and path.suffix.lower() in IMAGE_SUFFIXES
    ]
    return image_paths, sorted(mask_paths)


def find_per_image_mask_directories(mask_paths: list[Path]) -> set[Path]:
    """Return the directories whose `mask_paths` are numbered from 0, like one image's masks."""
    stems_by_directory: dict[Path, set[str]] = defaultdict(set)
    for mask_path in mask_paths:
        stems_by_directory[mask_path.parent].add(mask_path.stem)
    return {
        directory
        for directory, stems in stems_by_directory.items()
        if {stem.lstrip("0") or "0" for stem in stems} == set(map(str, range(len(stems))))
    }


class SampleIndex:
    """A case-insensitive index of `samples` by file stem.

    Each lookup returns None if no sample matches, and raises `ConfigError` if several samples
    match equally well.
    """

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples_by_stem: dict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            self._samples_by_stem[sample.path.stem.casefold()].append(sample)

    def find_by_image_name(self, file: Path, image_name: str) -> Sample | None:
        """Return the sample that `file` refers to as `image_name`, a name or a path."""
        path = file.parent / PureWindowsPath(image_name).as_posix()
        return self._find_best_match(path, _iter_candidate_stems(path.name), file.stem.split("_"))

    def find_by_label_file(self, file: Path) -> Sample | None:
        """Return the sample that the label file `file` is named after."""
        return self._find_best_match(file.with_suffix(""), _iter_candidate_stems(file.stem), [])

    def find_by_mask_file(self, file: Path, *, in_per_image_directory: bool) -> Sample | None:
        """Return the sample that a mask, or the mask's directory, is named after.

        Args:
            file: The mask file.
            in_per_image_directory: Whether to try the directory's name first instead of last.
        """
        stems = [
            *_iter_candidate_stems(file.stem),
            *_iter_candidate_stems(_MASK_SUFFIX_PATTERN.sub("", file.stem)),
        ]
        stems.insert(0 if in_per_image_directory else len(stems), file.parent.name)
        return self._find_best_match(file.with_suffix(""), stems, [])

    def _find_best_match(
        self, path: Path, stems: Iterable[str], directory_hints: list[str]
    ) -> Sample | None:
        """Look up the first known stem, and break ties by the suffix and directories of `path`."""
        candidates = next(
            filter(None, (self._samples_by_stem.get(stem.casefold()) for stem in stems)), []
        )
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        directory_names = {*path.parent.parts, *directory_hints}
        scores = [
            (
                candidate.path.suffix.lower() == path.suffix.lower(),
                candidate.path.parent == path.parent,
                len(directory_names.intersection(candidate.path.parent.parts)),
            )
            for candidate in candidates
        ]
        best_score = max(scores)
        if scores.count(best_score) > 1:
            raise ConfigError(
                f"The labels for {path} match several images named {candidates[0].path.stem}. "
                "Give the images unique names, or give the labels the same directory structure."
            )
        return candidates[scores.index(best_score)]


def _iter_candidate_stems(name: str) -> Iterator[str]:
    """Yield the image stems that `name` may refer to, most likely first."""
    stem = Path(name).stem if Path(name).suffix.lower() in IMAGE_SUFFIXES else name
    yield from (stem, name, UPLOAD_PREFIX_PATTERN.sub("", stem))
