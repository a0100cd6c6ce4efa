"""Browser tests of labeling, including concurrent reviewers, undo and network failures."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from millscan.review.clustering import cluster_finds
from tests.helpers import draw_pit, draw_surface, read_rows, run_inline, save_image
from tests.review.mill import run_review_server
from tests.review.test_server import query_review_database

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original_results(tmp_path_factory):
    """The results directory of a run with 158 detections, in frames that are 8,192 pixels wide."""
    root = tmp_path_factory.mktemp("labelling")
    for frame_index in range(2):
        image = draw_surface(256, 8192, seed=frame_index)
        for i in range(79):
            draw_pit(image, 100 + 101 * i, 60 + i * 37 % 140, 6 + i % 5)
        save_image(root / "in" / f"{frame_index}.png", image)
    run_inline(root / "in", root / "out")
    assert len(read_rows(root / "out", "defects")) == 158
    return root / "out"


@pytest.fixture
def review_server(original_results, tmp_path):
    output_directory = shutil.copytree(original_results, tmp_path / "out")
    with run_review_server(output_directory) as (base_url, _):
        yield output_directory, base_url


def open_grid(page, base_url, reviewer_name="Ann", query=""):
    page.context.add_init_script(f"localStorage.setItem('millscan-name', '{reviewer_name}')")
    page.goto(f"{base_url}label{query}")
    expect(page.locator(".grid figure").first).to_be_focused()
    return page.locator(".grid figure")


def get_card_ids(cards):
    return cards.evaluate_all("cards => cards.map(card => card.dataset.id)")


def wait_for_saved_labels(page, output_directory):
    """Wait until the page has no pending change, and return the stored labels by defect ID."""
    expect(page.locator(".pending")).to_have_count(0, timeout=20_000)
    return dict(query_review_database(output_directory))


def test_reviewers_get_disjoint_batches_and_are_notified_of_conflicts(page_factory, review_server):
    (output_directory, base_url), ann_page, bob_page = review_server, page_factory(), page_factory()
    ann_cards, bob_cards = open_grid(ann_page, base_url), open_grid(bob_page, base_url, "Bob")
    assert (
        len(set(get_card_ids(ann_cards)) | set(get_card_ids(bob_cards))),
        bob_cards.count(),
    ) == (158, 38)

    # Block polling, so that Bob's page does not receive Ann's label.
    bob_page.route("**/api/look", lambda route: route.abort())
    assert get_card_ids(open_grid(bob_page, base_url, "Bob", "?shared=1"))[0] == (
        first_id := get_card_ids(ann_cards)[0]
    )
    ann_page.keyboard.type("npit\n")
    wait_for_saved_labels(ann_page, output_directory)
    bob_page.keyboard.press("0")
    expect(bob_page.locator("#errors")).to_contain_text("Ann saved first: pit")
    assert wait_for_saved_labels(bob_page, output_directory) == {first_id: "pit"}

    # A label assigned on a detection's own page appears in the grid, which then skips it.
    second_id = get_card_ids(ann_cards)[1]
    bob_page.goto(
        base_url + ann_cards.nth(1).get_attribute("data-url")[1:], wait_until="networkidle"
    )
    bob_page.keyboard.press("0")
    expect(bob_page.locator("#history")).to_contain_text("not a defect")
    expect(ann_cards.nth(1).locator(".reviewer-label")).to_have_text("not a defect")
    ann_page.keyboard.press("a")
    bob_page.goto(
        base_url + ann_cards.nth(2).get_attribute("data-url")[1:], wait_until="networkidle"
    )
    bob_page.keyboard.press("0")
    expect(ann_cards.nth(2)).to_have_attribute("aria-selected", "false")
    ann_page.keyboard.press("1")
    labels = wait_for_saved_labels(ann_page, output_directory)
    assert (len(labels), labels[second_id], labels[get_card_ids(ann_cards)[2]]) == (
        120,
        "background",
        "background",
    )


def test_undo_redo_rename_and_next_batch_skip_no_detection(page, review_server):
    output_directory, base_url = review_server
    cards = open_grid(page, base_url)
    ids = get_card_ids(cards)
    page.keyboard.type("npit\n")
    wait_for_saved_labels(page, output_directory)
    page.keyboard.type("0u1")
    assert wait_for_saved_labels(page, output_directory) == dict.fromkeys(ids[:2], "pit")
    page.get_by_role("button", name="Not a defect").dblclick()
    assert len(wait_for_saved_labels(page, output_directory)) == 3
    for _ in range(5):
        page.keyboard.down("u")
    page.keyboard.up("u")
    assert len(wait_for_saved_labels(page, output_directory)) == 2
    page.keyboard.press("Shift+U")
    assert wait_for_saved_labels(page, output_directory)[ids[2]] == "background"

    # Rename a class, then add enough classes to need a letter shortcut.
    page.get_by_text("Rename, merge or remove").click()
    page.locator("select[name=old]").select_option("pit")
    page.get_by_label("New name").fill("Pore")
    page.get_by_role("button", name="Rename or merge").click()
    expect(page.locator("#classes button")).to_have_text([re.compile("Not a defect"), "1 Pore 2"])
    cards.nth(3).click()
    for number in range(9):
        page.keyboard.type(f"nclass {number}\n")
    wait_for_saved_labels(page, output_directory)
    page.keyboard.press("q")
    assert wait_for_saved_labels(page, output_directory)[ids[12]] == "class 8"

    for name in ("All", "Not a defect"):
        page.get_by_role("button", name=re.compile(rf"^\w {name}")).click()
    assert wait_for_saved_labels(page, output_directory)[ids[0]] == "Pore"
    page.mouse.wheel(0, 3000)
    page.get_by_role("button", name="Next batch").click()
    expect(cards).to_have_count(38)
    expect(cards.first).to_be_in_viewport()
    expect(cards.first).to_be_focused()
    page.goto(f"{base_url}label?label=Pore")
    expect(page.locator(".empty")).to_contain_text("matches these filters")
    expect(page.locator("select[name=label]")).to_have_value("Pore")


def test_failed_save_is_reported_and_retried_without_loss(page, review_server):
    (output_directory, base_url), dialog_types = review_server, []
    ids = get_card_ids(open_grid(page, base_url))

    def drop_response(route):
        route.fetch()
        route.abort()

    page.route("**/api/label", drop_response)
    page.keyboard.type("0" * 10)
    expect(page.locator("#unsaved")).to_contain_text("10 changes are not saved yet")
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.dismiss()))
    page.get_by_role("link", name="Trends").click(no_wait_after=True)
    page.unroute("**/api/label")
    assert list(wait_for_saved_labels(page, output_directory)) == sorted(ids[:10])
    assert (
        dialog_types,
        len(query_review_database(output_directory, "SELECT * FROM actions")),
    ) == (
        ["beforeunload"],
        10,
    )
    expect(page.locator("#unsaved")).to_be_hidden()

    # The error for a rejected label persists, and the next key labels the next detection.
    page.keyboard.type("nunknown\n0")
    assert ids[10] not in wait_for_saved_labels(page, output_directory) and ids[
        11
    ] in wait_for_saved_labels(page, output_directory)
    expect(page.locator("#errors")).to_contain_text("millscan's own")


def send_swipe(page, start, end):
    cdp_session = page.context.new_cdp_session(page)
    for i, (x, y) in enumerate(np.linspace(start, end, 8)):
        event_type = "touchMove" if i else "touchStart"
        cdp_session.send(
            "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]}
        )
    page.wait_for_timeout(200)  # prevents inertial scrolling
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_touch_frame_page_scrolls_to_detection_pans_and_draws_removable_box(
    page_factory, review_server
):
    (output_directory, base_url), page = (
        review_server,
        page_factory(has_touch=True, viewport={"width": 820, "height": 1100}),
    )
    open_grid(page, base_url)
    find = max(
        read_rows(output_directory, "defects"), key=lambda row: row["x0"] * (row["x0"] < 6000)
    )
    page.goto(f"{base_url}find?id={find['defect_id']}")
    page.get_by_role("link", name="full size").tap()
    page.wait_for_function("() => document.querySelector('#canvas img')?.naturalWidth === 8192")
    expect(page.locator(f"[data-id='{find['defect_id']}']")).to_be_in_viewport()

    def get_scroll_left():
        return page.locator(".scroll").evaluate("element => element.scrollLeft")

    initial_scroll_left, top = get_scroll_left(), page.locator(".scroll").bounding_box()["y"]
    send_swipe(page, (600, top + 20), (300, top + 40))
    assert get_scroll_left() > initial_scroll_left + 200
    assert page.locator("#draft-box").get_attribute("width") is None
    page.get_by_label("Draw by touch").tap()
    initial_scroll_left = get_scroll_left()
    send_swipe(page, (300, top + 5), (360, top + 30))
    page.get_by_role("button", name="Not a defect").tap()
    expect(page.locator("#notice")).to_have_text("Saved 1 label.")
    assert get_scroll_left() == initial_scroll_left
    assert query_review_database(output_directory, "SELECT x1 - x0, y1 - y0 FROM drawn") == [
        (60, 25)
    ]

    page.goto(base_url + page.locator("a:has(.drawn)").get_attribute("href"))
    page.get_by_role("button", name="Remove this box").tap()
    expect(page.locator("#history")).to_contain_text("(removed)")
    assert query_review_database(output_directory) == []


def test_clusters_of_neu_detections_are_mostly_single_class(data_directory, tmp_path):
    for path in sorted((data_directory / "neu").rglob("*_[1-3]?.jpg")):
        shutil.copy(path, tmp_path)
    run_inline(tmp_path, tmp_path / "out")
    finds = sorted(read_rows(tmp_path / "out", "defects"), key=lambda row: -row["score"])[:120]
    clusters = cluster_finds([find | {"given": None} for find in finds])
    class_counts = [
        len({find["piece"].rpartition("_")[0] for find in cluster}) for cluster in clusters
    ]
    assert len(clusters) < 50
    assert max(class_counts) <= 2
