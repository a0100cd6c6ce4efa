"""A real multi-node Ray cluster, with every node on loopback."""

import os
import secrets
import subprocess
import sys
import tempfile

import pytest
import yaml

from tests.actors.faults import count_committed_frames, prepare_site_and_reference_run
from tests.helpers import MILLSCAN_COMMAND, read_all_tables, run_cli, wait_until

pytestmark = pytest.mark.slow


CLUSTER_SCRIPT = """
import os, sys
os.environ["RAY_TMPDIR"] = sys.argv[1]
import millscan_actors.cluster
from ray.cluster_utils import Cluster

node_resources = {"num_cpus": 1, "object_store_memory": 200 << 20}
system_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
with millscan_actors.cluster.disable_api_server():
    head_options = node_resources | {"include_dashboard": False, "_system_config": system_config}
    cluster = Cluster(initialize_head=True, head_node_args=head_options)
cluster.add_node(labels={"millscan-node": "mill-2"}, **node_resources)
spare_node = cluster.add_node(**node_resources)
print(cluster.address, flush=True)
input()
cluster.remove_node(spare_node, allow_graceful=False)
sys.stdin.read()
cluster.shutdown()
"""


def test_node_loss_does_not_change_rows(tmp_path):
    site, output_directory = prepare_site_and_reference_run(tmp_path, 40), tmp_path / "out"
    site_settings = yaml.safe_load(site.read_text())
    for camera in site_settings["lines"]["line-2"]["cameras"].values():
        camera["node"] = "mill-2"
    site.write_text(yaml.safe_dump(site_settings, sort_keys=False))
    environment = os.environ | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    popen_options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "env": environment,
    }
    with (
        tempfile.TemporaryDirectory(
            prefix="ray-", dir="/tmp", ignore_cleanup_errors=True
        ) as ray_temp_directory,
        subprocess.Popen(
            [sys.executable, "-c", CLUSTER_SCRIPT, ray_temp_directory], **popen_options
        ) as cluster,
    ):
        address = cluster.stdout.readline().strip()
        run_arguments = ["run", str(site), "--out", str(output_directory), "--address", address]
        wrong_token_result = run_cli(*run_arguments, env=environment | {"RAY_AUTH_TOKEN": "wrong"})
        assert (wrong_token_result.returncode, "token" in wrong_token_result.stderr) == (2, True)
        with subprocess.Popen(
            [*MILLSCAN_COMMAND, *run_arguments, "--pace", "15"], **popen_options
        ) as driver:
            try:
                wait_until(
                    lambda: (
                        count_committed_frames(output_directory) > 40 or driver.poll() is not None
                    ),
                    200,
                )
                print(file=cluster.stdin, flush=True)
                summary = driver.communicate(timeout=200)[0]
            finally:
                driver.kill()
    assert driver.returncode == 0
    assert "were replaced" in summary
    assert read_all_tables(output_directory) == read_all_tables(tmp_path / "unbroken")
