"""The API on a real Kafka broker, with results from a real worker or written by the test."""

import json
import random
from itertools import count

import pytest

from mfi_core import mine
from tests.support.api_client import build_result_record
from tests.support.workers import wait_until


def get_itemsets(response):
    return [itemset["items"] for itemset in response["itemsets"]]


@pytest.fixture
def publish_results(environment):
    """Creates the output topic, and returns a function that produces records to it."""
    environment.create_topic(topic=environment.output_topic)
    return lambda *records, **options: environment.send_records(
        records, environment.output_topic, **options
    )


def test_results_and_suggestions_match_the_library(environment, start_server):
    rng = random.Random(4)
    items = [f"i{index}" for index in range(11)]
    baskets = [rng.sample(items, rng.randint(1, 7)) for _ in range(300)]
    environment.create_topic()
    environment.create_topic(topic=environment.output_topic, config={"max.message.bytes": "60000"})
    environment.send_records(baskets)
    environment.start_worker(window=300, slide=300, min_count=10, min_confidence="30%")
    client = start_server(environment.settings)
    expected = mine(baskets, min_count=10, min_confidence="30%")

    response = client.wait_for_sequence(1)
    assert len(environment.read_topic(environment.output_topic)) > 2
    assert get_itemsets(response) == [list(itemset.items) for itemset in expected]
    assert response["window"]["baskets"] == 300
    assert response["min_count"] == 10
    assert 0 <= response["age"] < 3600

    for _ in range(60):
        cart = rng.sample([*items, "unknown"], rng.randint(0, 6))
        top = rng.choice([2, 100])
        suggestions = client.get("suggest", item=cart, top=top)["suggestions"]
        expected_suggestions = [suggestion._asdict() for suggestion in expected.suggest(cart, top)]
        assert suggestions == json.loads(json.dumps(expected_suggestions))

    rules = client.get("rules", contains=["i1", "i2"], min_size=4, top=7)["rules"]
    all_rules = [(list(rule.antecedent), list(rule.consequent)) for rule in expected.rules]
    expected_rules = [
        (antecedent, consequent)
        for antecedent, consequent in all_rules
        if {"i1", "i2"} <= {*antecedent, *consequent} and len(antecedent + consequent) >= 4
    ]
    assert [(rule["antecedent"], rule["consequent"]) for rule in rules] == expected_rules[:7]
    assert client.get("itemsets", contains="unknown")["itemsets"] == []


def test_errors_name_the_missing_result_or_flag(environment, start_server):
    client = start_server(environment.settings)
    expected_error = {"error": f"There is no result on {environment.output_topic} yet."}
    assert client.request_json("itemsets") == (404, expected_error)
    assert client.get("keys")["keys"] == []
    assert not environment.get_partitions(environment.output_topic)

    environment.create_topic(topic=environment.output_topic)
    environment.send_records([build_result_record(1)], environment.output_topic)
    client.wait_for_sequence(1)
    for endpoint, flag in (("suggest", "--min-confidence"), ("trends", "--trends-topic")):
        status, response = client.request_json(endpoint)
        assert status == 409
        assert flag in response["error"]
    assert client.request_json("itemsets", key="other")[0] == 404
    assert client.request_json("itemsets", top="-1")[0] == 400


def test_only_complete_committed_current_results_are_served(
    environment, publish_results, start_server
):
    client = start_server(environment.settings)
    marker_sequences = count(1)

    def publish_and_get_itemsets(*records):
        """Returns the itemsets of the key "k", once the server has consumed `records`."""
        marker_sequence = next(marker_sequences)
        publish_results(*records, build_result_record(marker_sequence, key="marker"))
        client.wait_for_sequence(marker_sequence, key="marker")
        return get_itemsets(client.get("itemsets", key="k"))

    assert publish_and_get_itemsets(build_result_record(5, [["old"]], "k")) == [["old"]]
    first_part = build_result_record(6, [["one"]], "k", parts=2)
    second_part = build_result_record(6, [["two"]], "k", parts=2, part=2)
    assert publish_and_get_itemsets(first_part) == [["old"]]
    assert publish_and_get_itemsets(second_part) == [["one"], ["two"]]

    producer = environment.create_producer(**{"transactional.id": environment.group})
    producer.init_transactions()
    producer.begin_transaction()
    publish_results(build_result_record(7, [["aborted"]], "k"), producer=producer)
    producer.abort_transaction()
    ignored_records = (
        build_result_record(7, [["late"]], "k", current=False),
        build_result_record(9, [["h"]], "k", kind="remine"),
        build_result_record(5, [["old"]], "k"),
        {"value": b"\xff{"},
        {"value": None},
        build_result_record(8, [[1]], "k"),
    )
    assert publish_and_get_itemsets(*ignored_records) == [["one"], ["two"]]
    assert publish_and_get_itemsets(build_result_record(1, [["reset"]], "k")) == [["reset"]]


