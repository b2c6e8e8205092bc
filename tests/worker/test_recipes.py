"""Runs each command line of docs/recipes.md, from partitioned input records to itemsets."""

import io
import json
import re
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import fastavro
import pytest

from tests.support import oracle
from tests.support.simulation import Simulation
from tests.worker.test_decoder_registry import (
    LINE_SCHEMA,
    build_order_schema,
    frame_payload,
    registry,  # noqa: F401
)

RECIPES_MARKDOWN = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
# Per section title: the example message and the command's arguments.
RECIPES = {
    title: (json.loads(example), shlex.split(command.replace("\\\n", "")))
    for title, example, command in re.findall(
        r"## (.*?)\n.*?```json(.*?)```.*?```sh(.*?)```", RECIPES_MARKDOWN, re.S
    )
}
START_EPOCH_SECONDS = 1_798_884_000 - 86_400


def format_time(second):
    return datetime.fromtimestamp(START_EPOCH_SECONDS + second, UTC).isoformat()


def replay_messages(settings, messages):
    """Sends each (second, value) round-robin to three partitions, then lets the input go idle.

    Returns the current result's basket count and its (items, count) pairs.
    """
    values = {name: getattr(settings, name) for name in settings.model_fields_set}
    values |= {"input_topic": "baskets", "output_topic": "itemsets", "max_wait": "5s"}
    with Simulation(3, **{"min_count": None} | values) as simulation:
        for index, (second, value) in enumerate(messages):
            simulation.send(value, index % 3, timestamp_ms=(START_EPOCH_SECONDS + second) * 1000)
        idle_ms = (settings.basket_gap or settings.basket_every or 0) + 20_000
        result = simulation.run(idle_ms).get_current_result()
        assert [reason for reason, _ in simulation.get_dead_letters()] == []
    return result["window"]["baskets"], oracle.get_itemset_counts(result)


@pytest.fixture
def load_recipe_settings(mfi, monkeypatch):
    """Returns a function that returns the settings that a recipe's command passes to the worker."""

    def parse_command(title, **overrides):
        received = []
        worker = SimpleNamespace(run_worker=lambda settings, *_: received.append(settings))
        monkeypatch.setitem(sys.modules, "mfi_worker.runtime.worker", worker)
        completed = mfi(*RECIPES[title][1][1:])
        assert completed.code == 0
        assert completed.err == ""
        return received[0].model_copy(update=overrides)

    return parse_command


@pytest.mark.parametrize("title", RECIPES)
def test_each_example_message_is_one_basket(load_recipe_settings, title):
    settings = load_recipe_settings(
        title, min_count=1, min_size=1, format=None, schema_registry=None
    )
    settings = settings.model_copy(update={"min_support": None})
    basket_count, itemsets = replay_messages(settings, [(0, RECIPES[title][0])])
    assert len(RECIPES) == 9
    assert basket_count == 1
    assert len(itemsets) == 1


def test_shopify(load_recipe_settings):
    def build_order(second, *skus, test=False):
        lines = [{"id": 4, "sku": sku, "quantity": 1, "properties": []} for sku in skus]
        return second, {
            "id": second,
            "test": test,
            "created_at": format_time(second),
            "line_items": lines,
        }

    orders = [
        build_order(0, "TEA", "POT"),
        build_order(1, "POT", None, "TEA"),
        build_order(2, "TEA", "", "POT", "CUP"),
    ]
    # Shopify may deliver a webhook twice.
    orders += [
        orders[0],
        build_order(3, "CUP"),
        build_order(4, "CUP", test=True),
        build_order(5, None),
    ]
    assert replay_messages(load_recipe_settings("Shopify orders"), orders) == (
        5,
        [(("POT", "TEA"), 3)],
    )


def test_segment(load_recipe_settings):
    def build_track_call(event, *product_ids):
        products = [{"product_id": product_id, "price": 3.5} for product_id in product_ids]
        return 0, {"type": "track", "event": event, "properties": {"products": products}}

    calls = [
        build_track_call("Order Completed", "p1", 2),
        build_track_call("Order Completed", "2", "p1"),
    ]
    calls += [build_track_call("Cart Viewed", "p3"), (0, {"type": "identify", "traits": {}})]
    assert replay_messages(load_recipe_settings("Segment"), calls) == (2, [(("2", "p1"), 2)])


def test_debezium(load_recipe_settings):
    def build_change_event(second, op, order, sku):
        row = {"id": second, "order_id": order, "sku": sku}
        source = {"ts_ms": (START_EPOCH_SECONDS + second) * 1000}
        images = {"before": row, "after": None} if op == "d" else {"before": None, "after": row}
        return second, {"schema": {}, "payload": {"op": op, "source": source, **images}}

    # Orders are further apart than the gap, so each is complete only if the partitions are merged.
    changes = [build_change_event(0, "r", 0, "tea")]
    for order in (1, 2, 3):
        changes += [
            build_change_event(600 * order + index, "c", order, sku)
            for index, sku in enumerate(["tea", "pot"])
        ]
        changes += [build_change_event(600 * order + 2, op, order, "cup") for op in "ud"]
        changes += [(600 * order + 2, None)]
    assert replay_messages(load_recipe_settings("Debezium order lines"), changes) == (
        3,
        [(("pot", "tea"), 3)],
    )


def test_clickstream(load_recipe_settings):
    views = [
        (0, "v1", "/"),
        (10, "v2", "/"),
        (20, "v2", "/static/app.js"),
        (30, "v2", "/pricing"),
        (1799, "v1", "/pricing"),
        (3599, "v1", "/blog"),
    ]
    clicks = [
        (second, {"visitor": visitor, "page": page, "at": format_time(second)})
        for second, visitor, page in views
    ]
    settings = load_recipe_settings("A clickstream by visitor")
    assert replay_messages(settings, clicks) == (3, [(("/", "/pricing"), 2)])


def test_alertmanager(load_recipe_settings):
    def build_notification(second, **states):
        alerts = [
            {"status": state, "labels": {"alertname": name}} for name, state in states.items()
        ]
        status = "firing" if "firing" in states.values() else "resolved"
        return second, {"version": "4", "status": status, "alerts": alerts}

    notifications = []
    for second in (0, 600, 1200):
        notifications += [build_notification(second, DiskFull="firing", NodeDown="resolved")]
        notifications += [
            build_notification(second + 59, SlowWrites="firing"),
            build_notification(second + 60, Backlog="firing"),
        ]
        notifications += [build_notification(second + 200, DiskFull="resolved")]
    settings = load_recipe_settings("Alertmanager alerts by the minute")
    assert replay_messages(settings, notifications) == (6, [(("DiskFull", "SlowWrites"), 3)])


def test_avro(load_recipe_settings, registry):  # noqa: F811
    def build_order(second, *skus):
        payload = io.BytesIO()
        event_time = datetime.fromisoformat(format_time(second))
        record = {"at": event_time, "lines": [{"sku": sku} for sku in skus]}
        fastavro.schemaless_writer(payload, build_order_schema(LINE_SCHEMA), record)
        return second, frame_payload(1, payload.getvalue())

    settings = load_recipe_settings(
        "Avro", schema_registry=f"http://127.0.0.1:{registry.server_port}"
    )
    orders = [
        build_order(0, "tea", "pot"),
        build_order(1, "pot", None, "tea"),
        build_order(2, "tea", "pot", "cup"),
    ]
    assert replay_messages(settings, orders) == (3, [(("pot", "tea"), 3)])
