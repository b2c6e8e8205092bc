"""Exactly once through faults of the broker, of a replica and of the input's producer."""

import random
import signal
import threading
import time

import pytest
from confluent_kafka import Producer

from mfi_worker.mining.miner import WindowMiner
from tests.conftest import soak
from tests.support import oracle
from tests.support.environment import SHORT_SESSION_TIMEOUT
from tests.support.orders import WINDOWS, OrderGenerator, assert_results_match_oracle

SLIDING = {"window": 1000, "slide": 50, "min_support": "3%"}
SESSION_TIMEOUT_SECONDS = int(SHORT_SESSION_TIMEOUT["session.timeout.ms"]) / 1000


def wait_for_new_result(environment, worker):
    initial_count = worker.get_metric("results_total")
    environment.wait_until(
        lambda: worker.get_metric("results_total") > initial_count, "a new result"
    )


@pytest.mark.soak
def test_the_worker_waits_for_a_restarting_broker(own_broker, own_environment):
    environment = own_environment
    environment.settings |= SLIDING
    generator = OrderGenerator(environment)
    worker = environment.spawn_worker().wait_for_state("working")
    standby = environment.spawn_worker().wait_for_state("standby")
    with generator.send_in_background():
        for index in range(6):
            wait_for_new_result(environment, worker)
            (own_broker.stop if index % 2 else own_broker.kill)()
            worker.wait_for_state("waiting for the broker")
            assert worker.get_metric("broker_up") == 0
            if index == 1:
                worker.stop()
                worker = standby
            own_broker.start()
        wait_for_new_result(environment, worker)
    assert_results_match_oracle(environment)
    assert "The broker is back" in worker.log


@pytest.mark.soak
def test_a_commit_that_hangs_in_the_client_is_abandoned(environment, monkeypatch):
    pending_hangs = [True]
    resume_event = threading.Event()

    class HangingProducer(Producer):
        def send_offsets_to_transaction(self, *arguments):
            if pending_hangs and pending_hangs.pop():
                resume_event.wait()
            return super().send_offsets_to_transaction(*arguments)

    monkeypatch.setattr("mfi_worker.kafka.clients.Producer", HangingProducer)
    monkeypatch.setattr("mfi_worker.kafka.producer._SEND_OFFSETS_TIMEOUT_SECONDS", 0.5)
    environment.settings |= SLIDING
    generator = OrderGenerator(environment)
    worker = environment.start_worker()
    generator.send_records(200)
    environment.wait_for_commit()
    resume_event.set()
    generator.send_records(200)
    assert_results_match_oracle(environment)
    assert worker.get_metric("transactions_total", outcome="aborted") >= 1


@pytest.mark.soak
def test_an_outage_does_not_count_as_idle_time(own_broker, own_environment):
    environment = own_environment
    environment.create_topic()
    environment.settings |= {"window": 1, "slide": 1, "min_count": 1}
    worker = environment.start_worker(basket_by="id", basket_gap="10s", items="item", time="t")
    environment.send_records([{"value": '{"id": 1, "item": "a", "t": 1700000000}'}])
    environment.wait_until(lambda: worker.get_metric("waiting_events"), "the event")
    own_broker.kill()
    time.sleep(11)
    own_broker.start()
    environment.send_records([{"value": '{"id": 1, "item": "b", "t": 1700000001}'}])
    assert oracle.get_itemset_counts(environment.wait_for_results(1)[0]) == [(("a", "b"), 1)]


@pytest.mark.soak
@pytest.mark.parametrize("window", ["sliding", "time", "keyed", "grouped"])
def test_a_suspended_leader_publishes_nothing_when_resumed(environment, window):
    environment.settings |= SLIDING | WINDOWS[window] | {"x": SHORT_SESSION_TIMEOUT}
    rng = random.Random(window)
    generator = OrderGenerator(environment)
    leader = environment.spawn_worker().wait_for_state("working")
    standby = environment.spawn_worker()
    with generator.send_in_background(interval_seconds=0.01):
        for _ in range(20):
            standby.wait_for_state("standby")
            wait_for_new_result(environment, leader)
            time.sleep(rng.uniform(0, 0.1))
            leader.send_signal(signal.SIGSTOP)
            wait_for_new_result(environment, standby)
            leader.send_signal(signal.SIGCONT)
            # It is the older replica, so it is assigned the task again.
            standby.wait_for_state("standby")
        wait_for_new_result(environment, leader)
    assert_results_match_oracle(environment)


