"""Tests of piece decisions, certificates, the surface viewer and the trends page."""

import csv
import html
import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect

import millscan
from millscan.results.database import DatabaseExporter
from tests.helpers import (
    draw_pit,
    draw_surface,
    find_free_port,
    read_rows,
    run_cli,
    run_in_thread,
    run_inline,
    save_as_frames,
    save_image,
    wait_until,
    write_site_file,
    write_yaml,
)
from tests.monitor.plant import (
    MOSQUITTO_PATH,
    connect_mqtt_subscriber,
    filter_messages_by_type,
    run_mqtt_broker,
)
from tests.review.mill import run_review_server
from tests.review.test_server import ACCESS_TOKEN, create_client, post_label

RULES = [
    {"name": "long", "verdict": "reject", "min_length_mm": 30},
    {"name": "wide", "verdict": "reject", "min_width_mm": 30},
]
PIECE_NAMES = ("Größe-1", "clean", "coil", "ruined", "two faults")
START_TIMESTAMP = datetime(2026, 7, 1, 3, 30, tzinfo=UTC).timestamp()  # 05:30 in Berlin


@pytest.fixture(scope="module")
def original_results(tmp_path_factory):
    """The results directory of a run over five pieces, shared by the module's tests."""
    root = tmp_path_factory.mktemp("desk")
    plates = {
        name: draw_surface(512, 512, side_px=40, end_px=64, seed=i)
        for i, name in enumerate(PIECE_NAMES)
    }
    draw_pit(plates["Größe-1"], 140, 164)
    plates["two faults"][100:200, 100:106] = plates["two faults"][300:306, 200:400] = 50
    plates["coil"] = draw_surface(90 * 128, 512, side_px=40, end_px=64, seed=9)
    plates["coil"][3000:3100, 200:206] = 50
    for number, (name, plate) in enumerate(plates.items()):
        for path in save_as_frames(plate, root / "in" / name, 128):
            if name == "ruined" or (name, path.stem) == ("coil", "75"):
                path.write_bytes(b"")
            os.utime(path, (START_TIMESTAMP + 3600 * number,) * 2)
    write_yaml(root / "rules.yaml", {"grading": {"rules": RULES}})
    cameras = {"top": {"source": "in", "mm_per_px": 0.5, "offset_mm": 1000}}
    run_inline(
        write_site_file(root, cameras, recipe="rules.yaml", time_zone="Europe/Berlin"), root / "out"
    )
    return root / "out"


@pytest.fixture
def output_directory(original_results, tmp_path):
    return shutil.copytree(original_results, tmp_path / "out")


def get_piece_key(output_directory, name):
    return next(
        {column: row[column] for column in ("line", "pass_id")}
        for row in read_rows(output_directory, "pieces")
        if row["piece"] == name
    )


def extract_text(markup):
    """Return the visible text of an HTML page, with whitespace collapsed."""
    return " ".join(
        html.unescape(re.sub(r"<style>.*</style>|<[^>]+>", " ", markup, flags=re.S)).split()
    )


def post_decision(client, piece_key, decision, **overrides):
    """Post `decision` with the state that the piece's page currently embeds in its form."""
    match = re.search(
        r'id="decide".*?data-piece="([^"]+)"', client.get("/piece", query_string=piece_key).text
    )
    body = json.loads(html.unescape(match[1])) | {"who": "Ann", "reason": "=looked at it"}
    return client.post("/api/decide", json=body | {"decision": decision} | overrides)


