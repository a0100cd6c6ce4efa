"""End-to-end browser tests: the label, retrain and compare workflow, and live page updates."""

import json
import re

import pytest
from playwright.sync_api import expect

from millscan.datasets.load import load_dataset
from millscan.learn.calibration.examples import read_labeled_examples
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_cli,
    run_in_thread,
    run_inline,
    save_as_frames,
    write_site_file,
)
from tests.review.mill import get_ground_truth_label, run_review_server, write_plates

pytestmark = pytest.mark.slow


def test_line_without_model_can_label_retrain_and_compare(page, tmp_path):
    ground_truth = write_plates(tmp_path / "plates", 19)
    old_results, model, new_results = (tmp_path / name for name in ("old", "model", "new"))
    run_inline(tmp_path / "plates", old_results, continuous=True)
    expected_labels = {
        defect["defect_id"]: get_ground_truth_label(defect, ground_truth)
        for defect in read_rows(old_results, "defects")
    }
    assert {piece["verdict"] for piece in read_rows(old_results, "pieces")} == {"hold"}

    with run_review_server(old_results) as (base_url, _):
        page.goto(base_url)
        page.get_by_role("link", name="Label").click()
        cards, notice = page.locator(".grid figure"), page.locator("#notice")
        expect(cards).to_have_count(len(expected_labels))
        expect(cards.first).to_be_focused()  # the keyboard shortcuts are now bound
        page.keyboard.press("0")
        expect(notice).to_contain_text("Enter your name first")
        page.keyboard.type("first shift\n")

        # Mislabel everything, then undo it.
        cards.first.focus()
        for key in ("a", "0"):
            page.keyboard.press(key)
        expect(notice).to_have_text(f"Saved {len(expected_labels)} labels.")
        page.keyboard.press("u")
        page.keyboard.press("Escape")
        expect(page.locator(".reviewer-label:not(:empty)")).to_have_count(0)

        card_clusters = cards.evaluate_all(
            "cards => cards.map(card => [card.dataset.id, card.dataset.cluster])"
        )
        labels_by_cluster = {
            cluster: {
                expected_labels[defect_id]
                for defect_id, card_cluster in card_clusters
                if card_cluster == cluster
            }
            for _, cluster in card_clusters
        }
        assert len(labels_by_cluster) < 10 and all(
            len(labels) == 1 for labels in labels_by_cluster.values()
        )
        shortcuts = {"stain": "0"}
        for cluster, (label,) in labels_by_cluster.items():
            cluster_cards = page.locator(f"[data-cluster='{cluster}']")
            cluster_cards.first.click()
            page.keyboard.press("g")
            page.keyboard.type(shortcuts.get(label, f"n{label}\n"))
            shortcuts.setdefault(label, str(len(shortcuts)))
            expect(cluster_cards.last.locator(".reviewer-label")).to_have_text(
                "not a defect" if label == "stain" else label
            )
        page.keyboard.press("r")
        expect(page.get_by_text("Nothing is left to label")).to_be_visible()

        # Navigate from a piece's map to a detection's page, and then to its frame.
        page.goto(base_url)
        page.get_by_role("link", name="plate-01").click()
        page.locator("rect.marker").first.click()
        page.wait_for_function("() => document.querySelector('img.source')?.naturalWidth > 300")
        expect(page.locator("td", has_text="first shift")).to_have_count(2)
        page.get_by_role("link", name=re.compile("^frame")).click()
        expect(page.locator("h1")).to_contain_text("Frame")
        page.wait_for_load_state()
        canvas_box = page.locator("#canvas").bounding_box()
        page.mouse.move(canvas_box["x"] + 10, canvas_box["y"] + 10)
        page.mouse.down()
        page.mouse.move(canvas_box["x"] + 50, canvas_box["y"] + 40)
        page.mouse.up()
        page.keyboard.press("0")
        expect(page.locator("rect.drawn")).to_have_count(1)

    examples = read_labeled_examples(load_dataset(old_results), 2, None)
    assert {example.is_defect for example in examples} == {True, False}
    train_process = run_cli("train", old_results, "--out", model, "--steps", 250)
    assert train_process.returncode == 0, train_process.stderr
    assert "kept apart for a test" in train_process.stdout
    baseline_metrics, trained_metrics = (
        json.loads(run_cli("evaluate", old_results, "--json", *extra_arguments).stdout)
        for extra_arguments in ((), ("--model", model))
    )
    assert 0 < trained_metrics["frames"] < 20
    assert trained_metrics["any_class"]["f1"] > 0.95 > 0.8 > baseline_metrics["any_class"]["f1"]
    assert trained_metrics["macro_f1"] > 0.9

    run_inline(tmp_path / "plates", new_results, continuous=True, model=model)
    assert run_cli("compare", old_results, new_results).returncode == 0
    comparison_page = page.context.browser.new_page()
    comparison_page.goto((new_results / "compare.html").as_uri())
    stain_only_pieces = [
        name
        for name, annotations in ground_truth.items()
        if {label for label, *_ in annotations} == {"stain"}
    ]
    expect(comparison_page.locator(".changed td:first-child")).to_have_text(stain_only_pieces)
    assert comparison_page.locator("#lost img").evaluate_all(
        "images => images.length > 20 && images.every(image => image.naturalWidth)"
    )


def test_piece_list_updates_during_run_and_reports_lost_server(page, tmp_path):
    (tmp_path / "in").mkdir()
    site = write_site_file(
        tmp_path, {"top": {"watch": "in"}}, {"by": "frame"}, commit_every_s=0, live={"settle_s": 0}
    )
    with (
        run_in_thread(site, tmp_path / "out"),
        run_review_server(tmp_path / "out") as (base_url, server),
    ):
        page.goto(base_url)
        expect(page.get_by_text("No piece has finished yet")).to_be_visible()
        save_as_frames(draw_pit(draw_surface(), 99, 99), tmp_path / "in" / "<b>007")
        expect(page.get_by_role("link", name="<b>007/1")).to_be_visible(timeout=30_000)
        server.kill()
        expect(page.locator("#notice")).to_contain_text("may be out of date", timeout=30_000)