@pytest.mark.soak
def test_mining_may_exceed_the_poll_interval(environment, monkeypatch):
    mine = WindowMiner._mine_with_fpmfi
    delays = [2 * SESSION_TIMEOUT_SECONDS] * 5

    def mine_with_delay(*arguments):
        time.sleep(delays.pop() if delays else 0)
        return mine(*arguments)

    monkeypatch.setattr(WindowMiner, "_mine_with_fpmfi", mine_with_delay)
    # After one slow search, the cost model would otherwise switch to incremental mining.
    monkeypatch.setattr(WindowMiner, "mine_incrementally", lambda *_: None)
    poll_interval = {"max.poll.interval.ms": SHORT_SESSION_TIMEOUT["session.timeout.ms"]}
    environment.settings |= SLIDING | {"threads": 1, "x": SHORT_SESSION_TIMEOUT | poll_interval}
    OrderGenerator(environment).send_records(2000)
    worker = environment.start_worker()
    assert_results_match_oracle(environment)
    assert delays == []
    assert worker.get_metric("records_total") == 2000


@pytest.mark.parametrize("batch_count", [12, soak(600)])
def test_aborted_input_is_never_counted(environment, batch_count):
    environment.settings |= SLIDING | {"x": SHORT_SESSION_TIMEOUT}
    generator = OrderGenerator(environment)
    worker = environment.spawn_worker()
    producer = environment.create_producer(**{"transactional.id": f"{environment.group}-shop"})
    producer.init_transactions()
    for index in range(batch_count):
        producer.begin_transaction()
        environment.send_records(generator.generate_records(100), producer=producer)
        (producer.abort_transaction if index % 3 == 2 else producer.commit_transaction)()
        if index % 50 == 7:
            worker.wait_for_state("working").kill()
            worker = environment.spawn_worker()
    # Only then have the last transaction's markers reached every partition.
    assert len(environment.read_topic(environment.input_topic)) == 100 * batch_count * 2 // 3
    assert_results_match_oracle(environment)


@pytest.mark.parametrize("record_count", [4000, soak(200_000)])
def test_a_window_outlives_its_input_and_the_compaction_of_its_state(
    environment, monkeypatch, record_count
):
    monkeypatch.setattr("mfi_worker.state.changelog._MIN_JOURNAL_BYTES", 0)
    environment.settings |= {"window": 2000, "slide": 500, "min_support": "3%"}
    eager_compaction = {
        "segment.ms": "50",
        "min.cleanable.dirty.ratio": "0",
        "delete.retention.ms": "0",
    }
    environment.create_topic(
        1, environment.state_topic, {"cleanup.policy": "compact"} | eager_compaction
    )
    generator = OrderGenerator(environment)
    worker = environment.start_worker()
    while generator.record_count < record_count:
        generator.send_records(1000)
        environment.wait_for_commit()

    def read_if_compacted():
        # The log cleaner skips the active segment, so keep rolling new ones.
        generator.send_records(10)
        state_messages = environment.read_topic(environment.state_topic)
        keys = {message.key() for message in state_messages}
        return keys.isdisjoint({b"0/s0", b"0/0"}) and state_messages

    state_messages = environment.wait_until(
        read_if_compacted, "the first snapshot, journal entry and their tombstones to be removed"
    )
    environment.wait_for_commit()
    worker.stop()
    value_sizes = {message.key(): len(message.value() or b"") for message in state_messages}
    assert sum(value_sizes.values()) < 100 * 2000
    deleted_input = environment.read_topic(environment.input_topic)
    environment.delete_input_before(environment.get_end_offsets())
    generator.send_records(1000)
    retained_input = environment.read_topic(environment.input_topic)
    assert len(retained_input) == 1000
    environment.start_worker()
    assert_results_match_oracle(environment, deleted_input + retained_input)
