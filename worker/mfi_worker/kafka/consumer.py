"""`TopicReader`: the manually assigned consumer behind every read of a topic.

librdkafka decompresses a whole fetch response at once, and zstd can expand one byte to 7,000. No
single fetch size is therefore both fast and bounded in memory, so a reader with `adaptive_fetch`
switches between two configurations:

- Large fetch: each response holds many small record batches. The client rejects a response, or a
  decompressed zstd batch, above `receive.message.max.bytes`, which bounds the expansion.
- Small fetch, after such a rejection: the broker sends a large record batch whole and alone.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from operator import not_

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from mfi_worker.kafka.clients import (
    LARGE_FETCH_MAX_RESPONSE_BYTES,
    RESPONSE_TOO_LARGE_TEXT,
    ClientFactory,
    Properties,
)
from mfi_worker.kafka.errors import (
    CheckCancelled,
    OffsetOutOfRangeError,
    raise_if_fatal,
    retry_on_transient_error,
)
from mfi_worker.kafka.offsets import CommittedOffset, OffsetMetadata
from mfi_worker.model.clock import Clock
from mfi_worker.model.errors import FatalError, ServiceUnavailableError

_DEFAULT_PROPERTIES = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "fetch.error.backoff.ms": 100,
}
_QUEUE_PROPERTIES = {"queued.min.messages": 50_000, "queued.max.messages.kbytes": 16_384}
_LARGE_FETCH_PROPERTIES = {
    "fetch.max.bytes": 96 << 10,
    "receive.message.max.bytes": LARGE_FETCH_MAX_RESPONSE_BYTES,
}
_SMALL_FETCH_PROPERTIES = {"fetch.max.bytes": 8 << 10}

# The large fetch is retried after a backoff that doubles with each rejected response.
_MIN_LARGE_FETCH_BACKOFF_MS = 2000
_MAX_LARGE_FETCH_BACKOFF_MS = 60_000

_MAX_POLL_BYTES = 4 << 20
"""A poll ends with the `consume` call that takes its values to this size."""
_MAX_BLOCKING_CONSUME_COUNT = 50
"""The client refills its queue during a blocking call, so only the count bounds the bytes."""
_MAX_NONBLOCKING_CONSUME_COUNT = 500
"""A non-blocking call returns only what is in the client's queue, whose bytes are bounded."""

_RESPONSE_TOO_LARGE_ERRORS = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG)
"""_BAD_MSG also fails the other requests on the connection of a rejected response."""
_UNDECODABLE_BATCH_ERRORS = (KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED)


@dataclass(slots=True)
class PollResult:
    records: list[Message] = field(default_factory=list)
    """In offset order within each partition, with no error events."""
    value_sizes: list[int] = field(default_factory=list)
    """The size in bytes of each record's value."""
    byte_count: int = 0
    """The sum of `value_sizes`."""
    end_offsets: dict[int, int] = field(default_factory=dict)
    """By partition, the offset of its last end-of-partition event.

    With `read_committed` that is the last stable offset. `records` may hold later records of the
    partition, which make the event stale.
    """
    transient_errors: list[str] = field(default_factory=list)
    """The messages of errors after which the client retries by itself."""
    is_drained: bool = False
    """Whether the poll ended because the client's queue was empty, rather than at a limit."""


