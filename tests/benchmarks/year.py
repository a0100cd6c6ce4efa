"""A synthetic year of results against one day: run start-up, a one-day query, and page latency.

The rows of a short simulated run are replicated to 200,000 pieces with 2 million defects.
"""

import glob
import json
import shutil
import statistics
import time
import urllib.parse
from datetime import UTC, date, datetime, timedelta
from functools import partial

import duckdb
import numpy as np
import psutil
import pyarrow as pa
from playwright.sync_api import sync_playwright

import millscan
from millscan.monitor.monitor import Monitor
from millscan.results.decisions import DecisionStore
from millscan.results.read import open_table
from millscan.results.run_manifest import read_run_manifest
from millscan.results.schema import TABLE_SCHEMAS
from millscan.results.store import ResultStore
from millscan.simulation.archive import write_simulated_archive
from millscan.simulation.line import SimulationSettings
from tests.benchmarks.common import (
    HELD_OUT_SEED,
    create_camera_archive,
    create_temporary_directory,
    simulate_benchmark_frames,
)
from tests.benchmarks.review import measure_max_latency_ms
from tests.browser import CHROMIUM_OFFLINE_FLAGS
from tests.helpers import save_image, write_yaml
from tests.review.mill import run_review_server

DAYS_PER_YEAR, PIECES_PER_DAY, DEFECTS_PER_PIECE, FRAMES_PER_PIECE, COIL_FRAME_COUNT = (
    365, 548, 10, 8, 5000,
)  # fmt: skip
PRODUCTS = ("can", "foil", "lid")


def create_seed_results(work_directory):
    """Inspect six ingots and one long coil into `seed` in `work_directory`.

    Return the path of a live site with the same lines, whose cameras watch an empty directory.
    """
    write_simulated_archive(
        work_directory / "in",
        SimulationSettings(seed=HELD_OUT_SEED, ingots=6, width=2048, height=512, marks=6),
    )
    frames = [frame.image for frame in simulate_benchmark_frames(12, frames=12, marks=0.3)][1:-1]
    create_camera_archive(
        [save_image(work_directory / f"{i}.bmp", image) for i, image in enumerate(frames)],
        work_directory / "coils" / "coil-1",
        COIL_FRAME_COUNT,
    )
    directory_by_line = {"line-1": "in/line-1/camera-1", "line-2": "coils"}

    def write_site(source_key):
        lines = {
            line_name: {
                "pieces": {"by": "folder"},
                "cameras": {"camera-1": {source_key: directory, "mm_per_px": 0.315}},
            }
            for line_name, directory in directory_by_line.items()
        }
        return write_yaml(
            work_directory / f"{source_key}.yaml",
            {"recipe": "ingot", "lines": lines, "time_zone": "Europe/Berlin"},
        )

    millscan.run(write_site("source"), work_directory / "seed", engine="inline")
    directory_by_line = dict.fromkeys(directory_by_line, "empty")
    (work_directory / "empty").mkdir()
    return write_site("watch")


