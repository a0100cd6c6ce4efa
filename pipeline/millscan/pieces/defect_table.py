"""The defect fields that grading needs, packed so that a long coil uses little memory."""

import base64
import struct
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from millscan.core.block_store import BlockStored
from millscan.pieces.defects import Defect

DEFECT_RECORD_DTYPE = np.dtype(
    [("frame", "<i8"), ("y0", "<f8"), ("y1", "<f8"), ("x0", "<f4"), ("x1", "<f4"), ("edge", "<f4"),
     ("score", "<f4"), ("index", "<i4"), ("camera", "<i2"), ("label", "<i2")]
)  # fmt: skip
_RECORD_STRUCT = struct.Struct("<qddffffihh")  # the same layout as `DEFECT_RECORD_DTYPE`
_Base64Bytes = Annotated[
    bytearray,
    PlainValidator(lambda text: bytearray(base64.b64decode(text))),
    PlainSerializer(lambda data: base64.b64encode(data).decode()),
]


@dataclass(slots=True)
class DefectTable:
    """An append-only table of one piece's finalized defects.

    Attributes:
        camera_names: Indexed by a record's `camera` code.
        label_names: Indexed by a record's `label` code.
        packed_records: One `DEFECT_RECORD_DTYPE` record per defect.
        doubted_indices: The rows whose labels are unreliable.
        outline_areas: The measured or outlined area by row index, for the defects that have one.
    """

    camera_names: list[str] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    packed_records: BlockStored[_Base64Bytes] = field(default_factory=bytearray)
    doubted_indices: BlockStored[list[int]] = field(default_factory=list)
    outline_areas: BlockStored[dict[int, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.packed_records) // _RECORD_STRUCT.size

    def add_defect(self, defect: Defect) -> None:
        """Append a row for `defect`."""
        camera, frame_number, find_index = defect.key
        x0, y0, x1, y1 = defect.graded_box
        codes = self.encode_names(camera, defect.label)
        self.doubted_indices += [len(self)] if defect.doubt else []
        if defect.outline_area is not None:
            self.outline_areas[len(self)] = round(defect.outline_area, 3)
        self.packed_records += _RECORD_STRUCT.pack(
            frame_number, y0, y1, x0, x1, defect.edge_distance, defect.score, find_index, *codes
        )

    def select_rows(self, indices: list[int]) -> DefectTable:
        """Return a new table with the rows at `indices`, and with empty `doubted_indices`."""
        record_size = _RECORD_STRUCT.size
        packed_records = bytearray().join(
            self.packed_records[index * record_size : (index + 1) * record_size]
            for index in indices
        )
        outline_areas = {
            new_index: self.outline_areas[index]
            for new_index, index in enumerate(indices)
            if index in self.outline_areas
        }
        return DefectTable(
            [*self.camera_names], [*self.label_names], packed_records, [], outline_areas
        )

    def encode_names(self, camera: str, label: str) -> tuple[int, int]:
        """Return the record codes of `camera` and `label`, and assign a code to a new name."""
        return _encode_name(self.camera_names, camera), _encode_name(self.label_names, label)

    def to_defect_records(self) -> NDArray[Any]:
        """Return a read-only (N,) array of `DEFECT_RECORD_DTYPE`, in insertion order."""
        return np.frombuffer(bytes(self.packed_records), DEFECT_RECORD_DTYPE)

    def get_defect_keys(self, defect_records: NDArray[Any]) -> list[tuple[str, int, int]]:
        """Return the camera name, frame number and detection index of each of `defect_records`."""
        columns = (defect_records[name].tolist() for name in ("camera", "frame", "index"))
        return [
            (self.camera_names[camera_code], frame_number, find_index)
            for camera_code, frame_number, find_index in zip(*columns, strict=True)
        ]


def _encode_name(names: list[str], name: str) -> int:
    """Return the index of `name` in `names`, appending it first if it is absent."""
    if name not in names:
        names.append(name)
    return names.index(name)
