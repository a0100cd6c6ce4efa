"""Filtering of the piece index, for the piece list, the decision queue and the trends."""

from collections import Counter
from collections.abc import Mapping
from datetime import date, datetime, timedelta, tzinfo
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from millscan.pieces.grading import VERDICTS
from millscan.queries.piece_index import (
    LANE_COUNT,
    PieceIndexSnapshot,
    build_pass_keys,
    normalize_search_text,
)

PAGE_SIZE = 120
NO_PRODUCT = "(none)"
VERDICTS_REQUIRING_DECISION = ("hold", "incomplete")
"""The verdicts that put a piece in the queue for a reviewer's decision."""


class PaginatedQuery(BaseModel):
    """The base class of queries whose results are split into pages of `PAGE_SIZE` rows.

    Attributes:
        page: The page number, counted from 1.
    """

    page: int = Field(default=1, ge=1, le=1_000_000)

    @property
    def row_offset(self) -> int:
        """The number of rows before this page."""
        return (self.page - 1) * PAGE_SIZE


class PieceFilter(PaginatedQuery):
    """The conditions that a piece must all meet. A field that is None imposes no condition.

    Attributes:
        line: The line's name.
        verdict: The automatic verdict.
        decision: The latest decision, or `waiting` for a piece that needs one.
        since: The earliest start time, inclusive. A naive value is in the plant's time zone.
        until: The latest start time, exclusive. A naive value is in the plant's time zone.
        first: The first local date, inclusive.
        last: The last local date, inclusive.
        name: A case-insensitive substring of the piece's name or of an attribute value.
        product: The product's name, or `NO_PRODUCT`.
        recipe: The recipe's name and short hash, as in the index's `recipe` column.
        shift: The shift's name.
        label: The class of at least one of the piece's defects.
        lane: The lane, counted from 1, of at least one defect (of class `label`, if that is set).
    """

    line: str | None = None
    verdict: Literal["pass", "rework", "hold", "incomplete", "reject"] | None = None
    decision: Literal["waiting", "release", "rework", "reject"] | None = None
    since: datetime | None = None
    until: datetime | None = None
    first: date | None = None
    last: date | None = None
    name: str | None = None
    product: str | None = None
    recipe: str | None = None
    shift: str | None = None
    label: str | None = None
    lane: int | None = Field(default=None, ge=1, le=LANE_COUNT)


def append_decision_column(
    table: pa.Table,
    final_pass_keys: Mapping[str, str],
    decisions: pa.Table,
    correction_times_us: Mapping[str, int],
) -> pa.Table:
    """Return `table` with a `decision` column: the latest decision, `waiting` or null.

    A piece with no decision is `waiting` if its verdict requires one, or if an earlier pass of it
    had one. So is a piece that is passed, released or for rework, if it was corrected after its
    latest decision, or regraded to a more severe verdict than the one that was decided on.

    Args:
        table: Final passes, with the columns `key` and `verdict`.
        final_pass_keys: For the key of each pass that was continued, the key of the final pass.
        decisions: All decisions, oldest first.
        correction_times_us: The result of `query_correction_times`.
    """
    newest_first = decisions[::-1]
    decision_keys = build_pass_keys(newest_first).combine_chunks()
    decision_indices = pc.index_in(table["key"], decision_keys)
    latest_decisions = newest_first["decision"].take(decision_indices)
    severity, decided_severity = (
        pc.index_in(verdicts, pa.array(VERDICTS))
        for verdicts in (table["verdict"], newest_first["verdict"].take(decision_indices))
    )
    decision_times_us = dict(
        zip(
            decision_keys.to_pylist()[::-1],
            decisions["time"].cast(pa.int64()).to_pylist(),
            strict=True,
        )
    )
    continued_keys = [final_pass_keys[key] for key in decision_times_us if key in final_pass_keys]
    corrected_keys = [
        final_key
        for key, time_us in correction_times_us.items()
        if time_us > decision_times_us.get(final_key := final_pass_keys.get(key, key), 0)
    ]
    requires_decision = pc.or_(
        pc.is_in(table["verdict"], pa.array(VERDICTS_REQUIRING_DECISION)),
        pc.is_in(table["key"], pa.array(continued_keys, pa.string())),
    )
    is_accepted = pc.is_in(
        pc.coalesce(latest_decisions, table["verdict"]), pa.array(["pass", "rework", "release"])
    )
    is_outdated = pc.or_(
        pc.is_in(table["key"], pa.array(corrected_keys, pa.string())),
        pc.greater(severity, decided_severity).fill_null(False),
    )
    is_reopened = pc.and_(is_accepted, is_outdated)
    is_pending = pc.or_(pc.and_(requires_decision, latest_decisions.is_null()), is_reopened)
    return table.append_column("decision", pc.if_else(is_pending, "waiting", latest_decisions))


