"""The metrics, dashboards and alert rules, tested with a real Prometheus on loopback."""

import json
import re
import runpy
import shutil
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from millscan.cli.dashboards import export_dashboards
from millscan.core import resources
from millscan.simulation import live
from tests.helpers import (
    MILLSCAN_COMMAND,
    draw_pit,
    draw_surface,
    find_free_port,
    read_rows,
    run_cli,
    run_in_thread,
    save_image,
    wait_until,
    write_site_file,
)

requires_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="Prometheus is not installed",
)
DASHBOARD_PATHS = sorted((resources.DASHBOARDS_DIRECTORY / "grafana/dashboards").glob("*.json"))
PANELS = [panel for path in DASHBOARD_PATHS for panel in json.loads(path.read_text())["panels"]]


def fetch_url(port, path):
    return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=10).read()


def test_committed_dashboards_match_generator_output():
    generated_json = runpy.run_path(str(resources.DASHBOARDS_DIRECTORY / "generate.py"))[
        "generate_dashboards"
    ]()
    assert generated_json == {path.name: path.read_text() for path in DASHBOARD_PATHS}
    assert all(
        panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS
    )


def test_compose_services_listen_on_loopback_only():
    services = yaml.safe_load((resources.DASHBOARDS_DIRECTORY / "compose.yaml").read_text())[
        "services"
    ]
    assert "--web.listen-address=127.0.0.1:9090" in services["prometheus"]["command"]
    assert "--web.listen-address=127.0.0.1:9093" in services["alertmanager"]["command"]
    assert "--cluster.listen-address=" in services["alertmanager"]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"


