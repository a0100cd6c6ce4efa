"""Yield, and defect counts by class and by lane, aggregated over a filtered set of pieces."""

from collections.abc import Sequence
from datetime import date, timedelta, tzinfo
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from millscan.pieces.grading import VERDICTS
from millscan.queries.piece_filters import (
    NO_PRODUCT,
    PieceFilter,
    compute_defect_mask,
    compute_piece_mask,
)
from millscan.queries.piece_index import LANE_COUNT, PieceIndexSnapshot

_MAX_DAILY_BARS, _MAX_WEEKLY_BARS, _MAX_CATEGORY_BARS = 92, 160, 40


class TrendFilter(PieceFilter):
    """The query parameters of the trends page: a piece filter, and the attribute to group `by`."""

    by: Literal["day", "shift", "product", "recipe", "line"] = "day"


class ChartBar(NamedTuple):
    """One bar of a stacked bar chart.

    Attributes:
        title: The axis label.
        link_parameters: The query parameters that list the bar's pieces.
        segments: The name, count and height of each segment, in the chart's unit of height.
        value_label: The text above the bar.
    """

    title: str
    link_parameters: dict[str, Any]
    segments: list[tuple[str, int, float]]
    value_label: str


def compute_trends(
    snapshot: PieceIndexSnapshot,
    table: pa.Table,
    query: TrendFilter,
    time_zone: tzinfo | None,
    shifts: Sequence[str],
) -> dict[str, Any]:
    """Return the template context of the trends page: the bars of each chart, and the totals.

    Args:
        snapshot: The piece index.
        table: The snapshot's table with a `decision` column.
        query: The pieces to include, and their grouping. Long date ranges are grouped by weeks.
        time_zone: The zone of naive times in `query`. None means the local zone.
        shifts: The shift names, in display order.
    """
    piece_mask = compute_piece_mask(snapshot, table, query, time_zone)
    rows = table.select(["date" if query.by == "day" else query.by, "verdict", "decision"]).filter(
        piece_mask
    )
    groups, group_indices, grouping = _group_pieces(rows[0].fill_null(NO_PRODUCT), query, shifts)
    verdict_indices = pc.index_in(rows["verdict"], pa.array(VERDICTS)).to_numpy()
    verdict_counts = _count_pairs(group_indices, len(groups), verdict_indices, len(VERDICTS))

    defects = snapshot.defect_records[
        piece_mask[snapshot.defect_records["piece"]] & compute_defect_mask(snapshot, query)
    ]
    group_by_piece = np.zeros(len(piece_mask), np.intp)
    group_by_piece[piece_mask] = group_indices
    label_count = len(snapshot.labels)
    class_counts = _count_pairs(
        group_by_piece[defects["piece"]], len(groups), defects["label"], label_count
    )
    lane_counts = _count_pairs(
        defects["lane"].astype(np.intp), LANE_COUNT + 1, defects["label"], label_count
    )

    def build_segments(
        names: Sequence[str], counts: NDArray[Any], divisor: float
    ) -> list[tuple[str, int, float]]:
        """Return (name, count, count / divisor) for each nonzero count, sorted by name."""
        return sorted(
            (name, count, count / divisor)
            for name, count in zip(names, counts.tolist(), strict=True)
            if count
        )

    charts: dict[str, list[ChartBar]] = {"yield": [], "classes": []}
    for (title, link_parameters), group_verdicts, group_classes in zip(
        groups, verdict_counts, class_counts, strict=True
    ):
        piece_count = int(group_verdicts.sum())
        verdict_segments = sorted(
            build_segments(VERDICTS, group_verdicts, piece_count / 100),
            key=lambda segment: VERDICTS.index(segment[0]),
        )
        charts["yield"].append(
            ChartBar(
                title,
                link_parameters,
                verdict_segments,
                f"{100 * group_verdicts[0] // piece_count}%" if piece_count else "",
            )
        )
        defects_per_piece = f"{group_classes.sum() / piece_count:.3g}" if piece_count else ""
        charts["classes"].append(
            ChartBar(
                title,
                link_parameters,
                build_segments(snapshot.labels, group_classes, piece_count),
                defects_per_piece,
            )
        )
    charts["lanes"] = [
        ChartBar(
            f"{100 * i // LANE_COUNT} to {100 * (i + 1) // LANE_COUNT}%",
            {"lane": i + 1},
            build_segments(snapshot.labels, counts, 1),
            f"{counts.sum():,}",
        )
        for i, counts in enumerate(lane_counts[:LANE_COUNT])
    ]
    decisions = rows["decision"].fill_null("")
    is_undecided_pass = pc.and_(pc.equal(rows["verdict"], "pass"), pc.equal(decisions, ""))
    return {
        "charts": charts,
        "grouping": grouping,
        "piece_count": len(rows),
        "pass_count": int(np.count_nonzero(verdict_indices == 0)),
        "accepted_count": (
            pc.sum(pc.or_(is_undecided_pass, pc.equal(decisions, "release"))).as_py() or 0
        ),
        "pending_count": pc.sum(pc.equal(decisions, "waiting")).as_py() or 0,
        "defect_count": len(defects),
        "unlocated_count": int(lane_counts[LANE_COUNT].sum()),
        "labels": [
            name for name, *_ in build_segments(snapshot.labels, lane_counts.sum(axis=0), 1)
        ],
    }


