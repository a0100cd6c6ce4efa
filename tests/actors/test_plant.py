"""Two live lines and three products on Ray, through two recipe reloads and a killed driver."""

import json
import signal
import subprocess
import threading
from itertools import count

import numpy as np
import pytest

from tests.actors.faults import count_committed_frames
from tests.engine.test_changes import draw_pitted_plate, write_recipe_with_rule
from tests.helpers import MILLSCAN_COMMAND, read_rows, run_cli, save_image, wait_until, write_yaml

pytestmark = pytest.mark.slow


PRODUCTS = ("can", "foil", "lid")


def write_camera_frames(root_directory, stop_event, written_pieces):
    """Write pieces to the watched directories until `stop_event`, and record their numbers."""
    for piece_number in count():
        product = PRODUCTS[piece_number % 3]
        for index, frame in enumerate(np.split(draw_pitted_plate(piece_number), 4), 1):
            for camera in ("one/top", "one/low", "two/top"):
                piece_directory = root_directory / camera / f"{piece_number:04}_{product}"
                if index == 1 and camera == "two/top":
                    piece_directory.mkdir()
                    (piece_directory / "order.json").write_text(json.dumps({"product": product}))
                save_image(piece_directory / f"{index}.bmp", frame)
            stop_event.wait(0.12)
        written_pieces.append(piece_number)
        if stop_event.is_set():
            return


def test_every_piece_is_graded_once_under_single_recipe(tmp_path):
    cameras = {"top": {"watch": "one/top"}, "low": {"watch": "one/low", "face": "bottom"}}
    lines = {
        "one": {"cameras": cameras, "attributes": {"pattern": "_(?P<product>.+)"}},
        "two": {"cameras": {"top": {"watch": "two/top"}}, "attributes": {"file": "order.json"}},
    }
    for line in lines.values():
        line["pieces"] = {"by": "folder"}
        for camera in line["cameras"].values():
            (tmp_path / camera["watch"]).mkdir(parents=True)
    for name in PRODUCTS:
        write_recipe_with_rule(tmp_path / f"{name}.yaml", "rework")
    products = {name: {"recipe": f"{name}.yaml"} for name in PRODUCTS}
    site = {"lines": lines, "products": products, "live": {"settle_s": 0.1}, "commit_every_s": 0.3}
    output_directory, stop_event, written_pieces = tmp_path / "out", threading.Event(), []
    command = [
        *MILLSCAN_COMMAND,
        "run",
        str(write_yaml(tmp_path / "site.yaml", site)),
        "--out",
        str(output_directory),
    ]

    def read_can_verdicts():
        try:
            return [
                row["verdict"]
                for row in read_rows(output_directory, "pieces")
                if row["product"] == "can"
            ]
        except OSError:  # the part files are being merged
            return []

    camera = threading.Thread(
        target=write_camera_frames, args=(tmp_path, stop_event, written_pieces)
    )
    driver = subprocess.Popen(command)
    try:
        wait_until((output_directory / ".intake").exists, 200)
        camera.start()
        wait_until(read_can_verdicts, 100)
        write_recipe_with_rule(tmp_path / "can.yaml", "reject", shrink=4)
        assert run_cli("reload", output_directory).returncode == 0
        wait_until(lambda: "reject" in read_can_verdicts())
        driver.kill()
        driver.wait()
        initial_frame_count, driver = (
            count_committed_frames(output_directory),
            subprocess.Popen(command),
        )
        wait_until(lambda: count_committed_frames(output_directory) > initial_frame_count, 200)
        write_recipe_with_rule(tmp_path / "can.yaml", "hold", model="ingot")
        driver.send_signal(signal.SIGHUP)
        wait_until(lambda: "hold" in read_can_verdicts(), 100)
        stop_event.set()
        camera.join()
        wait_until(lambda: count_committed_frames(output_directory) == 12 * len(written_pieces))
        driver.terminate()
        assert driver.wait(100) == 0
    finally:
        stop_event.set()
        driver.kill()

    pieces, frames = read_rows(output_directory, "pieces"), read_rows(output_directory, "frames")
    assert len({row["source"] for row in frames}) == len(frames)
    assert {row["status"] for row in frames} == {"inspected"}
    assert len({row["run"] for row in frames}) == 1
    for line in lines:
        line_pieces = [row for row in pieces if row["line"] == line]
        assert [row["piece"] for row in line_pieces] == [
            f"{piece_number:04}_{PRODUCTS[piece_number % 3]}"
            for piece_number in written_pieces[:-1]
        ]
        assert all(row["piece"].endswith(row["product"]) for row in line_pieces)
        assert {row["verdict"] for row in line_pieces if row["product"] != "can"} == {"rework"}
        verdicts = [row["verdict"] for row in line_pieces if row["product"] == "can"]
        assert verdicts == sorted(verdicts, key=["rework", "reject", "hold"].index)
    setups = {(row["line"], row["pass_id"]): row["setup"] for row in pieces}
    for row in (*frames, *read_rows(output_directory, "defects")):
        assert setups.get((row["line"], row["pass_id"]), row["setup"]) == row["setup"]
    assert len({row["recipe_hash"] for row in pieces if row["product"] == "can"}) == 3
