"""One test's consumer group and topics, with the clients that write and read them."""

import json
import os
import time
import uuid
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
)

from mfi_worker.cli import main
from tests.support import topics
from tests.support.broker import find_free_port
from tests.support.topics import TIMEOUT_SECONDS, retry_on_transient_error
from tests.support.workers import (
    IsolatedWorker,
    WorkerProcess,
    WorkerThread,
    build_flags,
    wait_until,
)

# A broker with default settings allows no session timeout under 6 s.
SHORT_SESSION_TIMEOUT = {
    "session.timeout.ms": "6000" if os.environ.get("MFI_TEST_BROKERS") else "800",
    "heartbeat.interval.ms": "100",
}
_FLUSH_INTERVAL_RECORDS = 50_000


class KafkaTestEnvironment:
    """Workers, topics and clients under a unique group name. Worker logs go to `log_directory`.

    `settings` apply to every worker and command. By default no result is triggered by a timer.
    """

    def __init__(self, address, log_directory):
        self.address = address
        self.workers = []
        self.group = f"test-{uuid.uuid4().hex[:12]}"
        self.input_topic = f"{self.group}-in"
        self.output_topic = f"{self.group}-out"
        self.state_topic = f"{self.group}.state"
        self.dead_letter_topic = f"{self.group}.dead-letter"
        self.settings = {
            "brokers": address,
            "group": self.group,
            "input_topic": self.input_topic,
            "output_topic": self.output_topic,
            "max_wait": "off",
            "remine_every": "off",
        }
        self._log_directory = log_directory
        self._client_config = {
            "bootstrap.servers": address,
            "log_level": 0,
            "reconnect.backoff.max.ms": 500,
            "retry.backoff.ms": 20,
        }
        self.admin = AdminClient(self._client_config)
        self._producer = self.create_producer()
        self._offset_consumer = self.create_consumer("read_uncommitted")

    def close(self):
        for worker in self.workers:
            worker.close()
        self._offset_consumer.close()
        self._producer.purge()

    def start_worker(self, **settings):
        """Starts a worker on a thread of this process, and returns it."""
        return self._add_worker(WorkerThread(self._build_settings(settings)))

    def spawn_worker(self, **settings):
        """Starts a worker in a forked process, and returns it."""
        return self._add_worker(WorkerProcess(self._build_settings(settings), self._get_log_path()))

    def spawn_isolated_worker(self, variables=None, **settings):
        """Starts a worker in a new interpreter with extra environment `variables`."""
        settings = self._build_settings(settings)
        return self._add_worker(IsolatedWorker(settings, self._get_log_path(), variables or {}))

    def run_command(self, *arguments, **settings):
        """Runs an `mfi` command with the workers' settings, and returns its exit code."""
        return main([*map(str, arguments), *build_flags(self.settings | settings)])

    def send_file(self, *arguments):
        """Runs `mfi send` with `arguments`, to the input topic."""
        destination = {name: self.settings[name] for name in ("brokers", "input_topic")}
        assert main(["send", *map(str, arguments), *build_flags(destination)]) == 0

    def wait_until(self, condition, description, timeout_seconds=TIMEOUT_SECONDS):
        """Returns the first truthy `condition()`. Fails at once if a worker exits unexpectedly."""

        def check_condition():
            for worker in self.workers:
                if worker.is_expected_alive:
                    worker.assert_alive()
            return condition()

        return wait_until(check_condition, description, timeout_seconds)

    def create_topic(self, partition_count=1, topic=None, config=None):
        """Creates `topic`, by default the input, and waits until its partitions have leaders."""
        topics.create_topic(self.admin, topic or self.input_topic, partition_count, config)

    def delete_topic(self, topic):
        retry_on_transient_error(lambda: self.admin.delete_topics([topic])[topic].result())
        wait_until(lambda: not self.get_partitions(topic), f"the deletion of {topic}")

    def increase_partitions(self, partition_count):
        """Raises the input topic's number of partitions to `partition_count`."""
        request = NewPartitions(self.input_topic, partition_count)
        self.admin.create_partitions([request])[self.input_topic].result()
        topics.wait_for_leaders(self.admin, self.input_topic, partition_count)
        self.recreate_producer()

    def recreate_producer(self):
        self._producer = self.create_producer()

    def configure_topic(self, topic, config):
        entries = [
            ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
            for name, value in config.items()
        ]
        resource = ConfigResource("topic", topic, incremental_configs=entries)
        retry_on_transient_error(
            lambda: self.admin.incremental_alter_configs([resource])[resource].result()
        )

        def is_applied():
            actual = retry_on_transient_error(
                lambda: self.admin.describe_configs([resource])[resource].result()
            )
            return all(actual[name].value == value for name, value in config.items())

        wait_until(is_applied, f"the new configuration of {topic}")

    def delete_input_before(self, offsets):
        """Deletes the input before `offsets[partition]`, as retention would."""

        def request():
            bounds = [TopicPartition(self.input_topic, *bound) for bound in offsets.items()]
            for future in self.admin.delete_records(bounds).values():
                future.result()

        retry_on_transient_error(request)

    def get_partitions(self, topic):
        """Returns the topic's partition ids, or [] if it does not exist."""
        return topics.get_partitions(self.admin, topic)

    def create_producer(self, **overrides):
        config = {"enable.idempotence": True, "linger.ms": 2, "message.max.bytes": 16 << 20}
        return Producer(self._client_config | config | overrides)

    def send_records(self, records, topic=None, producer=None):
        """Produces and flushes `records`: keyword arguments of `produce`, or baskets.

        A basket is written as JSON to partition 0.
        """
        producer = self._producer if producer is None else producer
        errors = []
        for sent_count, record in enumerate(records, 1):
            if not isinstance(record, dict):
                record = {"value": json.dumps(record), "partition": 0}
            producer.produce(
                topic or self.input_topic,
                **record,
                on_delivery=lambda error, _: errors.append(error),
            )
            if sent_count % _FLUSH_INTERVAL_RECORDS == 0:
                producer.flush(TIMEOUT_SECONDS)
        assert producer.flush(TIMEOUT_SECONDS) == 0, "timed out flushing the producer"
        assert not any(errors), next(filter(None, errors))

    def get_end_offsets(self, topic=None):
        """Returns the high watermark of each partition of `topic`, by default the input."""
        topic = topic or self.input_topic
        return {
            partition: topics.get_end_offset(self._offset_consumer, topic, partition)
            for partition in self.get_partitions(topic)
        }

    def get_commits(self):
        """Returns the group's committed `TopicPartition` for each input partition."""
        return topics.get_committed(
            self._offset_consumer, self.input_topic, self.get_partitions(self.input_topic)
        )

    def get_committed_offsets(self):
        """Returns the committed offset of each input partition, or 0 if it has none."""
        return {commit.partition: max(0, commit.offset) for commit in self.get_commits()}

    def wait_for_commit(self, timeout_seconds=TIMEOUT_SECONDS):
        """Waits until the group has committed all the input that exists now."""
        end_offsets = self.get_end_offsets()
        self.wait_until(
            lambda: self.get_committed_offsets() == end_offsets,
            f"a commit of offsets {end_offsets}",
            timeout_seconds,
        )

    def read_topic(self, topic):
        """Returns every committed record, once the transactions that are open now have ended."""
        pending_ends = {
            partition: end_offset
            for partition, end_offset in self.get_end_offsets(topic).items()
            if end_offset
        }
        messages = []
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with closing(self.create_consumer("read_committed")) as consumer:
            consumer.assign(
                [TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in pending_ends]
            )
            while pending_ends:
                assert time.monotonic() < deadline, f"timed out reading {topic} to {pending_ends}"
                for message in consumer.consume(10_000, 0.01):
                    if error := message.error():
                        assert error.code() == KafkaError._PARTITION_EOF, error
                        next_offset = message.offset()
                    else:
                        messages.append(message)
                        next_offset = message.offset() + 1
                    if next_offset >= pending_ends.get(message.partition(), 0):
                        pending_ends.pop(message.partition(), None)
        return messages

    def read_results(self, kind="window"):
        """Returns complete results. Fails on a missing part, or a gap or repeat in a sequence."""
        results = self._read_and_join_parts()
        # While workers publish, the end offset that was read to may lie between a result's parts.
        incomplete_ids = _get_result_ids(result for result in results if not _is_complete(result))
        if incomplete_ids:
            results = list(filter(_is_complete, self._read_and_join_parts()))
            assert incomplete_ids <= _get_result_ids(results)
        return [result for result in results if result["kind"] == kind]

    def wait_for_results(self, min_count, kind="window"):
        """Returns all results of `kind`, once there are at least `min_count`."""
        self.wait_until(lambda: self.get_partitions(self.output_topic), "the output topic")
        return self.wait_until(
            lambda: len(results := self.read_results(kind)) >= min_count and results,
            f"{min_count} results of kind {kind}",
        )

    def _read_and_join_parts(self):
        """Returns the results with their parts joined. `part` is the number of parts read."""
        results = []
        latest_results = {}
        for message in self.read_topic(self.output_topic):
            part = json.loads(message.value())
            assert message.headers() == [("kind", part["kind"].encode())]
            series = part["kind"], part["key"]
            previous = latest_results.get(series, {"sequence": 0, "part": 1, "parts": 1})
            if _is_complete(previous):
                assert (part["sequence"], part["part"]) == (previous["sequence"] + 1, 1)
                results.append(part)
                latest_results[series] = part
            else:
                previous["part"] += 1
                assert part | {"itemsets": None} == previous | {"itemsets": None}
                previous["itemsets"] += part["itemsets"]
        return results

    def _add_worker(self, worker):
        self.workers.append(worker)
        return worker

    def _get_log_path(self):
        return self._log_directory / f"worker-{len(self.workers)}.log"

    def _build_settings(self, overrides):
        return self.settings | {"http": f"127.0.0.1:{find_free_port()}"} | overrides

    def create_consumer(self, isolation_level):
        config = {
            "group.id": self.group,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.queue.backoff.ms": 10,
            "fetch.wait.max.ms": 10,
            "isolation.level": isolation_level,
        }
        return Consumer(self._client_config | config)


def _is_complete(result):
    return result["part"] == result["parts"]


def _get_result_ids(results):
    return {(result["kind"], result["key"], result["sequence"]) for result in results}