@requires_prometheus
def test_every_alert_rule_has_passing_promtool_cases():
    cases_path = Path(__file__).with_name("alert_cases.yml")
    result = subprocess.run(
        ["promtool", "test", "rules", cases_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    alerts = yaml.safe_load((resources.DASHBOARDS_DIRECTORY / "prometheus/alerts.yml").read_text())
    assert all(
        f'alertname="{rule["alert"]}"' in cases_path.read_text()
        for rule in alerts["groups"][0]["rules"]
    )


@pytest.mark.slow
@requires_prometheus
def test_live_run_fills_every_panel_and_metric_totals_match_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_FRAME_INTERVAL_S", 0.1)
    monkeypatch.setattr(live, "_INCIDENT_SCHEDULE", (None,))
    port, prometheus_port = find_free_port(), find_free_port()
    assert (
        run_cli("dashboards", "--out", tmp_path / "stack", "--metrics-port", port).returncode == 0
    )
    config_path = tmp_path / "stack/prometheus/prometheus.yml"
    config_path.write_text(
        config_path.read_text().replace("scrape_interval: 5s", "scrape_interval: 500ms")
    )
    site_path, stop_event, output_directory = (
        live.create_simulated_site(tmp_path / "plant"),
        threading.Event(),
        tmp_path / "out",
    )
    site_path.write_text(
        site_path.read_text()
        .replace("pace: 0.05", "pace: 50")
        .replace("silent_after_s: 8", "silent_after_s: 3")
        + "\ncommit_every_s: 0.5\n"
    )
    line_threads = [
        threading.Thread(
            target=live.run_simulated_line,
            args=(site_path.parent, line_number, stop_event),
            daemon=True,
        )
        for line_number in (1, 2)
    ]

    def run_query(query):
        for name, value in {
            "$line": ".*",
            "$camera": ".*",
            "$__rate_interval": "20s",
            "$__range": "1h",
        }.items():
            query = query.replace(name, value)
        with suppress(OSError):
            return json.loads(
                fetch_url(prometheus_port, "/api/v1/query?" + urlencode({"query": query}))
            )["data"]["result"]
        return []

    def query_totals(metric, label):
        results = run_query(f"sum by ({label}) (millscan_{metric}_total) > 0")
        return {series["metric"][label]: int(series["value"][1]) for series in results}

    def totals_match_rows():
        column_by_table = {"frames": "status", "defects": "label", "pieces": "verdict"}
        return all(
            query_totals(table, column.replace("label", "class"))
            == Counter(row[column] for row in read_rows(output_directory, table))
            == getattr(monitor.counters, table)
            for table, column in column_by_table.items()
        )

    prometheus_command = [
        "prometheus",
        f"--config.file={config_path}",
        f"--web.listen-address=127.0.0.1:{prometheus_port}",
        f"--storage.tsdb.path={tmp_path / 'tsdb'}",
    ]
    with subprocess.Popen(prometheus_command, stderr=subprocess.DEVNULL) as prometheus:
        try:
            with run_in_thread(site_path, output_directory, metrics_port=port) as monitor:
                wait_until(lambda: run_query("millscan_frames_total"))
                for thread in line_threads:
                    thread.start()
                queries_without_data = [
                    target["expr"] for panel in PANELS for target in panel["targets"]
                ]
                deadline = time.monotonic() + 90
                while queries_without_data := [
                    query
                    for query in queries_without_data
                    if not any(series["value"][1] != "NaN" for series in run_query(query))
                ]:
                    assert time.monotonic() < deadline, queries_without_data
                    time.sleep(0.5)
                assert json.loads(fetch_url(port, "/health"))["status"] == "ok"
                check_result = subprocess.run(
                    ["promtool", "check", "metrics"],
                    input=fetch_url(port, "/metrics"),
                    capture_output=True,
                )
                assert (check_result.returncode, check_result.stdout + check_result.stderr) == (
                    0,
                    b"",
                )
                stop_event.set()
                wait_until(
                    lambda: (
                        {status.state for status in monitor.camera_statuses.values()}
                        == {"stopped", "finished"}
                    )
                )
                wait_until(totals_match_rows)

                (site_path.parent / "line-1/camera-2").rename(tmp_path / "unplugged")
                wait_until(lambda: run_query("millscan_camera_up == 0"))
                (per_frame_target,) = next(
                    panel for panel in PANELS if panel["title"] == "Defects per frame"
                )["targets"]
                displayed_cameras = {
                    (series["metric"]["line"], series["metric"]["camera"])
                    for series in run_query(per_frame_target["expr"])
                }
                assert ("line-1", "camera-1") in displayed_cameras
                assert ("line-1", "camera-2") not in displayed_cameras
                with pytest.raises(HTTPError, match="503"):
                    fetch_url(port, "/health")
        finally:
            stop_event.set()
            prometheus.kill()


@contextmanager
def run_process(*command):
    """Run `command` during the `with` block, and kill it on exit."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_webhook_receiver():
    """Serve a webhook on loopback. Yield its port and a list of (alert name, status) received."""
    alerts = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted_alerts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))[
                "alerts"
            ]
            alerts.extend(
                (alert["labels"]["alertname"], alert["status"]) for alert in posted_alerts
            )
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, alerts
        server.shutdown()


@pytest.mark.slow
@requires_prometheus
@pytest.mark.skipif(
    not shutil.which("prometheus-alertmanager"), reason="Alertmanager is not installed"
)
def test_killed_run_triggers_webhook_and_counters_do_not_reset_on_resume(tmp_path):
    port, prometheus_port, alertmanager_port = find_free_port(), find_free_port(), find_free_port()
    for frame_number in range(6):
        save_image(
            tmp_path / f"in/{frame_number}.png", draw_pit(draw_surface(seed=frame_number), 99, 99)
        )
    site_path = write_site_file(
        tmp_path, {"top": {"watch": "in"}}, {"by": "frame"}, live={"settle_s": 0}
    )
    run_command = [
        *MILLSCAN_COMMAND,
        "run",
        site_path,
        "--out",
        tmp_path / "out",
        "--engine",
        "inline",
        "--metrics-port",
        port,
    ]

    def query_values(query):
        with suppress(OSError):
            response = json.loads(
                fetch_url(prometheus_port, "/api/v1/query?" + urlencode({"query": query}))
            )
            return [float(series["value"][1]) for series in response["data"]["result"]]

    with ExitStack() as stack:
        webhook_port, alerts = stack.enter_context(run_webhook_receiver())
        options = ("--metrics-port", port, "--webhook", f"http://127.0.0.1:{webhook_port}/")
        assert run_cli("dashboards", "--out", tmp_path / "stack", *options).returncode == 0
        # Shorten every interval, and substitute the test's Alertmanager port.
        for config_file in (tmp_path / "stack").glob("*/*.yml"):
            text = re.sub(r"(_interval|for|group_wait): \w+", r"\1: 300ms", config_file.read_text())
            config_file.write_text(text.replace(":9093", f":{alertmanager_port}"))
        stack.enter_context(
            run_process(
                "prometheus-alertmanager",
                f"--config.file={tmp_path}/stack/alertmanager/alertmanager.yml",
                f"--storage.path={tmp_path}/am",
                f"--web.listen-address=127.0.0.1:{alertmanager_port}",
                "--cluster.listen-address=",
            )
        )
        with run_process(*run_command):
            wait_until(lambda: list((tmp_path / "out/frames").glob("part-2*.parquet")))
            stack.enter_context(
                run_process(
                    "prometheus",
                    f"--config.file={tmp_path}/stack/prometheus/prometheus.yml",
                    f"--web.listen-address=127.0.0.1:{prometheus_port}",
                    f"--storage.tsdb.path={tmp_path}/tsdb",
                )
            )
            wait_until(lambda: query_values("sum(millscan_defects_total)") == [6])
            assert not alerts
            for frame_number in range(6, 9):
                save_image(
                    tmp_path / f"in/{frame_number}.png",
                    draw_pit(draw_surface(seed=frame_number), 99, 99),
                )
            wait_until(lambda: query_values("sum(millscan_frame_latency_seconds_count)") == [9])
            assert query_values("sum(millscan_defects_total)")[0] <= len(
                read_rows(tmp_path / "out", "defects")
            )
        wait_until(lambda: ("MillscanDown", "firing") in alerts)
        with run_process(*run_command):
            wait_until(lambda: query_values("sum(millscan_defects_total)") == [9])
            assert query_values("sum(resets(millscan_defects_total[1h]))") == [0]
            assert query_values("sum(resets(millscan_frames_total[1h]))") == [0]


@pytest.mark.skipif(not shutil.which("amtool"), reason="Alertmanager is not installed")
@pytest.mark.parametrize("options", [{}, {"email": ["shift@example.com"], "smtp": "127.0.0.1:25"}])
def test_alertmanager_config_is_valid_with_email_and_without_recipients(tmp_path, options):
    export_dashboards(tmp_path, **options)
    command = ["amtool", "check-config", tmp_path / "alertmanager/alertmanager.yml"]
    assert subprocess.run(command, capture_output=True).returncode == 0