def find_next_waiting_piece(table: pa.Table, pass_key: str) -> dict[str, Any] | None:
    """Return the next `waiting` piece in time order, wrapping around, or None if there is no other.

    Args:
        table: The result of `append_decision_column`.
        pass_key: The `key` of the current piece, which need not be waiting.

    Returns:
        Only the piece's `key`, `when`, `line`, `piece` and `pass_id`.
    """
    is_current = pc.equal(table["key"], pass_key)
    queue = table.select(["key", "when", "line", "piece", "pass_id"])
    queue = queue.filter(pc.or_kleene(pc.equal(table["decision"], "waiting"), is_current)).sort_by(
        "when"
    )
    index = pc.index(queue["key"], pass_key).as_py()
    return (
        queue.take([(index + 1) % len(queue)]).to_pylist()[0] if len(queue) > (index >= 0) else None
    )


def compute_piece_mask(
    snapshot: PieceIndexSnapshot, table: pa.Table, query: PieceFilter, time_zone: tzinfo | None
) -> NDArray[np.bool_]:
    """Return a mask of the rows of `table` that match a filter.

    Args:
        snapshot: The piece index.
        table: The result of `append_decision_column` for `snapshot`.
        query: The filter. Its `verdict` and `page` are ignored.
        time_zone: The time zone of a naive `since` or `until`. None means this machine's.
    """
    conditions = [
        pc.equal(table[column].fill_null(NO_PRODUCT), value)
        for column, value in {
            "line": query.line,
            "decision": query.decision,
            "product": query.product,
            "recipe": query.recipe,
            "shift": query.shift,
        }.items()
        if value is not None
    ]
    for compare, time in ((pc.greater_equal, query.since), (pc.less, query.until)):
        if time:
            zoned_time = (
                time
                if time.tzinfo
                else time.replace(year=min(max(time.year, 4), 9996), tzinfo=time_zone)
            )
            conditions.append(compare(table["when"], round(zoned_time.timestamp() * 1e6)))
    for compare, day in ((pc.greater_equal, query.first), (pc.less_equal, query.last)):
        conditions += [compare(table["date"], day.isoformat())] if day else []
    if name := normalize_search_text(query.name or ""):
        conditions.append(pc.match_substring(table["search"], name))
    mask = np.logical_and.reduce(
        [np.ones(len(table), bool), *(condition.to_numpy() for condition in conditions)]
    )
    if query.label is not None or query.lane:
        mask &= (
            np.bincount(
                snapshot.defect_records["piece"][compute_defect_mask(snapshot, query)],
                minlength=len(mask),
            )
            > 0
        )
    return mask


def compute_defect_mask(snapshot: PieceIndexSnapshot, query: PieceFilter) -> NDArray[np.bool_]:
    """Return a mask of the `snapshot.defect_records` that match `query.label` and `query.lane`."""
    mask = np.ones(len(snapshot.defect_records), bool)
    if query.label is not None:
        mask &= snapshot.defect_records["label"] == [*snapshot.labels, query.label].index(
            query.label
        )
    return mask & (snapshot.defect_records["lane"] == query.lane - 1) if query.lane else mask


def list_pieces(
    snapshot: PieceIndexSnapshot,
    table: pa.Table,
    query: PieceFilter,
    time_zone: tzinfo | None,
    *,
    oldest_first: bool = False,
) -> dict[str, Any]:
    """Return one page of the pieces that match a filter.

    Args:
        snapshot: The piece index.
        table: The result of `append_decision_column` for `snapshot`.
        query: The filter and the page number.
        time_zone: The time zone of a naive `since` or `until`. None means this machine's.
        oldest_first: Sort by ascending start time instead of descending.

    Returns:
        `pieces`, the page's rows; `total`, the number of matches on all pages; and `verdicts`,
        the match counts by verdict, which ignore `query.verdict`.
    """
    mask = compute_piece_mask(snapshot, table, query, time_zone)
    verdict_counts = table["verdict"].filter(mask).value_counts().to_pylist()
    if query.verdict:
        mask &= pc.equal(table["verdict"], query.verdict).to_numpy()
    indices = np.flatnonzero(mask)
    indices = indices[np.argsort(table["when"].to_numpy()[indices], kind="stable")][
        :: 1 if oldest_first else -1
    ]
    return {
        "pieces": table.take(indices[query.row_offset :][:PAGE_SIZE]).to_pylist(),
        "verdicts": Counter({row["values"]: row["counts"] for row in verdict_counts}),
        "total": len(indices),
    }


def get_distinct_values(table: pa.Table, column: str) -> list[str]:
    """Return the sorted, distinct, non-null values of `column` in `table`."""
    return sorted(table[column].unique().drop_null().to_pylist())


def get_latest_date_range(table: pa.Table, day_count: int) -> tuple[date | None, date | None]:
    """Return the first and last of the `day_count` days that end with the latest piece in `table`.

    The range starts no earlier than the earliest piece. Both dates are None if `table` is empty.
    """
    if not len(table):
        return None, None
    first, last = (date.fromisoformat(day) for day in pc.min_max(table["date"]).as_py().values())
    return max(first, last - timedelta(day_count - 1)), last
