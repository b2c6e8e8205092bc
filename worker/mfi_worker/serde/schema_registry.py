"""Converts Avro, Protobuf and JSON Schema messages to JSON, with schemas from a Schema Registry."""

import base64
import io
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.error import OAuthTokenError, SchemaRegistryError
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from mfi_worker.model.errors import FatalError, ServiceUnavailableError, UsageError
from mfi_worker.model.invalid_records import InvalidRecordError

_FRAME_BYTES_BY_MAGIC = {b"\0": 5, b"\1": 17}
"""A frame is a magic byte followed by a 32-bit schema id or by a GUID."""
_FORMAT_NAMES = {"avro": "Avro", "protobuf": "Protobuf"}
_SCHEMA_CACHE_SIZE = 4096
_SCHEMA_NOT_FOUND_ERROR_CODE = 40403
_MAX_SCHEMA_ID = 2**31 - 1

_RETRY_INTERVAL_SECONDS = 0.25
_UNKNOWN_SCHEMA_TIMEOUT_SECONDS = 2.0
"""How long an unknown id is retried, since a registry node may not yet have a new schema."""
_RETRY_COOLDOWN_SECONDS = 60.0
"""How long no id is retried after a timeout, so that invalid ids cannot stall the stream."""

# The caller retries a failed batch, and must be able to poll and to shut down meanwhile.
_DEFAULT_CLIENT_PROPERTIES = {"timeout": 5, "max.retries": 0}
_INTEGER_PROPERTY_SUFFIXES = ("timeout", "retries", ".ms", ".sec", "capacity")

_SchemaKey = int | str
"""A schema's id or GUID."""


class SchemaRegistryConverter:
    """Converts framed messages to JSON, so that all formats share one decoder."""

    def __init__(self, properties: dict[str, str], topic: str, message_format: str | None) -> None:
        self._resolver = _SchemaResolver(properties, topic)
        self._required_format = _FORMAT_NAMES.get(message_format or "")
        self._avro_deserializer = AvroDeserializer(self._resolver.client)
        self._encode_json = msgspec.json.Encoder(decimal_format="number").encode
        self._get_converter = lru_cache(_SCHEMA_CACHE_SIZE)(self._build_converter)

    def convert_to_json(self, message: bytes) -> bytes:
        """Raises `InvalidRecordError` for an invalid message.

        Raises `ServiceUnavailableError` or `FatalError` if the registry fails.
        """
        frame_size = _FRAME_BYTES_BY_MAGIC.get(message[:1], 0)
        if frame_size and len(message) >= frame_size:
            return self._get_converter(message[:frame_size])(message)
        if self._required_format:
            detail = f"not {self._required_format}: there is no Schema Registry frame"
            raise InvalidRecordError("unreadable", detail)
        return message

    def _build_converter(self, frame: bytes) -> Callable[[bytes], bytes]:
        """Returns the function that converts the messages that start with `frame`."""
        key = str(uuid.UUID(bytes=frame[1:])) if frame[0] else int.from_bytes(frame[1:])
        schema = self._resolver.find_schema(key)
        if schema is None:
            detail = f"the Schema Registry has no schema {key} for our login"
            raise InvalidRecordError("unreadable", detail)
        if schema.schema_type == "JSON":
            return lambda message: message[len(frame) :]
        deserialize: Callable[[bytes], object] = self._avro_deserializer
        if schema.schema_type != "AVRO":
            try:
                deserialize = _ProtobufReader(schema.text, schema.references).read_message
            except Exception as error:
                cause = f"schema {key} is neither Avro, JSON Schema nor serialized Protobuf"
                detail = f"{cause} ({type(error).__name__})"
                raise InvalidRecordError("unreadable", detail) from None

        def convert_message(message: bytes) -> bytes:
            try:
                return self._encode_json(deserialize(message))
            except Exception as error:
                # The deserializers raise arbitrary built-in errors for corrupt bytes.
                cause = f"not {schema.schema_type.title()} of schema {key}"
                detail = f"{cause} ({type(error).__name__})"
                raise InvalidRecordError("unreadable", detail) from None

        return convert_message


