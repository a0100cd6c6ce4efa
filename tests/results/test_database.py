"""Export of results to PostgreSQL and SQLite."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from datetime import UTC
from pathlib import Path

import pytest
import sqlalchemy as sql

import millscan
from millscan.results.database import DatabaseExporter
from tests.helpers import (
    MILLSCAN_COMMAND,
    draw_pit,
    draw_surface,
    find_free_port,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    wait_until,
    write_yaml,
)

POSTGRES_BIN_DIRECTORY = next(Path("/usr/lib/postgresql").glob("*/bin"), None)


class PostgresServer:
    """A temporary PostgreSQL server on a free loopback port."""

    def __init__(self, directory):
        self._directory, self._user = directory, "postgres" if os.geteuid() == 0 else None
        self._port = find_free_port()
        self.url = f"postgresql://mill:secret@127.0.0.1:{self._port}/postgres"
        if self._user:
            shutil.chown(directory, self._user)
        self._run_program("initdb", "--no-sync", "-E", "UTF8", "-U", "mill", "-A", "trust")

    def _run_program(self, program, *arguments):
        command = [POSTGRES_BIN_DIRECTORY / program, "-D", self._directory / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._directory, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-p {self._port} -k {self._directory} -h 127.0.0.1"
        self._run_program("pg_ctl", "-l", self._directory / "log", "-o", options, "start")

    def stop_immediately(self):
        self._run_program("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def postgres():
    if POSTGRES_BIN_DIRECTORY is None:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(Path(directory))
        server.start()
        yield server
        with suppress(subprocess.CalledProcessError):
            server.stop_immediately()


def inspect_new_pieces(root, *piece_names):
    """Append one piece with one pit to the run in `root / "out"` for each of `piece_names`."""
    for name in piece_names:
        save_as_frames(
            draw_pit(draw_surface(512, 512, side_px=40, end_px=60, seed=len(name)), 200, 300),
            root / "in" / name,
        )
    site = millscan.load_site(root / "in", continuous=True, camera={"mm_per_px": 0.5})
    run_inline(site, root / "out", append=True)


def is_database_in_sync(url, output_directory):
    """Return whether the exported pieces and defects equal the Parquet rows."""
    engine = sql.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sql.NullPool
    )
    for name in ("pieces", "defects"):
        try:
            table = sql.Table(f"millscan_{name}", sql.MetaData(), autoload_with=engine)
        except sql.exc.NoSuchTableError:
            return False
        with engine.connect() as connection:
            database_rows = (
                connection.execute(table.select().order_by("day", "number")).mappings().all()
            )
        expected = [
            {key: value for key, value in row.items() if key != "picture"}
            for row in read_rows(output_directory, name)
        ]
        actual = [
            {
                key: row[key].replace(tzinfo=row[key].tzinfo or UTC)
                if key.endswith("time")
                else row[key]
                for key in expected[0]
            }
            for row in database_rows
        ]
        if actual != expected:
            return False
    return True


@pytest.mark.slow
def test_postgresql_matches_parquet_after_server_or_exporter_crash(tmp_path, postgres):
    inspect_new_pieces(tmp_path, "007", "x'); DROP TABLE millscan_pieces; --")
    command, output_directory = (
        [*MILLSCAN_COMMAND, "export", str(tmp_path / "out"), "--to", postgres.url, "--follow"],
        tmp_path / "out",
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export_process:
        try:
            assert "up to date" in export_process.stderr.readline()
            assert is_database_in_sync(postgres.url, output_directory)
            postgres.stop_immediately()
            inspect_new_pieces(tmp_path, "y-größe")
            assert "secret" not in export_process.stderr.readline()
            postgres.start()
            wait_until(lambda: is_database_in_sync(postgres.url, output_directory))
        finally:
            export_process.kill()
    inspect_new_pieces(tmp_path, "z")
    assert [run_cli(*command[3:-1]).returncode for _ in range(2)] == [0, 0]
    assert is_database_in_sync(postgres.url, output_directory)
    assert len(read_rows(output_directory, "pieces")) == 4


def test_failed_batch_and_concurrent_exporter_duplicate_no_rows(tmp_path, monkeypatch):
    url, output_directory = f"sqlite:///{tmp_path}/plant.db", tmp_path / "out"
    inspect_new_pieces(tmp_path, "a", "bb")
    first_exporter, second_exporter = (
        DatabaseExporter(output_directory, url),
        DatabaseExporter(output_directory, url),
    )
    stale_counts = {"pieces": {}, "defects": {}, "decisions": {}}
    assert first_exporter.export_new_rows() == {"defects": 2, "pieces": 2}
    with monkeypatch.context() as patch:
        patch.setattr(second_exporter, "_read_exported_row_counts", lambda: stale_counts)
        with pytest.raises(millscan.MillscanError, match="UNIQUE"):
            second_exporter.export_new_rows()
    inspect_new_pieces(tmp_path, "ccc")
    assert (second_exporter.export_new_rows(), first_exporter.export_new_rows()) == (
        {"defects": 1, "pieces": 1},
        {},
    )
    assert is_database_in_sync(url, output_directory)

    millscan.regrade(
        output_directory,
        tmp_path / "regraded",
        write_yaml(tmp_path / "r.yaml", {"grading": {"unknown": "pass"}}),
    )
    with pytest.raises(millscan.ConfigError, match="under other rules"):
        DatabaseExporter(tmp_path / "regraded", url).export_new_rows()
    for invalid_url in ("plant.db", "mysql://u:secret@127.0.0.1/x"):
        with pytest.raises(millscan.ConfigError, match="--to takes"):
            DatabaseExporter(output_directory, invalid_url)
