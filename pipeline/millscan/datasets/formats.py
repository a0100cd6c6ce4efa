"""Parsers for the annotation formats, and COCO serialization.

Each parser raises `ValueError` for content that is invalid or unsupported.
"""

import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from millscan.core.finds import UNREVIEWED_LABEL
from millscan.datasets.classes import ClassList
from millscan.datasets.dataset import (
    DEFECT_FREE_CLASS_NAMES,
    MAX_BOXES_PER_IMAGE,
    TOO_MANY_BOXES_MESSAGE,
    LabeledBox,
)

_LINE_WIDTH_PX = 10  # the width that LabelMe gives a line or a point


def parse_voc_boxes(annotation: Element) -> list[LabeledBox]:
    """Return the boxes in a Pascal VOC `annotation` element.

    Raises:
        ValueError: An object is not an axis-aligned box, or has no class.
    """
    boxes = []
    for element in annotation.iter("object"):
        bounds = element.find("bndbox")
        if bounds is None:
            raise ValueError("a shape that is not an upright box")
        x0, y0, x1, y1 = (
            float(bounds.findtext(key, "")) for key in ("xmin", "ymin", "xmax", "ymax")
        )
        # VOC coordinates are 1-based, and inclusive at both ends.
        boxes.append(
            LabeledBox(_parse_class_name(element.findtext("name")), (x0 - 1, y0 - 1, x1, y1))
        )
    return boxes


def parse_labelme_boxes(content: dict[str, Any]) -> list[LabeledBox]:
    """Return the bounding box of each shape in `content`, the decoded JSON of a LabelMe file.

    Raises:
        ValueError: A shape is unsupported, or the image has a defect flag but no shapes.
    """
    if not content["shapes"]:
        _reject_defect_tags(name for name, is_set in (content.get("flags") or {}).items() if is_set)
    boxes = []
    for shape in content["shapes"]:
        shape_type = shape.get("shape_type") or "polygon"
        points = np.array(shape["points"], float).reshape(-1, 2)
        if shape_type in {"polygon", "rectangle", "oriented_rectangle", "rotation", "mask"}:
            radius = 0.5
        elif shape_type in {"line", "linestrip", "point", "points"}:
            radius = _LINE_WIDTH_PX / 2
        elif shape_type == "circle":
            points, radius = points[:1], math.dist(*points)
        else:
            raise ValueError(f"the unsupported shape {shape_type!r}")
        box = LabeledBox.from_points(
            _parse_class_name(shape["label"]), points, radius * (shape_type != "rectangle")
        )
        boxes.append(box._replace(outline=None) if shape_type in {"rectangle", "mask"} else box)
    return boxes


def parse_coco_box(annotation: dict[str, Any], class_names: dict[Any, str]) -> LabeledBox:
    """Return the box of one COCO annotation. A crowd is labeled `UNREVIEWED_LABEL`.

    Args:
        annotation: An element of the file's `annotations`.
        class_names: The class names by category ID.

    Raises:
        ValueError: The box is rotated.
    """
    if len(annotation["bbox"]) != 4 or annotation.get("attributes", {}).get("rotation"):
        raise ValueError("a rotated box")
    x, y, width, height = map(float, annotation["bbox"])
    if annotation.get("iscrowd"):  # several objects: neither a positive nor a negative example
        return LabeledBox(UNREVIEWED_LABEL, (x, y, x + width, y + height))
    box, polygons = (
        LabeledBox(class_names[annotation["category_id"]], (x, y, x + width, y + height)),
        annotation.get("segmentation"),
    )
    if isinstance(polygons, list) and (
        points := [value for polygon in polygons for value in polygon]
    ):
        return box._replace(outline=LabeledBox.from_points(box.label, points).outline)
    return box


def build_coco_annotation(box: LabeledBox, classes: Sequence[str]) -> dict[str, Any]:
    """Return the COCO annotation for a box, without `id` and `image_id`.

    Args:
        box: A box in pixels. An unreviewed one is marked `iscrowd`, which COCO's tools ignore.
        classes: The class names, in order of category ID starting at 1.
    """
    x0, y0, x1, y1 = box.xyxy
    return {
        "category_id": classes.index(box.label) + 1,
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "area": (x1 - x0) * (y1 - y0),
        "iscrowd": int(box.label == UNREVIEWED_LABEL),
    }