class _ProtobufReader:
    """Deserializes Protobuf messages to dicts.

    `schema` and the values of `imports`, whose keys are file names, are file descriptors in the
    registry's `serialized` format.
    """

    def __init__(self, schema: str, imports: Mapping[str, str]) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._imports = imports
        self._added_file_names: set[str] = set()
        self._file = self._add_file("schema.proto", base64.b64decode(schema, validate=True))
        self._deserializers: dict[tuple[int, ...], Any] = {}

    def read_message(self, message: bytes) -> dict[str, Any]:
        frame = SchemaId("PROTOBUF")
        frame.from_bytes(io.BytesIO(message))
        type_indices = tuple(frame.message_indexes or ())
        if type_indices not in self._deserializers:
            message_class = self._get_message_class(type_indices)
            self._deserializers[type_indices] = ProtobufDeserializer(message_class)
        return json_format.MessageToDict(
            self._deserializers[type_indices](message),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
            descriptor_pool=self._pool,
            unquote_int64_if_possible=True,
        )

    def _get_message_class(self, type_indices: tuple[int, ...]) -> Any:
        """`type_indices` is the path from the file, through any enclosing types, to the type."""
        names = [self._file.package]
        message_types = self._file.message_type
        for index in type_indices:
            if index < 0:
                raise IndexError(index)
            names.append(message_types[index].name)
            message_types = message_types[index].nested_type
        full_name = ".".join(filter(None, names))
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(full_name))

    def _add_file(self, name: str, serialized: bytes) -> descriptor_pb2.FileDescriptorProto:
        """Adds the file to the pool, after its dependencies."""
        file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
        file.name = name
        self._added_file_names.add(name)
        for dependency in file.dependency:
            if dependency not in self._added_file_names:
                self._add_file(dependency, self._load_import(dependency))
        self._pool.Add(file)
        return file

    def _load_import(self, name: str) -> bytes:
        if name in self._imports:
            return base64.b64decode(self._imports[name], validate=True)
        # A registry omits Google's and Confluent's own files, which the client has loaded.
        built_in: bytes = descriptor_pool.Default().FindFileByName(name).serialized_pb
        return built_in


class _ResolvedSchema(NamedTuple):
    schema_type: str
    text: str
    references: dict[str, str]
    """The text of each schema that it references, directly or not, by name."""


class _UnknownSchemaError(Exception):
    pass


class _SubjectClient(SchemaRegistryClient):
    """Sends the topic's subject, without which a registry searches only its default context."""

    def __init__(self, properties: dict[str, Any], subject: str, schema_format: str | None) -> None:
        super().__init__(properties)
        self.schema_format = schema_format
        self._subject = subject
        self._get_cached_schema = lru_cache(_SCHEMA_CACHE_SIZE)(self._fetch_schema)

    def get_schema(self, schema_id: int, *_: Any, **__: Any) -> Schema:
        return self._get_cached_schema(schema_id)

    def _fetch_schema(self, schema_id: int) -> Schema:
        try:
            return super().get_schema(schema_id, self._subject, self.schema_format)
        except SchemaRegistryError as error:
            if error.http_status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
        # Producers may use another subject name strategy.
        return super().get_schema(schema_id, None, self.schema_format)


