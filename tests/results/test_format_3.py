"""Everything that commit 86b9da3 stored still opens and resumes.

That commit wrote `stored/format-3.tar.xz` in the directory `/mill`, from the synthetic frames of
`stored/inputs.py`. It holds results and resume state in format 3, labels in format 2, and models,
recipes and a training checkpoint in format 1.
"""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import simplejpeg

import millscan
from millscan.datasets.load import load_dataset
from millscan.learn.training.options import TrainingOptions
from millscan.learn.training.train import train_classifier
from millscan.queries.catalog import ResultCatalog
from millscan.results.decisions import DecisionStore
from millscan.results.labels import LabelStore
from tests.helpers import (
    assert_tables_close,
    clear_defect_sizes,
    count_written_frames,
    read_all_tables,
    read_rows,
    read_stored_defect_ids,
    run_cli,
    run_in_thread,
    run_inline,
    wait_until,
)
from tests.stored import inputs

# Paths, file times, and hashes that cover the release's constants.
VOLATILE_COLUMNS = {"source", "time", "end_time", "recipe_hash", "setup"}


@pytest.fixture(scope="module")
def unpacked_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-3")
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format-3.tar.xz", directory)
    inputs.write_replay_frames(directory)
    inputs.write_live_frames(directory, range(7))
    return directory


@pytest.fixture
def mill_directory(unpacked_directory, tmp_path):
    """A copy of the stored directory, with `/mill` replaced in every file that a resume reads."""
    shutil.copytree(unpacked_directory, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace('"/mill/', f'"{tmp_path}/'))
    for path in tmp_path.glob("*/.resume.json"):
        state = json.loads(path.read_text())
        for (tracker,) in state["followers"].values():
            for position in (track["position"] for track in tracker["tracks"].values()):
                last_file = base64.urlsafe_b64decode(position["last_file"])
                last_file = last_file.replace(b"/mill", bytes(tmp_path), 1)
                position["last_file"] = base64.urlsafe_b64encode(last_file).decode()
        path.write_text(json.dumps(state))
    for path in tmp_path.rglob("seen.sqlite"):
        with closing(sqlite3.connect(path)) as database, database:
            query = "UPDATE files SET path = CAST(? || substr(path, length('/mill') + 1) AS BLOB)"
            database.execute(query, (str(tmp_path),))
    return tmp_path


def read_comparable_rows(output_directory):
    """Return all rows but those of `coil-1`, whose int8 network rounds differently on each CPU."""
    tables = {
        name: [row for row in table_rows if row["piece"] != "coil-1"]
        for name, table_rows in read_all_tables(output_directory, VOLATILE_COLUMNS).items()
    }
    for row in tables["defects"] + tables["dismissed"]:
        row["picture"] = simplejpeg.decode_jpeg(row["picture"]).tobytes()
    return tables


def test_replay_resumes_with_finished_defects_of_open_pieces(mill_directory):
    output_directory = mill_directory / "unfinished"
    stored_tables = read_all_tables(output_directory)
    stored_ids = read_stored_defect_ids(output_directory)  # they keep their stored sizes
    assert len(stored_tables["pieces"]) == 2
    assert any((output_directory / ".resume").iterdir())

    assert run_inline(mill_directory / "site.yaml", output_directory).finished

    for name, table_rows in read_all_tables(output_directory).items():
        assert all(row in table_rows for row in stored_tables[name])
    run_inline(mill_directory / "site.yaml", mill_directory / "uninterrupted")
    assert_tables_close(
        clear_defect_sizes(read_comparable_rows(output_directory), stored_ids),
        clear_defect_sizes(read_comparable_rows(mill_directory / "uninterrupted"), stored_ids),
    )
    coil = next(row for row in read_rows(output_directory, "pieces") if row["piece"] == "coil-2")
    assert coil["defects"] > 250


def test_finished_replay_gains_no_rows_when_run_again(mill_directory):
    expected = read_all_tables(mill_directory / "finished")
    assert run_inline(mill_directory / "site.yaml", mill_directory / "finished").new_frames == 0
    assert read_all_tables(mill_directory / "finished") == expected


def test_live_run_resumes_with_undelivered_alarms_and_announcements(mill_directory, monkeypatch):
    stored_alarms = json.loads((mill_directory / "live/.resume.json").read_text())["undelivered"]
    assert len(stored_alarms) == 3
    sent_alarms = []
    monkeypatch.setattr(
        "millscan.monitor.alarms.mqtt.MqttOutput.send_message",
        lambda _, alarm: sent_alarms.append(alarm),
    )
    with run_in_thread(mill_directory / "live.yaml", mill_directory / "live") as monitor:
        inputs.write_live_frames(mill_directory, range(7, 12))
        wait_until(lambda: count_written_frames(monitor) == 12)

    assert sent_alarms[:3] == list(stored_alarms.values())
    assert len({alarm["id"] for alarm in sent_alarms}) == len(sent_alarms) == 6
    pieces = sorted(read_rows(mill_directory / "live", "pieces"), key=lambda row: row["piece"])
    assert [(row["piece"], row["verdict"], row["defects"], row["coverage"]) for row in pieces] == [
        (name, "reject", 4, 1) for name in ("P-1", "P-2", "P-3")
    ]
    assert json.loads(pieces[1]["attributes"]) == {"alloy": "8011"}


