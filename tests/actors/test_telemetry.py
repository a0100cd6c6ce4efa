"""Checks that a run communicates only over loopback."""

import ipaddress
import os
import re
import shutil
import subprocess

import pytest

from tests.helpers import MILLSCAN_COMMAND, draw_pit, draw_surface, find_free_port, save_image


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_default_run_connects_and_listens_on_loopback_only(tmp_path):
    frame_path, trace_path = (
        save_image(tmp_path / "1.png", draw_pit(draw_surface(), 99, 99)),
        tmp_path / "calls",
    )
    strace_command = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,listen,sendto,sendmmsg",
        "-o",
        trace_path,
    ]
    run_arguments = [
        "run",
        frame_path,
        "--out",
        tmp_path / "out",
        "--recipe",
        "ingot",
        "--metrics-port",
        find_free_port(),
    ]
    # Reproduce a user's environment: no CI variables, and none of the opt-outs that the tests set.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "ORT_", "CI", "MILLSCAN"))
    }
    (home_directory := tmp_path / "home").mkdir()
    subprocess.run(
        list(map(str, [*strace_command, *MILLSCAN_COMMAND, *run_arguments])),
        env=environment | {"HOME": str(home_directory)},
        check=True,
        timeout=280,
    )

    trace = trace_path.read_text()
    listen_addresses, peer_addresses = set(), set()
    bound_addresses = {}
    for pid, syscall, descriptor, arguments in re.findall(
        r"^(\d+) +(\w+)\((\d+)(.*)$", trace, re.MULTILINE
    ):
        address_match = re.search(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', arguments)
        if syscall == "bind":
            bound_addresses[pid, descriptor] = address_match and address_match[1]
        elif syscall == "listen" and bound_addresses.get((pid, descriptor)):
            listen_addresses.add(bound_addresses[pid, descriptor])
        elif address_match:
            peer_addresses.add(address_match[1])
    assert listen_addresses
    assert peer_addresses
    for address in listen_addresses | peer_addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, address
    assert not list(home_directory.rglob("*token*"))


def test_disable_api_server_raises_if_ray_lacks_patched_method(monkeypatch):
    from millscan_actors import cluster

    monkeypatch.delattr(cluster.Node, "start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"), cluster.disable_api_server():
        pass