class _SchemaResolver:
    """Fetches schemas, and distinguishes an unknown schema from a failing registry."""

    def __init__(self, properties: dict[str, str], topic: str) -> None:
        integer_properties = {
            name: int(value)
            for name, value in properties.items()
            if value.isdecimal() and name.endswith(_INTEGER_PROPERTY_SUFFIXES)
        }
        client_properties = {**_DEFAULT_CLIENT_PROPERTIES, **properties, **integer_properties}
        subject = f"{topic}-value"
        try:
            # A client's cache does not distinguish a schema's formats, so each has a client.
            self.client = _SubjectClient(client_properties, subject, None)
            self._serialized_client = _SubjectClient(client_properties, subject, "serialized")
        except (ValueError, TypeError, OSError) as error:
            cause = str(error).replace(properties["url"], "(hidden)")
            raise UsageError(f"The Schema Registry settings are wrong: {cause}") from None
        self._unknown_keys: set[_SchemaKey] = set()
        self._unknown_keys_expiry = 0.0
        self._cooldown_end = 0.0

    def find_schema(self, key: _SchemaKey) -> _ResolvedSchema | None:
        """Returns None if the schema is unknown or forbidden, and caches that answer briefly.

        The schema's references are also fetched into the client's cache, so that an outage is never
        mistaken for a corrupt message. Raises `ServiceUnavailableError` or `FatalError` if the
        registry fails.
        """
        if isinstance(key, int) and key > _MAX_SCHEMA_ID:
            return None
        if self._unknown_keys and time.monotonic() > self._unknown_keys_expiry:
            self._unknown_keys.clear()
        deadline = None
        while key not in self._unknown_keys:
            with suppress(_UnknownSchemaError), _translate_client_errors():
                return self._resolve_schema(key)
            now = time.monotonic()
            is_in_cooldown = now < self._cooldown_end
            if deadline is None:
                deadline = now if is_in_cooldown else now + _UNKNOWN_SCHEMA_TIMEOUT_SECONDS
            if now < deadline:
                time.sleep(_RETRY_INTERVAL_SECONDS)
                continue
            if not is_in_cooldown:
                self._cooldown_end = now + _RETRY_COOLDOWN_SECONDS
            if not self._unknown_keys:
                self._unknown_keys_expiry = now + _RETRY_INTERVAL_SECONDS
            self._unknown_keys.add(key)
        return None

    def _resolve_schema(self, key: _SchemaKey) -> _ResolvedSchema:
        client = self.client
        schema = self._fetch_schema(client, key)
        if schema.schema_type == "PROTOBUF":
            client = self._serialized_client
            schema = self._fetch_schema(client, key)
        return _ResolvedSchema(
            schema.schema_type or "AVRO", schema.schema_str or "", _fetch_references(client, schema)
        )

    def _fetch_schema(self, client: _SubjectClient, key: _SchemaKey) -> Schema:
        try:
            if isinstance(key, int):
                return client.get_schema(key)
            return client.get_schema_by_guid(key, client.schema_format)
        except SchemaRegistryError as error:
            status = error.http_status_code
            # A registry that predates GUIDs has no endpoint for them.
            is_unknown_guid = status == HTTPStatus.NOT_FOUND and isinstance(key, str)
            # Redpanda's registry responds with 403 to an unknown id.
            if status == HTTPStatus.FORBIDDEN:
                self._verify_credentials()
            elif error.error_code != _SCHEMA_NOT_FOUND_ERROR_CODE and not is_unknown_guid:
                raise
            raise _UnknownSchemaError from None

    def _verify_credentials(self) -> None:
        try:
            self.client.get_subjects(limit=1)
        except SchemaRegistryError as error:
            if error.http_status_code != HTTPStatus.NOT_FOUND:
                raise


def _fetch_references(client: _SubjectClient, schema: Schema) -> dict[str, str]:
    """Returns the text of each schema that `schema` references, directly or not, by name."""
    references: dict[str, str] = {}
    for reference in schema.references or ():
        referenced_schema = client.get_version(
            reference.subject or "", reference.version or 0, True, client.schema_format
        ).schema
        references |= _fetch_references(client, referenced_schema)
        references[reference.name or ""] = referenced_schema.schema_str or ""
    return references


@contextmanager
def _translate_client_errors() -> Iterator[None]:
    """Raises the client's errors as `ServiceUnavailableError` if retriable, else `FatalError`."""
    try:
        yield
    except _UnknownSchemaError:
        raise
    except SchemaRegistryError as error:
        raise _build_status_error(error.http_status_code) from None
    except OAuthTokenError:
        raise ServiceUnavailableError(
            "No OAuth token could be obtained for the Schema Registry."
        ) from None
    except Exception as error:
        # The client propagates its HTTP library's errors, whose text may contain the URL.
        cause = type(error).__name__
        raise ServiceUnavailableError(f"The Schema Registry does not answer ({cause}).") from None


def _build_status_error(status: int) -> Exception:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return FatalError(f"The Schema Registry denied access (HTTP {status}). Check its login.")
    if status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return ServiceUnavailableError(f"The Schema Registry is failing (HTTP {status}).")
    return FatalError(f"The Schema Registry answered HTTP {status}. Check --schema-registry.")
