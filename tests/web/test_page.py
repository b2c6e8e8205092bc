"""The live page and the static report, in a real browser."""

import csv
import random

import pytest
from playwright.sync_api import expect

from mfi_core import mine
from mfi_worker.cli import main
from tests.support.api_client import build_result_record

INJECTION_ITEMS = [
    "<script>alert(1)</script>",
    "</script><img src=x onerror=alert(2)>",
    "<!--",
    "$data",
    "__proto__",
    "=1+1",
]
BASELINE_BASKETS = [["bread", "butter"]] * 3 + [["tea", "milk"], ["tea", "bread"]]


def locate_rows(page):
    return page.locator("#rows tr")


def submit_text(page, selector, text):
    page.fill(selector, text)
    page.press(selector, "Enter")


@pytest.fixture
def open_report(tmp_path, page):
    """Returns a function that mines CSV rows into a report, and loads the report in `page`."""

    def open_report(csv_rows, *arguments):
        input_path = tmp_path / "in.csv"
        report_path = tmp_path / "report.html"
        with input_path.open("w", newline="") as file:
            csv.writer(file).writerows(csv_rows)
        assert main(["mine", str(input_path), "--html", str(report_path), *arguments]) == 0
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_path.as_uri())
        assert requested_urls == [report_path.as_uri()]

    return open_report


def test_page_updates_from_a_live_worker_across_a_server_restart(environment, start_server, page):
    environment.settings |= {"trends_topic": f"{environment.group}-trends"}
    environment.create_topic()
    client = start_server(environment.settings, item_labels={"milk": "Whole milk"})
    page.goto(client.address)
    page.evaluate("window.neverReloaded = true")
    expect(page.locator("#empty-state")).to_contain_text("There is no result")

    environment.start_worker(window=200, slide=100, min_support="10%", min_confidence="50%")
    environment.send_records(BASELINE_BASKETS * 80)
    expect(locate_rows(page)).to_have_count(3)
    expect(page.locator("#trends-note")).to_contain_text("Nothing has changed")
    page.fill("#search", "WHOLE")
    expect(locate_rows(page)).to_contain_text(["Whole milktea"])
    page.fill("#search", "")
    submit_text(page, "#cart-item", "butt")
    expect(page.locator("#suggestions li")).to_have_text(["breadIn 100% of baskets with butter"])

    script_item = INJECTION_ITEMS[0]
    environment.send_records([*BASELINE_BASKETS, *[[script_item, "wine"]] * 5] * 10)
    expect(page.locator("#trends li:has(.new) .chip")).to_have_text([script_item, "wine"])
    expect(locate_rows(page).filter(has_text=script_item)).to_have_count(1)
    new_events = [event for event in client.get("trends")["trends"] if event["event"] == "new"]
    assert [event["items"] for event in new_events] == [[script_item, "wine"]]
    assert 0 <= new_events[0]["age"] < 3600
    assert "timestamp" not in new_events[0]

    client.close()
    expect(page.locator("#warning")).to_contain_text("cannot be reached")
    expect(locate_rows(page)).to_have_count(4)
    environment.send_records([["gin", "tonic"]] * 200)
    start_server(environment.settings, listen=f"127.0.0.1:{client.port}")
    expect(locate_rows(page).locator(".chip")).to_have_text(["gin", "tonic"])
    expect(page.locator("#trends li:has(.ended)")).to_contain_text("wine")
    expect(page.locator("#warning")).to_be_hidden()
    assert page.evaluate("window.neverReloaded")


def test_login_and_key_selection_survive_a_reload(environment, start_server, page):
    keys = ["a&b=<i>", *(f"shop {index}" for index in range(250))]
    environment.create_topic(topic=environment.output_topic)
    environment.send_records(
        [build_result_record(1, [[key, "x"]], key) for key in keys], environment.output_topic
    )
    page.goto(start_server(environment.settings, token="s3cret").address)
    submit_text(page, "#token", "wrong")
    expect(page.locator("#login-hint")).to_have_text("That token is not right.")
    submit_text(page, "#token", "s3cret")
    expect(page.locator("#login")).to_be_hidden()
    for key in ("shop 99", keys[0]):
        page.fill("#key-search", key)
        page.select_option("#key", label=key)
        expect(locate_rows(page).locator(".chip")).to_have_text([key, "x"])
    page.reload()
    expect(locate_rows(page).locator(".chip")).to_have_text([keys[0], "x"])
    expect(page.locator("#cart-note")).to_contain_text("--min-confidence")


