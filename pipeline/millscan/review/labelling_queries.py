"""Catalog queries for the labeling pages."""

import json
import threading
import time
from typing import Literal

from pydantic import Field

from millscan.core.finds import BACKGROUND_LABEL
from millscan.queries.catalog import ResultCatalog, Row
from millscan.queries.piece_filters import PAGE_SIZE, PaginatedQuery
from millscan.review.clustering import cluster_finds

_LEASE_DURATION_S = 600


class FindFilter(PaginatedQuery):
    """The query parameters of the labeling grid. A filter that is None matches everything.

    Attributes:
        show: Whether to list the detections without or with a reviewer's label.
        kind: The detections' origin: the defects table, the dismissed table, or drawn boxes.
        line: The name of a line.
        label: The predicted label of unlabeled detections, or the reviewer's label of labeled ones.
        day: A day partition as YYYY-MM-DD, or `undated`.
    """

    show: Literal["unlabelled", "labelled"] = "unlabelled"
    kind: Literal["defects", "dismissed", "drawn"] | None = None
    line: str | None = None
    label: str | None = None
    day: str | None = Field(default=None, pattern=r"^\d{4}-\d\d-\d\d$|^undated$")
    after: str | None = Field(
        default=None, description="The `defect_id` of the last detection in the previous batch."
    )
    shared: bool = Field(
        default=False, description="Whether to include detections leased to other browsers."
    )


class FindLeases:
    """Ten-minute leases on each browser's batch, so that reviewers get different detections.

    Attributes:
        lock: Must be held from reading the leases until the new lease is stored.
    """

    def __init__(self) -> None:
        self._leases: dict[str, tuple[float, list[str]]] = {}
        self.lock = threading.Lock()

    def get_ids_leased_by_others(self, browser_id: str) -> list[str]:
        """Drop expired leases, and return the IDs leased to browsers other than `browser_id`."""
        now = time.monotonic()
        self._leases = {holder: lease for holder, lease in self._leases.items() if now < lease[0]}
        return [
            defect_id
            for holder, (_, defect_ids) in self._leases.items()
            if holder != browser_id
            for defect_id in defect_ids
        ]

    def replace_lease(self, browser_id: str, defect_ids: list[str]) -> None:
        """Lease `defect_ids` to `browser_id`, releasing its previous lease."""
        self._leases[browser_id] = time.monotonic() + _LEASE_DURATION_S, defect_ids


def build_grid_context(
    catalog: ResultCatalog, query: FindFilter, leases: FindLeases, browser_id: str
) -> Row:
    """Return the template context for one batch of the labeling grid.

    Unlabeled detections are selected by ascending confidence, and labeled ones newest label first.

    Args:
        catalog: The run's results.
        query: The filters, and the page number or pagination cursor.
        leases: Updated so that a batch of unlabeled detections is leased to `browser_id`.
        browser_id: The identifier from the browser's cookie.

    Returns:
        `clusters`, the batch grouped by similarity, and `total`, the number of matches. For
        unlabeled detections also `next_cursor` (None on the last batch) and `leased_count`, the
        number of matches that were skipped because they are leased to other browsers.
    """
    day = query.day and query.day.replace("undated", "")
    filters: dict[str, object] = {
        "+kind = ?": query.kind,
        "+line = ?": query.line,
        "+day = ?": day,
    }
    if query.show == "labelled":
        where_clause, parameters = _build_where_clause(filters | {"current.label = ?": query.label})
        from_clause = f"FROM current CROSS JOIN finds USING (defect_id) WHERE {where_clause}"
        sql = (
            f"SELECT defect_id {from_clause} ORDER BY time_us DESC "
            f"LIMIT {PAGE_SIZE} OFFSET {query.row_offset}"
        )
        defect_ids, pagination = (
            [row["defect_id"] for row in catalog.query_rows(sql, *parameters)],
            Row(),
        )
    else:
        if day is not None:
            catalog.track_day(day)
        first_day = catalog.first_tracked_day if day is None else None
        where_clause, parameters = _build_where_clause(
            filters | {"label = ?": query.label, "kind != ?": "drawn", "+day >= ?": first_day}
        )
        from_clause = (
            f"FROM finds WHERE {where_clause} AND defect_id NOT IN (SELECT defect_id FROM current)"
        )
        with leases.lock:
            defect_ids, pagination = _select_next_batch(
                catalog, from_clause, parameters, query, leases.get_ids_leased_by_others(browser_id)
            )
            leases.replace_lease(browser_id, defect_ids)
    finds = catalog.load_finds_by_id(defect_ids)
    return pagination | {
        "clusters": cluster_finds(
            catalog.attach_thumbnails([finds[defect_id] for defect_id in defect_ids])
        ),
        "total": catalog.query_rows(f"SELECT count(*) AS n {from_clause}", *parameters)[0]["n"],
    }