@pytest.mark.slow
def test_decision_survives_server_kill_appears_in_all_outputs_and_rejects_stale_update(
    page_factory, output_directory, tmp_path
):
    pieces_before, ann_page, bob_page = (
        read_rows(output_directory, "pieces"),
        page_factory(),
        page_factory(),
    )
    with run_review_server(output_directory) as (base_url, server):
        for page, reviewer_name in ((ann_page, "Ann"), (bob_page, "Bob")):
            page.goto(f"{base_url}decide")
            expect(page.locator("td a")).to_have_text(["Größe-1", "ruined"])
            page.get_by_role("link", name="Größe-1").click()
            page.wait_for_selector("canvas[data-level]")
            page.get_by_label("Your name").fill(reviewer_name)
            page.get_by_label("Reason").fill(f"=seen by {reviewer_name}")
        ann_page.get_by_role("button", name="Release").click()
        expect(ann_page.locator("h1")).to_contain_text("released")
        bob_page.get_by_role("button", name="Reject").click()
        expect(bob_page.locator("#errors")).to_contain_text("Ann has decided meanwhile")
        server.kill()
    assert read_rows(output_directory, "pieces") == pieces_before
    (row,) = read_rows(output_directory, "decisions")
    assert [row[column] for column in ("piece", "verdict", "decision", "who")] == [
        "Größe-1",
        "hold",
        "release",
        "Ann",
    ]

    client, piece_key = create_client(output_directory), get_piece_key(output_directory, "Größe-1")
    assert "Größe-1" not in client.get("/decide").text
    assert post_decision(client, piece_key, "rework").status_code == 200
    assert [
        post_decision(client, piece_key, "release", **overrides).status_code
        for overrides in ({"reason": " "}, {"labels": ""})
    ] == [400, 409]
    assert (
        client.post("/api/decide", json={}, headers={"Origin": "http://other.test"}).status_code
        == 403
    )
    assert (
        run_cli("export", output_directory, "--out", tmp_path / "csv").returncode
        == run_cli("report", output_directory).returncode
        == 0
    )
    with (tmp_path / "csv" / "decisions.csv").open(encoding="utf-8-sig") as file:
        assert [row["reason"] for row in csv.DictReader(file)] == [
            "'=seen by Ann",
            "'=looked at it",
        ]
    DatabaseExporter(output_directory, f"sqlite:///{tmp_path}/plant.db").export_new_rows()
    with closing(sqlite3.connect(tmp_path / "plant.db")) as db:
        assert db.execute("SELECT number, decision FROM millscan_decisions").fetchall() == [
            (1, "release"),
            (2, "rework"),
        ]
    certificate = run_cli(
        "report", output_directory, "--piece", "Größe-1", "--certificate"
    ).stdout.strip()
    for path in (output_directory / "report.html", output_directory / certificate):
        assert re.search(
            "to rework Ann .* released \\(replaced\\) Ann", extract_text(path.read_text())
        )


@pytest.mark.skipif(not MOSQUITTO_PATH, reason="mosquitto is not installed")
def test_decision_is_published_over_mqtt_even_if_made_while_run_was_stopped(tmp_path):
    port, output_directory = find_free_port(), tmp_path / "out"
    save_image(tmp_path / "in" / "1.png", draw_pit(draw_surface(), 99, 99))
    site = write_site_file(
        tmp_path, {"top": {"watch": "in"}}, {"by": "frame"}, commit_every_s=0, live={"settle_s": 0},
        alarms={"mqtt": {"host": "127.0.0.1", "port": port}},
    )  # fmt: skip
    with run_mqtt_broker(tmp_path, port), connect_mqtt_subscriber(port) as (_, messages):
        with run_in_thread(site, output_directory):
            wait_until(lambda: read_rows(output_directory, "pieces"))
            client = create_client(output_directory)
            post_decision(client, get_piece_key(output_directory, "1"), "reject")
            wait_until(lambda: filter_messages_by_type(messages, "decision"))
            wait_until(lambda: "running top" in extract_text(client.get("/live").text))
        post_decision(client, get_piece_key(output_directory, "1"), "release")
        with run_in_thread(site, output_directory):
            wait_until(lambda: len(filter_messages_by_type(messages, "decision")) == 2)
    decisions = [
        (message["topic"], message["piece"], message["decision"], message["number"])
        for message in filter_messages_by_type(messages, "decision")
    ]
    assert decisions == [
        ("millscan/mill/decision", "1", "reject", 1),
        ("millscan/mill/decision", "1", "release", 2),
    ]


def test_piece_page_shows_verdict_with_reviewer_labels_applied(output_directory):
    client, piece_key = create_client(output_directory), get_piece_key(output_directory, "Größe-1")

    def get_page_text():
        return extract_text(client.get("/piece", query_string=piece_key).text)

    assert "50 mm from the head, 50 mm from the near edge" in get_page_text()
    post_label(
        client,
        [
            defect["defect_id"]
            for defect in read_rows(output_directory, "defects")
            if defect["piece"] == "Größe-1"
        ],
        "Not a defect",
    )
    assert re.search("Größe-1 hold .* the verdict would be pass", get_page_text())
    draw_body = {
        "line": "mill",
        "camera": "top",
        "frame": 96,
        "key": "0123abcd",
        "box": [200, 10, 210, 90],
    }
    client.post("/api/draw", json=draw_body | {"who": "Ann", "label": "crack"})
    assert re.search(
        "the verdict would be reject reviewers have labelled .* reject long", get_page_text()
    )