def _count_pairs(
    row_indices: NDArray[Any], row_count: int, column_indices: NDArray[Any], column_count: int
) -> NDArray[Any]:
    """Return a (row_count, column_count) contingency table, ignoring rows from `row_count` on."""
    counts = np.bincount(
        row_indices * column_count + column_indices, minlength=row_count * column_count
    )
    return counts[: row_count * column_count].reshape(row_count, column_count)


def _group_pieces(
    values: pa.ChunkedArray, query: TrendFilter, shifts: Sequence[str]
) -> tuple[list[tuple[str, dict[str, Any]]], NDArray[np.intp], str]:
    """Return each group's title and link parameters, each piece's group index, and a caption."""
    if query.by != "day" or not len(values):
        counts = sorted(values.value_counts().to_pylist(), key=lambda row: -row["counts"])
        names = (
            list(shifts)
            if query.by == "shift"
            else sorted(row["values"] for row in counts[:_MAX_CATEGORY_BARS])
        )
        group_indices = pc.index_in(values, pa.array(names, pa.string())).fill_null(len(names))
        grouping = query.by + f" (the {_MAX_CATEGORY_BARS} most frequent)" * (
            len(counts) > _MAX_CATEGORY_BARS
        )
        return (
            [(name, {query.by: name}) for name in names],
            group_indices.to_numpy().astype(np.intp),
            grouping,
        )
    epoch_days = values.cast(pa.date32()).cast(pa.int32()).to_numpy().astype(np.intp)
    first_day, last_day = int(epoch_days.min()), int(epoch_days.max())
    bin_days = (
        1
        if last_day - first_day < _MAX_DAILY_BARS
        else 7 * -(-(last_day - first_day + 7) // (7 * _MAX_WEEKLY_BARS))
    )
    start_day = first_day - (first_day + 3) % 7 * (bin_days > 1)  # weeks start on Monday

    def to_clamped_date(epoch_day: int) -> date:
        """Convert days since 1970-01-01 to a date, clamped to `first_day` and `last_day`."""
        return date(1970, 1, 1) + timedelta(min(max(epoch_day, first_day), last_day))

    groups: list[tuple[str, dict[str, Any]]] = [
        (
            to_clamped_date(day).isoformat(),
            {"first": to_clamped_date(day), "last": to_clamped_date(day + bin_days - 1)},
        )
        for day in range(start_day, last_day + 1, bin_days)
    ]
    return (
        groups,
        (epoch_days - start_day) // bin_days,
        {1: "day", 7: "week"}.get(bin_days, f"{bin_days // 7} weeks"),
    )
