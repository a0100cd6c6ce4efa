"""The review server's HTTP latency at 10,000 and 100,000 defects: the maximum of five, in ms."""

import json
import time
import urllib.parse
import urllib.request

import psutil

from tests.benchmarks.common import create_temporary_directory
from tests.benchmarks.inputs import BenchmarkInputs
from tests.helpers import read_rows
from tests.review.mill import run_review_server

_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def measure_max_latency_ms(url, payload=None):
    """Return the maximum latency of five requests to `url`: GETs, or POSTs of `payload` as JSON."""
    body = payload and json.dumps(payload).encode()
    latencies_s = []
    for _ in range(5):
        start_time = time.perf_counter()
        _NO_PROXY_OPENER.open(
            urllib.request.Request(url, body, {"Content-Type": "application/json"})
        ).read()
        latencies_s.append(time.perf_counter() - start_time)
    return round(1000 * max(latencies_s))


def measure_page_latencies(output_directory):
    """Serve `output_directory`, and print the start-up time, each page's latency and the RSS."""
    defects = read_rows(output_directory, "defects")
    last_defect = defects[-1]
    frame_query = {key: last_defect[key] for key in ("line", "camera", "frame")}
    piece_query = {key: last_defect[key] for key in ("line", "pass_id")}
    pages = [
        ("", {}),
        ("", {"verdict": "hold", "name": "0"}),
        ("piece", piece_query),
        ("piece", piece_query | {"page": 8}),
        ("label", {}),
        ("label", {"show": "labelled"}),
        ("label", {"kind": "dismissed"}),
        ("find", {"id": last_defect["defect_id"]}),
        ("find.jpg", {"id": last_defect["defect_id"]}),
        ("frame", frame_query),
        ("frame.jpg", frame_query),
    ]
    start_time = time.perf_counter()
    with run_review_server(output_directory) as (base_url, server):
        print(f"  ready in {time.perf_counter() - start_time:.1f} s")
        payload = {
            "who": "benchmark",
            "ids": [row["defect_id"] for row in defects[-120:]],
            "label": "pit",
        }
        latencies_ms = {"label 120": measure_max_latency_ms(f"{base_url}api/label", payload)}
        for path, query in pages:
            latencies_ms[f"/{path} {' '.join(query)}"] = measure_max_latency_ms(
                f"{base_url}{path}?{urllib.parse.urlencode(query)}"
            )
        print(
            " ",
            latencies_ms,
            f"{psutil.Process(server.pid).memory_info().rss >> 20} MB",
            flush=True,
        )


if __name__ == "__main__":
    with create_temporary_directory() as work_directory:
        inputs = BenchmarkInputs(work_directory)
        for defect_count in (10_000, 100_000):
            print(f"{defect_count:,} defects in pieces of 1,000, a tenth of them labeled")
            measure_page_latencies(inputs.create_reviewed_results(defect_count))
        print("100,000 defects in one coil")
        measure_page_latencies(inputs.create_results(100_000, continuous=True))