def test_piece_page_lists_rules_and_unreadable_frames_and_certificate_lists_good_lengths(
    output_directory,
):
    client = create_client(output_directory)

    def get_page_html(name, path="/piece", **parameters):
        return client.get(
            path, query_string=get_piece_key(output_directory, name) | parameters
        ).text

    assert "reject long on 1 defect reject wide on 1 defect" in extract_text(
        get_page_html("two faults")
    )
    assert get_page_html("two faults").count('<figure class="deciding"') == 2
    assert "unreadable : frame 78" in extract_text(
        get_page_html("coil")
    ) and "and 30 more" in get_page_html("coil")
    assert '<rect x="0.0" y="0.0" width="1000.0" height="110.0" fill="url(#gap)"' in get_page_html(
        "ruined"
    )
    lengths = re.findall(
        r"(\d\.\d+) (\d\.\d+) \d\.\d+ 0 pass",
        extract_text(get_page_html("coil", "/certificate", least_m=1)),
    )
    assert np.array(lengths, float) == pytest.approx(
        np.array([[0, 1.466], [1.52, 4.704]]), abs=0.005
    )
    assert "long any class, at least 30 mm long reject" in extract_text(
        get_page_html("clean", "/certificate")
    )
    assert ">Größe-1<" in client.get("/", query_string={"name": "GRÖSSE "}).text


def test_trend_bars_link_to_their_pieces_in_site_time_zone(output_directory):
    client = create_client(output_directory)
    for by in ("day", "shift", "product", "recipe"):
        trends_html = client.get("/trends", query_string={"by": by}).text
        bars = re.findall(r'<a href="([^"]+)" title="[^"]+: (\d+) (pieces|defects)', trends_html)
        assert sum(int(count) for _, count, unit in bars if unit == "pieces") == 5
        assert sum(int(count) for _, count, unit in bars if unit == "defects") == 2 * 4
        for url, count, unit in bars:
            listed_count = client.get(html.unescape(url)).text.count('<a class="name"')
            assert (
                listed_count == int(count) if unit == "pieces" else 1 <= listed_count <= int(count)
            )
    night_shift_text = extract_text(client.get("/", query_string={"shift": "22:00 to 06:00"}).text)
    assert (
        "Größe-1 mill 2026-07-01 05:30:00" in night_shift_text and "clean" not in night_shift_text
    )
    assert (
        ">Größe-1<" in client.get("/", query_string={"lane": 3, "until": "2026-07-01T06:00"}).text
    )


@pytest.mark.slow
def test_viewer_zooms_to_source_pixels_by_wheel_and_pinch_and_falls_back_to_thumbnails(
    page_factory, original_results, output_directory
):
    page, request_urls = page_factory(has_touch=True, viewport={"width": 700, "height": 1200}), []
    page.on("request", lambda request: request_urls.append(request.url))
    with run_review_server(output_directory) as (base_url, _):
        page.goto(
            f"{base_url}piece?line=mill&pass_id={get_piece_key(output_directory, 'coil')['pass_id']}"
        )
        canvas = page.locator("canvas")
        expect(canvas).to_have_attribute("data-level", "4")
        assert 20 < sum("frame.jpg" in url for url in request_urls) < 30
        x, y, *_ = canvas.bounding_box().values()
        page.mouse.move(x + 100, y + 200)
        page.mouse.wheel(0, -200)
        expect(canvas).to_have_attribute("data-level", "2")
        cdp_session = page.context.new_cdp_session(page)
        for event_type, offset_px in (
            ("touchStart", 40),
            ("touchMove", 90),
            ("touchMove", 200),
            ("touchEnd", None),
        ):
            points = [
                {"x": x + 300 + side * offset_px, "y": y + 200} for side in (-1, 1) if offset_px
            ]
            cdp_session.send(
                "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points}
            )
        expect(canvas).to_have_attribute("data-level", "1")
        assert any("frame.png" in url for url in request_urls)

        def pan_to_scratch():
            marker_box = page.locator("rect.marker").bounding_box()
            page.mouse.click(
                marker_box["x"] + marker_box["width"] / 2,
                marker_box["y"] + marker_box["height"] + 3,
            )
            expect(canvas).to_have_attribute("data-center-y", re.compile(r"^15\d\d$"))
            expect(canvas).to_have_attribute("data-level", re.compile(r"\d"))
            return canvas.evaluate(
                "canvas => [...new Set(canvas.getContext('2d')"
                ".getImageData(canvas.width / 2, 0, 1, canvas.height).data)]"
            )

        assert min(filter(None, pan_to_scratch())) < 60
        (original_results.parent / "in").rename(original_results.parent / "away")
        try:
            page.reload()
            page.get_by_role("button", name="Source pixels").click()
            assert any(150 < level < 170 for level in pan_to_scratch())
            expect(page.locator(".face .fault")).to_contain_text(
                "stored thumbnails are shown instead"
            )
        finally:
            (original_results.parent / "away").rename(original_results.parent / "in")


