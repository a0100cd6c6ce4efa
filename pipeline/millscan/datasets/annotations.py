"""Assignment of annotations to images.

An image whose annotations may be missing or unreadable is excluded, never treated as defect-free.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from millscan.core.errors import ConfigError
from millscan.datasets import formats
from millscan.datasets.classes import ClassList, is_class_list, read_class_list
from millscan.datasets.dataset import (
    DEFECT_FREE_CLASS_NAMES,
    MAX_BOXES_PER_IMAGE,
    TOO_MANY_BOXES_MESSAGE,
    Dataset,
    LabeledBox,
    Sample,
)
from millscan.datasets.label_files import ImageSize, LabelFile, read_label_file
from millscan.datasets.masks import LabelMask, read_mask
from millscan.datasets.matching import (
    MASK_DIRECTORY_NAMES,
    UPLOAD_PREFIX_PATTERN,
    SampleIndex,
    find_per_image_mask_directories,
    get_directory_names,
)
from millscan.datasets.split import find_split_files, parse_split_name

LABEL_SUFFIXES = frozenset(
    {".csv", ".json", ".jsonl", ".labels", ".ndjson", ".names", ".txt", ".xml", ".yaml", ".yml"}
)
SUPPORTED_FORMATS_TEXT = "Pascal VOC, YOLO, COCO, LabelMe, CVAT, run-length CSV or mask files"
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OSError,
    ElementTree.ParseError,
)
_LABEL_KEYWORD_PATTERN = re.compile(rb"annotation|shapes|categories|file_name|<image|EncodedPixels")
_FIELD_PATTERN = re.compile(r"[^\n\r\t\"'<>,;|/\\]+")  # text between delimiters or path separators
_UNICODE_ESCAPE_PATTERN = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")


class AnnotationLoader:
    """A loader that parses a dataset's label files and attaches their boxes to its samples.

    CSV, JSON and XML files are parsed on construction, because the image names in them are needed
    to distinguish images from masks. Call `attach_labels`, then `resolve_unlabeled_samples`.

    Args:
        root: The dataset's root directory.
        files: Every file under `root` that has one of `LABEL_SUFFIXES`.

    Raises:
        ConfigError: A class list is unreadable.
    """

    def __init__(self, root: Path, files: list[Path]) -> None:
        self._root, self._label_files = (
            root,
            [file for file in files if not (is_class_list(file) or _is_submission_file(file))],
        )
        self._all_files = files
        class_lists = {file.parent: read_class_list(file) for file in filter(is_class_list, files)}
        self._class_lists = {
            directory: class_list
            for directory, class_list in class_lists.items()
            if class_list.names
        }
        self._parse_results: dict[Path, LabelFile | Exception | None] = {}
        for file in (
            path for path in self._label_files if path.suffix.lower() in {".csv", ".json", ".xml"}
        ):
            try:
                self._parse_results[file] = read_label_file(file)
            except (*_PARSE_ERRORS, ConfigError) as error:
                self._parse_results[file] = error
        self._label_sources: dict[Path, Path] = {}  # from image path to the source of its labels
        self._excluded_paths: set[Path] = set()
        self._ambiguous_paths: set[Path] = set()  # images that an unsupported file may label
        self._exclusion_reason: str | None = None  # if set, it applies to every unlabeled image

    def get_referenced_image_names(self) -> set[str]:
        """Return the lowercase file names of the images that the parsed label files refer to."""
        label_files = (
            result for result in self._parse_results.values() if isinstance(result, LabelFile)
        )
        names = (entry.image_name for label_file in label_files for entry in label_file.entries)
        return {re.split(r"[/\\]", name)[-1].lower() for name in names if name}

    def attach_labels(self, dataset: Dataset, mask_paths: list[Path]) -> None:
        """Attach boxes to the samples, and remove the samples whose labels are unreadable.

        Args:
            dataset: Modified in place. Problems are recorded in `dataset.problems`.
            mask_paths: The mask files. They apply only to images with no boxes from a label file.

        Raises:
            ConfigError: A file that may label several images is unreadable, or a label file or
                mask matches several images equally well.
        """
        self._dataset, self._sample_index = dataset, SampleIndex(dataset.samples)
        dataset.declared_classes.update(
            *(class_list.names for class_list in self._class_lists.values())
        )
        split_files = find_split_files(
            [
                file
                for file in self._all_files
                if not isinstance(self._parse_results.get(file), Exception)
            ]
        )
        for file in self._label_files:
            parse_result = self._parse_results.get(file)
            if isinstance(parse_result, LabelFile):
                self._apply_label_file(file, parse_result)
            elif isinstance(parse_result, Exception):
                self._handle_parse_error(file, parse_result)
            elif file.suffix.lower() == ".txt" and self._is_yolo_file(file):
                self._apply_yolo_file(file)
            elif file not in split_files:
                self._record_unsupported_file(file)
        for file in filter(is_class_list, self._all_files):
            if self._sample_index.find_by_label_file(file) or self._find_referenced_samples(file):
                self._record_unsupported_file(file)
        self._apply_masks(mask_paths)
        dataset.samples = [
            sample for sample in dataset.samples if sample.path not in self._excluded_paths
        ]

    def resolve_unlabeled_samples(self) -> None:
        """Keep each unlabeled image as defect-free, or remove it if its labels may be missing.

        An image whose class or directory is in `DEFECT_FREE_CLASS_NAMES` is always kept.
        """
        dataset = self._dataset
        if dataset.has_image_labels and not dataset.has_boxes:  # classification needs no boxes
            return
        box_classes = {box.label for sample in dataset.samples for box in sample.boxes}
        labeled_directories = {path.parent for path in self._label_sources}
        for sample in (
            sample for sample in dataset.samples if sample.path not in self._label_sources
        ):
            is_defect_free = bool(
                DEFECT_FREE_CLASS_NAMES
                & {str(sample.label).lower(), sample.path.parent.name.lower()}
            )
            split_names = set(
                map(parse_split_name, get_directory_names(sample.path, self._root))
            ) - {None}
            reason = self._exclusion_reason
            if sample.path in self._ambiguous_paths:
                reason = "a file that is not read names them"
            elif sample.label in box_classes:
                reason = "their class is a defect"
            elif (
                labeled_directories
                and sample.path.parent not in labeled_directories
                and split_names
            ):
                reason = "nothing in their folder has any"
            if reason and not is_defect_free:
                self._excluded_paths.add(sample.path)
                dataset.problems.add(
                    f"Images with no labels, left out since {reason}",
                    dataset.format_relative_path(sample.path),
                )
            elif self._label_sources:
                dataset.problems.add(
                    "Images with no labels, taken as clean",
                    dataset.format_relative_path(sample.path),
                )
        dataset.samples = [
            sample for sample in dataset.samples if sample.path not in self._excluded_paths
        ]

    def _apply_label_file(self, file: Path, label_file: LabelFile) -> None:
        """Merge the file's classes and metadata into the dataset, and label its samples.

        Each matched sample receives its entry's boxes and piece. A file that also lists clean
        images sets the reason for excluding unlisted ones.
        """
        dataset = self._dataset
        dataset.declared_classes.update(label_file.classes)
        dataset.harmless_classes.update(label_file.harmless_classes)
        dataset.background_class = label_file.metadata.get("background", dataset.background_class)
        dataset.metadata |= label_file.metadata
        if label_file.has_clean_image_entries:
            self._exclusion_reason = f"{dataset.format_relative_path(file)} does not list them"
        for entry in label_file.entries:
            sample = (
                self._sample_index.find_by_image_name(file, entry.image_name)
                if entry.image_name
                else None
            )
            # Files are often renamed, which leaves a stale image name in their content.
            if label_file.is_single_image:
                has_same_stem = sample and sample.path.stem == file.stem
                sample = (
                    sample
                    if has_same_stem
                    else self._sample_index.find_by_label_file(file) or sample
                )
            source = file if label_file.is_single_image else file.parent / str(entry.image_name)
            if self._assign_boxes(source, sample, entry.box_parser, entry.declared_size) and sample:
                sample.piece = entry.piece or sample.piece

    def _handle_parse_error(self, file: Path, error: Exception) -> None:
        """Exclude an image, treat `file` as unsupported, or raise, for a file that fails to parse.

        If `file` is named after an image, that image is excluded. Otherwise, a non-blank file with
        no label keyword goes to `_record_unsupported_file`. Any other raises `ConfigError`.
        """
        if sample := self._sample_index.find_by_label_file(file):
            self._exclude_sample(file, sample, error)
        elif (content := file.read_bytes()).strip() and not _LABEL_KEYWORD_PATTERN.search(content):
            self._record_unsupported_file(file, f" ({_format_error(error)})")
        else:
            raise ConfigError(
                f"{file} cannot be read: {_format_error(error)}. "
                "It may contain labels, so fix it or move it out of the dataset."
            )

    def _is_yolo_file(self, file: Path) -> bool:
        """Return whether `file` matches an image, is in a YOLO directory or starts with a box."""
        yolo_directories = {"labels", "obj_train_data"}.intersection(
            get_directory_names(file, self._root)
        )
        if self._sample_index.find_by_label_file(file) or yolo_directories:
            return True
        with file.open("rb") as stream:
            return bool(re.match(rb"\W*\d+(\s+\d*\.\d+){4}", stream.read(200)))

    def _apply_yolo_file(self, file: Path) -> None:
        """Assign the boxes in `file` to the sample it is named after, by the nearest class list."""
        class_list = self._find_nearest_class_list(file)
        self._assign_boxes(
            file,
            self._sample_index.find_by_label_file(file),
            lambda _: formats.parse_yolo_boxes(file.read_text("utf-8-sig"), class_list),
        )

    def _apply_masks(self, files: list[Path]) -> None:
        """Attach the boxes from masks. An image may have several, one per class or per defect."""
        masks_by_image: dict[Path, list[tuple[Path, Sample, LabelMask]]] = defaultdict(list)
        per_image_directories = find_per_image_mask_directories(files)
        for file in files:
            if not (
                sample := self._sample_index.find_by_mask_file(
                    file, in_per_image_directory=file.parent in per_image_directories
                )
            ):
                self._record_unmatched_labels(file)
                continue
            with self._exclude_sample_on_error(file, sample):
                mask = read_mask(file)
                masks_by_image[sample.path].append((file, sample, mask))
        # If any mask uses white as the ignore index, so does a mask that contains only white.
        has_ignore_index = any(
            mask.has_ignore_index for entries in masks_by_image.values() for *_, mask in entries
        )
        for image_path, entries in masks_by_image.items():
            for file, sample, mask in () if entries[0][1].boxes else entries:
                with self._exclude_sample_on_error(file, sample):
                    label = self._infer_mask_class(file, sample) or sample.label or "defect"
                    sample.boxes += mask.to_labeled_boxes(
                        label,
                        self._find_nearest_class_list(file),
                        white_is_ignore_index=has_ignore_index,
                    )
                    sample.mask_paths, sample.declared_size = [*sample.mask_paths, file], mask.size
                    self._label_sources[image_path] = file

    def _infer_mask_class(self, mask_path: Path, sample: Sample) -> str | None:
        """Return the name of the directory directly below the mask directory, as a class.

        Returns None if there is no such directory, or if its name is a split name or a component
        of the image's path.
        """
        directories = get_directory_names(mask_path, self._root)
        class_index = max(
            (i + 1 for i, name in enumerate(directories) if name in MASK_DIRECTORY_NAMES), default=0
        )
        image_path_parts = {*get_directory_names(sample.path, self._root), sample.path.stem.lower()}
        if (
            not 0 < class_index < len(directories)
            or directories[class_index] in image_path_parts
            or parse_split_name(directories[class_index])
        ):
            return None
        return mask_path.relative_to(self._root).parts[class_index]

    def _assign_boxes(
        self,
        source: Path,
        sample: Sample | None,
        parse_boxes: Callable[[Path], list[LabeledBox]],
        declared_size: ImageSize | None = None,
    ) -> bool:
        """Set the boxes of `sample` unless it has some, and return whether they were set."""
        if sample is None:
            self._record_unmatched_labels(source)
        elif not sample.boxes:  # one dataset may be exported in several formats
            with self._exclude_sample_on_error(source, sample):
                if len(boxes := parse_boxes(sample.path)) > MAX_BOXES_PER_IMAGE:
                    raise ValueError(TOO_MANY_BOXES_MESSAGE)
                sample.boxes, sample.declared_size = boxes, declared_size
                self._label_sources[sample.path] = source
                return True
        return False

    @contextmanager
    def _exclude_sample_on_error(self, source: Path, sample: Sample) -> Iterator[None]:
        """Suppress a parse error in the context, record it as a problem and exclude `sample`."""
        try:
            yield
        except _PARSE_ERRORS as error:
            self._exclude_sample(source, sample, error)

    def _exclude_sample(self, source: Path, sample: Sample, error: Exception) -> None:
        """Exclude `sample` from the dataset, and record `source` and `error` as a problem."""
        name = f"{self._dataset.format_relative_path(source)} ({_format_error(error)})"
        self._dataset.problems.add("Unreadable labels, left out with their images", name)
        self._excluded_paths.add(sample.path)

    def _record_unmatched_labels(self, source: Path) -> None:
        """Record that `source` matches no image, as a problem and as the exclusion reason."""
        self._dataset.problems.add(
            "Labels with no image", self._dataset.format_relative_path(source)
        )
        self._exclusion_reason = "some labels match no image"

    def _record_unsupported_file(self, file: Path, reason: str = "") -> None:
        """Record a file in an unsupported format, if its name or its content refers to an image."""
        samples = self._find_referenced_samples(file)
        if matching_sample := self._sample_index.find_by_label_file(file):
            samples.append(matching_sample)
        if samples:
            self._ambiguous_paths.update(sample.path for sample in samples)
            kind = f"Files in a format that is not read. millscan reads {SUPPORTED_FORMATS_TEXT}"
            self._dataset.problems.add(kind, self._dataset.format_relative_path(file) + reason)

    def _find_referenced_samples(self, file: Path) -> list[Sample]:
        """Return the samples whose file name or stem occurs in the content of `file`.

        A stem does not match if it is a bare number, or if `file` is a class list.
        """
        text = file.read_bytes().replace(b"\0", b"").decode(errors="replace")
        text = _UNICODE_ESCAPE_PATTERN.sub(lambda match: json.loads(f'"{match[0]}"'), text)
        fields = {field.strip() for field in _FIELD_PATTERN.findall(text)}
        tokens = fields.union(*map(str.split, fields))
        tokens |= {UPLOAD_PREFIX_PATTERN.sub("", token) for token in tokens}
        stems = (
            set() if is_class_list(file) else {token for token in tokens if not token.isdecimal()}
        )
        return [
            sample
            for sample in self._dataset.samples
            if sample.path.name in tokens or sample.path.stem in stems
        ]

    def _find_nearest_class_list(self, file: Path) -> ClassList:
        """Return the class list nearest to `file`: each split may order its classes differently."""
        nearest_directory = max(
            self._class_lists,
            key=lambda directory: len({directory, *directory.parents} & {*file.parents}),
            default=None,
        )
        return self._class_lists[nearest_directory] if nearest_directory else ClassList()


def _is_submission_file(file: Path) -> bool:
    """Match a competition's `sample_submission.csv`, which has dummy labels for the test images."""
    return "submission" in file.stem.lower()


def _format_error(error: Exception) -> str:
    """Return the reason for a parse error as a clause, with a hint for an encoding error."""
    if isinstance(error, UnicodeDecodeError) or "encoding" in str(error):
        return "it is not UTF-8 text. Save it as UTF-8"
    if isinstance(error, ElementTree.ParseError) and "invalid token" in str(error):
        return f"{error}. If it is not UTF-8, save it as that"
    return f"no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
