"""Classification of Kafka errors: retry the call, restore the state, or stop.

An `action` parameter is a verb phrase that completes "Cannot ...", such as "read baskets".
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from confluent_kafka import KafkaError, KafkaException

from mfi_worker.model.errors import FatalError, StateRestoreRequired

log = logging.getLogger(__name__)

CheckCancelled = Callable[[], None]
"""Called during a wait. It records the caller's heartbeat, and raises to cancel the wait."""

_FIRST_WARNING_DELAY_SECONDS = 6
_WARNING_INTERVAL_SECONDS = 60
_RETRY_BACKOFF_SECONDS = 0.05
_CANCELLATION_CHECK_INTERVAL_SECONDS = 0.1

_ACL_HINT = "check the ACLs in docs/deployment.md"
_RECORD_SIZE_HINT = "raise the topic's max.message.bytes"
_BROKER_VERSION_HINT = "the cluster must offer transactions, as Kafka does from 2.5 on"
_FATAL_ERROR_HINTS = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: _ACL_HINT,
    KafkaError.GROUP_AUTHORIZATION_FAILED: _ACL_HINT,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: _ACL_HINT,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: _ACL_HINT,
    KafkaError.MSG_SIZE_TOO_LARGE: _RECORD_SIZE_HINT,
    KafkaError.RECORD_LIST_TOO_LARGE: _RECORD_SIZE_HINT,
    KafkaError.INVALID_RECORD: "check the topic's cleanup.policy and its validation",
    KafkaError.INVALID_TRANSACTION_TIMEOUT: "lower -X transaction.timeout.ms",
    KafkaError.INVALID_SESSION_TIMEOUT: "set -X session.timeout.ms within the broker's limits",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "another program uses this --group",
    KafkaError.FENCED_INSTANCE_ID: "give each replica its own -X group.instance.id",
    KafkaError._UNSUPPORTED_FEATURE: _BROKER_VERSION_HINT,
    KafkaError.UNSUPPORTED_VERSION: _BROKER_VERSION_HINT,
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE: "set -X compression.type=gzip, or none",
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT: (
        "the cluster must offer transactions, in message format 2, and accept the producer's "
        "compression (-X compression.type=gzip)"
    ),
}
_RETRIABLE_ERRORS = {
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._WAIT_COORD,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.UNSTABLE_OFFSET_COMMIT,
}
_FENCING_ERRORS = {
    KafkaError._FENCED,
    KafkaError.PRODUCER_FENCED,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
}


class ClientError(StateRestoreRequired):
    """A client call failed and cannot be retried, but a new client may succeed."""

    def __init__(self, message: str, kafka_error: KafkaError) -> None:
        super().__init__(message)
        self.kafka_error = kafka_error


class FencedError(ClientError):
    """The producer's epoch or the group's generation is stale: another replica may be active."""


class OffsetOutOfRangeError(ClientError):
    """The client cannot continue a partition from the reader's position."""

    def __init__(self, topic: str, partition: int, kafka_error: KafkaError) -> None:
        super().__init__(f"cannot read {topic}: {kafka_error.str()}", kafka_error)
        self.partition = partition
        self.is_log_truncated = "truncat" in kafka_error.str()
        """Whether the log diverged, in which case the position may be within its range again."""


class WaitLogger:
    """Logs the cause of a long wait: once after a few seconds, and then every minute."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._next_warning_time = time.monotonic() + _FIRST_WARNING_DELAY_SECONDS

    def warn_if_due(self, cause: str) -> None:
        now = time.monotonic()
        if now > self._next_warning_time:
            self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
            log.warning("Still trying to %s: %s", self._action, cause)


def raise_if_fatal(error: KafkaError, action: str) -> None:
    """Raises `FatalError`, with a hint, if only a change of configuration can resolve `error`."""
    if hint := _FATAL_ERROR_HINTS.get(error.code()):
        raise FatalError(f"Cannot {action}: {error.str()}; {hint}.")


def retry_on_transient_error[Result](
    call: Callable[[], Result], action: str, check_cancelled: CheckCancelled
) -> Result:
    """Returns the result of `call`, which is repeated for as long as its error is retriable.

    Raises:
        FatalError: See `raise_if_fatal`.
        ClientError: For any other error, such as one that aborts the transaction.
    """
    wait_logger = WaitLogger(action)
    while True:
        try:
            return call()
        except KafkaException as exception:
            error = exception.args[0]
        raise_if_fatal(error, action)
        is_retriable = error.retriable() or error.code() in _RETRIABLE_ERRORS
        if error.fatal() or error.txn_requires_abort() or not is_retriable:
            error_type = FencedError if error.code() in _FENCING_ERRORS else ClientError
            raise error_type(f"cannot {action}: {error.str()}", error)
        wait_logger.warn_if_due(error.str())
        check_cancelled()
        time.sleep(_RETRY_BACKOFF_SECONDS)


def call_with_timeout[Result](
    call: Callable[[], Result],
    timeout_seconds: float,
    action: str,
    check_cancelled: CheckCancelled,
) -> Result:
    """Returns the result of `call`, which runs on a daemon thread because it may never return.

    Raises:
        ClientError: `timeout_seconds` have passed. The thread is abandoned.
    """
    future = Future[Result]()
    deadline = time.monotonic() + timeout_seconds

    def run_call() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_call, name="mfi-call", daemon=True).start()
    while not wait([future], _CANCELLATION_CHECK_INTERVAL_SECONDS).done:
        check_cancelled()
        if time.monotonic() > deadline:
            raise ClientError(
                f"cannot {action}: no response in {timeout_seconds:.0f} s",
                KafkaError(KafkaError._TIMED_OUT),
            )
    return future.result()
