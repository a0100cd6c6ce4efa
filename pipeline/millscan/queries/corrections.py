"""The label changes that return a piece to the decision queue."""

import json

from millscan.core.finds import BACKGROUND_LABEL
from millscan.queries.catalog import ResultCatalog

# The first part finds the labels that contradict the inspection. The second finds the defects whose
# class differs from that at the latest decision, as when a `background` label is cleared or undone.
_CORRECTIONS_SQL = """
WITH harmless AS (SELECT value FROM json_each(?)),
decided AS MATERIALIZED (
    SELECT line, piece, pass_id, max(time_us) AS time_us FROM decisions GROUP BY line, pass_id
),
labeled AS MATERIALIZED (
    SELECT defect_id, line, piece, current.label AS given,
        CASE kind WHEN 'defects' THEN finds.label END AS predicted
    FROM (SELECT DISTINCT defect_id FROM labels) CROSS JOIN finds USING (defect_id)
    LEFT JOIN current USING (defect_id)
)
SELECT line || char(10) || pass_id AS key, max(time_us) AS latest FROM (
    SELECT line, pass_id, time_us FROM current CROSS JOIN finds USING (defect_id)
    WHERE current.label != finds.label AND current.label NOT IN harmless
    UNION ALL
    SELECT line, pass_id, decided.time_us + 1 FROM labeled JOIN decided USING (line, piece)
    WHERE coalesce(given, predicted) NOT IN harmless AND coalesce(given, predicted) IS NOT coalesce(
        (
            SELECT nullif(label, '') FROM labels JOIN actions USING (action)
            WHERE defect_id = labeled.defect_id AND actions.time_us <= decided.time_us
            AND NOT EXISTS (
                SELECT 1 FROM actions AS undo
                WHERE undo.undoes = actions.action AND undo.time_us <= decided.time_us
            )
            ORDER BY action DESC LIMIT 1
        ),
        predicted
    )
) GROUP BY 1"""


def query_correction_times(catalog: ResultCatalog) -> dict[str, int]:
    """Return when a label change last added a defect to a pass, or changed a defect's class.

    Args:
        catalog: The run's catalog.

    Returns:
        Microseconds since the epoch, by pass key. For a change that restores an earlier label, it
        is the time just after the decision that the change invalidates.
    """
    harmless_json = json.dumps([BACKGROUND_LABEL, *catalog.manifest["harmless"]])
    rows = catalog.query_rows(_CORRECTIONS_SQL, harmless_json)
    return {row["key"]: row["latest"] for row in rows}
