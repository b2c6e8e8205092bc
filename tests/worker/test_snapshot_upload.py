"""Snapshots that span several transactions, and the restores that interrupt them."""

import random
import time

import pytest

from mfi_worker.model.errors import StateRestoreRequired
from mfi_worker.state.schema import AppliedBatch, TaskStart
from mfi_worker.stream.snapshot import Snapshot
from tests.support.baskets import generate_short_baskets
from tests.support.durations import DAY, SECOND
from tests.support.oracle import get_itemset_counts, mine_maximal
from tests.support.simulation import RESULT_TOPIC, START_TIME_MS, STATE_TOPIC, Simulation

WINDOW_SIZE = 300
SLIDE = 10
MIN_COUNT = 5
COUNT_WINDOW = {"window": WINDOW_SIZE, "slide": SLIDE}
TIME_WINDOW = {"window": "300s", "slide": "20s", "grace": "10s"}
SESSIONS = COUNT_WINDOW | {"basket_by": "order", "basket_gap": "5s"}
COMMON_SETTINGS = {"min_count": MIN_COUNT, "max_wait": "off", "time": "at"}
UPLOAD_DELAY_SECONDS = 0.05


def generate_baskets(basket_count):
    """Each basket has a unique item of 400 bytes, which enlarges the state but no result."""
    rng = random.Random(0)
    baskets = generate_short_baskets(rng, basket_count, 12)
    return [[*items, rng.randbytes(200).hex()] for items in baskets]


BASKETS = generate_baskets(600)


