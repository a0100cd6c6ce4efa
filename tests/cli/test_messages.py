"""Tests that each failure is reported in one line that names its root cause."""

import shutil
import sys
from types import SimpleNamespace as Fake

import pytest
from ray.exceptions import RayTaskError

import millscan
from millscan.cli import main
from millscan.monitor.monitor import Monitor
from millscan_actors.supervisor import ActorSupervisor
from tests.helpers import draw_pit, draw_surface, run_inline, save_image, write_site_file


@pytest.fixture
def command_runner(monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns its exit status and output."""

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["millscan", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_main


def test_version_option_prints_version(command_runner):
    assert command_runner("--version")[1].startswith("millscan 0.")


def test_windows_raises_error_that_recommends_wsl(tmp_path, monkeypatch):
    monkeypatch.setattr("millscan.core.errors.sys", Fake(platform="win32"))
    with pytest.raises(millscan.ConfigError, match="WSL"):
        run_inline(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: content[:99], lambda content: content[:20] + bytes(300) + content[320:]],
)
def test_corrupt_table_error_names_file(tmp_path, command_runner, corrupt_bytes):
    run_inline(
        save_image(tmp_path / "a.png", draw_pit(draw_surface(), 99, 99)),
        output_directory := tmp_path / "out",
    )
    assert command_runner("report", output_directory, "--out", tmp_path)[0] == 2
    table_path = max((output_directory / "defects").iterdir())
    table_path.write_bytes(corrupt_bytes(table_path.read_bytes()))
    for arguments in (
        ["report", output_directory],
        ["compare", output_directory, output_directory],
        ["export", output_directory, "--out", tmp_path / "csv"],
    ):
        exit_status, output = command_runner(*arguments)
        assert (exit_status, f"{table_path} is damaged" in output) == (1, True)


def test_deleted_output_directory_is_not_reported_as_full_disk(tmp_path):
    save_image(tmp_path / "in/a.png", draw_surface())
    monitor = Monitor(
        progress_listeners=[lambda _: shutil.rmtree(tmp_path / "out", ignore_errors=True)]
    )
    with pytest.raises(millscan.MillscanError, match="is gone"):
        run_inline(tmp_path / "in", tmp_path / "out", monitor=monitor)


def test_flat_field_of_wrong_width_is_rejected_at_startup(tmp_path):
    save_image(tmp_path / "in/a.png", draw_surface())
    save_image(tmp_path / "flat.png", draw_surface(width=511))
    site_path = write_site_file(tmp_path, {"top": {"source": "in", "flat_field": "flat.png"}})
    with pytest.raises(millscan.ConfigError, match="511 pixels wide"):
        run_inline(site_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_actor_is_replaced_after_error_without_message(monkeypatch):
    def raise_task_error(_):
        raise RayTaskError("process", "", MemoryError(), "title", 1, "127.0.0.1")

    monkeypatch.setattr("millscan_actors.supervisor.publish_model_files", lambda _: {})
    reasons, supervisor = (
        [],
        ActorSupervisor(Fake(site=Fake(hung_after_s=1), setups={}), None, None),
    )
    monkeypatch.setattr("ray.get", raise_task_error)
    monkeypatch.setattr(
        supervisor, "_replace_worker", lambda _, reason, **__: reasons.append(reason)
    )
    supervisor._handle_call_result(
        Fake(worker=Fake(is_ready=True, stage="extract"), result_ref=None)
    )
    assert reasons == ["MemoryError"]
