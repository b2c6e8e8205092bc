"""Creates and configures every Kafka client, and diagnoses failures to connect."""

import logging
import re
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata, NewTopic

from mfi_worker.config import Settings
from mfi_worker.kafka.msk import apply_iam_authentication
from mfi_worker.model.errors import FatalError, ServiceUnavailableError, UsageError

log = logging.getLogger(__name__)
librdkafka_log = logging.getLogger("mfi_worker.kafka")

Properties = dict[str, Any]
"""librdkafka configuration properties, by name."""

CONNECT_ERROR_TIMEOUT_SECONDS = 3.0
"""The connect timeout in seconds once there is an error: another bootstrap server may respond."""
CONNECT_TIMEOUT_SECONDS = 10.0
ADMIN_TIMEOUT_SECONDS = 5.0

LARGE_FETCH_MAX_RESPONSE_BYTES = 128 << 10
"""`receive.message.max.bytes` of a `TopicReader` that uses the large fetch."""
RESPONSE_TOO_LARGE_TEXT = "Invalid response size"
"""Part of librdkafka's message for a response above `receive.message.max.bytes`."""

_SECRET_PROPERTY_PATTERN = re.compile(r"pass|secret|token|key\.pem|jaas|oauthbearer\.config")
_FENCING_PATTERN = re.compile(r"fenced by (a )?newer (producer )?instance")
_LOG_DEDUPLICATION_SECONDS = 30

_PROPERTY_ALIASES = {
    "request.required.acks": "acks",
    "delivery.timeout.ms": "message.timeout.ms",
    "max.in.flight.requests.per.connection": "max.in.flight",
    "message.send.max.retries": "retries",
    "auto.commit.enable": "enable.auto.commit",
}
_MIN_MESSAGE_MAX_BYTES = 1000
"""The lowest `message.max.bytes` that librdkafka accepts."""

_MAX_CREATE_TOPIC_ATTEMPTS = 4
_TIMEOUT_ERRORS = {KafkaError._TIMED_OUT, KafkaError.REQUEST_TIMED_OUT}
_INVALID_TOPIC_CONFIG_ERRORS = {KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG}
_ADMIN_UNAVAILABLE_ERRORS = {
    KafkaError._UNSUPPORTED_FEATURE,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
}

_CONNECT_ERROR_HINTS = {
    KafkaError._AUTHENTICATION: (
        "Authentication failed: check the user name, the password and the mechanism "
        "(-X sasl.username, sasl.password, sasl.mechanism)."
    ),
    KafkaError._SSL: (
        "TLS failed: check -X security.protocol and -X ssl.ca.location, and that the broker's "
        "certificate names this host."
    ),
    KafkaError._RESOLVE: "The host name is unknown: check --brokers.",
}
_DEFAULT_CONNECT_ERROR_HINT = (
    "Check --brokers, that the broker is running, and that -X security.protocol fits its listener."
)


class ClientLogger:
    """Forwards librdkafka's log, with secrets redacted and repeated warnings lowered to DEBUG.

    It is a client's `logger` and `error_cb`, which run only while that client is polled.
    """

    def __init__(self, user_properties: dict[str, str]) -> None:
        secrets = {
            value
            for name, value in user_properties.items()
            if value and _SECRET_PROPERTY_PATTERN.search(name)
        }
        # Longest first, since one secret may contain another.
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._is_debug_enabled = "debug" in user_properties
        self._recent_templates: set[str] = set()
        self._templates_expiry_time = 0.0
        self.last_error: KafkaError | None = None
        self.suppress_warnings = False
        """Set while a failure would be raised with the same cause that the log would state."""

    def redact_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def log(self, level: int, _format: str, facility: str, _client: str, text: str) -> None:
        """Receives a line from confluent_kafka, which calls this as it would `Logger.log`."""
        text = self.redact_secrets(re.sub(r"^\[thrd:.*?\]: ", "", text))
        if _is_expected_log_line(facility, text):
            return
        # A listener that expects TLS closes the connection, which is logged without `error_cb`.
        if facility == "FAIL" and self.last_error is None:
            self.last_error = KafkaError(KafkaError._TRANSPORT, text)
        if level <= logging.DEBUG and self._is_debug_enabled:
            librdkafka_log.info("%s", text)
        elif _FENCING_PATTERN.search(text):
            # The producer raises this error too, and can tell if a transaction timeout caused it.
            librdkafka_log.debug("%s", text)
        elif level < logging.WARNING or self.suppress_warnings or self._check_duplicate(text):
            librdkafka_log.debug("%s", text)
        else:
            librdkafka_log.warning("%s", text)

    def on_error(self, error: KafkaError) -> None:
        # _ALL_BROKERS_DOWN follows the error that states the cause.
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.last_error = error

    def _check_duplicate(self, text: str) -> bool:
        """Records `text`, and returns whether it was logged recently, ignoring its numbers."""
        now = time.monotonic()
        if now >= self._templates_expiry_time:
            self._recent_templates.clear()
            self._templates_expiry_time = now + _LOG_DEDUPLICATION_SECONDS
        template = re.sub(r"\(after \d+ms.*|\d+", "", text)
        is_duplicate = template in self._recent_templates
        self._recent_templates.add(template)
        return is_duplicate


