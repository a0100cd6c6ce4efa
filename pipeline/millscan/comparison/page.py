"""The HTML report on a comparison of two runs."""

from pathlib import Path

from millscan.comparison.changes import CHANGE_KINDS, count_label_transitions, format_change_side
from millscan.comparison.runs import Row
from millscan.pieces.grading import VERDICTS
from millscan.reports.render import create_palette, create_template_environment, write_page
from millscan.results.read import read_thumbnails

MAX_LISTED_PIECES = 1000
MAX_CHANGES_WITH_THUMBNAILS = 150


def write_comparison(comparison: Row, path: Path) -> None:
    """Write a comparison as a self-contained HTML file.

    Args:
        comparison: The result of `compare`. Thumbnails are read from both results directories.
        path: The file to write.

    Raises:
        ConfigError: `path` is a directory.
    """
    pieces, defects = comparison["pieces"], comparison["defects"]
    piece_ranks = {
        (change["line"], change["piece"]): rank for rank, change in enumerate(pieces["changed"])
    }
    deciding_ids = {
        side: {
            defect_id for change in pieces["changed"] for defect_id in change[side]["defect_ids"]
        }
        for side in ("old", "new")
    }

    def compute_sort_key(change: Row) -> tuple[bool, bool, int, int]:
        """Sort parts of other defects last, deciding defects first, then by piece and size."""
        finds = {side: change[side] for side in deciding_ids if change[side]}
        is_deciding = any(find["defect_id"] in deciding_ids[side] for side, find in finds.items())
        size = max(find["x1"] - find["x0"] + find["y1"] - find["y0"] for find in finds.values())
        return (
            change["within_another"],
            not is_deciding,
            piece_ranks.get((change["line"], change["piece"]), len(piece_ranks)),
            -size,
        )

    changes_by_kind = {
        kind: sorted(defects[kind], key=compute_sort_key)[:MAX_CHANGES_WITH_THUMBNAILS]
        for kind in CHANGE_KINDS
    }
    displayed_changes = [change for changes in changes_by_kind.values() for change in changes]
    listed_pieces = pieces["changed"][:MAX_LISTED_PIECES]
    thumbnails = {}
    for side in deciding_ids:
        defect_ids = [change[side]["defect_id"] for change in displayed_changes if change[side]]
        defect_ids += [
            defect_id
            for change in listed_pieces[:MAX_CHANGES_WITH_THUMBNAILS]
            for defect_id in change[side]["defect_ids"][:1]
        ]
        thumbnails[side] = read_thumbnails(Path(comparison[side]["folder"]), defect_ids)
    labels = {
        change[side]["label"]
        for change in displayed_changes
        for side in deciding_ids
        if change[side]
    }
    write_page(
        path,
        create_template_environment().get_template("compare.html"),
        **comparison,
        listed_pieces=listed_pieces,
        verdict_transitions={
            (transition["old"], transition["new"]): transition["count"]
            for transition in pieces["verdicts"]
        },
        all_verdicts=VERDICTS,
        label_transitions={kind: count_label_transitions(defects[kind]) for kind in CHANGE_KINDS},
        changes_by_kind=changes_by_kind,
        format_change_side=format_change_side,
        thumbnails=thumbnails,
        get_class_color=create_palette(labels),
    )
