"""Avro, Protobuf and JSON Schema, against a mock registry on loopback."""

import base64
import io
import json
import random
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import fastavro
import pytest
from google.protobuf import descriptor_pb2, text_format

from mfi_worker.config import Settings
from mfi_worker.model.errors import FatalError, ServiceUnavailableError
from mfi_worker.serde.decoder import MessageDecoder
from tests.support import oracle
from tests.support.durations import SECOND
from tests.support.simulation import Simulation

LINE_SCHEMA = {
    "type": "record",
    "name": "Line",
    "fields": [{"name": "sku", "type": ["null", "string"]}],
}


def build_order_schema(line):
    fields = [
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "lines", "type": {"type": "array", "items": line}},
    ]
    return {"type": "record", "name": "Order", "fields": fields}


def serialize_descriptor(text):
    file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    return {"schema": base64.b64encode(file.SerializeToString()).decode(), "schemaType": "PROTOBUF"}


LINE_PROTO = """syntax: "proto3" package: "shop" message_type { name: "Line"
    field { name: "sku" number: 1 type: TYPE_STRING }
    field { name: "in_stock" number: 2 type: TYPE_INT64 } }"""
ORDER_PROTO = """syntax: "proto3" package: "shop"
    dependency: ["line.proto", "google/protobuf/timestamp.proto"]
    message_type { name: "Other" }
    message_type { name: "Outer" nested_type { name: "Order"
        field { name: "lines" number: 1 label: LABEL_REPEATED type_name: ".shop.Line" }
        field { name: "at" number: 2 type_name: ".google.protobuf.Timestamp" } } }"""
IMPORTS = {"references": [{"name": "line.proto", "subject": "line.proto", "version": 1}]}
TEXT_PROTOBUF_SCHEMA = {"schema": "message A {}", "schemaType": "PROTOBUF"}
GUID = uuid.UUID(int=7)

RESPONSES = {
    "/subjects": ["line"],
    "/schemas/ids/6": TEXT_PROTOBUF_SCHEMA,
    "/schemas/ids/6?format=serialized": serialize_descriptor(ORDER_PROTO) | IMPORTS,
    "/subjects/line.proto/versions/1?format=serialized": serialize_descriptor(LINE_PROTO),
    f"/schemas/guids/{GUID}": {"schema": json.dumps(build_order_schema(LINE_SCHEMA))},
    # Two contexts have a schema with this id.
    "/schemas/ids/7": {"schema": '"int"'},
    "/schemas/ids/7?subject=baskets-value": {"schema": json.dumps(build_order_schema(LINE_SCHEMA))},
    "/schemas/ids/1": {"schema": json.dumps(build_order_schema(LINE_SCHEMA))},
    "/schemas/ids/2": {"schema": "{}", "schemaType": "JSON"},
    "/schemas/ids/3": TEXT_PROTOBUF_SCHEMA,
    "/schemas/ids/4": {
        "schema": json.dumps(build_order_schema("Line")),
        "references": [{"name": "Line", "subject": "line", "version": 1}],
    },
    "/subjects/line/versions/1": {
        "schema": json.dumps(LINE_SCHEMA),
        "subject": "line",
        "version": 1,
        "id": 5,
    },
}


class RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        urls = (f"{path}?{parameter}" for parameter in query.split("&"))
        status = 200
        body = next(filter(None, map(RESPONSES.get, [*urls, path])), None)
        if self.server.error_status and path.startswith(self.server.error_path_prefix):
            status = self.server.error_status
            body = {"error_code": self.server.error_status}
        elif body is None or self.server.unknown_response_count:
            self.server.unknown_response_count = max(0, self.server.unknown_response_count - 1)
            status = 404
            body = {"error_code": 40403, "message": "Schema not found"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("mfi_worker.serde.schema_registry.time", clock)
    return clock


@pytest.fixture
def registry():
    with HTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.error_status = None
        server.error_path_prefix = "/"
        server.unknown_response_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def build_decoder(registry, format="avro", credentials="", **settings):
    url = f"http://{credentials}127.0.0.1:{registry.server_port}"
    return MessageDecoder(
        Settings(format=format, schema_registry=url, items="lines[].sku", **settings)
    )


def frame_payload(schema_id, payload):
    return b"\0" + schema_id.to_bytes(4) + payload


def encode_order(*skus, schema_id=1):
    payload = io.BytesIO()
    record = {"at": datetime(2027, 1, 2, 12, tzinfo=UTC), "lines": [{"sku": sku} for sku in skus]}
    fastavro.schemaless_writer(payload, build_order_schema(LINE_SCHEMA), record)
    return frame_payload(schema_id, payload.getvalue())


def test_avro_with_a_timestamp(registry):
    result = build_decoder(registry, time="at").decode_messages(
        [encode_order("a", None), None, encode_order("b", schema_id=4)]
    )
    assert result.records.to_baskets().tolist() == [["a"], ["b"]]
    assert result.records.timestamps.tolist() == [1_798_891_200_000] * 2


def test_json_is_read_with_or_without_a_frame(registry):
    message = b'{"lines": [{"sku": "a"}]}'
    result = build_decoder(registry, "json").decode_messages([frame_payload(2, message), message])
    assert result.records.to_baskets().tolist() == [["a"], ["a"]]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (encode_order("a", schema_id=99), "no schema 99"),
        (encode_order("a", schema_id=3), "neither Avro, JSON Schema nor"),
        (encode_order("apple")[:-4], "not Avro of schema 1"),
        (b"[]", "no Schema Registry frame"),
    ],
)
def test_invalid_messages_are_rejected(registry, message, cause):
    result = build_decoder(registry).decode_messages([message, encode_order("a")])
    assert result.indices.tolist() == [1]
    assert cause in result.invalid_records[0].detail