def _select_next_batch(
    catalog: ResultCatalog,
    from_clause: str,
    parameters: list[object],
    query: FindFilter,
    leased_ids: list[str],
) -> tuple[list[str], Row]:
    """Return the next batch's IDs and pagination context.

    It uses keyset pagination from `query.after`, because labeling would shift an offset.
    """
    excluded_json, in_clause = (
        json.dumps([] if query.shared else leased_ids),
        "IN (SELECT value FROM json_each(?))",
    )
    cursor_row = catalog.query_first_row(
        "SELECT certainty, defect_id FROM finds WHERE defect_id = ?", query.after
    )
    rows = catalog.query_rows(
        f"""SELECT defect_id {from_clause} AND defect_id NOT {in_clause} AND (certainty, defect_id) > (?, ?)
        ORDER BY certainty, defect_id LIMIT {PAGE_SIZE + 1}""",
        *parameters,
        excluded_json,
        *(cursor_row.values() if cursor_row else (-2, "")),
    )
    defect_ids = [row["defect_id"] for row in rows]
    count_rows = catalog.query_rows(
        f"SELECT count(*) AS n {from_clause} AND defect_id {in_clause}", *parameters, excluded_json
    )
    return defect_ids[:PAGE_SIZE], {
        "next_cursor": defect_ids[PAGE_SIZE - 1] if len(defect_ids) > PAGE_SIZE else None,
        "leased_count": count_rows[0]["n"],
    }


def _build_where_clause(conditions: dict[str, object]) -> tuple[str, list[object]]:
    """Return the conjunction of the conditions whose value is not None, and those values."""
    active_conditions = {clause: value for clause, value in conditions.items() if value is not None}
    return " AND ".join(["1", *active_conditions]), list(active_conditions.values())


def count_labels_by_class(catalog: ResultCatalog) -> dict[str, int]:
    """Return the number of current reviewer labels in `catalog` for each selectable class.

    The order is `background`, the model's classes, then reviewers' classes by first use. A class
    stays listed until it is renamed or removed, so that the keyboard shortcuts do not shift.
    """
    used_classes = catalog.query_rows(
        """SELECT label, max(action) > (SELECT total(max) FROM (
            SELECT max(action) AS max FROM retired WHERE retired.label = labels.label
        )) AS is_offered FROM labels WHERE label != '' GROUP BY label ORDER BY min(action)"""
    )
    count_rows = catalog.query_rows("SELECT label, count(*) AS n FROM current GROUP BY label")
    counts = {row["label"]: row["n"] for row in count_rows}
    reviewer_classes = (
        row["label"] for row in used_classes if row["is_offered"] or row["label"] in counts
    )
    return {
        name: counts.get(name, 0)
        for name in (BACKGROUND_LABEL, *catalog.manifest["classes"], *reviewer_classes)
    }


def get_label_history(catalog: ResultCatalog, defect_id: str) -> list[Row]:
    """Return every reviewer label of `defect_id` in `catalog`, newest first.

    Each row has `label`, `who`, `time` and `undone`.
    """
    return catalog.query_rows(
        """SELECT label, actions.who, actions.time_us AS time, later.action IS NOT NULL AS undone
        FROM labels JOIN actions USING (action) LEFT JOIN actions AS later ON later.undoes = actions.action
        WHERE defect_id = ? ORDER BY actions.action DESC""",
        defect_id,
    )