def _is_expected_log_line(facility: str, text: str) -> bool:
    return (
        # One set of -X properties configures both producers and consumers.
        (facility == "CONFWARN" and "will be ignored by this" in text)
        # A new broker loads its transaction log on first use, and the client retries.
        or "Coordinator load in progress" in text
        # `TopicReader` sets this limit, and reads the batch again with the small fetch.
        or (RESPONSE_TOO_LARGE_TEXT in text and f"(0..{LARGE_FETCH_MAX_RESPONSE_BYTES})" in text)
    )


class ClientFactory:
    """Creates the clients of one cluster, and looks up and creates its topics.

    A client's properties are, in increasing precedence: the caller's `defaults`, the user's -X
    properties, and the caller's `fixed` ones. A -X property that contradicts `fixed` is an error.
    """

    def __init__(self, settings: Settings) -> None:
        self._user_properties = settings.get_kafka_properties()
        self._logger = ClientLogger(self._user_properties)
        self._has_connected = False
        self.brokers = self._user_properties.get("bootstrap.servers", settings.brokers)
        self._overrides = apply_iam_authentication(self._user_properties, self.brokers)
        self.is_admin_api_available = True
        """Becomes false once the cluster is known not to serve admin requests."""

    def build_config(self, defaults: Properties) -> Properties:
        """Returns the common properties and `defaults`, overridden by the user's -X."""
        return {
            "bootstrap.servers": self.brokers,
            "client.id": "mfi-stream",
            "reconnect.backoff.max.ms": 1000,
            "logger": self._logger,
            "error_cb": self._logger.on_error,
            **defaults,
            **self._overrides,
        }

    def create_producer(self, defaults: Properties, fixed: Properties) -> Producer:
        self._require_no_conflicts(fixed)
        return self._create_client(Producer, self.build_config(defaults) | fixed)

    def create_consumer(self, defaults: Properties, fixed: Properties) -> Consumer:
        self._require_no_conflicts(fixed)
        config = self.build_config(defaults) | fixed
        # It limits only writes, but librdkafka rejects a `fetch.max.bytes` below it.
        config["message.max.bytes"] = _MIN_MESSAGE_MAX_BYTES
        return self._create_client(Consumer, config)

    def get_admin_client(self) -> AdminClient:
        """Returns the shared admin client, whose metadata requests never create a topic."""
        return self._admin_client

    def has_user_property(self, name: str) -> bool:
        """Returns whether the user has set the property `name`."""
        return name in self._user_properties

    def get_last_error_message(self) -> str:
        """Returns the last error that any of this factory's clients reported, without secrets."""
        error = self._logger.last_error
        return self._logger.redact_secrets(error.str()) if error else "no response"

    def fetch_partitions(self, topic: str) -> list[int] | None:
        """Returns the topic's partition ids in order, or None if it does not exist.

        Raises:
            FatalError: The topic cannot be described, or the cluster has never responded, for
                which the configuration is the likely cause.
            ServiceUnavailableError: The cluster has responded before, but does not now.
        """
        metadata = self._fetch_metadata(topic).topics[topic]
        if metadata.error is None:
            return sorted(metadata.partitions)
        code = metadata.error.code()
        if code in (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE):
            return sorted(metadata.partitions) or None
        if code == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise FatalError(f"Permission to describe the topic {topic} is denied: check the ACLs.")
        raise FatalError(f"Cannot look up the topic {topic}: {metadata.error.str()}")

    def ensure_topic(
        self,
        topic: str,
        partition_count: int,
        required_config: dict[str, str],
        optional_config: dict[str, str] | None = None,
    ) -> None:
        """Creates the topic if it does not exist, and waits until the metadata lists it.

        Args:
            partition_count: -1 for the broker's default.
            required_config: Topic configuration that correctness depends on.
            optional_config: Tuning, which is omitted if the cluster rejects it.
        """
        if self.fetch_partitions(topic) is not None:
            return
        is_created = self.is_admin_api_available and self._try_create_topic(
            topic, partition_count, required_config, optional_config or {}
        )
        if not is_created:
            self._request_auto_creation(topic, required_config)
        deadline = time.monotonic() + ADMIN_TIMEOUT_SECONDS
        while self.fetch_partitions(topic) is None:
            if time.monotonic() > deadline:
                requirement = f" with {_format_config(required_config)}" if required_config else ""
                raise FatalError(
                    f"The topic {topic} does not exist and could not be created. "
                    f"Create it{requirement}, or grant permission to create it."
                )
            time.sleep(0.05)

    @cached_property
    def _admin_client(self) -> AdminClient:
        config = self.build_config({}) | {"allow.auto.create.topics": False}
        return self._create_client(AdminClient, config)

    def _require_no_conflicts(self, fixed: Properties) -> None:
        fixed_values = {_normalize_name(name): str(value).lower() for name, value in fixed.items()}
        for name, value in self._user_properties.items():
            if fixed_values.get(_normalize_name(name), value.lower()) != value.lower():
                raise UsageError(f"-X {name} cannot be set: mfi depends on its own value for it.")

    def _create_client[Client](
        self, client_type: Callable[[Properties], Client], config: Properties
    ) -> Client:
        try:
            return client_type(config)
        except KafkaException as error:
            cause = error.args[0].str().strip()
        except (TypeError, ValueError, AttributeError) as error:
            cause = str(error)
        # librdkafka quotes an invalid value, which may be a secret set under the wrong name.
        cause = re.sub(r'(?s)(?<=value) ".*"(?= for )', "", self._logger.redact_secrets(cause))
        raise UsageError(f"A Kafka property (-X) is wrong: {cause}")

    def _fetch_metadata(self, topic: str) -> ClusterMetadata:
        admin_client = self.get_admin_client()
        start_time = time.monotonic()
        self._logger.suppress_warnings = not self._has_connected
        try:
            while True:
                try:
                    metadata = admin_client.list_topics(topic, timeout=1)
                    break
                except KafkaException:
                    admin_client.poll(0)
                    self._raise_if_connect_timed_out(time.monotonic() - start_time)
        finally:
            self._logger.suppress_warnings = False
        admin_client.poll(0)
        self._has_connected = True
        self._logger.last_error = None
        # Admin requests go to the controller, and time out if it is not among the brokers.
        if metadata.controller_id >= 0 and metadata.controller_id not in metadata.brokers:
            self.is_admin_api_available = False
        return metadata

    def _raise_if_connect_timed_out(self, elapsed_seconds: float) -> None:
        error = self._logger.last_error
        timeout_seconds = CONNECT_ERROR_TIMEOUT_SECONDS if error else CONNECT_TIMEOUT_SECONDS
        if elapsed_seconds < timeout_seconds:
            return
        message = f"Cannot connect to Kafka at {self.brokers}: {self.get_last_error_message()}"
        if self._has_connected:
            raise ServiceUnavailableError(message) from None
        hint = _CONNECT_ERROR_HINTS.get(error.code() if error else 0, _DEFAULT_CONNECT_ERROR_HINT)
        raise FatalError(f"{message}\n{hint}") from None

    def _try_create_topic(
        self,
        topic: str,
        partition_count: int,
        required_config: dict[str, str],
        optional_config: dict[str, str],
    ) -> bool:
        """Returns true once the topic exists, or false if the request is denied or unsupported.

        A request that times out is retried, because auto-creation would apply the broker's
        default retention, which deletes state.
        """
        for _ in range(_MAX_CREATE_TOPIC_ATTEMPTS):
            config = required_config | optional_config
            request = NewTopic(topic, partition_count, replication_factor=-1, config=config)
            try:
                futures = self.get_admin_client().create_topics(
                    [request], request_timeout=ADMIN_TIMEOUT_SECONDS
                )
                futures[topic].result()
            except KafkaException as exception:
                error = exception.args[0]
            else:
                log.info("Created the topic %s", topic)
                return True
            if error.code() == KafkaError.TOPIC_ALREADY_EXISTS:
                return True
            if error.code() in _ADMIN_UNAVAILABLE_ERRORS:
                log.warning("Cannot create the topic %s: %s", topic, error.str())
                # A principal that may not create a topic may still describe its configuration.
                self.is_admin_api_available = error.code() != KafkaError._UNSUPPORTED_FEATURE
                return False
            if optional_config and error.code() in _INVALID_TOPIC_CONFIG_ERRORS:
                log.info("Creating the topic %s without tuning: %s", topic, error.str())
                optional_config = {}
            elif error.code() not in _TIMEOUT_ERRORS:
                break
        hint = f" Create it with {_format_config(required_config)}." if required_config else ""
        raise FatalError(f"Cannot create the topic {topic}: {error.str().rstrip('.')}.{hint}")

    def _request_auto_creation(self, topic: str, required_config: dict[str, str]) -> None:
        log.log(
            logging.WARNING if required_config else logging.INFO,
            "Admin calls do not work here: leaving the broker to create %s with its defaults%s",
            topic,
            f", though it should have {_format_config(required_config)}" if required_config else "",
        )
        producer = self.create_producer({"allow.auto.create.topics": True}, {})
        try:
            producer.list_topics(topic, timeout=ADMIN_TIMEOUT_SECONDS)
        except KafkaException as error:
            raise ServiceUnavailableError(
                f"Cannot create the topic {topic}: {error.args[0].str()}"
            ) from None


def _normalize_name(name: str) -> str:
    """Returns a property's name without the optional "topic." prefix, and with aliases resolved."""
    name = name.removeprefix("topic.")
    return _PROPERTY_ALIASES.get(name, name)


def _format_config(config: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())
