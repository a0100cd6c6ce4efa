"""Tests of harmless marks that a frame boundary divides."""

import pytest

from millscan.config.line import Line
from millscan.pieces.defects import Defect, DefectFragment, DefectMerger
from millscan.pieces.geometry import FrameLocation, create_camera_transforms


def create_defect(frame_number, box, label, strength):
    """Return a detection in a frame of 100 rows, which is dismissed if it is a mosquito."""
    top, is_dismissed = 100 * frame_number, label == "mosquito"
    location = FrameLocation("top", frame_number, None, 0, None, top, 500, 100)
    fragment = DefectFragment(
        "top", frame_number, box, (0, top, 500, top + 100), label, is_dismissed
    )
    area = (box[2] - box[0]) * (box[3] - box[1])
    return Defect(
        ("top", frame_number, 0), location, box, 50, [fragment], {label: (area, 0.9)},
        is_dismissed, b"", area, strength,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("crack_box", "crack_strength", "expected_label"),
    [
        ((210, 94, 220, 100), 20, "mosquito"),
        ((208, 70, 216, 100), 20, "crack"),
        ((210, 97, 260, 100), 20, "crack"),
        ((210, 94, 220, 100), 200, "crack"),
    ],
    ids=["tip", "longer", "wider", "stronger"],
)
def test_only_tip_of_harmless_mark_is_dismissed_with_it(crack_box, crack_strength, expected_label):
    transforms = create_camera_transforms(Line(cameras={"top": {"source": "."}}))
    (defect,) = DefectMerger(transforms, tolerance=8, max_gap=16).merge_defects(
        [create_defect(0, crack_box, "crack", crack_strength)],
        [create_defect(1, (200, 100, 224, 124), "mosquito", 100)],
    )
    assert (defect.label, defect.is_dismissed) == (expected_label, expected_label == "mosquito")
