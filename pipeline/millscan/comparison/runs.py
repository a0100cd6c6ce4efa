"""One run's pieces and detections, under keys that match those of other runs on its archive."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from millscan.results.read import get_earlier_passes, open_table
from millscan.results.run_manifest import read_run_manifest

Row = dict[str, Any]
PieceMatchKey = tuple[str, Any, int]
"""The line name, a value that identifies the piece on that line, and its pass number from 1."""
FIND_COLUMNS = ["defect_id", "camera", "frame", "source", "x0", "y0", "x1", "y1", "label", "score"]
LOCATION_COLUMNS = ["line", "pass_id", "face", "row", "x_mm", "y_mm", "width_mm", "length_mm"]


@dataclass(frozen=True, slots=True)
class RunResults:
    """The stored results of one run, loaded for comparison.

    Attributes:
        output_directory: The results directory.
        manifest: The run manifest.
        pieces: The rows of the `pieces` table, except those that a later pass continues. Each has
            an added `passes`: the IDs of the passes that it continues, followed by its own.
        finds: The `defects` and `dismissed` tables concatenated, with a Boolean `dismissed` column.
    """

    output_directory: Path
    manifest: Row
    pieces: dict[PieceMatchKey, Row]
    finds: pa.Table

    @classmethod
    def from_directory(cls, output_directory: Path) -> RunResults:
        """Load the run in `output_directory`.

        Raises:
            ConfigError: The directory has no valid run manifest.
        """
        manifest = read_run_manifest(output_directory)
        pieces = _read_keyed_pieces(output_directory, manifest)
        tables = (
            open_table(output_directory, table_name).to_table(FIND_COLUMNS + LOCATION_COLUMNS)
            for table_name in ("defects", "dismissed")
        )
        finds = pa.concat_tables(
            table.append_column("dismissed", pa.array(np.full(len(table), bool(i))))
            for i, table in enumerate(tables)
        )
        return cls(output_directory, manifest, pieces, finds)

    def get_metadata(self) -> Row:
        """Return the run's directory, recipe name and hash, and whether it has finished."""
        return {
            "folder": str(self.output_directory),
            "recipe": self.manifest["recipe"]["name"],
            "recipe_hash": self.manifest["recipe_hash"],
            "finished": self.manifest["state"] == "finished",
        }

    def select_finds(self, piece_keys: list[PieceMatchKey]) -> pa.Table:
        """Return the detections on `piece_keys`, with a `piece` column of indices into it."""
        index_by_pass = {
            (key[0], pass_id): i
            for i, key in enumerate(piece_keys)
            for pass_id in self.pieces[key]["passes"]
        }
        pass_keys = zip(
            self.finds["line"].to_pylist(), self.finds["pass_id"].to_pylist(), strict=True
        )
        piece_indices = np.array([index_by_pass.get(key, -1) for key in pass_keys], np.int64)
        return self.finds.append_column("piece", pa.array(piece_indices)).filter(piece_indices >= 0)

    def read_gaps(self, piece_keys: list[PieceMatchKey]) -> dict[tuple[int, str], list[Row]]:
        """Return the coverage gaps by (index in `piece_keys`, camera). Other passes get -1."""
        index_by_pass = {
            (key[0], self.pieces[key]["pass_id"]): i for i, key in enumerate(piece_keys)
        }
        gaps: dict[tuple[int, str], list[Row]] = {}
        for gap in open_table(self.output_directory, "gaps").to_table().to_pylist():
            gaps.setdefault(
                (index_by_pass.get((gap["line"], gap["pass_id"]), -1), gap["camera"]), []
            ).append(gap)
        return gaps


def _read_keyed_pieces(output_directory: Path, manifest: Row) -> dict[PieceMatchKey, Row]:
    """Read the pieces, under keys that do not depend on how a run numbers its frames or pieces."""
    frames = open_table(output_directory, "frames").to_table(
        ["line", "pass_id", "camera", "frame", "source", "page"]
    )
    frames = frames.append_column(
        "file", pc.replace_substring_regex(frames["source"], r"^.*/|\.\w*$", "")
    )
    pass_rows = frames.group_by(["line", "pass_id"]).aggregate([("file", "min")]).to_pylist()
    first_file_by_pass = {(row["line"], row["pass_id"]): row["file_min"] for row in pass_rows}
    piece_modes = {name: line["pieces"]["by"] for name, line in manifest["site"]["lines"].items()}
    belt_frames = frames.filter(
        pc.field("line").isin(
            [line for line, mode in piece_modes.items() if mode == "belt"] or [""]
        )
    )
    page_by_frame = {
        (row["line"], row["camera"], row["frame"]): (row["file"], row["page"])
        for row in belt_frames.to_pylist()
    }
    columns = ["line", "piece", "pass_id", "verdict", "rule", "defects", "defect_ids", "continues"]
    pieces: dict[PieceMatchKey, Row] = {}
    pass_counts: Counter[Any] = Counter()
    table = open_table(output_directory, "pieces").to_table(columns)
    earlier_passes = get_earlier_passes(table)
    superseded_passes = {
        (line, pass_id) for (line, _), pass_ids in earlier_passes.items() for pass_id in pass_ids
    }
    for piece in table.to_pylist():
        line = piece["line"]
        if (line, piece["pass_id"]) in superseded_passes:
            continue
        piece["passes"] = [*earlier_passes.get((line, piece["pass_id"]), ()), piece["pass_id"]]
        camera, start = piece["passes"][0].rsplit("/", 1)
        # Pieces on a belt are named sequentially, so one extra piece would shift the later names.
        if piece_modes.get(line) == "belt":
            identity: Any = page_by_frame.get((line, camera, int(start.partition("+")[0])))
        else:
            identity = (
                piece["piece"],
                first_file_by_pass.get((line, piece["passes"][0])),
                piece_modes.get(line) == "frame" and camera,
            )
        pass_counts[line, identity] += 1
        pieces[line, identity, pass_counts[line, identity]] = piece
    return pieces
