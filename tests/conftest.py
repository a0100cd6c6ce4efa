"""Fixtures and Hypothesis settings shared by all tests."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

import millscan  # noqa: F401  (imported first, so that no library starts with its telemetry on)

pytest_plugins = ["tests.browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real images. The test is skipped if `MILLSCAN_DATA` is not set."""
    if "MILLSCAN_DATA" not in os.environ:
        pytest.skip("MILLSCAN_DATA is not set to the directory of real images")
    return Path(os.environ["MILLSCAN_DATA"])


@pytest.fixture(scope="session")
def archive_directory(tmp_path_factory):
    """A simulated archive of two lines, each with two cameras and three small ingots."""
    from millscan.simulation.archive import write_simulated_archive
    from millscan.simulation.line import SimulationSettings

    directory = tmp_path_factory.mktemp("archive") / "frames"
    write_simulated_archive(
        directory, SimulationSettings(seed=11, lines=2, cameras=2, ingots=3, width=1024, height=512)
    )
    return directory


@pytest.fixture
def tls_certificate(tmp_path):
    """The paths of a self-signed certificate and its key: PEM files without a `.pem` suffix."""
    key_path, certificate_path = tmp_path / "me.key", tmp_path / "me.crt"
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key_path,
         "-out", certificate_path, "-subj", "/CN=test",
         "-addext", "subjectAltName=IP:127.0.0.1,URI:urn:millscan:server"],
        check=True, capture_output=True,
    )  # fmt: skip
    return certificate_path, key_path


@pytest.fixture
def fake_cameras(monkeypatch):
    """A `FakeCameras` that serves every stream camera by name, with a short reconnect delay."""
    from millscan.ingest import ingestor, stream
    from tests.cameras import FakeCameras

    cameras = FakeCameras()
    monkeypatch.setattr(
        ingestor, "create_connector", lambda job, key: lambda: cameras.connect(key[1])
    )
    monkeypatch.setattr(stream, "_RECONNECT_DELAY_S", 0.3)
    return cameras