def test_random_payloads_are_decoded_or_rejected(registry):
    rng = random.Random(1)
    messages = [frame_payload(1, rng.randbytes(rng.randrange(30))) for _ in range(500)]
    result = build_decoder(registry).decode_messages(messages)
    assert len(result.indices) + len(result.invalid_records) == 500


@pytest.mark.parametrize("path_prefix", ["/schemas", "/subjects"])
def test_a_batch_can_be_retried_after_an_outage(registry, path_prefix):
    decoder = build_decoder(registry)
    batch = [encode_order("a", schema_id=4)]
    registry.error_status = 503
    registry.error_path_prefix = path_prefix
    with pytest.raises(ServiceUnavailableError):
        decoder.decode_messages(batch)
    registry.error_status = None
    assert decoder.decode_messages(batch).records.to_baskets().tolist() == [["a"]]


def test_a_stopped_registry_is_unavailable(registry):
    decoder = build_decoder(registry)
    registry.shutdown()
    registry.server_close()
    with pytest.raises(ServiceUnavailableError):
        decoder.decode_messages([encode_order("a")])


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "denied"), (403, "denied"), (404, "--schema-registry")]
)
def test_wrong_credentials_or_a_wrong_url_are_fatal(registry, status, cause):
    registry.error_status = status
    with pytest.raises(FatalError, match=cause) as error_info:
        build_decoder(registry, credentials="user:hunter2@").decode_messages([encode_order("a")])
    assert "hunter2" not in str(error_info.value)


def test_a_schema_that_is_briefly_unknown_loses_no_record(registry):
    registry.unknown_response_count = 2
    assert build_decoder(registry).decode_messages([encode_order("a")] * 3).indices.tolist() == [
        0,
        1,
        2,
    ]


def test_an_unknown_id_is_requested_again(registry, clock):
    decoder = build_decoder(registry)
    registry.unknown_response_count = 10**9
    assert len(decoder.decode_messages([encode_order("a")] * 500).invalid_records) == 500
    unknown_messages = [encode_order("a", schema_id=schema_id) for schema_id in range(100, 150)]
    assert len(decoder.decode_messages(unknown_messages).invalid_records) == 50
    assert clock.now == 1002
    assert 10**9 - registry.unknown_response_count == 2 * (9 + 50)
    registry.unknown_response_count = 0
    clock.now = clock.now + 1
    assert decoder.decode_messages([encode_order("a")]).indices.tolist() == [0]


def test_a_forbidden_id_with_valid_credentials_rejects_one_record(registry):
    registry.error_status = 403
    registry.error_path_prefix = "/schemas/ids/99"
    result = build_decoder(registry).decode_messages(
        [encode_order("a", schema_id=99), encode_order("a")]
    )
    assert result.indices.tolist() == [1]
    assert "no schema 99" in result.invalid_records[0].detail


def test_a_schema_is_looked_up_in_the_context_of_the_topics_subject(registry):
    assert build_decoder(registry).decode_messages(
        [encode_order("a", schema_id=7)]
    ).records.to_baskets().tolist() == [["a"]]


def test_protobuf_with_a_nested_type_and_imports(registry):
    # The type's indexes are [1, 0]. Line a has 5 in stock, b has the default, and the time is 9 s.
    message = frame_payload(6, b"\4\2\0" + b"\n\5\n\1a\x10\5" + b"\n\3\n\1b" + b"\x12\2\x08\x09")
    predicate = "lines[0].in_stock > `4` && lines[1].in_stock == `0`"
    invalid_messages = [message[:-1], frame_payload(6, b"\2\x20"), frame_payload(6, b"\2\1"), b"[]"]
    result = build_decoder(registry, "protobuf", time="at", filter=predicate).decode_messages(
        [message, *invalid_messages]
    )
    assert result.records.to_baskets().tolist() == [["a", "b"]]
    assert result.records.timestamps.tolist() == [9000]
    assert ["not Protobuf" in invalid.detail for invalid in result.invalid_records] == [True] * 4


def test_a_schema_id_may_come_in_a_header(registry):
    url = f"http://127.0.0.1:{registry.server_port}"
    payload = encode_order("a")[5:]
    with Simulation(
        format="avro", schema_registry=url, items="lines[].sku", window=3, slide=3
    ) as simulation:
        simulation.send(payload, headers=[("__value_schema_id", b"\1" + GUID.bytes)])
        simulation.send(
            payload, headers=[("trace", None), ("__value_schema_id", frame_payload(1, b""))]
        )
        simulation.send(encode_order("a"))
        assert list(map(oracle.get_itemset_counts, simulation.run(SECOND).get_results())) == [
            [(("a",), 3)]
        ]
