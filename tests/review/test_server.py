"""HTTP tests of the review server, and of the datasets built from its labels."""

import json
import os
import re
import shutil
import sqlite3
import threading
import urllib.request
from contextlib import closing, suppress
from http.client import HTTPException

import cv2
import numpy as np
import pytest

import millscan
from millscan.datasets.load import load_dataset
from millscan.datasets.reviewed import export_coco
from millscan.queries.catalog import ResultCatalog
from millscan.results.read import open_table
from millscan.results.run_manifest import read_run_manifest
from millscan.results.store import ResultStore
from millscan.review.access_control import AccessController
from millscan.review.server import create_app
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    save_image,
    wait_until,
    write_site_file,
)
from tests.review.mill import run_review_server, write_plates

ACCESS_TOKEN = "a secret of some length"
FRAME_QUERY = {"line": "line-1", "camera": "camera-1", "frame": 0}
DRAW_BODY = FRAME_QUERY | {"who": "a", "key": "0123abcd"}


@pytest.fixture
def output_directory(tmp_path):
    write_plates(tmp_path / "plates", 6)
    (tmp_path / "plates" / "plate-05" / "2.bmp").write_bytes(b"")
    run_inline(tmp_path / "plates", tmp_path / "out", continuous=True)
    return tmp_path / "out"


def create_client(output_directory, host="127.0.0.1", token=None):
    return create_app(output_directory, AccessController(host, token)).test_client()


def read_defect_ids(output_directory):
    return [defect["defect_id"] for defect in read_rows(output_directory, "defects")]


def post_label(client, ids, label, who="first shift", **options):
    return client.post("/api/label", json={"who": who, "ids": ids, "label": label}, **options)


def query_review_database(output_directory, sql="SELECT defect_id, label FROM current"):
    with closing(sqlite3.connect(output_directory / "review.sqlite")) as db:
        return db.execute(sql).fetchall()


def test_piece_list_applies_filters_and_map_shows_gap(output_directory):
    client = create_client(output_directory)

    def list_piece_names(**filters):
        return sorted(re.findall(r">(plate-\d+)<", client.get("/", query_string=filters).text))

    assert len(list_piece_names(line="line-1", since="2001-01-01T00:00")) == 6
    assert list_piece_names(verdict="incomplete") == list_piece_names(name="TE-05") == ["plate-05"]
    assert (
        list_piece_names(until="2001-01-01T00:00")
        == list_piece_names(line="other")
        == list_piece_names(name="%")
        == []
    )
    page_html = client.get("/piece", query_string={"line": "line-1", "pass_id": "camera-1/10"}).text
    assert "url(#gap)" in page_html and "unreadable" in page_html


@pytest.mark.parametrize(
    ("url", "expected_status"),
    [
        ("/?since=yesterday", 400),
        ("/?page=99&endpoint=x&_external=1", 200),
        ("/piece?line=line-1&pass_id=none", 404),
        ("/find?id=../millscan-run.json", 404),
        ("/frame?line=line-1&camera=camera-1&frame=11", 200),
        ("/frame.jpg?line=line-1&camera=camera-1&frame=11", 404),
        ("/frame.jpg?line=line-1&camera=../../plates&frame=0", 404),
        (f"/frame?line=line-1&camera=camera-1&frame={10**30}", 400),
        ("/static/../labels.py", 404),
        ("/review.sqlite", 404),
    ],
)
def test_server_serves_only_resources_referenced_by_results(output_directory, url, expected_status):
    assert create_client(output_directory).get(url).status_code == expected_status


def test_undo_reverts_only_own_action_and_preserves_history(output_directory):
    client, (first_id, second_id, *_), tables_before = (
        create_client(output_directory),
        read_defect_ids(output_directory),
        read_all_tables(output_directory),
    )
    post_label(client, [first_id], "=1+1 <b>")
    action = post_label(client, [first_id, second_id], "Pit", who="second shift").json["action"]
    assert post_label(client, [second_id], " pit ").json["labels"] == {second_id: "Pit"}
    for _ in range(2):  # a retry, as after a lost response
        undo_response = client.post("/api/undo", json={"who": "second shift", "action": action})
        assert undo_response.json["labels"] == {first_id: "=1+1 <b>", second_id: "Pit"}
    assert client.post("/api/undo", json={"who": "second shift", "action": 1}).status_code == 400
    assert (
        len(
            query_review_database(
                output_directory,
                "SELECT * FROM labels JOIN actions USING (action) WHERE time_us > 0",
            )
        )
        == 4
    )
    page_html = client.get("/find", query_string={"id": first_id}).text
    assert "=1+1 &lt;b&gt;" in page_html and "undone" in page_html and "1 <b>" not in page_html
    assert read_all_tables(output_directory) == tables_before


