"""Regrading of stored results under other rules, without reading any frame."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from millscan.config.recipe import Recipe
from millscan.config.setup import Setup
from millscan.config.site import Site
from millscan.core.errors import MillscanError, create_directory_atomically
from millscan.core.file_names import RUN_MANIFEST_FILE
from millscan.pieces.defect_table import DefectTable
from millscan.pieces.extent import PieceExtent
from millscan.pieces.piece import FULLY_CROPPED_REASON, Piece, grade_piece
from millscan.results.counters import RunCounters
from millscan.results.decisions import DecisionStore
from millscan.results.partitions import (
    EMPTY_PART_FILE,
    UNDATED_PARTITION,
    format_part_file_name,
    list_part_files,
    write_part_file,
)
from millscan.results.read import (
    get_earlier_passes,
    open_table,
    read_rows_with_day,
    to_defect_records,
)
from millscan.results.regraded_setups import SetupsByOldId, create_regraded_setups
from millscan.results.retention import is_day_expired
from millscan.results.rows import LineRowSink, RowBuffer
from millscan.results.run_manifest import read_run_manifest
from millscan.results.schema import FORMAT, TABLE_SCHEMAS, migrate_rows
from millscan.results.setup_store import SETTINGS_DIRECTORY_NAME, store_setups
from millscan.results.stored_pieces import (
    build_piece_extent,
    create_piece_context,
    has_missing_rows,
)

_PASS_KEY_COLUMNS = ["line", "pass_id"]
_PassKey = tuple[str, str]


def regrade(
    results: str | Path,
    out: str | Path,
    recipe: Recipe | Site | str | Path,
    *,
    report_note: Callable[[str], None] | None = None,
) -> Counter[str]:
    """Copy stored results with the verdicts of other grading rules, without reading any frame.

    A piece keeps its verdict if retention has deleted any of its rows.

    Args:
        results: The output directory of a run, which may be in progress. It is not modified.
        out: The directory for the copy. It must be new or empty.
        recipe: A site, a recipe, the path of either, or a built-in recipe's name. A site applies
            each line's, camera's and product's rules to its own pieces. A recipe that contains only
            `grading` replaces the rules of all the run's recipes, and a full recipe those of each
            that differs from it only in `name` and `grading`. Neither changes a product's own
            `grading`.
        report_note: Called with a sentence for each line or product that keeps its stored rules.

    Returns:
        Piece counts by verdict.

    Raises:
        ConfigError: `recipe` changes more than grading or its rules name an unknown class or face,
            a site has none of the run's lines or changes a piece's product, `results` holds no
            results, or `out` is not empty.
        MillscanError: Some of a piece's rows are missing from `results`.
    """
    results = Path(results)
    manifest = read_run_manifest(results)
    # A commit publishes `pieces` last, so in a live run all other rows of these pieces exist.
    pieces = read_rows_with_day(results, "pieces")
    regraded_setups = create_regraded_setups(results, manifest, recipe)
    setups = regraded_setups.setups
    regraded_tables = _regrade_pieces(results, pieces, manifest, setups)
    with create_directory_atomically(Path(out)) as directory:
        if (results / SETTINGS_DIRECTORY_NAME).is_dir():
            shutil.copytree(results / SETTINGS_DIRECTORY_NAME, directory / SETTINGS_DIRECTORY_NAME)
        store_setups(directory, [setup for setup in setups.values() if setup.id])
        for name in TABLE_SCHEMAS:
            _copy_table(
                results / name, directory / name, regraded_tables.get(name), setups, manifest["run"]
            )
        if DecisionStore(results).path.exists():
            DecisionStore(results).copy_to_directory(directory)
            DecisionStore(directory).publish_parquet_table(manifest["run"])
        (directory / RUN_MANIFEST_FILE).write_text(
            json.dumps(_build_regraded_manifest(manifest, setups), indent=1) + "\n", "utf-8"
        )
    if report_note:
        for note in regraded_setups.notes:
            report_note(note)
    return Counter(
        verdict
        for partition in regraded_tables["pieces"].values()
        for verdict in partition["verdict"].to_pylist()
    )


def _build_regraded_manifest(manifest: dict[str, Any], setups: SetupsByOldId) -> dict[str, Any]:
    """Copy `manifest` with the current format and the recipes and IDs of the new `setups`.

    The previous recipe hash is stored as `regraded_from`.
    """

    def build_recipe_fields(setup: Setup) -> dict[str, Any]:
        """Return the manifest's `recipe` and `recipe_hash` for the setup's main recipe."""
        return {"recipe": setup.main.recipe.model_dump(mode="json"), "recipe_hash": setup.main.hash}

    setups_by_old_id = {old_id: setup for (_, old_id), setup in setups.items()}
    active_ids = manifest.get("setups", ())
    new_manifest = manifest | {"format": FORMAT, "regraded_from": manifest["recipe_hash"]}
    new_manifest |= build_recipe_fields(setups_by_old_id[active_ids[0] if active_ids else None])
    if "before_setups" in manifest:
        new_manifest["before_setups"] = manifest["before_setups"] | build_recipe_fields(
            setups_by_old_id[None]
        )
    return new_manifest | (
        {"setups": [setups_by_old_id[old_id].id for old_id in active_ids]} if active_ids else {}
    )


def _copy_table(
    source: Path,
    destination: Path,
    regraded_partitions: dict[str, pa.Table] | None,
    setups: SetupsByOldId,
    run_id: str,
) -> None:
    """Copy a table's directory with new `setup` and `recipe_hash` values.

    If `regraded_partitions` is not None, its rows, keyed by day, replace those of `source`.
    """
    table_name, files_by_day = source.name, list_part_files(source)
    destination.mkdir()
    if regraded_partitions is None:
        open_table(source.parent, table_name)  # raises if a part file is missing
        file_names = (name for day_files in files_by_day.values() for name in day_files)
        tables = (
            (name, migrate_rows(pq.ParquetFile(source / name).read(), table_name, run_id))
            for name in file_names
        )
    else:
        partitions = {
            UNDATED_PARTITION: TABLE_SCHEMAS[table_name].empty_table()
        } | regraded_partitions
        tables = (
            (format_part_file_name(day, 0) if day else EMPTY_PART_FILE, rows)
            for day, rows in partitions.items()
        )
    for file_name, table in tables:
        cameras = (
            table["camera"].to_pylist() if "camera" in table.column_names else [None] * len(table)
        )
        row_setups = [
            setups[key]
            for key in zip(table["line"].to_pylist(), table["setup"].to_pylist(), strict=True)
        ]
        new_columns = {
            "recipe_hash": [
                setup.get_recipe(camera).hash
                for setup, camera in zip(row_setups, cameras, strict=True)
            ],
            "setup": [setup.id or None for setup in row_setups],
        }
        for column, values in new_columns.items():
            table = table.set_column(
                table.column_names.index(column), column, pa.array(values, pa.string())
            )
        write_part_file(destination / file_name, table.cast(TABLE_SCHEMAS[table_name]))


def _regrade_pieces(
    output_directory: Path, pieces: pa.Table, manifest: dict[str, Any], setups: SetupsByOldId
) -> dict[str, dict[str, pa.Table]]:
    """Return the regraded `pieces` and `repeats` tables by day, still with the old setup IDs."""
    defect_columns = [
        name
        for name in TABLE_SCHEMAS["defects"].names
        if name not in {"picture", "source", "joined_ids"}
    ]
    earlier_passes = get_earlier_passes(pieces)
    defect_tables = _build_defect_tables(
        open_table(output_directory, "defects").to_table(defect_columns), earlier_passes
    )
    row_buffer = RowBuffer(manifest["run"])
    gaps_by_pass: dict[_PassKey, list[dict[str, Any]]] = defaultdict(list)
    for gap in open_table(output_directory, "gaps").to_table().to_pylist():
        gaps_by_pass[gap["line"], gap["pass_id"]].append(gap)
    has_retention = "rows" in manifest.get("kept_from", {})
    frame_counts = _count_frames_by_pass(output_directory) if has_retention else {}
    kept_passes = set()
    inspected_passes = _read_pass_keys(
        output_directory,
        "frames",
        (pc.field("status") == "inspected") & (pc.field("metal_share") > 0),
    )
    rows_by_day: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in pieces.to_pylist():
        key = line_name, _ = row["line"], row["pass_id"]
        rows_by_day[row["day"]].append(row)
        row["run"] = manifest["run"]
        defect_table = defect_tables.get(key) or DefectTable()
        pass_ids = [*earlier_passes.get(key, ()), row["pass_id"]]
        frame_count = sum(frame_counts.get((line_name, pass_id), 0) for pass_id in pass_ids)
        if is_day_expired(manifest, "rows", row["day"]) or (
            has_retention and has_missing_rows(row, len(defect_table), frame_count)
        ):
            kept_passes.add(key)
            continue
        if (line_name, row["continues"]) in inspected_passes:
            inspected_passes.add(key)
        is_coverage_explained = (
            key in gaps_by_pass or row["coverage"] == 1 or key not in inspected_passes
        )
        if not is_coverage_explained or len(defect_table) != row["defects"]:
            raise MillscanError(
                f"{output_directory} lacks rows of piece {row['piece']}. "
                "If the run is in progress, try again."
            )
        setup, gaps = setups[line_name, row["setup"]], gaps_by_pass.get(key, [])
        gradings = (hashed.recipe.grading for hashed in setup.list_recipes())
        has_crop = any(grading.crop_head_mm or grading.crop_tail_mm for grading in gradings)
        # No other piece's verdict depends on the rules, old or new.
        if defect_table or gaps or has_crop or row["rule"] == FULLY_CROPPED_REASON:
            setup = setup.model_copy(update={"id": row["setup"]})
            extent = build_piece_extent(
                row, gaps, setup, has_inspected_metal=key in inspected_passes
            )
            row |= _regrade_piece(row, defect_table, setup, extent, row_buffer)
    repeats = row_buffer.drain_tables().get("repeats", {})
    kept_repeats = defaultdict(list)
    for row in read_rows_with_day(output_directory, "repeats").to_pylist() if kept_passes else ():
        if (row["line"], row["pass_id"]) in kept_passes:
            kept_repeats[row["day"]].append(row | {"run": manifest["run"]})
    for day, rows in kept_repeats.items():
        table = pa.Table.from_pylist(rows, TABLE_SCHEMAS["repeats"])
        repeats[day] = pa.concat_tables([repeats.get(day, table[:0]), table])
    return {
        "pieces": {
            day: pa.Table.from_pylist(rows, TABLE_SCHEMAS["pieces"])
            for day, rows in rows_by_day.items()
        },
        "repeats": repeats,
    }


def _regrade_piece(
    row: dict[str, Any],
    defect_table: DefectTable,
    setup: Setup,
    extent: PieceExtent,
    row_buffer: RowBuffer,
) -> dict[str, Any]:
    """Return a stored piece's new verdict columns, and add its repeats to `row_buffer`."""
    piece = Piece(
        row["piece"],
        row["pass_id"],
        0,
        defect_table=defect_table,
        setup=setup.id,
        doubt=row["doubt"],
    )
    piece.partition_day = row["day"]
    piece_grade = grade_piece(piece, create_piece_context(row, setup), extent)
    sink = LineRowSink(row["line"], {setup.id: setup}, row_buffer, RunCounters(), None)
    sink.write_repeats(piece, piece_grade)
    return sink.build_verdict_columns(piece, piece_grade)


