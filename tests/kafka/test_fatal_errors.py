"""Conditions that stop the worker, with the cause and the remedy, and ones that must not."""

import socket
import threading
from contextlib import closing

import pytest

from mfi_worker.kafka import clients
from mfi_worker.kafka.topics import TopicMonitor
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.monitoring import memory
from tests.conftest import soak
from tests.support import oracle
from tests.support.environment import SHORT_SESSION_TIMEOUT


@pytest.fixture
def worker(environment):
    """A worker that has published two results, of four baskets."""
    environment.settings |= {"window": 4, "slide": 2, "min_count": 1}
    environment.create_topic()
    environment.send_records([["a"]] * 4)
    worker = environment.start_worker()
    environment.wait_for_commit()
    return worker


def assert_fails_with(worker, *phrases, error_class=FatalError):
    error = worker.wait_for_error()
    assert isinstance(error, error_class), repr(error)
    for phrase in phrases:
        assert phrase in str(error)


def test_a_missing_input_topic_is_named_and_nothing_is_created(environment):
    assert_fails_with(
        environment.start_worker(), f"The input topic {environment.input_topic} does not exist"
    )
    assert environment.get_partitions(environment.input_topic) == []
    assert environment.get_partitions(environment.state_topic) == []


def test_a_wrong_address_is_named(environment, monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_ERROR_TIMEOUT_SECONDS", 0)
    with closing(socket.socket()) as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        assert_fails_with(
            environment.start_worker(brokers=address),
            f"Cannot connect to Kafka at {address}",
            "--brokers",
        )


@pytest.mark.parametrize(
    ("role", "policy"), [("state", "delete"), ("state", "compact,delete"), ("output", "compact")]
)
def test_a_topic_that_would_lose_records_is_rejected(environment, role, policy):
    topic = {"state": environment.state_topic, "output": environment.output_topic}[role]
    environment.create_topic()
    environment.create_topic(1, topic, {"cleanup.policy": policy})
    assert_fails_with(environment.start_worker(), f"{topic} has cleanup.policy={policy}")


def test_input_deleted_before_it_was_read_stops_the_worker_until_a_reset(
    environment, worker, capsys
):
    assert environment.run_command("reset", "--yes") == 1
    assert "is running: stop its workers first" in capsys.readouterr().err
    worker.stop()
    environment.send_records([["b"]] * 4)
    environment.delete_input_before({0: 6})
    assert_fails_with(environment.start_worker(), "Offset 4 of", "holds 6 to 8", "mfi reset")
    assert environment.run_command("reset", "--yes") == 0
    environment.output_topic += "-2"
    environment.start_worker(output_topic=environment.output_topic)
    [result] = environment.wait_for_results(1)
    assert oracle.get_itemset_counts(result) == [(("b",), 2)]
    assert result["window"]["offsets"] == {"0": [6, 8]}


def test_a_recreated_input_topic_is_detected_while_running_and_at_startup(
    environment, worker, monkeypatch
):
    # A refresh between the deletion and the creation would report a missing topic instead.
    refresh_lock = threading.Lock()
    refresh = TopicMonitor.refresh

    def refresh_with_lock(monitor):
        with refresh_lock:
            refresh(monitor)

    monkeypatch.setattr(TopicMonitor, "refresh", refresh_with_lock)
    with refresh_lock:
        environment.delete_topic(environment.input_topic)
        environment.create_topic()
    # Past the old position, so that the offsets alone look valid.
    environment.send_records([["b"]] * 8, producer=environment.create_producer())
    assert_fails_with(worker, "was deleted and created again", "mfi reset")
    assert_fails_with(environment.start_worker(), "was deleted and created again", "mfi reset")
    assert len(environment.read_results()) == 2


def test_corrupt_newer_or_outdated_state_is_rejected(environment, worker):
    outdated_state = {
        message.key(): message.value()
        for message in environment.read_topic(environment.state_topic)
    }
    environment.send_records([["b"]] * 2)
    environment.wait_for_commit()
    worker.stop()
    state = {
        message.key(): message.value()
        for message in environment.read_topic(environment.state_topic)
    }
    # A clean stop has left one snapshot.
    [(name, chunk)] = [(key, value) for key, value in state.items() if value and key != b"0/head"]
    for corruption, phrase in [
        ({name: chunk[:-1] + bytes([chunk[-1] ^ 1])}, f"{name.decode()} fails its checksum"),
        ({name: None}, f"{name.decode()} is missing"),
        ({name: b"MFI\x04" + chunk[4:]}, "format 4, from a newer version"),
        (outdated_state, "older than the group's offsets"),
    ]:
        environment.send_records(
            [{"key": key, "value": value} for key, value in (state | corruption).items()],
            environment.state_topic,
        )
        assert_fails_with(environment.start_worker(), phrase, "mfi reset")
    assert len(environment.read_results()) == 3


def test_a_deleted_state_topic_is_detected_while_running_and_at_startup(environment, worker):
    environment.delete_topic(environment.state_topic)
    environment.send_records([["b"]] * 2)
    assert_fails_with(worker, f"The topic {environment.state_topic} was deleted", "mfi reset")
    assert_fails_with(environment.start_worker(), "has no state", "mfi reset")
    assert len(environment.read_results()) == 2


def test_changed_settings_keep_the_state_or_are_rejected_by_name(environment, worker):
    worker.stop()
    reconfigured_worker = environment.start_worker(window="1h", slide="1m", exclude=["a"])
    assert_fails_with(
        reconfigured_worker,
        "--window was a count and is now 1h",
        "--exclude was not set",
        error_class=UsageError,
    )
    environment.send_records([["b"], ["c"]])
    environment.start_worker(window=6, slide=3, min_count=2, top=5)
    result = environment.wait_for_results(3)[2]
    assert oracle.get_itemset_counts(result) == [(("a",), 4)]
    assert result["window"]["baskets"] == 6


@pytest.mark.parametrize(
    "key_settings",
    [{}, soak({"window_by": "@key"})],
    ids=["unkeyed", "by key"],
)
def test_an_added_partition_is_read_from_its_start(environment, key_settings):
    environment.create_topic()
    environment.settings |= {"window": 2, "slide": 2, "start": "latest"} | key_settings
    environment.settings["x"] = SHORT_SESSION_TIMEOUT | {
        "topic.metadata.refresh.interval.ms": "200"
    }
    worker = environment.start_worker().wait_for_state("working")
    environment.increase_partitions(2)
    environment.send_records([{"key": "k", "value": "[1]", "partition": 1}] * 3)
    assert environment.wait_for_results(1)[0]["window"]["offsets"] == {"1": [0, 2]}
    worker.stop()
    environment.increase_partitions(3)
    environment.send_records(
        {"key": key, "value": "[1]", "partition": partition}
        for key, partition in [("k", 1), *[("m", 2)] * 2]
    )
    environment.start_worker()
    offsets = [result["window"]["offsets"] for result in environment.wait_for_results(3)]
    assert sorted(offsets[1:], key=str) == [{"1": [2, 4]}, {"2": [0, 2]}]


def test_a_window_that_exceeds_max_memory_stops_cleanly_and_loses_nothing(environment):
    environment.create_topic()
    environment.settings |= {"window": "landmark", "slide": 1000, "min_count": 2}
    environment.send_records(
        [[f"{row} {column} {'x' * 500}" for column in range(20)] for row in range(4000)]
    )
    memory.trim_heap()
    worker = environment.start_worker(max_memory=int((memory.get_resident_bytes() + 60e6) / 0.85))
    assert_fails_with(worker, "stops before it is killed")
    environment.start_worker()
    sizes = [result["window"]["baskets"] for result in environment.wait_for_results(4)]
    assert sizes == [1000, 2000, 3000, 4000]


@pytest.mark.parametrize(
    ("method_name", "result_kind"), [("_mine_with_fpmfi", "window"), ("mine_with_hmine", "remine")]
)
def test_an_error_in_a_mining_thread_ends_the_worker(
    environment, monkeypatch, method_name, result_kind
):
    def raise_memory_error(*_):
        raise MemoryError("in the miner")

    monkeypatch.setattr(WindowMiner, method_name, raise_memory_error)
    environment.create_topic()
    environment.send_records([["a"]] * 2)
    assert_fails_with(
        environment.start_worker(window=2, slide=2, remine_every="100ms"),
        "in the miner",
        error_class=MemoryError,
    )
    assert environment.read_results(result_kind) == []


def test_a_limit_lowered_under_a_running_worker_is_named(environment, worker):
    environment.configure_topic(environment.output_topic, {"max.message.bytes": "100"})
    environment.send_records([["b"]] * 2)
    assert_fails_with(worker, "max.message.bytes")
    assert len(environment.read_results()) == 2
    assert environment.get_committed_offsets() == {0: 4}
