"""Deletes the offsets and the state of a stopped group, for `mfi reset`."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.model.errors import FatalError

_DELETE_TIMEOUT_SECONDS = 15
_NOT_FOUND_ERRORS = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.UNKNOWN_TOPIC_OR_PART)


def reset_group(settings: Settings) -> str:
    """Deletes the group, then its state and changes topics, and returns a summary for the user.

    It is idempotent, so an interrupted reset can be repeated.
    """
    client_factory = ClientFactory(settings)
    group = settings.group
    # The first metadata request diagnoses connection errors and sets `is_admin_api_available`.
    client_factory.fetch_partitions(settings.state_topic)
    if not client_factory.is_admin_api_available:
        raise FatalError("This cluster does not answer admin calls: use another --group instead.")
    admin_client = client_factory.get_admin_client()

    # The broker deletes only a group without members, which proves that its workers are stopped.
    futures = admin_client.delete_consumer_groups([group], request_timeout=_DELETE_TIMEOUT_SECONDS)
    _wait_for_deletions(futures.values(), group)

    topics = [settings.state_topic]
    # Without the state, the worker could never write tombstones for the itemsets in this topic.
    if settings.changes_topic:
        topics.append(settings.changes_topic)
    futures = admin_client.delete_topics(topics, request_timeout=_DELETE_TIMEOUT_SECONDS)
    _wait_for_deletions(futures.values(), group)

    deadline = time.monotonic() + _DELETE_TIMEOUT_SECONDS
    while any(map(client_factory.fetch_partitions, topics)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return f"Deleted the offsets of group {group} and {' and '.join(topics)}. It will start afresh."


def _wait_for_deletions(futures: Iterable[Future[Any]], group: str) -> None:
    for future in futures:
        try:
            future.result()
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() == KafkaError.NON_EMPTY_GROUP:
                raise FatalError(
                    f"The group {group} is running: stop its workers first. "
                    "One that was killed leaves the group within 10 s."
                ) from None
            if error.code() not in _NOT_FOUND_ERRORS:
                raise FatalError(f"Cannot reset the group {group}: {error.str()}") from None