def test_invalid_mutation_is_rejected_atomically(output_directory):
    client, ids = create_client(output_directory), read_defect_ids(output_directory)
    responses = [
        post_label(client, ids, label) for label in (" ", "Unknown", "a\nb", "x" * 99, None)
    ]
    responses += [
        post_label(client, ids, "pit", who=" "),
        post_label(client, [*ids, "other"], "pit"),
    ]
    responses += [
        client.post("/api/draw", json=DRAW_BODY | {"label": "pit", "box": [5, 5, 9000, 9]})
    ]
    assert [response.status_code for response in responses] == [400] * 6 + [404, 400]
    assert query_review_database(output_directory, "SELECT * FROM actions") == []


def test_cross_origin_requests_and_unknown_hosts_are_rejected(output_directory):
    client, ids = create_client(output_directory), read_defect_ids(output_directory)
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "http://localhost:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "other.test"},
    ):
        assert post_label(client, ids, "pit", headers=headers).status_code == 403
    assert client.get("/", headers={"Host": "localhost.other.test"}).status_code == 403
    assert (
        client.post("/api/undo", data='{"who": "a"}', content_type="text/plain").status_code == 415
    )
    assert query_review_database(output_directory) == []
    assert post_label(client, ids, "pit", headers={"Origin": "http://localhost"}).status_code == 200


def test_non_loopback_host_requires_token(output_directory):
    for token in (None, "short"):
        with pytest.raises(millscan.ConfigError, match="token"):
            AccessController("0.0.0.0", token)
    client = create_client(output_directory, "0.0.0.0", ACCESS_TOKEN)
    for url in ("/", "/api/version", "/frame.jpg", "/?token=wrong", "/?token=\N{SNOWMAN}"):
        assert client.get(url).status_code == 401
    assert client.get("/", headers={"Authorization": f"Bearer {ACCESS_TOKEN}"}).status_code == 200
    assert client.post("/", data={"token": ACCESS_TOKEN}).location == "/"
    assert "plate-01" in client.get("/").text


def test_acknowledged_labels_survive_concurrent_writes_and_server_kill(output_directory):
    ids, acknowledged_labels = read_defect_ids(output_directory), []

    def post_labels(base_url, reviewer_name):
        with suppress(OSError, HTTPException):
            for i in range(10_000):
                body = {
                    "who": reviewer_name,
                    "ids": ids[i % 9 :][:3],
                    "label": f"{reviewer_name} {i}",
                }
                request = urllib.request.Request(
                    f"{base_url}api/label",
                    json.dumps(body).encode(),
                    {"Content-Type": "application/json"},
                )
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
                acknowledged_labels.append(body["label"])

    with run_review_server(output_directory) as (base_url, server):
        threads = [
            threading.Thread(target=post_labels, args=(base_url, reviewer_name))
            for reviewer_name in "ab"
        ]
        for thread in threads:
            thread.start()
        wait_until(lambda: len(acknowledged_labels) > 100)
        server.kill()
        for thread in threads:
            thread.join()
    stored_counts = dict(
        query_review_database(output_directory, "SELECT label, count(*) FROM labels GROUP BY label")
    )
    assert {name[0] for name in acknowledged_labels} == {"a", "b"}
    assert set(acknowledged_labels) <= set(stored_counts)
    assert set(stored_counts.values()) == {3}


def test_overwritten_source_frame_is_rejected(output_directory):
    client, path = (
        create_client(output_directory),
        output_directory.parent / "plates" / "plate-00" / "1.bmp",
    )
    post_label(client, read_defect_ids(output_directory)[:9], "stain")
    for image, expected_status in ((cv2.imread(str(path), 0), 200), (draw_surface(256, 768), 404)):
        os.utime(save_image(path, image), (0, 0))
        assert client.get("/frame.jpg", query_string=FRAME_QUERY).status_code == expected_status
    dataset = load_dataset(output_directory)
    assert len(list(dataset.read_samples())) == len(dataset.samples) - 1
    assert "no longer the picture" in dataset.problems.format_lines()[0]