def build_coco_categories(
    classes: Iterable[str], harmless_classes: Container[str]
) -> list[dict[str, Any]]:
    """Return COCO's `categories` list.

    Args:
        classes: The class names, which are given IDs starting at 1.
        harmless_classes: The classes whose supercategory is `harmless` instead of `defect`.
    """
    return [
        {
            "id": category_id,
            "name": name,
            "supercategory": "harmless" if name in harmless_classes else "defect",
        }
        for category_id, name in enumerate(classes, 1)
    ]


def parse_cvat_boxes(image: Element) -> list[LabeledBox]:
    """Return the bounding box of each shape in one `image` element of a CVAT XML file.

    Raises:
        ValueError: A shape is rotated or unsupported, or the image has a defect tag but no shapes.
    """
    if all(shape.tag == "tag" for shape in image):
        _reject_defect_tags(tag.get("label", "") for tag in image)
    boxes = []
    for shape in (shape for shape in image if shape.tag != "tag"):
        label = _parse_class_name(shape.get("label"))

        def parse_attributes(*keys: str, shape: Element = shape) -> list[float]:
            """Return the XML attributes `keys` of `shape`, as floats."""
            return [float(shape.attrib[key]) for key in keys]

        if float(shape.get("rotation", 0)):
            raise ValueError("a rotated shape")
        if shape.tag == "box":
            x0, y0, x1, y1 = parse_attributes("xtl", "ytl", "xbr", "ybr")
            boxes.append(LabeledBox(label, (x0, y0, x1, y1)))
        elif shape.tag == "ellipse":
            x, y, x_radius, y_radius = parse_attributes("cx", "cy", "rx", "ry")
            boxes.append(
                LabeledBox(label, (x - x_radius, y - y_radius, x + x_radius, y + y_radius))
            )
        elif shape.tag == "mask":
            x, y, width, height = parse_attributes("left", "top", "width", "height")
            boxes.append(LabeledBox(label, (x, y, x + width, y + height)))
        elif shape.tag in {"polygon", "polyline", "points"}:
            points = list(map(float, re.split("[,;]", shape.attrib["points"])))
            boxes.append(
                LabeledBox.from_points(
                    label, points, 0 if shape.tag == "polygon" else _LINE_WIDTH_PX / 2
                )
            )
        else:
            raise ValueError(f"the unsupported shape {shape.tag!r}")
    return boxes


def parse_yolo_boxes(text: str, class_list: ClassList) -> list[LabeledBox]:
    """Return the normalized bounding box of each line of a YOLO label file.

    Args:
        text: The file's content. A line has a class index, then a box, a polygon or an oriented
            box. A trailing confidence or keypoints are ignored.
        class_list: The class names. If it is empty, each index is used as the name.

    Raises:
        ValueError: A line is malformed, is in pixels or has an unknown class index, or there are
            more than `MAX_BOXES_PER_IMAGE` lines.
    """
    boxes, names = [], class_list.names
    lines = list(filter(str.strip, text.splitlines()))
    if len(lines) > MAX_BOXES_PER_IMAGE:
        raise ValueError(TOO_MANY_BOXES_MESSAGE)
    rows = [list(map(float, line.split())) for line in lines]
    # A keypoint is x, y and a visibility flag of 0, 1 or 2.
    visibility_flags = {flag for row in rows for flag in row[7::3]}
    has_keypoints = class_list.has_keypoints or (
        2 in visibility_flags and visibility_flags <= {0, 1, 2}
    )
    for class_index, *values in rows:
        if class_index < 0 or not class_index.is_integer() or (names and class_index >= len(names)):
            raise ValueError(f"class {class_index:g}, which has no name")
        if len(values) < 4:
            raise ValueError(f"a line of {len(values) + 1} numbers")
        is_box = len(values) < 6 or has_keypoints
        values = values[: 4 if is_box else len(values) // 2 * 2]
        if max(values) > 1.5:
            raise ValueError("positions in pixels, not in shares of the image")
        label = names[int(class_index)] if names else f"{class_index:g}"
        if is_box:
            x, y, width, height = values
            xyxy = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            boxes.append(LabeledBox(label, xyxy, is_normalized=True))
        else:
            boxes.append(LabeledBox.from_points(label, values, is_normalized=True))
    return boxes


def _reject_defect_tags(tags: Iterable[str]) -> None:
    """Raise `ValueError` if any of the `tags` of an image without shapes indicates a defect."""
    for tag in (tag for tag in tags if tag.lower() not in DEFECT_FREE_CLASS_NAMES):
        raise ValueError(f"it is tagged {tag!r}, with no shape to say where")


def _parse_class_name(text: str | None) -> str:
    """Return `text` stripped, or raise `ValueError` if it is None or blank."""
    if not text or not text.strip():
        raise ValueError("a shape with no class")
    return text.strip()