def test_items_are_escaped_in_the_report_and_its_csv(open_report, page):
    open_report([["x", item] for item in INJECTION_ITEMS] * 3, "--format", "csv", "--no-header")
    chip_texts = locate_rows(page).locator(".chip").all_text_contents()
    node_titles = page.locator("#nodes title").all_text_contents()
    assert sorted(chip_texts) == sorted(INJECTION_ITEMS + ["x"] * len(INJECTION_ITEMS))
    assert sorted(node_titles) == sorted([*INJECTION_ITEMS, "x"])
    assert page.locator("img").count() == 0
    page.fill("#search", "=1")
    with page.expect_download() as download:
        page.click("#save")
    lines = download.value.path().read_text("utf-8-sig").splitlines()
    assert lines == ["items,count,support", f'"\'=1+1, x",3,{1 / 6}']


def test_report_suggestions_match_the_library(open_report, page):
    rng = random.Random(8)
    items = list("abcdefghi")
    baskets = [rng.sample(items, rng.randint(2, 6)) for _ in range(60)]
    open_report(baskets, "--min-count", "3", "--min-confidence", "30%")
    expected = mine(baskets, min_count=3, min_confidence="30%")
    for cart_size in range(1, 6):
        cart = rng.sample(items, cart_size)
        for item in cart:
            submit_text(page, "#cart-item", item)
        rows = [text.split("In ") for text in page.locator("#suggestions li").all_text_contents()]
        assert [(item, reason.partition("with ")[2]) for item, reason in rows] == [
            (suggestion.item, ", ".join(suggestion.because))
            for suggestion in expected.suggest(cart, 6)
        ]
        for _ in cart:
            page.locator("#cart button").first.click()


def test_sorting_pagination_and_partners_work_by_keyboard_in_a_narrow_viewport(open_report, page):
    page.set_viewport_size({"width": 340, "height": 700})
    baskets = [
        ["hub", f"item {count:02} " + "w" * 60] for count in range(2, 40) for _ in range(count)
    ]
    open_report(baskets, "--min-count", "2")
    # The first press sorts in descending order, and the second in ascending order.
    for _ in range(2):
        page.get_by_role("button", name="Baskets").press("Enter")
    expect(page.get_by_role("button", name="Baskets")).to_be_focused()
    page.press("#next", "Enter")
    displayed_counts = locate_rows(page).locator("td:nth-child(2)").all_text_contents()
    assert displayed_counts == [str(count) for count in range(17, 32)]
    page.locator("#nodes").get_by_role("button", name="item 39").press("Enter")
    expect(page.locator("#partners li")).to_have_text(["hub39+ baskets"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_report_shows_trends_and_labels_per_key(open_report, page, tmp_path):
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("id,name\nw,Wine\n")
    orders = [["t"]] * 170 + [["t", "w"]] * 30
    rows = [[order_id, "north", item] for order_id, order in enumerate(orders) for item in order]
    flags = "--basket-by order --items sku --window-by shop --window 100 --trends --labels"
    open_report(
        [["order", "shop", "sku"], *rows, [999, "south", "t"]], *flags.split(), str(labels_path)
    )
    expect(page.locator("#trends li")).to_contain_text(["Wine"])
    page.select_option("#key", label="south")
    expect(page.locator("#no-rows")).to_contain_text("Nothing is common enough")


@pytest.mark.parametrize("report_name", ["in.csv", "missing/report.html", "."])
def test_invalid_report_path_is_rejected_before_mining(tmp_path, report_name, capsys):
    input_path = tmp_path / "in.csv"
    input_path.write_text("a,b\n")
    assert main(["mine", str(input_path), "--html", str(tmp_path / report_name)]) == 2
    assert "--html" in capsys.readouterr().err
    assert input_path.read_text() == "a,b\n"