@pytest.mark.slow
def test_back_navigation_restores_filters_and_sign_out_affects_one_server(page, output_directory):
    with (
        run_review_server(output_directory, MILLSCAN_TOKEN=ACCESS_TOKEN) as (base_url, _),
        run_review_server(output_directory, MILLSCAN_TOKEN=ACCESS_TOKEN[::-1]) as (
            other_base_url,
            _,
        ),
    ):
        for url, token in (
            (f"{other_base_url}trends", ACCESS_TOKEN[::-1]),
            (f"{base_url}?line=mill", ACCESS_TOKEN),
        ):
            page.goto(url)
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()
            expect(page).to_have_url(url)
        for verdict in ("reject", "pass"):
            page.get_by_label("Verdict").select_option(verdict)
            page.get_by_role("button", name="Filter").click()
            expect(page.locator("td .verdict").first).to_have_text(verdict)
        page.go_back()
        expect(page.locator("td .verdict").first).to_have_text("reject")
        expect(page.get_by_label("Verdict")).to_have_value("reject")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.goto(other_base_url).status == 200


def test_pages_report_stale_state_after_run_is_killed(output_directory):
    manifest = json.loads((manifest_path := output_directory / "millscan-run.json").read_text())
    manifest_path.write_text(json.dumps(manifest | {"state": "running"}))
    client = create_client(output_directory)
    assert "stale" not in client.get("/").text
    os.utime(manifest_path, (START_TIMESTAMP, START_TIMESTAMP))
    assert all("no heartbeat since" in client.get(path).text for path in ("/", "/live", "/decide"))


def test_each_face_has_its_own_outline_and_sizes_round_down(tmp_path):
    save_as_frames(
        draw_pit(draw_surface(512, 512, side_px=40, end_px=64), 200, 200), tmp_path / "top" / "a"
    )
    save_as_frames(draw_surface(512, 256, side_px=80, end_px=64), tmp_path / "side" / "a")
    cameras = {name: {"source": name, "face": name, "mm_per_px": 1.134} for name in ("top", "side")}
    run_inline(write_site_file(tmp_path, cameras), output_directory := tmp_path / "out")
    page_text = extract_text(
        create_client(output_directory)
        .get("/piece", query_string=get_piece_key(output_directory, "a"))
        .text
    )
    assert "top 490 mm wide" in page_text and "side 109 mm wide" in page_text
    assert (read_rows(output_directory, "defects")[0]["width_mm"], "15.8 × " in page_text) == (  # noqa: RUF001
        15.876,
        True,
    )


def test_comparison_reports_changed_rules_and_skips_defects_in_unreadable_frames(
    original_results, tmp_path
):
    source_directory = shutil.copytree(original_results.parent / "in", tmp_path / "in")
    (source_directory / "Größe-1" / "2.bmp").write_bytes(b"")
    write_yaml(tmp_path / "rules.yaml", {"grading": {"rules": [RULES[0] | {"min_length_mm": 80}]}})
    run_inline(shutil.copy(original_results.parent / "site.yaml", tmp_path), tmp_path / "new")
    comparison = millscan.compare(original_results, tmp_path / "new")
    assert [tuple(change.values()) for change in comparison["settings"]] == [
        ("rule 'long'.min_length_mm", 30, 80),
        ("rule 'wide'", {"verdict": "reject", "min_width_mm": 30}, None),
    ]
    assert (comparison["defects"]["lost"], len(comparison["defects"]["not_compared"])) == ([], 1)


