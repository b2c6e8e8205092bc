"""A snapshot that, under the broker's producer quota, is far too large for one transaction."""

import base64
import random
import time
from contextlib import closing

import pytest
from confluent_kafka import TopicPartition

from tests.support import oracle
from tests.support.environment import SHORT_SESSION_TIMEOUT

pytestmark = pytest.mark.soak

CLIENT_ID = "throttled-worker"
QUOTA_BYTES_PER_SECOND = 1_000_000
TRANSACTION_TIMEOUT_MS = 8000
BASKET_BYTES = 1000
# The snapshot has 32 MB. Its upload takes four times TRANSACTION_TIMEOUT_MS.
WINDOW_SIZE = 32_000
SLIDE = 200
# Half of the upload time, so a worker that pauses its results for a snapshot fails.
RESULT_TIMEOUT_SECONDS = 16
SNAPSHOT_TIMEOUT_SECONDS = 240
MIN_UPLOADED_BYTES = 4_000_000


class BasketSender:
    """Sends baskets of "all", one of four cyclic items, and a unique incompressible item."""

    def __init__(self, environment):
        self.basket_count = 0
        self._environment = environment
        self._rng = random.Random(0)

    def send_baskets(self, count):
        start = self.basket_count
        self.basket_count += count
        self._environment.send_records(map(self._build_basket, range(start, start + count)))

    def is_committed(self):
        return self._environment.get_committed_offsets() == {0: self.basket_count}

    def _build_basket(self, index):
        unique_item = base64.b64encode(self._rng.randbytes(BASKET_BYTES * 3 // 4)).decode()
        return ["all", f"cyclic {index % 4}", unique_item]


class UploadMonitor:
    """Estimates the snapshot bytes written to the state topic from now on, in any state format."""

    def __init__(self, environment, sender):
        self._sender = sender
        self._initial_basket_count = sender.basket_count
        self._state_bytes = 0
        self._consumer = environment.create_consumer("read_uncommitted")
        end_offset = environment.get_end_offsets(environment.state_topic)[0]
        self._consumer.assign([TopicPartition(environment.state_topic, 0, end_offset)])

    def close(self):
        self._consumer.close()

    def is_uploading(self):
        for message in self._consumer.consume(1000, 0.01):
            if not message.error():
                self._state_bytes += len(message.value() or b"")
        # The changelog holds each new basket once, with an overhead below 20%.
        new_basket_count = self._sender.basket_count - self._initial_basket_count
        return self._state_bytes - 1.2 * BASKET_BYTES * new_basket_count > MIN_UPLOADED_BYTES


def get_snapshot_offset(environment):
    """Returns `a` of the committed metadata `mfi:<a>:<b>`: where the latest snapshot begins."""
    [commit] = environment.get_commits()
    return int(commit.metadata.split(":")[1])


def send_slides_until(environment, sender, condition, description):
    """Sends one slide at a time, and requires its commit within RESULT_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + SNAPSHOT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        sender.send_baskets(SLIDE)
        environment.wait_until(
            lambda: sender.is_committed() or condition(),
            f"the next result, before {description}",
            RESULT_TIMEOUT_SECONDS,
        )


def spawn_and_restore(environment):
    worker = environment.spawn_worker().wait_for_state("working")
    assert f"restored {WINDOW_SIZE} baskets" in worker.log
    return worker


def test_results_continue_while_a_large_snapshot_is_uploaded(own_broker, own_environment):
    environment = own_environment
    properties = {"client.id": CLIENT_ID, "transaction.timeout.ms": str(TRANSACTION_TIMEOUT_MS)}
    environment.settings |= {"window": WINDOW_SIZE, "slide": SLIDE, "min_count": SLIDE // 4}
    environment.settings["x"] = SHORT_SESSION_TIMEOUT | properties
    environment.create_topic()
    sender = BasketSender(environment)

    # Without the quota: a snapshot at a clean stop, and a changelog that is nearly as large.
    sender.send_baskets(WINDOW_SIZE)
    worker = environment.spawn_worker()
    environment.wait_for_commit()
    worker.stop()
    worker = spawn_and_restore(environment)
    sender.send_baskets(WINDOW_SIZE * 3 // 4)
    environment.wait_for_commit()

    own_broker.set_producer_quota(CLIENT_ID, QUOTA_BYTES_PER_SECOND)
    old_snapshot_offset = get_snapshot_offset(environment)
    with closing(UploadMonitor(environment, sender)) as monitor:
        send_slides_until(environment, sender, monitor.is_uploading, "a snapshot upload")
    worker.kill()
    assert get_snapshot_offset(environment) == old_snapshot_offset

    worker = spawn_and_restore(environment)
    send_slides_until(
        environment,
        sender,
        lambda: get_snapshot_offset(environment) > old_snapshot_offset,
        "a complete snapshot",
    )
    assert worker.get_metric("transactions_total", outcome="aborted") == 0
    worker.kill()

    spawn_and_restore(environment)
    sender.send_baskets(SLIDE)
    environment.wait_for_commit(RESULT_TIMEOUT_SECONDS)
    results = environment.read_results()
    assert len(results) == sender.basket_count // SLIDE
    for result in results:
        end_offset = result["sequence"] * SLIDE
        size = min(WINDOW_SIZE, end_offset)
        assert result["window"]["offsets"] == {"0": [end_offset - size, end_offset]}
        expected = [(("all", f"cyclic {index}"), size // 4) for index in range(4)]
        assert oracle.get_itemset_counts(result) == expected
    # The checksum that `verify` compares also covers the unique items.
    assert environment.run_command("verify") == 0
