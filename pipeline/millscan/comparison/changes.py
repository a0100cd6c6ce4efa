"""The differences between two runs: changed verdicts, and lost, gained and relabeled defects."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from millscan.comparison.matching import compute_covered_mask, pair_boxes
from millscan.comparison.runs import FIND_COLUMNS, LOCATION_COLUMNS, Row, RunResults
from millscan.comparison.settings import diff_recipe_settings
from millscan.core.errors import ConfigError
from millscan.pieces.grading import VERDICTS
from millscan.results.read import compute_boxes_on_piece

_GapsByPieceAndCamera = dict[tuple[int, str], list[Row]]
FORMAT = 1
"""The format version of the dictionary that `compare` returns."""
CHANGE_KINDS = ("lost", "gained", "relabelled")


def compare(old: str | Path, new: str | Path) -> Row:
    """Return the differences between two runs, over the pieces that they have in common.

    Args:
        old: The results directory of the baseline run.
        new: The results directory of another run on the same archive.

    Returns:
        A JSON-serializable dictionary with these keys:

        - `format`: The format version.
        - `old`, `new`: Each run's directory, recipe and completion state.
        - `settings`: The recipe settings that differ.
        - `pieces`: The number `compared`, the counts of `verdicts` transitions, and the lists
          `changed`, `only_old` and `only_new`.
        - `defects`: The number `unchanged`, and the lists `lost`, `gained`, `relabelled` and
          `not_compared` (in a coverage gap of the other run).

    Raises:
        ConfigError: A directory has no results, or the runs have no finished piece in common.
    """
    old_run, new_run = RunResults.from_directory(Path(old)), RunResults.from_directory(Path(new))
    common_keys = [key for key in old_run.pieces if key in new_run.pieces]
    if not common_keys:
        raise ConfigError(
            f"{old} and {new} have no finished piece in common. "
            "Compare two runs on the same archive, with the same lines and the same pieces.by."
        )
    piece_pairs = [(key, old_run.pieces[key], new_run.pieces[key]) for key in common_keys]
    verdict_changes: list[Row] = [
        {
            "line": key[0],
            "piece": old_piece["piece"],
            "old": _get_verdict_fields(old_piece),
            "new": _get_verdict_fields(new_piece),
        }
        for key, old_piece, new_piece in piece_pairs
        if old_piece["verdict"] != new_piece["verdict"]
    ]
    # Pieces that now pass and previously did not are the highest risk, so they are listed first.
    verdict_changes.sort(
        key=lambda change: (
            VERDICTS.index(change["new"]["verdict"]),
            -VERDICTS.index(change["old"]["verdict"]),
        )
    )
    transition_counts = Counter(
        (old_piece["verdict"], new_piece["verdict"]) for _, old_piece, new_piece in piece_pairs
    )
    common_key_set = set(common_keys)
    return {
        "format": FORMAT,
        "old": old_run.get_metadata(),
        "new": new_run.get_metadata(),
        "settings": diff_recipe_settings(old_run, new_run),
        "pieces": {
            "compared": len(common_keys),
            "verdicts": [
                {"old": old_verdict, "new": new_verdict, "count": count}
                for (old_verdict, new_verdict), count in transition_counts.most_common()
            ],
            "changed": verdict_changes,
            **{
                field_name: [
                    {"line": key[0], "piece": piece["piece"]}
                    for key, piece in run.pieces.items()
                    if key not in common_key_set
                ]
                for field_name, run in (("only_old", old_run), ("only_new", new_run))
            },
        },
        "defects": _diff_defects(
            old_run.select_finds(common_keys),
            new_run.select_finds(common_keys),
            [old_piece for _, old_piece, _ in piece_pairs],
            old_run.read_gaps(common_keys),
            new_run.read_gaps(common_keys),
        ),
    }


def _get_verdict_fields(piece: Row) -> Row:
    """Return the `pass_id`, `verdict`, `rule`, `defects` and `defect_ids` entries of `piece`."""
    return {key: piece[key] for key in ("pass_id", "verdict", "rule", "defects", "defect_ids")}


def _diff_defects(
    old: pa.Table,
    new: pa.Table,
    pieces: list[Row],
    old_gaps: _GapsByPieceAndCamera,
    new_gaps: _GapsByPieceAndCamera,
) -> Row:
    """Match two runs' detections, and return the `defects` entry of a comparison.

    A lost or gained defect also carries the other run's detection, if that run dismissed it. A
    defect in a coverage gap of the other run is not a miss, and is listed as `not_compared`.

    Returns:
        `unchanged`, a count, and the lists `lost`, `gained`, `not_compared` and `relabelled`. Each
        list item has `line`, `piece`, `within_another`, `old` and `new` (a detection, or None).
    """
    unscaled_lines = {
        line
        for table in (old, new)
        for line in table.filter(pc.field("x_mm").is_null())["line"].unique().to_pylist()
    }
    surface_ids: dict[tuple[int, str], int] = {}
    (old_boxes, old_surfaces), (new_boxes, new_surfaces) = (
        _locate_on_surfaces(table, unscaled_lines, surface_ids) for table in (old, new)
    )
    is_old_defect, is_new_defect = (~table["dismissed"].to_numpy() for table in (old, new))
    old_to_new = np.full(len(old), -1)
    # Match defects with defects first, or an adjacent dismissed detection could take the match.
    for old_mask, new_mask in (
        (is_old_defect, is_new_defect),
        (is_old_defect, ~is_new_defect),
        (~is_old_defect, is_new_defect),
    ):
        i = np.flatnonzero(old_mask & (old_to_new < 0))
        j = np.setdiff1d(np.flatnonzero(new_mask), old_to_new)
        matches = pair_boxes(old_boxes[i], old_surfaces[i], new_boxes[j], new_surfaces[j])
        old_to_new[i[matches >= 0]] = j[matches[matches >= 0]]
    new_to_old = np.full(len(new) + 1, -1)  # The extra element absorbs the writes to index -1.
    new_to_old[old_to_new] = np.arange(len(old))
    is_retained = is_old_defect & np.append(is_new_defect, False)[old_to_new]
    relabeled = np.flatnonzero(is_retained)
    relabeled = relabeled[
        pc.not_equal(
            old["label"].take(relabeled), new["label"].take(old_to_new[relabeled])
        ).to_numpy()
    ]
    lost = np.flatnonzero(is_old_defect & ~is_retained)
    gained = np.setdiff1d(np.flatnonzero(is_new_defect), old_to_new[is_retained])
    old_in_gaps, new_in_gaps = (
        lost[_compute_in_gap_mask(old, lost, new_gaps)],
        gained[_compute_in_gap_mask(new, gained, old_gaps)],
    )
    lost, gained = np.setdiff1d(lost, old_in_gaps), np.setdiff1d(gained, new_in_gaps)

    def select_rows(table: pa.Table, indices: Any) -> list[Row]:
        """Return the rows at `indices`. An index of -1 gives a row of nulls."""
        selected = table.select([*FIND_COLUMNS, *LOCATION_COLUMNS[3:], "dismissed", "piece"]).take(
            pa.array(indices, mask=indices < 0)
        )
        return selected.to_pylist()

    def build_changes(old_indices: Any, new_indices: Any, covered_mask: Any) -> list[Row]:
        """Return a row per index pair: `line`, `piece`, `within_another`, `old` and `new`.

        `old` and `new` are detection rows, or None for an index of -1.
        """
        changes = []
        for old_row, new_row, is_covered in zip(
            select_rows(old, old_indices),
            select_rows(new, new_indices),
            covered_mask.tolist(),
            strict=True,
        ):
            piece = pieces[max(old_row.pop("piece") or 0, new_row.pop("piece") or 0)]
            sides = {
                "old": old_row if old_row["defect_id"] else None,
                "new": new_row if new_row["defect_id"] else None,
            }
            changes.append(
                {"line": piece["line"], "piece": piece["piece"], "within_another": is_covered}
                | sides
            )
        return changes

    return {
        "unchanged": int(is_retained.sum()) - len(relabeled),
        "lost": build_changes(
            lost,
            old_to_new[lost],
            compute_covered_mask(
                old_boxes[lost],
                old_surfaces[lost],
                new_boxes[is_new_defect],
                new_surfaces[is_new_defect],
            ),
        ),
        "gained": build_changes(
            new_to_old[gained],
            gained,
            compute_covered_mask(
                new_boxes[gained],
                new_surfaces[gained],
                old_boxes[is_old_defect],
                old_surfaces[is_old_defect],
            ),
        ),
        "not_compared": build_changes(
            np.r_[old_in_gaps, np.full_like(new_in_gaps, -1)],
            np.r_[np.full_like(old_in_gaps, -1), new_in_gaps],
            np.zeros(len(old_in_gaps) + len(new_in_gaps), bool),
        ),
        "relabelled": build_changes(
            relabeled, old_to_new[relabeled], np.zeros(len(relabeled), bool)
        ),
    }


def _compute_in_gap_mask(finds: pa.Table, indices: Any, gaps: _GapsByPieceAndCamera) -> Any:
    """Return whether each detection at `indices` has its center in a gap of the same camera."""

    def contains_center(gap: Row, find: Row) -> bool:
        """Return whether `gap` contains the center of `find`. No `left_px` means full width."""
        x, y = (find["x0"] + find["x1"]) / 2, find["row"] + (find["y1"] - find["y0"]) / 2
        contains_x = gap["left_px"] is None or gap["left_px"] <= x <= gap["right_px"]
        return bool(contains_x and gap["start_row"] <= y <= gap["end_row"])

    rows = (
        finds.select(["piece", "camera", "row", "x0", "y0", "x1", "y1"]).take(indices).to_pylist()
    )
    return np.array(
        [
            any(contains_center(gap, find) for gap in gaps.get((find["piece"], find["camera"]), ()))
            for find in rows
        ],
        bool,
    )


def _locate_on_surfaces(
    finds: pa.Table, unscaled_lines: set[str], surface_ids: dict[tuple[int, str], int]
) -> tuple[Any, Any]:
    """Return the detections' (N, 4) boxes and (N,) surface IDs.

    A surface is one face of a piece, with boxes in mm. On `unscaled_lines` it is one camera's image
    of a piece, with boxes in pixels. New surfaces are added to `surface_ids`.
    """
    in_pixels = pc.is_in(finds["line"], pa.array(unscaled_lines, pa.string()))
    boxes = compute_boxes_on_piece(finds, in_pixels.to_numpy())
    surface_names = pc.if_else(in_pixels, finds["camera"], finds["face"]).to_pylist()
    keys = zip(finds["piece"].to_pylist(), surface_names, strict=True)
    return boxes.T, np.array(
        [surface_ids.setdefault(key, len(surface_ids)) for key in keys], np.intp
    )


def format_change_side(change: Row, side: str) -> str:
    """Return the label on the "old" or "new" `side` of a defect `change`, or why it has none."""
    if find := change[side]:
        return str(find["label"] + " (dismissed)" * find["dismissed"])
    return "part of another defect" if change["within_another"] else "not detected"


def count_label_transitions(changes: list[Row]) -> list[tuple[str, int]]:
    """Return the "old -> new" label transitions in `changes` and their counts, largest first."""
    return Counter(
        f"{format_change_side(change, 'old')} -> {format_change_side(change, 'new')}"
        for change in changes
    ).most_common()