def send_and_run(simulation, start, end, partition=0):
    """Sends `BASKETS[start:end]`, a second apart in event time, and commits their results."""
    for index in range(start, end):
        timestamp_ms = START_TIME_MS - DAY + index * SECOND
        record = {"items": BASKETS[index], "at": timestamp_ms, "order": index // 2}
        simulation.send(record, partition, key=b"%d" % partition)
    return simulation.run(20 * SECOND)


def assert_results_match_oracle(results, baskets):
    assert len(results) == len(baskets) // SLIDE
    for sequence, result in enumerate(results, 1):
        window = baskets[: sequence * SLIDE][-WINDOW_SIZE:]
        assert result["window"]["baskets"] == len(window)
        assert get_itemset_counts(result) == mine_maximal(window, MIN_COUNT)


def is_snapshot_part(record):
    return record.topic == STATE_TOPIC and b"/s" in record.key and record.value is not None


def count_bytes(records):
    return sum(len(record.value or b"") for record in records)


def delay_uploads(records):
    """With `small_budget`, a snapshot then takes far longer than any test runs."""
    if any(map(is_snapshot_part, records)):
        time.sleep(UPLOAD_DELAY_SECONDS)


@pytest.fixture
def small_budget(monkeypatch):
    """Limits a transaction to one micro-batch and 128 bytes of a snapshot."""
    for name in ("_MIN_BUDGET_BYTES", "_INITIAL_BUDGET_BYTES", "_MAX_BUDGET_BYTES"):
        monkeypatch.setattr(f"mfi_worker.runtime.committer.{name}", 1)
    monkeypatch.setattr("mfi_worker.state.changelog.MAX_SNAPSHOT_PART_BYTES", 128)


def start_slow_upload(simulation, start, end):
    """Starts a snapshot with `BASKETS[start:end]`. Returns the keys of the parts written so far."""
    simulation.cluster.before_commit = delay_uploads
    simulation.processor.tasks[0].state.snapshot_policy.force_snapshot()
    uploaded_keys = send_and_run(simulation, start, end).read_changelog().unreferenced_keys
    assert uploaded_keys
    return uploaded_keys


@pytest.fixture
def uploading_simulation(small_budget):
    """Yields a simulation that has processed 320 baskets, and is uploading a snapshot."""
    with Simulation(**COUNT_WINDOW, **COMMON_SETTINGS) as simulation:
        send_and_run(simulation, 0, 300)
        start_slow_upload(simulation, 300, 320)
        yield simulation


def test_results_continue_while_a_snapshot_spans_several_transactions(uploading_simulation):
    simulation = uploading_simulation
    first_metadata = simulation.cluster.committed_offsets[0].metadata
    for start in range(320, 360, SLIDE):
        assert (
            len(send_and_run(simulation, start, start + SLIDE).get_results()) == start // SLIDE + 1
        )
        assert simulation.read_changelog().unreferenced_keys
        assert simulation.cluster.committed_offsets[0].metadata == first_metadata
        assert simulation.cluster.committed_offsets[0].offset == start + SLIDE

    simulation.cluster.before_commit = None
    simulation.flush(include_snapshots=True)
    simulation.kill()
    entry_types, unreferenced_keys = simulation.read_changelog()
    assert entry_types[0] is Snapshot
    assert entry_types.count(AppliedBatch) >= 4
    assert not unreferenced_keys
    assert simulation.cluster.committed_offsets[0].metadata != first_metadata
    # The first transaction has the task's first snapshot, which cannot be split.
    for records in simulation.cluster.transactions[1:]:
        assert sum(map(is_snapshot_part, records)) <= 2
    assert_results_match_oracle(send_and_run(simulation, 360, 400).get_results(), BASKETS[:400])


@pytest.mark.parametrize("method", ["kill", "stop", "revoke_partitions"])
def test_an_interrupted_upload_loses_nothing_and_leaves_no_parts_behind(
    uploading_simulation, monkeypatch, method
):
    simulation = uploading_simulation
    with monkeypatch.context() as patch:
        patch.setattr("mfi_worker.runtime.processor.SHUTDOWN_TIMEOUT_MS", 300)
        getattr(send_and_run(simulation, 320, 340), method)()
    assert simulation.read_changelog().unreferenced_keys

    # Another replica takes over.
    simulation.retained_states = {}
    simulation.cluster.before_commit = None
    send_and_run(simulation, 340, 360).processor.tasks[0].state.snapshot_policy.force_snapshot()
    send_and_run(simulation, 360, 380).flush(include_snapshots=True)
    simulation.kill()
    assert not simulation.read_changelog().unreferenced_keys
    assert_results_match_oracle(send_and_run(simulation, 380, 400).get_results(), BASKETS[:400])


def test_repeated_restarts_do_not_accumulate_abandoned_parts(uploading_simulation):
    """A restore holds every part in memory, so their number must be bounded."""
    simulation = uploading_simulation
    simulation.kill()
    abandoned_keys = simulation.read_changelog().unreferenced_keys
    restart_offset = len(simulation.read_topic(STATE_TOPIC))
    start_slow_upload(simulation.start(), 320, 340)
    simulation.kill()
    messages = simulation.read_topic(STATE_TOPIC)[restart_offset:]
    new_keys = {message.key() for message in messages if b"/s" in message.key()}
    unreferenced_keys = simulation.read_changelog().unreferenced_keys
    assert len(unreferenced_keys) == max(len(abandoned_keys), len(new_keys))


def test_abandoned_parts_beyond_a_smaller_snapshot_get_tombstones(uploading_simulation):
    simulation = uploading_simulation

    def fail_at_part_500(records):
        if any(record.key == b"0/s500" for record in records):
            raise StateRestoreRequired("aborted")

    simulation.cluster.before_commit = fail_at_part_500
    assert not simulation.processor.checkpoints.flush(60, include_snapshots=True)
    simulation.kill()
    assert b"0/s499" in simulation.read_changelog().unreferenced_keys

    simulation.cluster.before_commit = None
    simulation.settings["window"] = 2 * SLIDE
    send_and_run(simulation, 320, 330).stop()
    assert simulation.read_changelog() == ([Snapshot], set())
    latest_values = {
        message.key(): message.value() for message in simulation.read_topic(STATE_TOPIC)
    }
    assert latest_values[b"0/s499"] is None
    last_result = send_and_run(simulation, 330, 340).get_results()[-1]
    assert last_result["sequence"] == 34
    assert get_itemset_counts(last_result) == mine_maximal(BASKETS[320:340], MIN_COUNT)


@pytest.mark.parametrize("has_input", [True, False], ids=["busy", "idle"])
def test_a_retained_task_resumes_its_upload_after_a_rebalance(uploading_simulation, has_input):
    simulation = uploading_simulation
    pipeline = simulation.processor.tasks[0].pipeline
    simulation.revoke_partitions()
    uploaded_keys = simulation.read_changelog().unreferenced_keys
    assert uploaded_keys
    rebalance_offset = len(simulation.read_topic(STATE_TOPIC))
    assert simulation.start().processor.tasks[0].pipeline is pipeline
    end = 360 if has_input else 320
    send_and_run(simulation, 320, end)

    simulation.cluster.before_commit = None
    simulation.flush(include_snapshots=True)
    simulation.kill()
    assert not simulation.read_changelog().unreferenced_keys
    later_keys = {
        message.key() for message in simulation.read_topic(STATE_TOPIC)[rebalance_offset:]
    }
    assert not uploaded_keys & later_keys
    assert_results_match_oracle(send_and_run(simulation, end, 400).get_results(), BASKETS[:400])


SETTING_CHANGES = {
    "smaller-window": (COUNT_WINDOW, {"window": 150}),
    "larger-window": (COUNT_WINDOW, {"window": 400, "slide": 30}),
    "remine-size": (COUNT_WINDOW, {"remine_every": "1h", "remine_size": 350}),
    "trends-on": (COUNT_WINDOW, {"trends_topic": "trends", "changes_topic": "changes"}),
    "trends-off": (COUNT_WINDOW | {"trends_topic": "trends"}, {"trends_topic": None}),
    "landmark-slide": ({"window": "landmark", "slide": 50}, {"slide": 20}),
    "time-slide": (TIME_WINDOW, {"slide": "7s", "grace": "2s"}),
    "time-grace": (TIME_WINDOW, {"slide": "50s", "grace": "30s"}),
    "basket-gap": (SESSIONS, {"basket_gap": "2s"}),
}


@pytest.mark.parametrize(("settings", "changes"), SETTING_CHANGES.values(), ids=SETTING_CHANGES)
def test_changed_settings_survive_a_kill_before_the_next_snapshot(small_budget, settings, changes):
    """The output must equal that of a run in which the snapshot completes."""
    outputs = []
    for is_upload_interrupted in (True, False):
        with Simulation(**settings, **COMMON_SETTINGS) as simulation:
            send_and_run(simulation, 0, 340).kill()
            simulation.settings |= changes
            simulation.cluster.before_commit = delay_uploads if is_upload_interrupted else None
            send_and_run(simulation, 340, 400)
            send_and_run(simulation, 400, 460).flush(include_snapshots=not is_upload_interrupted)
            simulation.kill()
            entry_types, unreferenced_keys = simulation.read_changelog()
            assert (TaskStart in entry_types) == is_upload_interrupted
            assert bool(unreferenced_keys) == is_upload_interrupted

            simulation.cluster.before_commit = None
            result_count = len(simulation.get_results())
            assert len(send_and_run(simulation, 460, 600).get_results()) > result_count
            assert simulation.get_dead_letters() == []
            messages = [*simulation.read_topic(RESULT_TOPIC), *simulation.read_topic("changes")]
            outputs.append(
                [message.value() for message in messages + simulation.read_topic("trends")]
            )
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("new_basket_count", [0, 30])
def test_an_added_partition_survives_a_kill_before_the_next_snapshot(new_basket_count):
    """An added partition is read from its start, even with `--start latest`."""
    with Simulation(**COUNT_WINDOW, **COMMON_SETTINGS, start="latest") as simulation:
        send_and_run(simulation.start(), 0, 100).kill()
        simulation.partitions.append(1)
        end = 100 + new_basket_count
        send_and_run(simulation, 100, end, partition=1)
        send_and_run(simulation, end, 150).kill()
        assert TaskStart in simulation.read_changelog().entry_types

        results = send_and_run(simulation, 150, 200, partition=1).get_results()
        assert_results_match_oracle(results, BASKETS[:200])
        assert results[-1]["window"]["offsets"] == {
            "0": [0, 150 - new_basket_count],
            "1": [0, 50 + new_basket_count],
        }


def test_the_task_of_an_added_partition_shares_a_state_partition_with_an_upload(small_budget):
    with Simulation(**COUNT_WINDOW, **COMMON_SETTINGS, window_by="@key") as simulation:
        send_and_run(simulation, 0, 300).kill()
        simulation.partitions.append(1)
        send_and_run(simulation, 0, 50, partition=1)
        start_slow_upload(simulation, 300, 320)
        send_and_run(simulation, 50, 70, partition=1).kill()

        simulation.cluster.before_commit = None
        send_and_run(simulation, 320, 350)
        results = send_and_run(simulation, 70, 100, partition=1).get_results()
        for partition, basket_count in enumerate((350, 100)):
            task_results = [result for result in results if result["partition"] == partition]
            assert_results_match_oracle(task_results, BASKETS[:basket_count])


def measure_upload(monkeypatch, bytes_per_second, latency_ms):
    """Returns the size of each transaction that uploads the final snapshot of a 12 MB state."""
    monkeypatch.setattr("mfi_worker.runtime.processor.SHUTDOWN_TIMEOUT_MS", 60 * SECOND)
    rng = random.Random(0)
    with Simulation(window=10_000, slide=10_000, max_wait="off") as simulation:
        for _ in range(3000):
            simulation.send([rng.randbytes(200).hex() for _ in range(10)])
        simulation.run(2 * SECOND)
        simulation.send(["a"])
        simulation.run(SECOND).kill()
        transaction_sizes = []

        # While the polling thread is blocked in `stop`, only this advances the clock.
        def advance_clock(records):
            transaction_sizes.append(count_bytes(records))
            simulation.clock.sleep_ms(
                latency_ms + SECOND * count_bytes(records) // bytes_per_second
            )

        # A snapshot that is due after the restart must complete before the measurement begins.
        simulation.start().cluster.before_commit = advance_clock
        simulation.send(["a"])
        simulation.run(SECOND).flush(include_snapshots=True)
        transaction_sizes.clear()
        simulation.send(["a"])
        simulation.run(SECOND).stop()
        assert simulation.read_changelog() == ([Snapshot], set())
    assert sum(transaction_sizes) > 12_000_000
    return transaction_sizes


@pytest.mark.parametrize("bytes_per_second", [200_000, 1_000_000])
def test_the_transaction_size_follows_a_slow_upload_rate(monkeypatch, bytes_per_second):
    sizes = measure_upload(monkeypatch, bytes_per_second, latency_ms=10)
    assert max(sizes) < 10 * bytes_per_second
    assert max(sizes[len(sizes) // 2 :]) < 2 * bytes_per_second


@pytest.mark.parametrize("latency_ms", [10, 600])
def test_transactions_stay_large_at_a_high_upload_rate_whatever_the_latency(
    monkeypatch, latency_ms
):
    sizes = measure_upload(monkeypatch, 100_000_000, latency_ms)
    assert len(sizes) <= 12
    assert max(sizes) < 5_000_000
