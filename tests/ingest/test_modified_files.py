"""Files whose content or times change after they have been inspected."""

import os

import pytest

from tests.helpers import (
    count_written_frames,
    draw_surface,
    read_rows,
    run_in_thread,
    run_inline,
    save_as_frames,
    wait_until,
    write_site_file,
)


def modify_last_bytes(path):
    """Change the file's last bytes, and preserve its size and mtime."""
    file_stat = path.stat()
    path.write_bytes(path.read_bytes()[:-3] + b"\1\2\3")
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


def save_pieces(directory, names):
    for name in names:
        save_as_frames(draw_surface(768, 512, side_px=40, seed=ord(name)), directory / name)


def read_last_verdicts(directory):
    return {row["piece"]: row["verdict"] for row in read_rows(directory / "out", "pieces")}


@pytest.mark.parametrize("modified_names", [["a/1"], ["a/3", "b/1"], ["c/3"]])
def test_append_reads_modified_files_and_skips_touched_files(tmp_path, modified_names):
    save_pieces(tmp_path / "in", "abc")
    site = write_site_file(tmp_path, {"top": {"source": "in"}})
    run_inline(site, tmp_path / "out")
    for path in (tmp_path / "in").rglob("*.bmp"):
        os.utime(path)
    assert run_inline(site, tmp_path / "out", append=True).new_frames == 0
    for name in modified_names:
        modify_last_bytes(tmp_path / "in" / f"{name}.bmp")
    run_inline(site, tmp_path / "out", append=True)
    sources = [row["source"] for row in read_rows(tmp_path / "out", "frames") if row["source"]]
    assert len(sources) == 9 + len(modified_names)
    assert read_last_verdicts(tmp_path) == dict.fromkeys("abc", "pass") | {
        name[0]: "incomplete" for name in modified_names
    }


def test_modified_first_file_of_closed_piece_does_not_pass_alone(tmp_path):
    save_pieces(tmp_path / "in", "ab")
    site = write_site_file(tmp_path, {"top": {"watch": "in"}}, live={"settle_s": 0.05})
    with run_in_thread(site, tmp_path / "out") as monitor:
        wait_until(lambda: count_written_frames(monitor) == 6)
        modify_last_bytes(tmp_path / "in/a/1.bmp")
        wait_until(lambda: count_written_frames(monitor) == 7)
        save_pieces(tmp_path / "in", "c")
        wait_until(lambda: monitor.counters.pieces.total() == 3)
    assert read_last_verdicts(tmp_path) == {"a": "incomplete", "b": "pass"}