def synthesize_history(seed_directory, output_directory, day_count):
    """Copy the seed results to `output_directory`, add `day_count` past days, and return it."""
    shutil.copytree(seed_directory, output_directory)
    templates = {
        name: open_table(seed_directory, name).to_table(filter=pa.compute.field("line") == "line-1")
        for name in ("frames", "defects", "pieces")
    }
    store, rng = (
        ResultStore(output_directory, read_run_manifest(output_directory)),
        np.random.default_rng(0),
    )
    for days_ago in range(day_count, 0, -1):
        day = date.today() - timedelta(days_ago)  # noqa: DTZ011
        midnight_us = int(datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp() * 1e6)
        tables = {}
        for table_name, rows_per_piece in (
            ("frames", FRAMES_PER_PIECE),
            ("defects", DEFECTS_PER_PIECE),
            ("pieces", 1),
        ):
            piece_indices, indices_in_piece = np.divmod(
                np.arange(PIECES_PER_DAY * rows_per_piece), rows_per_piece
            )
            first_frame_numbers = (
                10**6
                + ((DAYS_PER_YEAR - days_ago) * PIECES_PER_DAY + piece_indices) * FRAMES_PER_PIECE
            )
            frame_numbers = first_frame_numbers + indices_in_piece % FRAMES_PER_PIECE
            columns = {
                "piece": [f"ingot-{number}" for number in first_frame_numbers // FRAMES_PER_PIECE],
                "pass_id": [f"camera-1/{number}" for number in first_frame_numbers],
                "frame": frame_numbers,
                "time": midnight_us + piece_indices * (79_000_000_000 // PIECES_PER_DAY),
                "defect_id": [
                    f"line-1/camera-1/{number}/{index}"
                    for number, index in zip(frame_numbers, indices_in_piece, strict=True)
                ],
                "defects": np.full(len(piece_indices), DEFECTS_PER_PIECE),
                "verdict": rng.choice(
                    ["pass", "rework", "hold", "reject"],
                    len(piece_indices),
                    p=[0.85, 0.07, 0.04, 0.04],
                ),
                "product": [PRODUCTS[index // 40 % 3] for index in piece_indices],
                "attributes": [
                    json.dumps({"order": str(number // 400)}) for number in first_frame_numbers
                ],
            }
            table = templates[table_name].take(
                rng.integers(len(templates[table_name]), size=len(piece_indices))
            )
            if table_name == "defects":  # unique thumbnails, or Parquet would deduplicate them
                columns["picture"] = [jpeg + rng.bytes(4) for jpeg in table["picture"].to_pylist()]
            for column in columns.keys() & set(table.column_names):
                field = TABLE_SCHEMAS[table_name].field(column)
                table = table.set_column(
                    table.column_names.index(column),
                    field,
                    pa.array(columns[column]).cast(field.type),
                )
            tables[table_name] = {day.isoformat(): table}
        store.commit(tables, store.read_resume_state())
    store.close()
    return output_directory


def measure_startup_time(site_path, output_directory):
    """Return the seconds that a live run takes to start on the results in `output_directory`."""
    monitor, call_time = Monitor(stop_requested=True), time.monotonic()
    millscan.run(site_path, output_directory, engine="inline", monitor=monitor)
    return monitor.start_time - call_time


def measure_query_time(output_directory, *, glob_in_duckdb):
    """Return the seconds that DuckDB takes to join and aggregate yesterday's pieces and defects.

    The time includes expanding the file patterns: in DuckDB if `glob_in_duckdb`, else in Python.
    """
    day, start_time = date.today() - timedelta(1), time.perf_counter()  # noqa: DTZ011
    patterns = [f"{output_directory}/{name}/*{day}*.parquet" for name in ("pieces", "defects")]
    duckdb.execute(
        """SELECT verdict, label, count(*), max(length_mm)
        FROM read_parquet(?) JOIN read_parquet(?) USING (line, pass_id) GROUP BY ALL""",
        patterns if glob_in_duckdb else list(map(glob.glob, patterns)),
    ).fetchall()
    return time.perf_counter() - start_time


def measure_page_latencies(output_directory):
    """Record 1,000 decisions, serve the results, and print each page's latency and the RSS."""
    day = (date.today() - timedelta(300)).isoformat()  # noqa: DTZ011
    defect = open_table(output_directory, "defects", [day]).to_table().to_pylist()[77]
    piece_query, coil_query = (
        {"line": "line-1", "pass_id": defect["pass_id"]},
        {"line": "line-2", "pass_id": "camera-1/0"},
    )
    year_query, frame_query = (
        {"first": "2000-01-01"},
        {key: defect[key] for key in ("line", "camera", "frame")},
    )
    pages = [
        ("", {}),
        ("", {"verdict": "hold", "name": "77"}),
        ("", {"label": defect["label"], "lane": 3}),
        ("decide", {}),
        ("live", {}),
        ("trends", {}),
        ("trends", year_query),
        ("trends", year_query | {"by": "shift"}),
        ("trends", year_query | {"by": "recipe", "label": defect["label"]}),
        ("piece", piece_query),
        ("piece", coil_query),
        ("certificate", piece_query),
        ("certificate", coil_query | {"least_m": 20}),
        ("label", {}),
        ("label", {"day": day}),
        ("find", {"id": defect["defect_id"], "day": day}),
        ("frame", frame_query | {"day": day}),
    ]
    decision_store = DecisionStore(output_directory)
    decision_store.ensure_schema()
    for row in open_table(output_directory, "pieces").head(1000).to_pylist():
        decision_store.record_decision(
            row, "release", "benchmark", "made up", expected_latest_number=0
        )
    start_time = time.perf_counter()
    with run_review_server(output_directory) as (base_url, server), sync_playwright() as playwright:
        print(
            f"The server is ready in {time.perf_counter() - start_time:.1f} s. "
            "Maximum latency of five requests, in ms:"
        )
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_OFFLINE_FLAGS
        )
        page, start_time = browser.new_page(), time.perf_counter()
        page.goto(f"{base_url}piece?{urllib.parse.urlencode(coil_query)}")
        page.wait_for_selector("canvas[data-level]:not([data-level=''])")
        latency_ms = round(1000 * (time.perf_counter() - start_time))
        print(f"  {latency_ms:5} the coil's image, fully rendered in a browser (one load)")
        browser.close()
        for path, query in pages:
            latency_ms = measure_max_latency_ms(f"{base_url}{path}?{urllib.parse.urlencode(query)}")
            print(f"  {latency_ms:5} /{path} {' '.join(query)}")
        print(f"  {psutil.Process(server.pid).memory_info().rss >> 20} MB")


def main(work_directory):
    """Synthesize one day and one year of results in `work_directory`, and print their timings."""
    site_path = create_seed_results(work_directory)
    directories = [
        synthesize_history(work_directory / "seed", work_directory / name, day_count)
        for name, day_count in (("day", 1), ("year", DAYS_PER_YEAR))
    ]
    for directory in directories:
        millscan.run(
            site_path, directory, engine="inline", append=True, monitor=Monitor(stop_requested=True)
        )
    for title, measure_time in (
        ("Start-up", lambda directory: measure_startup_time(site_path, directory)),
        ("One-day query", partial(measure_query_time, glob_in_duckdb=False)),
        ("One-day query, globbed by DuckDB", partial(measure_query_time, glob_in_duckdb=True)),
    ):
        day_time_s, year_time_s = map(
            statistics.median,
            zip(
                *([measure_time(directory) for directory in directories] for _ in range(9)),
                strict=True,
            ),
        )
        print(
            f"{title}: {1000 * day_time_s:.1f} ms on one day, "
            f"{1000 * year_time_s:.1f} ms on the year ({year_time_s / day_time_s:.2f}x)"
        )
    measure_page_latencies(directories[1])


if __name__ == "__main__":
    with create_temporary_directory() as temporary_directory:
        main(temporary_directory)