def test_label_propagates_across_frame_seam_and_overlapping_camera(tmp_path):
    plate = draw_pit(draw_pit(draw_surface(512, 900), 450, 256, 20), 100, 100)
    save_as_frames(plate[:, :500], tmp_path / "left" / "a")
    save_as_frames(np.roll(plate, 10, axis=0)[:, 400:], tmp_path / "right" / "a")
    cameras = {
        "left": {"source": "left", "mm_per_px": 1},
        "right": {"source": "right", "mm_per_px": 1, "offset_mm": 400, "lag_mm": 10},
    }
    run_inline(write_site_file(tmp_path, cameras), output_directory := tmp_path / "out")
    client, largest_id = (
        create_client(output_directory),
        max(read_rows(output_directory, "defects"), key=lambda defect: defect["width_mm"])[
            "defect_id"
        ],
    )
    post_label(client, [largest_id], "pit")
    images = list(load_dataset(output_directory).read_samples())
    assert [(image.labels, len(image.unreviewed_xyxy)) for image in images] == [(["pit"], 1)] + [
        (["pit"], 0)
    ] * 3
    for image in images:
        x0, y0, x1, y1 = image.xyxy[0]
        assert np.mean(image.image[y0:y1, x0:x1] < 100) > 0.3
    context_image = cv2.imdecode(
        np.frombuffer(client.get("/find.jpg", query_string={"id": largest_id}).data, np.uint8), 0
    )
    assert (
        context_image[len(context_image) // 2 - 20 : len(context_image) // 2 + 20].min(axis=1).max()
        < 80
    )


def test_labels_and_drawn_defects_round_trip_through_coco_export(output_directory, tmp_path):
    with pytest.raises(millscan.ConfigError, match="no labels"):
        export_coco(output_directory, tmp_path / "none")
    client = create_client(output_directory)
    post_label(client, read_defect_ids(output_directory)[::2], "pit")
    draw_response = client.post(
        "/api/draw", json=DRAW_BODY | {"label": "dent", "box": [5, 6, 30, 40]}
    )
    assert list(draw_response.json["labels"].values()) == ["dent"]
    assert run_cli("export", output_directory, "--coco", "--out", tmp_path / "coco").returncode == 0

    def summarize_dataset(directory):
        images = load_dataset(directory).read_samples()
        return sorted(
            (
                image.sample.piece,
                image.sample.split,
                image.labels,
                image.xyxy.tolist(),
                image.unreviewed_xyxy.tolist(),
                int(image.image.sum()),
            )
            for image in images
        )

    assert summarize_dataset(tmp_path / "coco") == summarize_dataset(output_directory)
    assert any(
        [5, 6, 30, 40] in boxes for _, _, _, boxes, *_ in summarize_dataset(output_directory)
    )
    assert len({(piece, split) for piece, split, *_ in summarize_dataset(output_directory)}) == 6


def test_catalog_stays_current_during_file_compaction(tmp_path):
    run_inline(
        save_image(tmp_path / "1.png", draw_pit(draw_surface(), 99, 99)),
        output_directory := tmp_path / "out",
    )
    catalog, store = (
        ResultCatalog(output_directory),
        ResultStore(output_directory, read_run_manifest(output_directory)),
    )
    row = open_table(output_directory, "defects").to_table()
    for count in range(2, 150):
        store.commit(
            {"defects": {"2199-01-01": row.set_column(3, "defect_id", [[f"{count:03}"]])}}, b""
        )
        if count % 20 == 9:
            catalog.refresh()
    store.close()
    assert len(list((output_directory / "defects").iterdir())) < 50
    assert [row["defect_id"] for row in catalog.query_rows("SELECT * FROM finds")][1:] == [
        f"{number:03}" for number in range(2, 150)
    ]


def test_long_scratch_with_lagging_camera_is_not_treated_as_background(tmp_path):
    plate = draw_pit(draw_surface(70 * 64, 900), 450, 68 * 64 + 30)
    plate[:, 100:104] = 60
    save_as_frames(plate[:, :500], tmp_path / "left" / "a", 64)
    save_as_frames(
        np.vstack([draw_surface(192, 500), plate[:, 400:]]), tmp_path / "right" / "a", 64
    )
    cameras = {
        "left": {"source": "left", "mm_per_px": 1},
        "right": {"source": "right", "mm_per_px": 1, "offset_mm": 400, "lag_mm": 192},
    }
    run_inline(write_site_file(tmp_path, cameras), output_directory := tmp_path / "out")
    scratch, pit = sorted(read_rows(output_directory, "defects"), key=lambda defect: defect["x_mm"])
    post_label(create_client(output_directory), [pit["defect_id"]], "pit")
    assert scratch["length_mm"] > 64 * 64
    assert [
        (image.labels, len(image.unreviewed_xyxy))
        for image in load_dataset(output_directory).read_samples()
    ] == [
        (["pit"], 1),
        (["pit"], 0),
    ]


def test_server_rejects_mutations_after_output_directory_is_replaced(output_directory):
    client, ids = create_client(output_directory), read_defect_ids(output_directory)
    shutil.rmtree(output_directory)
    run_inline(output_directory.parent / "plates", output_directory)
    assert "another run" in post_label(client, ids[:1], "pit").json["error"]


def test_merged_dataset_adds_earlier_labels_to_train_split_only(output_directory, tmp_path):
    run_inline(tmp_path / "plates", second_results := tmp_path / "second", continuous=True)
    post_label(create_client(output_directory), read_defect_ids(output_directory), "Not a defect")
    post_label(create_client(second_results), read_defect_ids(second_results), "pit")
    merged_dataset = load_dataset(second_results)
    merged_dataset.merge_training_samples(load_dataset(output_directory))
    train_labels, test_labels = (
        {box.label for sample in merged_dataset.select_split(split).samples for box in sample.boxes}
        for split in ("train", "test")
    )
    assert (train_labels, test_labels) == ({"background", "pit"}, {"pit"})
