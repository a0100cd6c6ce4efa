"""End marker files in an archive."""

import os
from pathlib import Path

import pytest

import millscan
from millscan.images.frames import SourcePosition
from millscan.ingest.archive import ArchiveSource
from tests.helpers import draw_surface, read_rows, run_inline, save_image, write_site_file


def create_files(directory, names):
    for index, name in enumerate(names.split()):
        path = directory / "in" / name
        if name.endswith("done"):
            path.touch()
        else:
            save_image(path, draw_surface(64, 64, seed=sum(name.encode())))
        os.utime(path, (1e9 + index,) * 2)


@pytest.mark.parametrize(
    ("pieces", "names", "expected"),
    [
        (
            {"by": "folder"},
            "a/1.png a/2.png a/.done b/1.png c/1.png c/x.DONE.done",
            "1 2 a. 1 1 c.",
        ),
        ({"by": "pattern", "pattern": "^(?P<piece>[ab])"}, "a1.png a.done b1.png", "a1 a. b1"),
        ({"by": "pattern", "pattern": "^(?P<piece>[ab])_"}, "a_1.png b_1.png x.done", "a_1 b_1 b."),
        ({"by": "belt"}, "1.png 2.png x.done 3.png", "1 2 . 3"),
    ],
)
def test_marker_follows_last_frame_from_every_resume_position(tmp_path, pieces, names, expected):
    create_files(tmp_path, names)
    site = millscan.load_site(
        write_site_file(tmp_path, {"top": {"source": "in"}}, pieces | {"end_marker": "*.done"})
    )
    position = SourcePosition()
    for index in range(len(expected.split()) + 1):
        source = ArchiveSource(("mill", "top"), site, position, tmp_path / "state", append=False)
        frames = source.consume_frames(100)
        assert [
            f"{frame.piece}." if frame.signal else Path(frame.page.path).stem
            for frame in frames[:-1]
        ] == expected.split()[index:]
        assert not source.skipped_file_counts
        position = position.compute_next_position(frames[0])


def test_append_continues_piece_with_later_marker_and_later_frames(tmp_path):
    site = write_site_file(
        tmp_path, {"top": {"source": "in"}}, {"by": "folder", "end_marker": "*.done"}
    )
    for names in ("a/1.png a/2.png", "a/x.done", "", "a/3.png"):
        create_files(tmp_path, names)
        run_inline(site, tmp_path / "out", append=True)
    rows = read_rows(tmp_path / "out", "pieces")
    assert [(row["frames"], bool(row["continues"])) for row in rows] == [
        (2, False),
        (2, True),
        (3, True),
    ]
    assert rows[1]["verdict"] == "pass"
