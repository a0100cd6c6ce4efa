"""Fault injection that kills random actors and drivers.

For a long run: `python -m tests.actors.faults 100`.
"""

import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from millscan.results.schema import TABLE_SCHEMAS
from millscan.simulation.archive import write_simulated_archive
from millscan.simulation.line import SimulationSettings
from millscan_actors import actors
from tests.benchmarks.common import create_temporary_directory
from tests.helpers import MILLSCAN_COMMAND, read_all_tables, run_inline, wait_until

ACTOR_NAMES = ("Intake", "Source", "Region", "Extract", "Merge", "Classifier", "Writer")
"""Ray names each process after its actor's class, which is one of these followed by `Actor`."""
assert all(hasattr(actors, f"{actor_name}Actor") for actor_name in ACTOR_NAMES)


def list_descendants(process):
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def find_actor_processes(process, actor_name):
    matches = []
    for child in list_descendants(process):
        with suppress(psutil.Error):
            matches += [child] * "".join(child.cmdline()).startswith(f"ray::{actor_name}Actor")
    return matches


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def count_committed_frames(output_directory):
    with suppress(FileNotFoundError):
        return sum(
            pq.read_metadata(part_file).num_rows
            for part_file in (output_directory / "frames").glob("*.parquet")
        )
    return 0


def poll_part_files(output_directory, stop_event, read_errors):
    """Open every visible part file repeatedly. Merging may delete one, but none may be corrupt."""
    while not stop_event.wait(0.2):
        for part_file in (
            part_file
            for table_name in TABLE_SCHEMAS
            for part_file in (output_directory / table_name).glob("*.parquet")
        ):
            try:
                pq.read_metadata(part_file)
            except FileNotFoundError:
                pass
            except Exception as error:
                read_errors.append((part_file, error))


def run_with_faults(site, output_directory, targets, rng, pace_fps):
    """Kill each of `targets` during a paced replay, finish the run, and return the kill counts."""
    command = [
        *MILLSCAN_COMMAND,
        "run",
        str(site),
        "--out",
        str(output_directory),
        "--engine",
        "ray",
    ]
    command += ["--workers", "source=2"]  # disables fusion, so each stage has an actor to kill
    kill_counts, spawned_processes, read_errors, stop_event = (
        Counter(),
        set(),
        [],
        threading.Event(),
    )
    reader_thread = threading.Thread(
        target=poll_part_files, args=(output_directory, stop_event, read_errors), daemon=True
    )
    reader_thread.start()
    driver = None
    try:
        for target in targets:
            if driver is None:
                initial_frame_count = count_committed_frames(output_directory)
                driver = subprocess.Popen(
                    [*command, "--pace", str(pace_fps)], stdout=subprocess.DEVNULL
                )
                wait_until(
                    lambda: (
                        count_committed_frames(output_directory) > initial_frame_count  # noqa: B023
                        or driver.poll() is not None  # noqa: B023
                    ),
                    200,
                )
            time.sleep(rng.uniform(0, 2))
            assert driver.poll() is None, "the run ended before all faults were injected"
            spawned_processes.update(list_descendants(driver))
            if target == "driver":
                driver.kill()
                driver.wait()
                driver = None
            else:
                rng.choice(wait_until(lambda: find_actor_processes(driver, target))).kill()  # noqa: B023
            kill_counts[target] += 1
        if driver:
            spawned_processes.update(list_descendants(driver))
            driver.send_signal(signal.SIGTERM)
            assert driver.wait(200) in {0, 3}
        subprocess.run(command, stdout=subprocess.DEVNULL, timeout=280, check=True)
    finally:
        stop_event.set()
        if driver:
            driver.kill()
    assert not read_errors
    wait_until(lambda: all(map(has_exited, spawned_processes)), 90)
    return kill_counts


def prepare_site_and_reference_run(root_directory, ingots):
    """Simulate an archive, write reference results to `unbroken`, and return the site's path."""
    simulation = SimulationSettings(
        seed=31, lines=2, cameras=2, ingots=ingots, width=384, height=512, marks=1
    )
    write_simulated_archive(root_directory / "in", simulation)
    site = root_directory / "in" / "site.yaml"
    site.write_text(site.read_text() + "commit_every_s: 0.3\n")
    run_inline(site, root_directory / "unbroken")
    return site


if __name__ == "__main__":
    fault_count, fault_rng = int(sys.argv[1]), random.Random(1)
    fault_targets = [
        fault_rng.choice(ACTOR_NAMES) if i % 12 < 11 else "driver" for i in range(fault_count)
    ]
    with create_temporary_directory() as directory:
        site_path = prepare_site_and_reference_run(Path(directory), 3 * fault_count)
        applied_kill_counts = run_with_faults(
            site_path, directory / "out", fault_targets, fault_rng, pace_fps=4
        )
        tables = read_all_tables(directory / "out")
        assert tables == read_all_tables(directory / "unbroken")
        print(
            dict(applied_kill_counts),
            "gave equal tables:",
            {table_name: len(rows) for table_name, rows in tables.items()},
        )
