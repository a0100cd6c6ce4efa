"""Runs one scenario, and compares millscan's verdicts with the ground truth."""

import random
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.benchmarks.common import create_temporary_directory
from tests.helpers import read_rows, write_yaml
from tests.plant.operations import CLOSING_FRAME_COUNT, OPERATIONS, write_recipe
from tests.plant.production import create_site_settings, produce_pieces
from tests.plant.scenario import HARMLESS_EVENTS, SimulatedPiece, draw_scenario


@dataclass
class ScenarioResult:
    """The broken invariants, and the number of pieces that were `good`, `bad` or `undecided`."""

    violations: list[str] = field(default_factory=list)
    piece_counts: Counter = field(default_factory=Counter)


def run_scenario(seed, directory):
    """Simulate the scenario `seed` in the empty `directory`, and return its `ScenarioResult`."""
    scenario = draw_scenario(seed)
    checked_count = len(scenario.pieces)
    if scenario.operation == "live":
        last = scenario.pieces[-1]
        scenario.pieces.append(
            SimulatedPiece(f"p9-{last.product.name}", last.product, CLOSING_FRAME_COUNT)
        )
    pieces = produce_pieces(scenario)
    for camera in scenario.cameras:
        (directory / "in" / camera.name).mkdir(parents=True)
    write_recipe(directory, scenario)
    write_yaml(directory / "site.yaml", create_site_settings(scenario))
    files = sorted((file for piece in pieces for file in piece.files), key=lambda f: f.time_index)
    OPERATIONS[scenario.operation](directory, scenario, files, random.Random(seed))

    result, rows_by_piece = ScenarioResult(), _read_final_rows(scenario, pieces, directory)
    for index, piece in enumerate(pieces[:checked_count]):
        rows = rows_by_piece[index]
        verdicts = [row["verdict"] for row in rows]
        if set(piece.truth.events) - set(HARMLESS_EVENTS):
            kind, is_correct = "bad", bool(verdicts) and "pass" not in verdicts
        elif _shares_boundary_loss(scenario, pieces, index):
            kind, is_correct = "undecided", bool(verdicts)
        else:
            kind, is_correct = "good", verdicts == ["pass"]
        result.piece_counts[kind] += 1
        if not is_correct:
            outcomes = [(row["verdict"], row["rule"]) for row in rows]
            result.violations.append(
                f"seed {seed} ({scenario.grouping}, {scenario.ending}, {scenario.operation}): "
                f"{kind} piece {piece.truth.name} with {piece.truth.events} got {outcomes}"
            )
    return result


def run_in_temporary_directory(seed):
    """Return the result of the scenario `seed`, with any exception as a violation."""
    with create_temporary_directory() as directory:
        try:
            return run_scenario(seed, directory)
        except Exception:
            return ScenarioResult([f"seed {seed} raised {traceback.format_exc(-2)}"])


def _shares_boundary_loss(scenario, pieces, index):
    """Return whether frames are bad between this piece and a neighbor, and could belong to either."""
    neighbors = pieces[max(index - 1, 0) : index] + pieces[index + 1 : index + 2]
    is_ambiguous = scenario.grouping == "belt" or (
        scenario.has_running_counter and scenario.ending != "visible"
    )
    return is_ambiguous and any(neighbor.has_boundary_loss for neighbor in neighbors)


def _read_final_rows(scenario, pieces, directory):
    """Return, for each of `pieces`, the rows of the `pieces` table that no later row continues."""
    rows = read_rows(directory / "out", "pieces")
    successors = {row["continues"]: row["pass_id"] for row in rows}
    final_rows = [row for row in rows if row["pass_id"] not in successors]
    if scenario.grouping != "belt":
        return [[row for row in final_rows if row["piece"] == piece.truth.name] for piece in pieces]
    pass_ids = {}
    for row in read_rows(directory / "out", "frames"):
        pass_id = row["pass_id"]
        while pass_id and pass_id in successors:
            pass_id = successors[pass_id]
        pass_ids[Path(row["source"] or "").parts[-2:]] = pass_id
    return [
        [
            row
            for row in final_rows
            if any(
                file.has_metal and pass_ids.get(Path(file.path).parts) == row["pass_id"]
                for file in piece.files
            )
        ]
        for piece in pieces
    ]