def _count_frames_by_pass(output_directory: Path) -> dict[_PassKey, int]:
    """Return the number of stored frames by (line, pass ID), including lost ones."""
    columns = {name: pc.field(name) for name in _PASS_KEY_COLUMNS}
    totals = (
        open_table(output_directory, "frames")
        .to_table(columns | {"span": pc.coalesce(pc.field("span"), pc.scalar(1))})
        .group_by(_PASS_KEY_COLUMNS)
        .aggregate([("span", "sum")])
    )
    return {(row["line"], row["pass_id"]): row["span_sum"] for row in totals.to_pylist()}


def _read_pass_keys(output_directory: Path, table_name: str, row_filter: Any) -> set[_PassKey]:
    """Return the (line, pass ID) of every pass with a row that matches `row_filter`."""
    keys = (
        open_table(output_directory, table_name)
        .to_table(_PASS_KEY_COLUMNS, filter=row_filter)
        .group_by(_PASS_KEY_COLUMNS)
        .aggregate([])
    )
    return set(zip(*keys.to_pydict().values(), strict=True))


def _build_defect_tables(
    defects: pa.Table, earlier_passes: dict[_PassKey, list[str]]
) -> dict[_PassKey, DefectTable]:
    """Rebuild the `DefectTable` that each pass was graded with, earlier passes included."""
    records = to_defect_records(defects)
    indices_by_pass: dict[_PassKey, list[int]] = defaultdict(list)
    camera_label_pairs = []
    columns = (defects[name].to_pylist() for name in (*_PASS_KEY_COLUMNS, "defect_id", "label"))
    for i, (line, pass_id, defect_id, label) in enumerate(zip(*columns, strict=True)):
        camera, frame, index = defect_id[len(line) + 1 :].rsplit("/", 2)
        records["frame"][i], records["index"][i] = int(frame), int(index)
        camera_label_pairs.append((camera, label))
        indices_by_pass[line, pass_id].append(i)
    has_doubt = defects["doubt"].is_valid().to_numpy()
    areas, defect_tables = defects["area_mm2"].to_pylist(), {}
    for key in {*indices_by_pass, *earlier_passes}:
        pass_ids = [*earlier_passes.get(key, ()), key[1]]
        if row_indices := [
            i for pass_id in pass_ids for i in indices_by_pass.get((key[0], pass_id), ())
        ]:
            defect_table = defect_tables[key] = DefectTable(
                doubted_indices=np.flatnonzero(has_doubt[row_indices]).tolist()
            )
            defect_table.outline_areas = {
                j: areas[i] for j, i in enumerate(row_indices) if areas[i] is not None
            }
            piece_records = records[row_indices]
            piece_records["camera"], piece_records["label"] = np.transpose(
                [defect_table.encode_names(*camera_label_pairs[i]) for i in row_indices]
            )
            defect_table.packed_records += piece_records.tobytes()
    return defect_tables
