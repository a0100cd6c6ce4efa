"""Tests of dataset loading: annotation formats, invalid labels, layouts and splits."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import millscan
from millscan.datasets.load import load_dataset
from tests.helpers import draw_surface, save_image

BOX = [20, 10, 60, 40]


def format_voc_annotation(name="pit", box=BOX, shape="bndbox"):
    corners = f"<xmin>{box[0] + 1}</xmin><ymin>{box[1] + 1}</ymin><xmax>{box[2]}</xmax><ymax>{box[3]}</ymax>"
    return (
        f"<annotation><object><name>{name}</name><{shape}>{corners}</{shape}></object></annotation>"
    )


def format_coco_json(**annotation_fields):
    return json.dumps({
        "images": [{"id": 5, "file_name": "images\\a.jpg"}, {"id": 6, "file_name": "b.jpg"}],
        "categories": [{"id": 9, "name": "pit"}],
        "annotations": [
            {"image_id": 5, "category_id": 9, "bbox": [20, 10, 40, 30]} | annotation_fields
        ],
    })  # fmt: skip


def format_labelme_json(shape_type, points):
    return json.dumps({"shapes": [{"label": "pit", "shape_type": shape_type, "points": points}]})


def create_mask(value):
    """Return a mask with `value` inside `BOX`."""
    mask = np.zeros((50, 100), np.uint8)
    mask[10:40, 20:60] = value
    return mask


def format_cvat_xml(shape):
    return f'<annotations><image name="images/a.jpg">{shape}</image><image name="b.jpg"/></annotations>'


def to_palette_image(values):
    image = Image.fromarray(values).convert("P")
    image.putpalette([0, 0, 0, 200, 0, 0, 0, 30, 0])
    return image


RUN_LENGTHS = " ".join(f"{x * 50 + 11} 30" for x in range(20, 60))
RED_MASK = np.dstack([create_mask(0), create_mask(0), create_mask(128)])


def write_dataset(root, files):
    """Write `files` and two default images under `root`. A content of None is a plain surface."""
    for name, content in ({"images/a.jpg": None, "images/b.jpg": None} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        elif isinstance(content, Image.Image):
            content.save(root / name)
        else:
            save_image(root / name, draw_surface(50, 100) if content is None else content)
    return root


def read_boxes(dataset):
    """Return the (label, box) pairs of each usable image, by file stem."""
    return {
        image.sample.path.stem: list(zip(image.labels, image.xyxy.tolist(), strict=True))
        for image in dataset.read_samples()
    }


@pytest.mark.parametrize(
    "files",
    [
        {"Annotations/a.xml": format_voc_annotation()},
        {"labels/a.txt": "\ufeff1 0.4 0.5 0.4 0.6\r\n\r\n", "classes.txt": "dent\npit\n"},
        {"labels/a.txt": "0 .2 .2 .6 .2 .6 .8 .2 .8", "data.yaml": "names: {0: pit}"},
        {"instances.json": format_coco_json()},
        {"images/a.json": format_labelme_json("rectangle", [[60, 40], [20, 10]])},
        {"masks/a.png": create_mask(1), "classes.txt": "pit"},
        {"labels/a.txt": "0 .4 .5 .4 .6", "labels/classes.txt": "pit", "classes.txt": "dent\npit"},
        {"labels/a.txt": "0 .4 .5 .4 .6 0.87", "classes.txt": "pit"},
        {"labels/a.txt": "0 .2 .2 .6 .2 .6 .8 .2 .8 0.87", "classes.txt": "pit"},
        {"labels/a.txt": "0 .4 .5 .4 .6 .3 .3 2 .5 .5 1", "classes.txt": "pit"},
        {
            "labels/a.txt": "0 .4 .5 .4 .6 .3 .3 .5 .5",
            "d.yaml": "{names: [pit], kpt_shape: [2, 2]}",
        },
        {"labels/9f3a01c2-a.txt": "0 .4 .5 .4 .6", "classes.txt": "pit"},
        {"a.jpg.xml": format_voc_annotation()},
        {
            "a.xml": format_voc_annotation(box=[10, 5, 30, 20]).replace(
                "<o", "<size><width>50</width><height>25</height></size><o", 1
            )
        },
        {"all.xml": format_cvat_xml('<box label="pit" xtl="20" ytl="10" xbr="60" ybr="40"/>')},
        {"all.xml": format_cvat_xml('<polygon label="pit" points="20,10;60,10;40,40"/>')},
        {"train.csv": f"ImageId,ClassId,EncodedPixels\na.jpg,pit,{RUN_LENGTHS}\n"},
        {
            "train.csv": f"\ufeffMasks\r\nimageid_classid;encodedpixels\r\n"
            f"a.jpg_pit;{RUN_LENGTHS}\r\nb.jpg_pit;\r\n"
        },
        {"masks/a.png": to_palette_image(create_mask(2)), "classes.txt": "_background_\ndent\npit"},
        {"masks/pit/a.png": np.dstack([create_mask(0)] * 3 + [create_mask(255)])},
        {"a.txt": "", "a.xml": format_voc_annotation()},
        {
            "a.xml": format_voc_annotation(),
            "meta.json": '{"x": 1}\n{"y": 2}',
            "sample_submission.csv": "ImageId,EncodedPixels\nb.jpg,1 9",
        },
        {"a.txt": "0 .4 .5 .4 .6", "_darknet.labels": "pit"},
        {
            "masks/a.png": create_mask(1)
            + 255
            * cv2.morphologyEx(create_mask(1), cv2.MORPH_GRADIENT, None)
            * (1 - create_mask(1)),
            "classes.txt": "pit",
        },
        {
            "masks/pit/a.png": np.maximum(
                create_mask(255), np.pad(np.eye(3, dtype=np.uint8), ((5, 42), (30, 67)))
            )
        },
        {"masks/pit/a.png": create_mask(255), "masks/dent/a.png": create_mask(0)},
        {"ground_truth/pit/a/000.png": create_mask(240)},
        {
            "SegmentationClass/a.png": RED_MASK,
            "SegmentationObject/a.png": RED_MASK,
            "labelmap.txt": "# label\nbackground:0,0,0::\npit:128,0,0::",
        },
    ],
)
def test_every_format_parses_to_same_box(tmp_path, files):
    assert read_boxes(load_dataset(write_dataset(tmp_path, files))) == {
        "a": [("pit", BOX)],
        "b": [],
    }


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a.xml": format_voc_annotation(shape="robndbox")}, "not an upright box"),
        ({"a.xml": "<annotation"}, "Unreadable labels"),
        ({"a.xml": format_voc_annotation(box=[200, 10, 260, 40])}, "outside"),
        ({"a.json": format_labelme_json("cuboid", [[1, 1], [9, 9]])}, "cuboid"),
        ({"all.json": format_coco_json(attributes={"rotation": 30})}, "rotated"),
        (
            {
                "a.json": format_labelme_json("line", [[1, 1], [9, 9]])
                .replace("pit", "划痕")
                .encode("gbk")
            },
            "Save it as UTF-8",
        ),
        ({"a.txt": "0 .5 .5 .1 .1\n" * 10_001}, "over 10,000 boxes"),
        ({"all.xml": format_cvat_xml('<tag label="crack"/>')}, "tagged 'crack'"),
        ({"all.json": '[{"image": "/upload/1/1a2b3c4d-\\u0061.jpg"}]'}, "format that is not read"),
        ({"a.json": '{"regions": []}'}, "format that is not read"),
        ({"boxes.csv": "image,xmin,ymin,xmax,ymax\na.jpg,1,1,9,9"}, "format that is not read"),
        ({"labels/frame-a.txt": "0 .5 .5 .1 .1"}, "Labels with no image"),
        (
            {"images/a.png": draw_surface(50, 100, side_px=30) // 2 + create_mask(99)},
            "is a photograph",
        ),
        ({"all.xml": format_cvat_xml('<box label="pit" rotation="30"/>')}, "rotated"),
        ({"t.csv": "ImageId,EncodedPixels\na.jpg,4999 30"}, "do not fit"),
        (
            {
                "a.xml": format_voc_annotation().replace(
                    "<o", "<size><width>99</width><height>99</height></size><o", 1
                )
            },
            "another shape",
        ),
        ({"a.xml": format_voc_annotation(), "images/a.jpg": "not an image"}, "Damaged images"),
    ],
)
def test_image_with_invalid_labels_is_reported_and_excluded(tmp_path, files, expected_message):
    dataset = load_dataset(
        write_dataset(tmp_path, files | {"c.xml": format_voc_annotation(), "images/c.jpg": None})
    )
    assert "a" not in read_boxes(dataset)
    assert any(
        expected_message in line and "(1)" in line for line in dataset.problems.format_lines()
    )


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"all.json": format_coco_json()[:-9]}, "all.json cannot be read"),
        ({"all.json": format_coco_json().replace('"image_id": 5', '"image_id": 7')}, "image id 7"),
        ({"via.json": '{"a.jpg99": {"filename": "a.jpg"}}'}, "not read.*via.json"),
        ({"labels/x.txt": "0 .5 .5 .1 .1"}, "Labels with no image"),
        ({"all.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"classes.txt": "划痕".encode("gbk")}, "Save it as UTF-8"),
    ],
)
def test_dataset_with_only_unusable_labels_is_rejected(tmp_path, files, expected_message):
    with pytest.raises(millscan.ConfigError, match=expected_message):
        load_dataset(write_dataset(tmp_path, files), require_labels=False)


def test_masks_in_numbered_directory_match_by_stem_and_white_is_a_defect(tmp_path):
    files = {f"images/{number}.jpg": None for number in (1, 2, 3)}
    boxes_by_stem = read_boxes(
        load_dataset(
            write_dataset(
                tmp_path,
                files | {"masks/1/2.png": create_mask(1), "masks/1/3.png": create_mask(255)},
            )
        )
    )
    assert [boxes_by_stem[stem] for stem in "123"] == [[], [("1", BOX)], [("1", BOX)]]


def test_yolo_polygon_on_image_border_is_not_parsed_as_keypoints(tmp_path):
    files = {"a.txt": "0 0.7 0.2 0.9 0.2 0.95 0.4 1 0.6 0.9 1"}
    assert read_boxes(load_dataset(write_dataset(tmp_path, files)))["a"] == [
        ("0", [70, 10, 100, 50])
    ]


def test_coco_crowd_is_loaded_as_unreviewed_region(tmp_path):
    image = next(
        load_dataset(
            write_dataset(tmp_path, {"all.json": format_coco_json(iscrowd=1)})
        ).read_samples()
    )
    assert (image.labels, image.unreviewed_xyxy.tolist()) == ([], [BOX])


def test_png_referenced_by_labels_is_an_image_not_a_mask(tmp_path):
    files = {"all.json": format_coco_json().replace("b.jpg", "a.png"), "images/a.png": None}
    samples = load_dataset(write_dataset(tmp_path, files)).samples
    assert [(sample.path.name, len(sample.boxes)) for sample in samples] == [
        ("a.jpg", 1),
        ("a.png", 0),
    ]


def test_unlabeled_test_directory_is_excluded_and_is_not_a_class(tmp_path):
    files = {"train.csv": f"ImageId,EncodedPixels\na.jpg,{RUN_LENGTHS}", "test_images/c.jpg": None}
    dataset = load_dataset(write_dataset(tmp_path, files))
    assert read_boxes(dataset) == {"a": [("defect", BOX)], "b": []}
    assert not dataset.has_image_labels


@pytest.mark.parametrize(
    "files",
    [
        {
            "d.yaml": "train: one.txt\nval: [two.txt]",
            "one.txt": "./images/a.jpg",
            "two.txt": "C:\\set\\b.jpg",
        },
        {"ImageSets/Main/trainval.txt": "a\r\n", "ImageSets/Main/test.txt": "b\r\n"},
        {"train.txt": "data/images/a.jpg", "valid.txt": "data/images/a.jpg\ndata/images/b.jpg"},
    ],
)
def test_image_lists_define_split(tmp_path, files):
    samples = load_dataset(
        write_dataset(tmp_path, files | {"a.xml": format_voc_annotation()})
    ).samples
    assert [sample.split for sample in samples] == ["train", "test"]


def test_empty_class_and_unmatched_labels_are_reported_with_counts(tmp_path):
    for name in ("pit/1.png", "dent/1.png"):
        save_image(tmp_path / name, draw_surface(50, 100))
    (tmp_path / "burr").mkdir()
    for name in "xy":
        (tmp_path / f"{name}.xml").write_text(format_voc_annotation())
    dataset = load_dataset(tmp_path)
    assert [sample.label for sample in dataset.samples] == ["dent", "pit"]
    assert dataset.problems.format_lines() == [
        "Labels with no image (2): x.xml, y.xml",
        "Empty classes, left out (1): burr",
    ]


def test_classes_are_inferred_from_prefixes_and_split_from_directories(tmp_path):
    for name in ("train/Cr_1", "train/Cr_2", "train/rolled-in_scale_1", "val/rolled-in_scale_2"):
        save_image(tmp_path / f"{name}.bmp", draw_surface(8, 8))
    labels_and_splits = [(sample.label, sample.split) for sample in load_dataset(tmp_path).samples]
    assert labels_and_splits == [
        ("Cr", "train"),
        ("Cr", "train"),
        ("rolled-in_scale", "train"),
        ("rolled-in_scale", "test"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "file,split\nimages/a.jpg,train\nimages/b.jpg,test\n",
        "\ufeffOur split;;\r\n\r\nSplit ;note;FILE\r\n"
        "TRAIN;x,y;images\\A.JPG\r\n;;\r\n test;;./images/b.jpg\r\n",
        '"file"\t"split"\n"images/a.jpg"\ttrain\nimages/b.jpg\tval',
    ],
)
def test_split_csv_accepts_spreadsheet_dialects(tmp_path, text):
    write_dataset(tmp_path, {"a.xml": format_voc_annotation(), "split.csv": text})
    assert [sample.split for sample in load_dataset(tmp_path, tmp_path / "split.csv").samples] == [
        "train",
        "test",
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("name,set\n", "no header"),
        ("file,split\nimages/a.jpg,maybe\n", "line 2.*maybe"),
        ("file,split\nimages/a.jpg,train\nimages/a.jpg,test\n", "two splits"),
        ("file,split\nelsewhere.jpg,train\n", "lists no image"),
    ],
)
def test_invalid_split_csv_is_rejected_with_reason(tmp_path, text, expected_message):
    write_dataset(tmp_path, {"a.xml": format_voc_annotation(), "split.csv": text})
    with pytest.raises(millscan.ConfigError, match=expected_message):
        load_dataset(tmp_path, tmp_path / "split.csv")


@pytest.mark.parametrize(
    ("name", "image_count", "class_count", "box_class_count"),
    [
        ("neu", 1800, 6, 6),
        ("magnetic-tile", 1344, 6, 5),
        ("aluminium-sheet", 400, 0, 4),
        ("gc10", 6, 0, 6),
    ],
)
def test_public_datasets_load_with_expected_counts(
    data_directory, name, image_count, class_count, box_class_count
):
    samples = load_dataset(data_directory / name).samples
    assert len(samples) == image_count
    assert len({sample.label for sample in samples} - {None}) == class_count
    assert len({box.label for sample in samples for box in sample.boxes}) == box_class_count
