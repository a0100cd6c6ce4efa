"""Format detection for label files, and parsing into one entry per image."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from millscan.core.csv_reader import read_csv_rows
from millscan.datasets import formats, masks
from millscan.datasets.dataset import LabeledBox
from millscan.images.pillow_adapter import open_image

ImageSize = tuple[float, float]
"""(width, height) in pixels."""
_RUN_LENGTH_HEADERS = ({"imageid", "encodedpixels"}, {"imageid_classid", "encodedpixels"})


@dataclass(frozen=True, slots=True)
class LabelFileEntry:
    """The annotations of one image in a label file.

    Attributes:
        image_name: The image's name or path as written in the file, if any.
        box_parser: Takes the image's path and returns its boxes. If it raises, only that image is
            excluded.
        declared_size: The image size that the file states, if any.
        piece: The name of the piece that the image shows, if the file states it.
    """

    image_name: str | None
    box_parser: Callable[[Path], list[LabeledBox]]
    declared_size: ImageSize | None = None
    piece: str | None = None


@dataclass(frozen=True, slots=True)
class LabelFile:
    """A parsed label file.

    Attributes:
        entries: One entry per image.
        is_single_image: Whether the format has one file per image, named after that image.
        has_clean_image_entries: Whether the format also lists defect-free images, so that an
            unlisted image cannot be assumed to be defect-free.
        classes: The classes that the file declares.
        harmless_classes: Those of `classes` that are not defects.
        metadata: COCO's `info` object.
    """

    entries: list[LabelFileEntry]
    is_single_image: bool = False
    has_clean_image_entries: bool = False
    classes: list[str] = field(default_factory=list)
    harmless_classes: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)


def read_label_file(path: Path) -> LabelFile | None:
    """Parse the XML, JSON or CSV file at `path`, or return None if its format is unsupported.

    Raises:
        ValueError: The file is empty or malformed. Malformed content may also raise `LookupError`,
            `TypeError`, `AttributeError` or `ElementTree.ParseError`.
        ConfigError: A CSV file is unreadable.
        OSError: Another file is unreadable.
    """
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if path.suffix.lower() == ".csv":
        rows = read_csv_rows(path, *_RUN_LENGTH_HEADERS)
        return LabelFile(list(_parse_run_length_rows(row for _, row in rows))) if rows else None
    if path.suffix.lower() == ".xml":
        return _parse_xml(ElementTree.parse(path).getroot())
    content = json.loads(path.read_bytes())
    if isinstance(content, dict) and "shapes" in content:
        size = _parse_image_size(content.get("imageWidth"), content.get("imageHeight"))
        entry = LabelFileEntry(
            content.get("imagePath"), lambda _: formats.parse_labelme_boxes(content), size
        )
        return LabelFile([entry], is_single_image=True)
    is_coco = (
        isinstance(content, dict) and {"annotations", "categories", "images"} <= content.keys()
    )
    return _parse_coco(content) if is_coco else None


def _parse_xml(root: ElementTree.Element) -> LabelFile | None:
    """Parse a Pascal VOC or CVAT document, or return None for any other XML."""
    if root.tag == "annotation":
        size = _parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
        entry = LabelFileEntry(
            root.findtext("filename"), lambda _: formats.parse_voc_boxes(root), size
        )
        return LabelFile([entry], is_single_image=True)
    if root.tag != "annotations":
        return None
    if root.find("track") is not None:
        raise ValueError("CVAT's tracks are not read. Export it as `CVAT for images`")
    entries = [
        LabelFileEntry(
            image.attrib["name"],
            partial(lambda element, _: formats.parse_cvat_boxes(element), image),
            _parse_image_size(image.get("width"), image.get("height")),
        )
        for image in root.findall("image")
    ]
    return LabelFile(entries, has_clean_image_entries=True) if entries else None


def _parse_coco(content: dict[str, Any]) -> LabelFile:
    """Return one entry per image of a COCO document. Boxes are parsed lazily.

    Categories whose supercategory is `harmless` become harmless classes. Raises `ValueError` if an
    annotation refers to an unlisted image.
    """
    categories = content["categories"]
    class_names = {category["id"]: category["name"].strip() for category in categories}
    annotations_by_image = defaultdict(list)
    for annotation in content["annotations"]:
        annotations_by_image[str(annotation["image_id"])].append(annotation)
    if unknown_ids := annotations_by_image.keys() - {
        str(image["id"]) for image in content["images"]
    }:
        raise ValueError(
            f"it has annotations for the image id {min(unknown_ids)}, which it does not list"
        )

    def parse_boxes(image: dict[str, Any], _: Path) -> list[LabeledBox]:
        return [
            formats.parse_coco_box(annotation, class_names)
            for annotation in annotations_by_image[str(image["id"])]
        ]

    return LabelFile(
        [
            LabelFileEntry(
                image["file_name"],
                partial(parse_boxes, image),
                _parse_image_size(image.get("width"), image.get("height")),
                str(image["piece"]) if "piece" in image else None,
            )
            for image in content["images"]
        ],
        has_clean_image_entries=True,
        classes=list(class_names.values()),
        harmless_classes=[
            class_names[category["id"]]
            for category in categories
            if category.get("supercategory") == "harmless"
        ],
        metadata=content.get("info") or {},
    )


def _parse_run_length_rows(rows: Iterator[dict[str, str]]) -> Iterator[LabelFileEntry]:
    """Group CSV rows of run-length encoded masks into one entry per image, decoded lazily.

    The class comes from `imageid_classid` or `classid`, and defaults to `defect`.
    """
    encodings_by_image: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for row in rows:
        image_name, _, label = row.get("imageid_classid", "").rpartition("_")
        encodings_by_image[image_name or row["imageid"]].append(
            (label or row.get("classid") or "defect", row["encodedpixels"])
        )

    def parse_boxes(image_name: str, image_path: Path) -> list[LabeledBox]:
        """Decode the image's masks at its size, and return a box per connected component."""
        with image_path.open("rb") as file, open_image(file) as image:
            layers = (
                (masks.decode_run_lengths(text, image.size), label)
                for label, text in encodings_by_image[image_name]
            )
            return [box for layer in layers for box in masks.find_component_boxes(*layer)]

    return (LabelFileEntry(name, partial(parse_boxes, name)) for name in encodings_by_image)


def _parse_image_size(width: Any, height: Any) -> ImageSize | None:
    """Return None if a dimension is 0 or missing, which is how tools write an unknown size."""
    size = float(width or 0), float(height or 0)
    return size if min(size) > 0 else None
