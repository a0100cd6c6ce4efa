"""Everything that a released millscan stored in format 1 still opens and resumes.

Commit d8d011d wrote `stored/format-1.zip` in the directory `/mill`, from the synthetic frames that
are regenerated here. It omits the networks of `ingot` and `strip`, which equal the bundled ones.
"""

import base64
import json
import shutil
from pathlib import Path

import duckdb
import pytest
import simplejpeg

import millscan
from millscan.core import resources
from millscan.datasets.load import load_dataset
from millscan.finders.detector.inference import detect_in_image
from millscan.queries.catalog import ResultCatalog
from millscan.results.schema import TABLE_SCHEMAS
from tests.helpers import (
    assert_tables_close,
    clear_defect_sizes,
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    read_stored_defect_ids,
    run_cli,
    run_inline,
    save_as_frames,
)


@pytest.fixture
def mill_directory(tmp_path):
    """The unpacked archive, with its frames and networks restored and `/mill` replaced."""
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format-1.zip", tmp_path)
    for index in range(3):
        plate = draw_surface(1024, 512, side_px=40, end_px=60, seed=index)
        save_as_frames(
            draw_pit(draw_pit(plate, 200, 250 + 256 * index), 300, 510),
            tmp_path / "in" / f"plate-{index}",
        )
    for name in ("ingot", "strip"):
        shutil.copy(resources.MODELS_DIRECTORY / name / "model.onnx", tmp_path / name)
    for manifest_path in tmp_path.glob("*/millscan-run.json"):
        manifest_path.write_text(manifest_path.read_text().replace('"/mill/', f'"{tmp_path}/'))
    state = json.loads((state_path := tmp_path / "unfinished" / ".resume.json").read_text())
    position = state["followers"]["mill"][0]["tracks"]["top"]["position"]
    last_file = base64.urlsafe_b64decode(position["last_file"]).replace(b"/mill", bytes(tmp_path))
    position["last_file"] = base64.urlsafe_b64encode(last_file).decode()
    state_path.write_text(json.dumps(state))
    return tmp_path


@pytest.mark.slow
def test_results_and_labels_open_in_every_command(mill_directory):
    output_directory, defect_count = (
        mill_directory / "finished",
        len(read_rows(mill_directory / "finished", "defects")),
    )
    expected = {path: path.read_bytes() for path in output_directory.rglob("*.parquet")}
    assert (
        run_cli("report", output_directory).returncode
        == run_cli("export", output_directory, "--out", mill_directory / "csv").returncode
        == 0
    )
    assert (
        len((mill_directory / "csv" / "defects.csv").read_text().splitlines())
        == 1 + defect_count
        > 5
    )
    labeled_rows = ResultCatalog(output_directory).query_rows(
        "SELECT given FROM reviewed WHERE who = 'first shift' ORDER BY 1"
    )
    assert [row["given"] for row in labeled_rows] == ["background", "pit"]
    assert load_dataset(output_directory).recipe.name == "ingot"

    (mill_directory / "rules.yaml").write_text("grading: {rules: [{name: any, verdict: reject}]}")
    assert millscan.regrade(
        output_directory, mill_directory / "regraded", mill_directory / "rules.yaml"
    ) == {"reject": 3}
    assert millscan.compare(output_directory, mill_directory / "regraded")["pieces"]["changed"]
    assert expected == {path: path.read_bytes() for path in output_directory.rglob("*.parquet")}


def test_run_interrupted_within_piece_resumes(mill_directory):
    output_directory = mill_directory / "unfinished"
    assert len(read_rows(output_directory, "pieces")) == 1
    stored_ids = read_stored_defect_ids(output_directory)  # they keep their stored sizes
    assert run_inline(mill_directory / "site.yaml", output_directory).finished
    run_inline(mill_directory / "site.yaml", mill_directory / "uninterrupted")
    ignored_columns = {
        "source",
        "time",
        "end_time",
        "recipe_hash",
        "format_version",
        "detail",
        "doubt",
    }
    ignored_columns |= {"setup", "attributes", "outlines", "row", "picture"}
    ignored_columns.add("strength")  # the stored values used that release's constants
    assert_tables_close(
        clear_defect_sizes(read_all_tables(output_directory, ignored_columns), stored_ids),
        clear_defect_sizes(
            read_all_tables(mill_directory / "uninterrupted", ignored_columns), stored_ids
        ),
    )
    pixels = [
        sorted(
            simplejpeg.decode_jpeg(row["picture"]).tobytes()
            for row in read_rows(directory, "defects")
        )
        for directory in (output_directory, mill_directory / "uninterrupted")
    ]
    assert pixels[0] == pixels[1]  # decoded, since current thumbnails also hold a JPEG comment
    manifest = json.loads((output_directory / "millscan-run.json").read_text())
    assert (manifest["format"], len(manifest["earlier"])) == (3, 1)
    for name in TABLE_SCHEMAS:  # DuckDB takes its columns from the first file
        run_ids = duckdb.sql(
            f"SELECT DISTINCT run FROM '{output_directory}/{name}/*.parquet'"
        ).fetchall()
        assert set(run_ids) <= {(manifest["run"],)}


@pytest.mark.parametrize(
    ("recipe", "model"),
    [("calibrated.yaml", None), ("learnt.yaml", None), (None, "ingot"), (None, "strip")],
)
def test_recipes_and_models_separate_pit_from_clean_metal(mill_directory, recipe, model):
    inspector = millscan.Inspector(
        recipe and mill_directory / recipe, model and mill_directory / model
    )
    assert inspector.inspect(draw_surface()).defects == []
    assert inspector.inspect(draw_pit(draw_surface(), 200, 100, 12)).defects


def test_stored_detector_initializes_training(mill_directory):
    from millscan.learn.training.detector.fit import DetectorTrainer, create_initial_network

    shutil.copy(resources.MODELS_DIRECTORY / "strip" / "model.keras", mill_directory / "strip")
    network = create_initial_network(
        ["dent", "inclusion", "patches"], "fcn", mill_directory / "strip", 0
    )
    assert len(
        detect_in_image(
            draw_pit(draw_surface(), 200, 100, 12), DetectorTrainer(network, 192, 1, 1e-3), 0.1
        ).xyxy
    )
