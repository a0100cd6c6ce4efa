"""Reviewers' labels. The table `current` holds each detection's latest label that is not undone."""

import sqlite3
import time
from collections.abc import Mapping
from typing import NamedTuple

from millscan.core.errors import ConfigError
from millscan.core.finds import RESERVED_LABELS
from millscan.results.review_database import ReviewDatabase, validate_text_field

NO_LABEL = ""
"""Assigning this removes a detection's reviewer label. A manually drawn box then disappears."""

_NOT_UNDONE_SQL = "NOT EXISTS (SELECT 1 FROM actions AS later WHERE later.undoes = actions.action)"


class LabelingResult(NamedTuple):
    """The result of one labeling request.

    Attributes:
        action_id: The action to pass to `undo_action`. None if nothing was labeled.
        defect_ids: The detections that the request covered, including any in `conflicts`.
        conflicts: For each detection that was skipped because its label had changed, the reviewer
            who changed it.
    """

    action_id: int | None
    defect_ids: list[str]
    conflicts: dict[str, str] = {}  # noqa: RUF012


class LabelStore(ReviewDatabase):
    """The label tables of the review database.

    A request that is repeated, for example after a lost response, takes effect once. Every method
    raises `ConfigError` for an invalid reviewer name, and for an invalid or reserved class name.
    """

    def assign_labels(
        self,
        reviewer: str,
        labels: Mapping[str, str],
        expected_labels: Mapping[str, str] | None = None,
    ) -> LabelingResult:
        """Label detections as one undoable action.

        Args:
            reviewer: The reviewer's name.
            labels: The new label, or `NO_LABEL`, by defect ID.
            expected_labels: The reviewer labels that the client last saw, by defect ID, where a
                missing ID means no label. A detection whose current label differs, ignoring case,
                is skipped. None disables this check.
        """
        reviewer = validate_text_field(reviewer, "Your name")
        with self._open_write_transaction() as connection:
            new_labels, conflicts, repeated_action_id = {}, {}, None
            for defect_id, label in labels.items():
                current_label, current_reviewer, action_id = _query_latest_label(
                    connection, defect_id
                )
                if (
                    expected_labels is None
                    or current_label.casefold()
                    == expected_labels.get(defect_id, "").strip().casefold()
                ):
                    new_labels[defect_id] = label
                elif current_label != label.strip():
                    conflicts[defect_id] = current_reviewer or "someone"
                elif current_reviewer == reviewer:
                    repeated_action_id = action_id
            return LabelingResult(
                _insert_labels(connection, reviewer, new_labels)
                if new_labels
                else repeated_action_id,
                list(labels),
                conflicts,
            )

    def add_drawn_defect(
        self,
        reviewer: str,
        defect_id: str,
        frame_key: tuple[str, str, int],
        box: list[int],
        thumbnail: bytes,
        label: str,
    ) -> LabelingResult:
        """Add a manually drawn box for a defect that the inspection missed.

        Args:
            reviewer: The reviewer's name.
            defect_id: The new defect's ID. If it exists already, nothing changes.
            frame_key: The line name, camera name and frame number.
            box: x0, y0, x1, y1 in frame pixels.
            thumbnail: A JPEG of the box and its surroundings.
            label: The defect's class.
        """
        reviewer = validate_text_field(reviewer, "Your name")
        with self._open_write_transaction() as connection:
            row = (defect_id, *frame_key, *box, thumbnail)
            is_new = connection.execute(
                "INSERT OR IGNORE INTO drawn VALUES (?,?,?,?,?,?,?,?,?)", row
            ).rowcount
            return LabelingResult(
                _insert_labels(connection, reviewer, {defect_id: label})
                if is_new
                else _query_latest_label(connection, defect_id)[2],
                [defect_id],
            )

    def rename_class(self, reviewer: str, old_label: str, new_label: str) -> LabelingResult:
        """Replace a reviewer label on every detection, and retire it from the class list.

        Args:
            reviewer: The reviewer's name.
            old_label: The class to retire.
            new_label: Its replacement, or `NO_LABEL` to remove the labels.
        """
        reviewer = validate_text_field(reviewer, "Your name")
        with self._open_write_transaction() as connection:
            defect_ids = [
                defect_id
                for (defect_id,) in connection.execute(
                    "SELECT defect_id FROM current WHERE label = ?", (old_label,)
                )
            ]
            action_id = _insert_labels(connection, reviewer, dict.fromkeys(defect_ids, new_label))
            connection.execute("INSERT INTO retired VALUES (?, ?)", (old_label, action_id))
            return LabelingResult(action_id, defect_ids)

    def undo_action(self, reviewer: str, action_id: int) -> LabelingResult:
        """Undo the action `action_id` of `reviewer`, which restores the previous labels.

        Raises:
            ConfigError: The action does not exist, is another reviewer's, or is itself an undo.
        """
        reviewer = validate_text_field(reviewer, "Your name")
        with self._open_write_transaction() as connection:
            query = "SELECT 1 FROM actions WHERE action = ? AND who = ? AND undoes IS NULL"
            if not connection.execute(query, (action_id, reviewer)).fetchone():
                raise ConfigError(f"{reviewer} can undo only their own label changes.")
            connection.execute(
                "INSERT OR IGNORE INTO actions (who, time_us, undoes) VALUES (?, ?, ?)",
                (reviewer, time.time_ns() // 1000, action_id),
            )
            return LabelingResult(None, _update_current_labels(connection, action_id))


def _query_latest_label(
    connection: sqlite3.Connection, defect_id: str
) -> tuple[str, str, int | None]:
    """Return a detection's latest label that is not undone, with its reviewer and action ID."""
    return connection.execute(
        f"""SELECT label, who, action FROM labels JOIN actions USING (action)
        WHERE defect_id = ? AND {_NOT_UNDONE_SQL} ORDER BY action DESC LIMIT 1""",
        (defect_id,),
    ).fetchone() or (NO_LABEL, "", None)


def _insert_labels(connection: sqlite3.Connection, reviewer: str, labels: Mapping[str, str]) -> int:
    """Validate `labels`, which are keyed by defect ID, insert them, and return the action ID."""
    class_names = {
        label: label and validate_text_field(label, "A class name") for label in labels.values()
    }
    if reserved := RESERVED_LABELS.intersection(name.casefold() for name in class_names.values()):
        raise ConfigError(
            f"The class name {min(reserved)} is reserved for millscan's own use. Choose another."
        )
    action_row = (reviewer, time.time_ns() // 1000)
    action_id = (
        connection.execute("INSERT INTO actions (who, time_us) VALUES (?, ?)", action_row).lastrowid
        or 0
    )
    label_rows = [(defect_id, action_id, class_names[label]) for defect_id, label in labels.items()]
    connection.executemany("INSERT INTO labels VALUES (?, ?, ?)", label_rows)
    _update_current_labels(connection, action_id)
    return action_id


def _update_current_labels(connection: sqlite3.Connection, action_id: int) -> list[str]:
    """Recompute the table `current` for the detections of one action, and return their IDs."""
    id_rows = connection.execute(
        "SELECT defect_id FROM labels WHERE action = ?", (action_id,)
    ).fetchall()
    connection.executemany("DELETE FROM current WHERE defect_id = ?", id_rows)
    connection.executemany(
        f"""INSERT INTO current SELECT * FROM (
            SELECT defect_id, label, who, time_us FROM labels JOIN actions USING (action)
            WHERE defect_id = ? AND {_NOT_UNDONE_SQL} ORDER BY action DESC LIMIT 1
        ) WHERE label != ''""",
        id_rows,
    )
    return [defect_id for (defect_id,) in id_rows]