class TopicReader:
    """A consumer of one topic that neither joins its group nor commits. Not thread-safe."""

    def __init__(
        self,
        client_factory: ClientFactory,
        group: str,
        topic: str,
        check_cancelled: CheckCancelled | None = None,
        *,
        properties: Properties | None = None,
        read_committed: bool = True,
        adaptive_fetch: bool = False,
        skip_deleted_records: bool = False,
        require_group_access: bool = True,
        query_timeout_seconds: float = 5.0,
        clock: Clock | None = None,
    ) -> None:
        """
        Args:
            check_cancelled: Called between the attempts of an offset query. If it is None, a
                query is attempted once, and raises `ServiceUnavailableError` on failure.
            properties: librdkafka properties, which the user's -X overrides.
            read_committed: If false, end offsets lie past open transactions, and
                `fetch_committed_offsets` does not wait for them.
            adaptive_fetch: Bound the memory for any compression ratio, as the module's docstring
                describes. The caller must call `adapt_fetch_size` between polls.
            skip_deleted_records: Continue from the first offset when a position is out of range,
                instead of raising `OffsetOutOfRangeError`.
            require_group_access: If false, GROUP_AUTHORIZATION_FAILED is ignored. Reading needs
                no group, but the client looks up the coordinator regardless.
            query_timeout_seconds: The timeout of one attempt of an offset query.
        """
        self.topic = topic
        self._client_factory = client_factory
        self._check_cancelled = check_cancelled
        self._require_group_access = require_group_access
        self._query_timeout_seconds = query_timeout_seconds
        self._clock = clock or Clock()
        self._default_properties = _DEFAULT_PROPERTIES | (properties or {})
        self._fixed_properties: Properties = {
            "group.id": group,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed" if read_committed else "read_uncommitted",
        }
        if skip_deleted_records:
            self._default_properties["auto.offset.reset"] = "earliest"
        else:
            self._fixed_properties["auto.offset.reset"] = "error"
            self._fixed_properties["enable.auto.offset.store"] = False

        self._paused_partitions: set[int] = set()
        self._max_consume_count = _MAX_NONBLOCKING_CONSUME_COUNT

        self._adaptive_fetch = adaptive_fetch
        self._is_large_fetch_allowed = adaptive_fetch and not any(
            map(client_factory.has_user_property, _LARGE_FETCH_PROPERTIES)
        )
        self._is_large_fetch = self._is_large_fetch_allowed
        self._large_fetch_backoff_ms = 0
        self.needs_small_fetch = False
        """Whether a response was rejected. If so, polls are empty until `adapt_fetch_size`."""
        self._consumer = self._create_consumer()
        self._created_at_ms = self._clock.get_monotonic_ms()

    def close(self) -> None:
        self._consumer.close()

    def assign(self, positions: Mapping[int, int]) -> None:
        """Replaces the assignment. `positions` maps each partition to its next offset."""
        self._consumer.assign(
            [
                TopicPartition(self.topic, partition, offset)
                for partition, offset in positions.items()
            ]
        )

    def unassign(self) -> None:
        self._consumer.unassign()

    def is_paused(self, partition: int) -> bool:
        return partition in self._paused_partitions

    def pause(self, partition: int) -> None:
        """Stops fetching an assigned partition. Does nothing if it is paused."""
        if partition not in self._paused_partitions:
            self._consumer.pause([TopicPartition(self.topic, partition)])
            self._paused_partitions.add(partition)

    def resume(self, partition: int) -> None:
        """Undoes `pause`, if it applies. The client then reports the partition's end again."""
        if partition in self._paused_partitions:
            self._consumer.resume([TopicPartition(self.topic, partition)])
            self._paused_partitions.remove(partition)

    def poll(self, max_records: int, timeout_seconds: float, *, linger: bool = True) -> PollResult:
        """Returns up to `max_records` records, or about `_MAX_POLL_BYTES` of values.

        With `linger` it waits up to `timeout_seconds` to reach either limit. Otherwise it waits
        only for the first message, and adds those that the client has already queued.

        This is the input's hot path: it runs no Python code per record, and makes two passes over
        the messages, for their sizes and their errors.

        Raises:
            OffsetOutOfRangeError: A partition does not hold the reader's position.
            FatalError: No retry can succeed.
        """
        if self.needs_small_fetch:
            return PollResult()
        result = self._consume(max_records, timeout_seconds, linger)
        if any(map(Message.error, result.records)):
            return self._separate_events(result)
        return result

    def adapt_fetch_size(self, positions: Mapping[int, int], is_behind: bool) -> None:
        """Switches between the large and the small fetch if that is due. Pauses are kept.

        Args:
            positions: Each assigned partition's next offset, where a new consumer continues.
            is_behind: Whether there is a backlog, without which the large fetch gains nothing.
        """
        age_ms = self._clock.get_monotonic_ms() - self._created_at_ms
        if self.needs_small_fetch:
            has_failed_recently = age_ms < _MAX_LARGE_FETCH_BACKOFF_MS
            backoff_ms = 2 * self._large_fetch_backoff_ms if has_failed_recently else 0
            self._large_fetch_backoff_ms = min(
                _MAX_LARGE_FETCH_BACKOFF_MS, max(_MIN_LARGE_FETCH_BACKOFF_MS, backoff_ms)
            )
        elif self._is_large_fetch or not (
            self._is_large_fetch_allowed and is_behind and age_ms > self._large_fetch_backoff_ms
        ):
            return
        self._consumer.close()
        self._is_large_fetch = not self._is_large_fetch
        self.needs_small_fetch = False
        self._consumer = self._create_consumer()
        self._created_at_ms = self._clock.get_monotonic_ms()
        self.assign(positions)
        for partition in self._paused_partitions:
            self._consumer.pause([TopicPartition(self.topic, partition)])

    def get_cached_end_offset(self, partition: int) -> int:
        """Returns the high watermark in the latest fetch response; negative before the first."""
        topic_partition = TopicPartition(self.topic, partition)
        return self._consumer.get_watermark_offsets(topic_partition, cached=True)[1]

    def fetch_offset_range(self, partition: int, *, topic: str | None = None) -> tuple[int, int]:
        """Returns the first offset and the end offset, the last stable one with `read_committed`.

        Here and in the other queries, `topic` asks about another topic without a second client.
        """
        topic = topic or self.topic
        topic_partition = TopicPartition(topic, partition)
        return self._run_query(
            lambda: self._consumer.get_watermark_offsets(
                topic_partition, self._query_timeout_seconds
            ),
            f"read {topic}",
        )

    def fetch_offset_for_time(
        self, partition: int, timestamp_ms: int, *, topic: str | None = None
    ) -> int:
        """Returns the first offset whose timestamp is at least `timestamp_ms`, or else the end."""
        topic = topic or self.topic
        # Queried first, so that a record that arrives between the two queries is not skipped.
        _, end_offset = self.fetch_offset_range(partition, topic=topic)
        request = [TopicPartition(topic, partition, max(0, timestamp_ms))]
        [response] = self._run_query(
            lambda: _require_no_errors(
                self._consumer.offsets_for_times(request, self._query_timeout_seconds)
            ),
            f"read {topic}",
        )
        return response.offset if response.offset >= 0 else end_offset

    def fetch_committed_offsets(
        self, partitions: Iterable[int], *, topic: str | None = None
    ) -> dict[int, CommittedOffset]:
        """Returns, by partition, a worker's last commit. Offsets set by other tools are omitted."""
        request = [TopicPartition(topic or self.topic, partition) for partition in partitions]
        responses = self._run_query(
            lambda: _require_no_errors(
                self._consumer.committed(request, self._query_timeout_seconds)
            ),
            "read the group's offsets",
        )
        return {
            response.partition: CommittedOffset(response.offset, metadata)
            for response in responses
            if (metadata := OffsetMetadata.parse(response.metadata or ""))
        }

    def _create_consumer(self) -> Consumer:
        properties = dict(self._default_properties)
        if self._is_large_fetch:
            properties |= _QUEUE_PROPERTIES | _LARGE_FETCH_PROPERTIES
            properties["error_cb"] = self._detect_rejected_response
        elif self._adaptive_fetch:
            properties |= _QUEUE_PROPERTIES | _SMALL_FETCH_PROPERTIES
        return self._client_factory.create_consumer(properties, self._fixed_properties)

    def _consume(self, max_count: int, timeout_seconds: float, linger: bool) -> PollResult:
        """Returns a result whose `records` still include the error events.

        Each `consume` call releases the GIL, so a call that comes back full is followed by a
        larger, non-blocking one.
        """
        result = PollResult()
        deadline_ms = self._clock.get_monotonic_ms() + 1000 * timeout_seconds
        is_blocking = True
        while len(result.records) < max_count and result.byte_count < _MAX_POLL_BYTES:
            count = min(self._max_consume_count, max_count - len(result.records))
            wait_seconds = 0.0
            if is_blocking:
                count = min(count, _MAX_BLOCKING_CONSUME_COUNT if linger else 1)
                wait_seconds = max(0, deadline_ms - self._clock.get_monotonic_ms()) / 1000
            messages = self._consumer.consume(count, wait_seconds)
            sizes = list(map(len, messages))
            byte_count = sum(sizes)
            result.records += messages
            result.value_sizes += sizes
            result.byte_count += byte_count
            if byte_count:
                count_within_limit = 1 + _MAX_POLL_BYTES * len(messages) // byte_count
                self._max_consume_count = min(_MAX_NONBLOCKING_CONSUME_COUNT, count_within_limit)
            is_queue_empty = len(messages) < count
            if is_queue_empty and (is_blocking or not linger):
                result.is_drained = True
                break
            is_blocking = is_queue_empty
        return result

    def _separate_events(self, consumed: PollResult) -> PollResult:
        """Returns `consumed` with its error events classified and removed from the records."""
        errors = list(map(Message.error, consumed.records))
        if any(map(self._detect_rejected_response, filter(None, errors))):
            # The client may have skipped the rejected batch. The next consumer reads these again.
            return PollResult(is_drained=consumed.is_drained)
        is_record = list(map(not_, errors))
        value_sizes = list(compress(consumed.value_sizes, is_record))
        result = PollResult(
            records=list(compress(consumed.records, is_record)),
            value_sizes=value_sizes,
            byte_count=sum(value_sizes),
            is_drained=consumed.is_drained,
        )
        events = compress(consumed.records, errors)
        for event, error in zip(events, filter(None, errors), strict=True):
            self._classify_event(event, error, result)
        return result

    def _classify_event(self, event: Message, error: KafkaError, result: PollResult) -> None:
        """Adds the event to `result`, or raises the exception that it stands for."""
        code = error.code()
        partition = event.partition() or 0
        if code == KafkaError._PARTITION_EOF:
            result.end_offsets[partition] = event.offset() or 0
        elif code == KafkaError._AUTO_OFFSET_RESET:
            raise OffsetOutOfRangeError(self.topic, partition, error)
        elif code in _UNDECODABLE_BATCH_ERRORS:
            raise FatalError(f"Cannot read {self.topic}, partition {partition}: {error.str()}")
        elif code != KafkaError.GROUP_AUTHORIZATION_FAILED or self._require_group_access:
            raise_if_fatal(error, f"read {self.topic}")
            result.transient_errors.append(error.str())

    def _detect_rejected_response(self, error: KafkaError) -> bool:
        """Returns whether `error` only means that the large fetch's size limit was exceeded.

        If so, sets `needs_small_fetch`.
        """
        is_rejected = self._is_large_fetch and (
            error.code() in _RESPONSE_TOO_LARGE_ERRORS or RESPONSE_TOO_LARGE_TEXT in error.str()
        )
        self.needs_small_fetch |= is_rejected
        return is_rejected

    def _run_query[Response](self, query: Callable[[], Response], action: str) -> Response:
        if self._check_cancelled is not None:
            return retry_on_transient_error(query, action, self._check_cancelled)
        try:
            return query()
        except KafkaException as exception:
            raise ServiceUnavailableError(f"Cannot {action}: {exception.args[0].str()}") from None


def _require_no_errors(responses: list[TopicPartition]) -> list[TopicPartition]:
    """Returns `responses`, or raises the first partition's error."""
    for response in responses:
        if response.error:
            raise KafkaException(response.error)
    return responses
