"""Test helpers that draw input images, run millscan, and read its results."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import millscan
from millscan.monitor.monitor import Monitor
from millscan.results.rows import format_defect_id
from millscan.results.schema import TABLE_SCHEMAS

METAL_LEVEL, BELT_LEVEL = 160, 20
MILLSCAN_COMMAND = [sys.executable, "-m", "millscan"]


def draw_surface(height=256, width=512, *, side_px=0, end_px=0, seed=0):
    """Return a (height, width) uint8 image of defect-free metal, with Gaussian noise.

    `side_px` columns at the left and right, and `end_px` rows at the top and bottom, are belt.
    """
    image = np.full((height, width), BELT_LEVEL, float)
    image[end_px : height - end_px, side_px : width - side_px] = METAL_LEVEL
    noise = np.random.default_rng(seed).normal(0, 2, image.shape)
    return (image + noise).clip(0, 255).astype(np.uint8)


def draw_pit(image, x, y, radius=7):
    """Draw a dark disc centered on (`x`, `y`) into `image`, and return `image`."""
    cv2.circle(image, (int(x), int(y)), radius, (50,), cv2.FILLED)
    return image


def save_image(path, image):
    """Write `image` in the format of `path`'s suffix, creating directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), image)[1].tobytes())
    return path


def save_as_frames(image, directory, frame_height=256, first_frame_height=0):
    """Split `image` by rows into BMP frames numbered from 1, and return their paths.

    A nonzero `first_frame_height` replaces `frame_height` for the first frame.
    """
    row_boundaries = [
        0,
        *range(first_frame_height or frame_height, len(image), frame_height),
        len(image),
    ]
    return [
        save_image(directory / f"{i + 1}.bmp", image[y0:y1])
        for i, (y0, y1) in enumerate(pairwise(row_boundaries))
    ]


def write_yaml(path, content):
    """Write `content` as YAML, preserving the order of its keys, and return `path`."""
    path.write_text(yaml.safe_dump(content, sort_keys=False), "utf-8")
    return path


def write_site_file(directory, cameras, pieces=None, **settings):
    """Write `site.yaml` in `directory`, with one line named "mill", and return its path.

    `cameras` and `pieces` (by default, `by: folder`) are the line's, and `settings` the site's.
    """
    line = {"cameras": cameras, "pieces": pieces or {"by": "folder"}}
    return write_yaml(directory / "site.yaml", {"lines": {"mill": line}, **settings})


def run_inline(source, output_directory, **options):
    """Call `millscan.run` with the inline engine, and return its `Summary`."""
    return millscan.run(source, output_directory, engine="inline", **options)


def read_rows(output_directory, table_name):
    """Return the rows of one result table as dictionaries."""
    return pq.read_table(output_directory / table_name).to_pylist()


def read_all_tables(output_directory, excluded_columns=()):
    """Return each table's rows by table name, without the `run` column and `excluded_columns`.

    The rows are sorted, so that their order does not depend on the commit boundaries.
    """
    return {
        table_name: sorted(
            (
                {
                    column: value
                    for column, value in row.items()
                    if column not in {"run", *excluded_columns}
                }
                for row in read_rows(output_directory, table_name)
            ),
            key=repr,
        )
        for table_name in TABLE_SCHEMAS
    }


def run_cli(*arguments, timeout_s=280, **options):
    """Run `millscan` with `arguments`, and return the completed process with its output as text.

    `options` are passed to `subprocess.run`. The exit status is not checked.
    """
    return subprocess.run(
        [*MILLSCAN_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        **options,
    )


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    """Poll `condition`, and return its first truthy result. Fail the test after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout_s} s"
        time.sleep(0.02)
    return value


@contextmanager
def run_in_thread(site, output_directory, **options):
    """Start a live run in a thread, by default on the inline engine, and yield its `Monitor`.

    At the end of the block, the run is stopped and drained, and its exception, if any, is raised.
    """
    monitor, errors = Monitor(), []

    def run_and_record_error():
        try:
            millscan.run(site, output_directory, monitor=monitor, **{"engine": "inline"} | options)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run_and_record_error, daemon=True)
    thread.start()
    try:
        wait_until(lambda: monitor.start_time or errors, 120)
        if not errors:
            yield monitor
    finally:
        monitor.stop_requested = True
        thread.join(60)
    if errors:
        raise errors[0]
    assert not thread.is_alive()


def count_written_frames(monitor):
    """Return the number of frames, of any status, that the run's writer has counted."""
    return monitor.counters.frames.total()


def read_stored_defect_ids(output_directory):
    """Return the IDs of the defects in an interrupted run's tables and in its resume state."""
    rows = read_rows(output_directory, "defects") + read_rows(output_directory, "dismissed")
    defect_ids = {row["defect_id"] for row in rows}
    state = json.loads((output_directory / ".resume.json").read_text())
    for line_name, trackers in state["followers"].items():
        for tracker in trackers:
            defects = list(tracker["piece"]["growing"]) if tracker["piece"] else []
            for track in tracker["tracks"].values():
                defects += [defect for segment in track["strips"] for defect in segment["finds"]]
            defect_ids |= {format_defect_id(line_name, defect["key"]) for defect in defects}
    return defect_ids


def clear_defect_sizes(tables, defect_ids):
    """Return `tables` with null size columns in the rows of `defect_ids` and of their repeats."""
    size_columns = ("x_mm", "y_mm", "width_mm", "length_mm", "area_mm2", "edge_mm")
    repeat_columns = ("x_mm", "start_mm", "end_mm")
    repeats = [
        row | dict.fromkeys(repeat_columns if defect_ids & set(row["defect_ids"]) else ())
        for row in tables["repeats"]
    ]
    return (
        tables
        | {"repeats": repeats}
        | {
            name: [
                row | dict.fromkeys(size_columns if row["defect_id"] in defect_ids else ())
                for row in tables[name]
            ]
            for name in ("defects", "dismissed")
        }
    )


def assert_tables_close(actual, expected):
    """Assert that two results of `read_all_tables` are equal.

    Floats may differ by 0.1%, to allow for the rounding of another CPU.
    """

    def sort_rows(table_rows):
        return sorted(
            table_rows,
            key=lambda row: repr([value for value in row.values() if type(value) is not float]),
        )

    assert actual.keys() == expected.keys()
    for table_name in expected:
        assert len(actual[table_name]) == len(expected[table_name]), table_name
        for row, expected_row in zip(
            sort_rows(actual[table_name]), sort_rows(expected[table_name]), strict=True
        ):
            assert row == {
                column: pytest.approx(value, rel=1e-3) if type(value) is float else value
                for column, value in expected_row.items()
            }, table_name
