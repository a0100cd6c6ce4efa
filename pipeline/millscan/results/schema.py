"""The Arrow schemas of the result tables. docs/results.md describes each column."""

import pyarrow as pa

FORMAT = 3

_TEXT, _MM, _TIME = pa.string(), pa.float64(), pa.timestamp("us", "UTC")
_FRAME_LOCATION_FIELDS = [
    ("camera", _TEXT),
    ("frame", pa.int64()),
    ("source", _TEXT),
    ("page", pa.int32()),
    ("time", _TIME),
]


def _build_schema(*columns: tuple[str, pa.DataType]) -> pa.Schema:
    """Return `columns` between the shared key and provenance columns, with the format version."""
    key_fields = [("line", _TEXT), ("piece", _TEXT), ("pass_id", _TEXT)]
    provenance_fields = [
        ("run", _TEXT),
        ("recipe_hash", _TEXT),
        ("setup", _TEXT),
        ("format_version", pa.int16()),
    ]
    return pa.schema([*key_fields, *columns, *provenance_fields], {"millscan_format": str(FORMAT)})


_FINDS_SCHEMA = _build_schema(
    ("defect_id", _TEXT),
    *_FRAME_LOCATION_FIELDS,
    *((coordinate, pa.int64()) for coordinate in ("x0", "y0", "x1", "y1")),
    ("label", _TEXT),
    ("score", pa.float32()),
    ("strength", pa.float32()),
    ("face", _TEXT),
    ("x_mm", _MM),
    ("y_mm", _MM),
    ("width_mm", _MM),
    ("length_mm", _MM),
    ("edge_mm", _MM),
    ("row", pa.int64()),
    ("joined_ids", pa.list_(_TEXT)),
    ("picture", pa.binary()),
    ("doubt", _TEXT),
    ("area_mm2", _MM),
)

# In the order that a commit publishes them, so that a verdict never appears before its evidence.
TABLE_SCHEMAS = {
    "dismissed": _FINDS_SCHEMA,
    "defects": _FINDS_SCHEMA,
    "gaps": _build_schema(
        ("camera", _TEXT),
        ("reason", _TEXT),
        ("start_row", pa.int64()),
        ("end_row", pa.int64()),
        ("start_mm", _MM),
        ("end_mm", _MM),
        ("left_px", pa.int64()),
        ("right_px", pa.int64()),
        ("left_mm", _MM),
        ("right_mm", _MM),
    ),
    "repeats": _build_schema(
        ("camera", _TEXT),
        ("face", _TEXT),
        ("label", _TEXT),
        ("count", pa.int64()),
        ("missed", pa.int64()),
        ("period_rows", pa.float64()),
        ("period_mm", _MM),
        ("x_mm", _MM),
        ("start_mm", _MM),
        ("end_mm", _MM),
        ("defect_ids", pa.list_(_TEXT)),
    ),
    "frames": _build_schema(
        *_FRAME_LOCATION_FIELDS,
        ("status", _TEXT),
        ("detail", _TEXT),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("bit_depth", pa.int16()),
        ("metal_share", pa.float32()),
        ("span", pa.int64()),
        ("checksum", pa.int64()),
        ("row", pa.int64()),
    ),
    "pieces": _build_schema(
        ("provisional", pa.bool_()),
        ("verdict", _TEXT),
        ("rule", _TEXT),
        ("defect_ids", pa.list_(_TEXT)),
        ("coverage", pa.float64()),
        ("frames", pa.int64()),
        ("defects", pa.int64()),
        ("time", _TIME),
        ("end_time", _TIME),
        ("left_mm", _MM),
        ("start_mm", _MM),
        ("right_mm", _MM),
        ("end_mm", _MM),
        ("continues", _TEXT),
        ("product", _TEXT),
        ("attributes", _TEXT),
        ("outlines", _TEXT),
        ("doubt", _TEXT),
    ),
}

DECISIONS_SCHEMA = pa.schema(
    [
        ("number", pa.int64()),
        ("line", _TEXT),
        ("piece", _TEXT),
        ("pass_id", _TEXT),
        ("verdict", _TEXT),
        ("decision", _TEXT),
        ("who", _TEXT),
        ("reason", _TEXT),
        ("time", _TIME),
        ("run", _TEXT),
    ]
)
"""Reviewers' decisions, which are not part of a commit."""


def migrate_rows(
    rows: pa.Table | pa.RecordBatch, table_name: str, run_id: str
) -> pa.Table | pa.RecordBatch:
    """Return rows of any format in the current schema. Missing columns other than `run` are null.

    Args:
        rows: Stored rows. The result has the same type.
        table_name: A key of `TABLE_SCHEMAS`.
        run_id: The value for the `run` column, which format 1 lacks.
    """
    schema, stored_names = TABLE_SCHEMAS[table_name], set(rows.schema.names)
    if len(stored_names) == len(schema):
        return rows
    columns = [
        rows[field.name]
        if field.name in stored_names
        else pa.repeat(pa.scalar(run_id if field.name == "run" else None, field.type), len(rows))
        for field in schema
    ]
    return type(rows).from_arrays(columns, schema=schema)
