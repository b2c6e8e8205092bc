"""Authentication, the Host check and the limits on clients. These need only the mock cluster."""

import socket
from contextlib import ExitStack, suppress

import pytest

from mfi_worker.cli import main
from mfi_worker.config import Settings
from mfi_worker.kafka.embedded import run_embedded_cluster
from mfi_worker.web.auth import resolve_access_policy


@pytest.fixture(scope="module")
def settings():
    with run_embedded_cluster() as address:
        yield {"brokers": address}


def open_connection(client):
    return socket.create_connection(("127.0.0.1", client.port), timeout=30)


def assert_closed_by_server(connection):
    """Raises TimeoutError if the server leaves `connection` open."""
    with suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost:1", 200),
        ("[::1]:80", 200),
        ("Shop.example", 200),
        ("evil.example", 403),
        ("localhost.evil.example", 403),
        ("127.0.0.1.evil.example:80", 403),
        ("", 403),
    ],
)
def test_host_header_is_validated(settings, start_server, host, expected_status):
    client = start_server(settings, hosts=["shop.example"])
    for path in ("/", "/api/keys"):
        assert client.request(path, {"Host": host})[0] == expected_status


def test_every_data_endpoint_requires_the_token(settings, start_server, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_text("s3cret\n")
    client = start_server(settings, token_file=str(token_file))
    endpoints = ("keys", "itemsets", "rules", "trends", "suggest", "page", "keys/", "../api/keys")
    for endpoint in endpoints:
        for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Bearer é"}):
            assert client.request(f"/api/{endpoint}?token=s3cret", headers)[0] == 401
    assert client.request("/api/keys", {"Authorization": "Bearer s3cret", "Host": "any"})[0] == 200
    assert client.request("/")[0] == 200
    assert client.request("/healthz")[0] == 200


@pytest.mark.parametrize(
    ("arguments", "token", "expected_hint"),
    [
        (["--listen", "0.0.0.0:0"], None, "--open-to-all"),
        (["--listen", "[::]:0"], None, "MFI_TOKEN"),
        (["--token", "s3cret"], None, "--token-file"),
        ([], "s3cret s3cret", "one word"),
    ],
)
def test_insecure_configuration_is_rejected(
    settings, arguments, token, expected_hint, capsys, monkeypatch
):
    if token:
        monkeypatch.setenv("MFI_TOKEN", token)
    assert main(["serve", "--brokers", settings["brokers"], *arguments]) == 2
    stderr = capsys.readouterr().err
    assert expected_hint in stderr
    assert "s3cret" not in stderr


def test_non_loopback_address_is_allowed_with_a_token_or_open_to_all():
    assert resolve_access_policy(Settings(listen="0.0.0.0", token="t")) == ("t", None)
    assert resolve_access_policy(Settings(listen="0.0.0.0", open_to_all=True)) == (None, None)
    assert resolve_access_policy(Settings()) == (None, frozenset())


def test_request_size_is_limited(settings, start_server):
    client = start_server(settings)
    assert client.request("/api/keys", method="POST", body=b"x")[0] == 413
    assert client.request("/api/keys", method="DELETE")[0] == 405
    assert client.request("/", method="HEAD") == (200, b"")
    assert client.request("/api/suggest?" + "item=a&" * 5000)[0] == 431
    with open_connection(client) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\n")
        for _ in range(100_000):
            connection.sendall(b"Name: " + b"x" * 1000 + b"\r\n")
    assert client.request("/healthz")[0] == 200


def test_slow_clients_are_disconnected_and_do_not_block_others(settings, start_server, monkeypatch):
    monkeypatch.setattr("mfi_worker.web.connections._MAX_CONNECTIONS", 10)
    monkeypatch.setattr("mfi_worker.web.connections._IDLE_TIMEOUT_SECONDS", 1)
    client = start_server(settings)
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(client)) for _ in range(30)]
        connections[-1].sendall(b"GET / HTT")
        assert client.request("/healthz")[0] == 200
        for connection in connections:
            assert_closed_by_server(connection)
