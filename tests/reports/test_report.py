"""Tests of the HTML report and the CSV export."""

import csv
import re
from html.parser import HTMLParser

import pytest

import millscan
from millscan.reports import page
from millscan.results.read import export_csv
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    write_site_file,
)

PIECE_NAMES = ["007", "A/17-2", "=1+1", "<b>x"]


class ParsedPage(HTMLParser):
    """The start tags and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def count_tags(self, tag, **expected_attributes):
        """Count the `tag` elements whose attributes contain the expected substrings."""
        return sum(
            tag_name == tag
            and all(
                value in (attributes.get(key.strip("_")) or "")
                for key, value in expected_attributes.items()
            )
            for tag_name, attributes in self.tags
        )


@pytest.fixture(scope="module", params=[{"mm_per_px": 0.5}, {}], ids=["mm", "pixels"])
def output_directory(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("run")
    for seed, name in enumerate(PIECE_NAMES):
        frames = save_as_frames(
            draw_pit(draw_pit(draw_surface(768, seed=seed), 100, 100), 400, 700), root / "in" / name
        )
    frames[1].unlink()
    run_inline(
        write_site_file(root, {"top": {"source": "in"} | request.param}), root / "out", draw=True
    )
    return root / "out"


@pytest.mark.slow
def test_report_shows_every_piece_and_loads_no_external_resources(output_directory):
    assert run_cli("report", output_directory).returncode == 0
    report = ParsedPage(output_directory / "report.html")
    assert set(PIECE_NAMES) <= {line.strip() for line in report.text.splitlines()}
    assert (
        report.count_tags("rect", class_="marker"),
        report.count_tags("img", src="data:image/jpeg"),
    ) == (
        8,
        8,
    )
    assert report.count_tags("rect", fill="url(#gap)") == 1
    assert read_rows(output_directory, "pieces")[0]["recipe_hash"] in report.text
    assert not report.count_tags("script")
    assert not re.search(r"https?:", (output_directory / "report.html").read_text("utf-8"))


@pytest.mark.slow
def test_piece_report_path_stays_inside_output_directory(output_directory):
    path = run_cli("report", output_directory, "--piece", "A/17-2").stdout.strip()
    assert path.startswith(f"{output_directory}/report-A_17-2")
    with pytest.raises(millscan.ConfigError, match="no finished piece"):
        page.write_report(output_directory, output_directory / "x.html", "nothing")


def test_truncated_report_states_its_limits(output_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_DETAILED_PIECES", 1)
    monkeypatch.setattr(page, "MAX_THUMBNAILS", 1)
    page.write_report(output_directory, tmp_path / "r.html")
    text = ParsedPage(tmp_path / "r.html").text
    assert "1 are shown in full" in text
    assert "Of 2 defects, 2 are on the map and 1 have thumbnails" in text


@pytest.mark.parametrize("raw", [False, True])
def test_csv_export_preserves_identifiers_as_text(output_directory, tmp_path, raw):
    export_csv(output_directory, tmp_path, raw=raw)
    with (tmp_path / "pieces.csv").open(encoding="utf-8-sig", newline="") as file:
        exported_names = {row["piece"] for row in csv.DictReader(file)}
    assert exported_names == {name if raw else name.replace("=", "'=") for name in PIECE_NAMES}
    with pytest.raises(millscan.ConfigError, match="exists"):
        export_csv(output_directory, tmp_path)