def test_labels_and_decisions_are_complete_and_can_be_undone(mill_directory):
    output_directory = mill_directory / "finished"

    def get_labels():
        query = "SELECT given, who, kind FROM reviewed WHERE who IS NOT NULL ORDER BY 1"
        return [tuple(row.values()) for row in ResultCatalog(output_directory).query_rows(query)]

    assert get_labels() == [
        ("background", "first shift", "defects"),
        ("pit", "first shift", "defects"),
        ("roll mark", "first shift", "defects"),
        ("stain", "second shift", "drawn"),
    ]
    LabelStore(output_directory).undo_action("first shift", 2)  # the renaming of `dent`
    assert ("dent", "first shift", "defects") in get_labels()
    decisions = DecisionStore(output_directory).read_decisions("run").to_pylist()
    assert [(row["piece"], row["decision"], row["reason"]) for row in decisions] == [
        ("coil-1", "rework", "grind the pit"),
        ("coil-1", "release", "ground and checked"),
    ]


@pytest.mark.slow
def test_results_open_in_every_command_and_stay_unchanged(mill_directory):
    output_directory = mill_directory / "finished"
    expected = {path: path.read_bytes() for path in output_directory.rglob("*.parquet")}

    assert run_cli("report", output_directory).returncode == 0
    assert run_cli("export", output_directory, "--out", mill_directory / "csv").returncode == 0
    line_count = len((mill_directory / "csv/defects.csv").read_text().splitlines())
    assert line_count == 1 + len(read_rows(output_directory, "defects"))
    export = run_cli("export", output_directory, "--to", f"sqlite:///{mill_directory}/plant.db")
    assert export.returncode == 0, export.stderr
    with closing(sqlite3.connect(mill_directory / "plant.db")) as database:
        assert database.execute("SELECT count(*) FROM millscan_pieces").fetchone() == (5,)

    (mill_directory / "rules.yaml").write_text("grading: {rules: [{name: any, verdict: reject}]}")
    verdict_counts = millscan.regrade(
        output_directory, mill_directory / "regraded", mill_directory / "rules.yaml"
    )
    assert sum(verdict_counts.values()) == 5
    assert millscan.compare(output_directory, mill_directory / "regraded")["pieces"]["changed"]
    assert expected == {path: path.read_bytes() for path in expected}


@pytest.mark.parametrize(
    ("recipe", "model"), [("calibrated.yaml", None), ("thresholds.yaml", None), (None, "detector")]
)
def test_recipes_and_detector_separate_pit_from_clean_metal(unpacked_directory, recipe, model):
    inspector = millscan.Inspector(
        recipe and unpacked_directory / recipe, model and unpacked_directory / model
    )
    image = inputs.draw_metal(256, 512, seed=99)
    assert inspector.inspect(image).defects == []
    (defect,) = inspector.inspect(inputs.draw_pits(image, [(200, 100)], 10)).defects
    assert defect.x0 < 200 < defect.x1 and defect.y0 < 100 < defect.y1


def test_recipes_stored_with_results_load(mill_directory):
    paths = sorted((mill_directory / "finished/settings/recipes").glob("*.yaml"))
    assert len(paths) == 3
    for path in paths:
        assert millscan.Inspector(path).inspect(inputs.draw_metal(256, 512, 99)).defects == []


def test_classifier_labels_new_images(unpacked_directory):
    images = [
        inputs.draw_pits(inputs.draw_metal(32, 32, 999), centers, 5) for centers in ([], [(16, 16)])
    ]
    answers = millscan.Classifier(unpacked_directory / "classifier").classify(images)
    assert [answer.label for answer in answers] == ["good", "pit"]


@pytest.mark.slow
def test_training_resumes_from_checkpoint(mill_directory):
    inputs.write_class_images(mill_directory / "classes")
    messages = []
    train_classifier(
        load_dataset(mill_directory / "classes"),
        mill_directory / "interrupted",
        TrainingOptions(size=32, steps=8),
        on_progress=lambda message, _: messages.append(message),
    )
    assert "Resuming at step 4 of 8" in messages
    assert (mill_directory / "interrupted/model.onnx").exists()
