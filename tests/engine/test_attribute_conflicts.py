"""Pieces whose attributes conflict, are corrected, or were never announced."""

import json

import pytest

from millscan.ingest.attributes import read_sidecar_attributes
from tests.helpers import (
    count_written_frames,
    draw_surface,
    read_rows,
    run_in_thread,
    run_inline,
    save_as_frames,
    wait_until,
    write_yaml,
)

PRODUCTS = {"foil": {"when": {"alloy": "8011"}}, "other": {"when": {}}}


def write_site(directory, cameras, **line):
    for camera in cameras.values():
        (directory / (camera.get("watch") or camera["source"])).mkdir(exist_ok=True)
        camera["mm_per_px"] = 1
    line = {"pieces": {"by": "folder"}, "cameras": cameras} | line
    live = {"settle_s": 0.05}
    return write_yaml(
        directory / "site.yaml",
        {"lines": {"mill": line}, "products": PRODUCTS, "live": live, "commit_every_s": 0},
    )


def save_piece(directory, seed=0, order=None):
    if order:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "order.json").write_text(order)
    save_as_frames(draw_surface(512, 512, side_px=40, end_px=60, seed=seed), directory)


def read_doubts(directory):
    return {row["piece"]: row["doubt"] for row in read_rows(directory / "out", "pieces")}


def test_conflict_holds_piece_only_if_attribute_determines_product_or_size(tmp_path):
    orders = {
        "a": ('{"width": 400}', '{"width": 200}'),
        "b": ('{"width": 400, "alloy": 8011.0, "alloy": "3104"}', None),
        "c": ('{"width": 400, "alloy": "8011", "face": 1}', '{"face": 2}'),
        "d": ('{"width": 400}', '{"alloy": '),
    }
    for index, (name, (top_order, low_order)) in enumerate(orders.items()):
        save_piece(tmp_path / "top" / name, index, top_order)
        save_piece(tmp_path / "low" / name, index + 10, low_order)
    cameras = {"top": {"source": "top"}, "low": {"source": "low", "face": "bottom"}}
    site = write_site(tmp_path, cameras, attributes={"file": "order.json", "width_from": "width"})
    run_inline(site, tmp_path / "out")
    doubts = read_doubts(tmp_path)
    assert doubts.pop("d").startswith("unknown product: order.json cannot be read")
    assert doubts["a"].startswith("unknown size: width is given as")
    assert {"200", "400"} <= set(doubts.pop("a").split())
    assert doubts == {"b": "wrong recipe: alloy is given as 8011.0 and as 3104", "c": None}


@pytest.mark.parametrize("ending", ["marker", "next piece", "restart"])
def test_sidecar_corrected_after_last_frame_holds_piece(tmp_path, ending):
    pieces = {"by": "folder"} | ({"end_marker": "END"} if ending == "marker" else {})
    site = write_site(
        tmp_path, {"top": {"watch": "in"}}, attributes={"file": "order.json"}, pieces=pieces
    )

    def correct_and_end_piece(monitor):
        (tmp_path / "in/a/order.json").write_text('{"alloy": "8011"}')
        if ending == "marker":
            (tmp_path / "in/a/END").touch()
        else:
            save_piece(tmp_path / "in/b", 1, '{"alloy": "5182"}')
        wait_until(lambda: monitor.counters.pieces)

    save_piece(tmp_path / "in/a", order='{"alloy": "3104"}')
    with run_in_thread(site, tmp_path / "out") as monitor:
        wait_until(lambda: count_written_frames(monitor) == 2)
        if ending != "restart":
            correct_and_end_piece(monitor)
    if ending == "restart":
        with run_in_thread(site, tmp_path / "out") as monitor:
            correct_and_end_piece(monitor)
    assert read_doubts(tmp_path)["a"] == "wrong recipe: alloy is given as 3104 and as 8011"


@pytest.mark.parametrize("piece_mode", ["folder", "belt"])
def test_unannounced_piece_is_held_despite_catch_all_product(tmp_path, piece_mode):
    site = write_site(
        tmp_path, {"top": {"watch": "in"}}, pieces={"by": piece_mode, "min_gap_mm": 40}
    )
    with run_in_thread(site, tmp_path / "out") as monitor:
        monitor.announce_piece("mill", "a", {"alloy": "5182"})
        for seed, name in enumerate("abc"):
            save_piece(tmp_path / "in" / name, seed)
        wait_until(lambda: monitor.counters.pieces.total() >= 2)
    assert [
        (row["verdict"], row["doubt"]) for row in read_rows(tmp_path / "out", "pieces")[:2]
    ] == [
        ("pass", None),
        ("hold", "unknown product: no message announced its alloy"),
    ]


def test_message_overrides_conflicting_sidecar_values(tmp_path):
    site = write_site(tmp_path, {"top": {"watch": "in"}}, attributes={"file": "order.json"})
    with run_in_thread(site, tmp_path / "out") as monitor:
        monitor.announce_piece("mill", "a", {"alloy": "8011"})
        wait_until(
            lambda: (path := tmp_path / "out/.resume.json").exists() and "8011" in path.read_text()
        )
        for seed, name in enumerate("ab"):
            save_piece(tmp_path / "in" / name, seed, '{"alloy": "8011", "alloy": "3104"}')
        wait_until(lambda: monitor.counters.pieces)
    row = read_rows(tmp_path / "out", "pieces")[0]
    assert (row["verdict"], json.loads(row["attributes"])) == ("pass", {"alloy": "8011"})


def test_line_break_in_csv_cell_becomes_space(tmp_path):
    (tmp_path / "p.csv").write_bytes(b'customer;alloy\r\n"Acme,\nFoil, Inc";3104\r\n')
    assert read_sidecar_attributes([tmp_path], "p.csv", "") == {
        "customer": "Acme, Foil, Inc",
        "alloy": "3104",
    }