def test_idle_key_is_backfilled_and_reloaded_after_eviction(environment, start_server, monkeypatch):
    monkeypatch.setattr("mfi_worker.web.result_store._MAX_CACHE_BYTES", 0)
    environment.create_topic(3, environment.output_topic)
    idle_parts = [
        build_result_record(3, [[f"p{part}"]], "idle", part=part, parts=150)
        for part in range(1, 151)
    ]
    active_results = [
        build_result_record(sequence, key=f"active{index}")
        for sequence in range(1, 1501)
        for index in range(6)
    ]
    earlier_result = build_result_record(2, [["before"]], "idle")
    environment.send_records(
        [earlier_result, *idle_parts, *active_results], environment.output_topic
    )
    client = start_server(environment.settings)

    assert len(client.wait_for_sequence(3, key="idle")["itemsets"]) == 150
    wait_until(lambda: not client.get("keys")["searching"], "the backfill to end")
    sequences = {entry["key"]: entry["sequence"] for entry in client.get("keys")["keys"]}
    assert sequences == {"idle": 3} | {f"active{index}": 1500 for index in range(6)}
    assert {key: client.get("itemsets", key=key)["sequence"] for key in sequences} == sequences
    assert [entry["key"] for entry in client.get("keys", contains="IDL")["keys"]] == ["idle"]
    expected_error = {"error": "The parameter key is required. /api/keys lists the keys."}
    assert client.request_json("itemsets") == (400, expected_error)


def test_page_data_has_the_support_history_and_is_omitted_if_unchanged(
    environment, publish_results, start_server
):
    empty_sequence = 88

    def build_result(sequence):
        itemset = {"items": ["a"], "count": sequence, "support": sequence / 100}
        return build_result_record(
            sequence, itemsets=[] if sequence == empty_sequence else [itemset]
        )

    def get_history():
        return client.request_json("page")[1].get("result", {}).get("history", ())

    publish_results(*map(build_result, range(1, 91)))
    client = start_server(environment.settings, item_labels={"a": "Apples", "z": "Unseen"})
    wait_until(lambda: len(get_history()) == 23, "the history to load")
    response = client.get("page")
    assert response["result"]["history"] == [
        [0 if sequence == empty_sequence else sequence / 100] for sequence in range(67, 90)
    ]
    assert response["result"]["names"] == [["a", "Apples"]]
    assert "result" not in client.get("page", tag=response["tag"])


def test_recreated_topic_is_tailed(environment, publish_results, start_server):
    publish_results(*(build_result_record(sequence) for sequence in range(1, 10)))
    client = start_server(environment.settings)
    client.wait_for_sequence(9)
    environment.delete_topic(environment.output_topic)
    environment.create_topic(topic=environment.output_topic)
    publish_results(build_result_record(1, [["new"]]), producer=environment.create_producer())
    assert get_itemsets(client.wait_for_sequence(1)) == [["new"]]


def test_server_reports_a_broker_outage_and_recovers(own_broker, own_environment, start_server):
    own_environment.create_topic(topic=own_environment.output_topic)
    own_environment.send_records([build_result_record(1)], own_environment.output_topic)
    warm_client = start_server(own_environment.settings)
    assert "warning" not in warm_client.wait_for_sequence(1)

    own_broker.kill()
    cold_client = start_server(own_environment.settings)
    message = "broker is unavailable"
    wait_until(lambda: message in warm_client.get("itemsets").get("warning", ""), "a warning")
    wait_until(lambda: message in cold_client.request_json("itemsets")[1]["error"], "an error")
    assert cold_client.request("/api/keys")[0] == 503
    assert cold_client.request("/readyz")[0] == 503
    assert cold_client.request("/healthz")[0] == 200

    own_broker.start()
    own_environment.send_records([build_result_record(2)], own_environment.output_topic)
    for client in (warm_client, cold_client):
        client.wait_for_sequence(2)
        assert "warning" not in client.get("itemsets")