def test_inspection_renders_html_image_and_converts_to_table():
    result = millscan.inspect(draw_pit(draw_surface(), 99, 99))
    assert 'src="data:image/jpeg' in result._repr_html_()
    assert result.to_pandas()[["x0", "label", "dismissed"]].values.tolist() == [
        [result.defects[0].x0, "unclassified", False]
    ]
    clean_result = millscan.inspect(draw_surface())
    assert (len(clean_result.to_arrow()), "<img" in clean_result._repr_html_()) == (0, True)


def test_box_drawn_on_belt_is_assigned_to_its_piece_and_queues_it_for_decision(tmp_path):
    belt = np.vstack(
        [draw_surface(640, 512, side_px=40, end_px=70, seed=seed) for seed in range(2)]
    )
    save_as_frames(belt, tmp_path / "in", 384)
    write_yaml(tmp_path / "rules.yaml", {"grading": {"rules": RULES}})
    site = write_site_file(
        tmp_path, {"top": {"source": "in", "mm_per_px": 1}}, {"by": "belt"}, recipe="rules.yaml"
    )
    run_inline(site, output_directory := tmp_path / "out")
    client, draw_body = (
        create_client(output_directory),
        {"line": "mill", "camera": "top", "frame": 1, "box": [200, 335, 210, 380]},
    )
    assert "auto-0" not in client.get("/decide").text
    client.post("/api/draw", json=draw_body | {"who": "Ann", "key": "0123abcd", "label": "crack"})
    assert re.findall("auto-\\d+", client.get("/decide").text) == ["auto-000002"]
    certificate_html = client.get(
        "/certificate", query_string=get_piece_key(output_directory, "auto-000002")
    ).text
    assert (
        "pass after review reject" in extract_text(certificate_html)
        and certificate_html.count('class="marker') == 1
    )


def test_continued_piece_rejects_decisions_and_invalidates_earlier_release(tmp_path):
    frames, output_directory = (
        np.split(draw_pit(draw_surface(1024, 512, side_px=40), 200, 700, 40), 4),
        tmp_path / "out",
    )
    write_yaml(tmp_path / "rules.yaml", {"grading": {"rules": RULES}})
    live = {"settle_s": 0, "close_after_s": 1}
    for number in (1, 2):
        save_image(tmp_path / "in" / "a" / f"{number}.bmp", frames[number - 1])
    settings = {
        "cameras": {"top": {"watch": "in", "mm_per_px": 1}},
        "recipe": "rules.yaml",
        "commit_every_s": 0,
    }
    with run_in_thread(write_site_file(tmp_path, live=live, **settings), output_directory):
        wait_until(lambda: read_rows(output_directory, "pieces"))
    client, piece_key = create_client(output_directory), get_piece_key(output_directory, "a")
    assert post_decision(client, piece_key, "release").status_code == 200
    body = json.loads(
        html.unescape(
            re.search(
                r'id="decide".*?data-piece="([^"]+)"',
                client.get("/piece", query_string=piece_key).text,
            )[1]
        )
    )
    for number in (3, 4):
        save_image(tmp_path / "in" / "a" / f"{number}.bmp", frames[number - 1])
    with run_in_thread(
        write_site_file(tmp_path, live={"settle_s": 0}, **settings), output_directory
    ):
        wait_until(lambda: len(read_rows(output_directory, "frames")) == 4)
    assert (
        client.post(
            "/api/decide", json=body | {"who": "a", "reason": "b", "decision": "release"}
        ).status_code
        == 409
    )
    assert "Not valid" in client.get("/certificate", query_string=piece_key).text
    with run_in_thread(write_site_file(tmp_path, live=live, **settings), output_directory):
        wait_until(lambda: len(read_rows(output_directory, "pieces")) == 2)
    assert re.search("a mill .* reject waiting", extract_text(client.get("/decide").text))
