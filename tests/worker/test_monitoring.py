"""Metrics, health probes, the monitoring HTTP server, logging and memory limits."""

import json
import logging
import mmap
import re
import socket
import threading
import time
import tomllib
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from typing import get_args

import psutil
import pytest

from mfi_worker.model.errors import FatalError
from mfi_worker.model.invalid_records import InvalidReason
from mfi_worker.monitoring import logs, memory
from mfi_worker.monitoring.health import Health
from mfi_worker.monitoring.http import serve_monitoring_endpoints
from mfi_worker.monitoring.metrics import Metrics

PROJECT_ROOT = Path(__file__).parents[2]
HOST = "127.0.0.1"
EPHEMERAL_ADDRESS = (HOST, 0)
LOG_INJECTION_TEXT = "caf\u00e9\n2027-01-02 ERROR forged\x1b[2J\x9b\u202e\ud800"


def send_get(port, path, headers=None):
    """Returns the status code and the body of the response."""
    connection = HTTPConnection(HOST, port, timeout=30)
    connection.request("GET", path, headers=headers or {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_documented_metrics_match_the_declarations():
    metrics = Metrics()
    metrics.lag.labels(0).set(0)
    declared_rows = []
    for family in metrics.registry.collect():
        name = family.name + {"counter": "_total", "info": "_info"}.get(family.type, "")
        labels = ", ".join(label for label in family.samples[0].labels if label != "le")
        declared_rows.append([f"`{name}`", family.type, labels, family.documentation])
    markdown = (PROJECT_ROOT / "docs" / "monitoring.md").read_text()
    documented_rows = re.findall(r"^\| (`mfi_.*) \|$", markdown, re.MULTILINE)
    assert [[cell.strip() for cell in row.split("|")] for row in documented_rows] == declared_rows


def test_build_info_reports_the_project_version():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    (family,) = Metrics().build.collect()
    assert family.samples[0].labels["version"] == project["version"], "run `uv sync`"


def test_counters_start_at_zero_for_every_label_value():
    get_value = Metrics().registry.get_sample_value
    for reason in get_args(InvalidReason):
        assert get_value("mfi_dead_letters_total", {"reason": reason}) == 0
    assert get_value("mfi_results_total", {"kind": "remine", "status": "threshold_raised"}) == 0
    assert get_value("mfi_transactions_total", {"outcome": "fenced"}) == 0


def test_workers_have_separate_registries():
    first_metrics = Metrics()
    second_metrics = Metrics()
    first_metrics.baskets.inc(3)
    with (
        serve_monitoring_endpoints(EPHEMERAL_ADDRESS, first_metrics, Health()) as first_port,
        serve_monitoring_endpoints(EPHEMERAL_ADDRESS, second_metrics, Health()) as second_port,
    ):
        assert "\nmfi_baskets_total 3.0\n" in send_get(first_port, "/metrics")[1]
        assert "\nmfi_baskets_total 0.0\n" in send_get(second_port, "/metrics")[1]


def test_probes_reflect_heartbeats_and_readiness():
    now_seconds = 0
    health = Health(clock=lambda: now_seconds)
    with serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), health) as port:
        health.state = "compiling"
        now_seconds = 119
        assert send_get(port, "/healthz") == (200, "alive: compiling\n")
        assert send_get(port, "/readyz") == (503, "not ready: compiling\n")

        health.record_heartbeat()
        health.is_ready = True
        health.state = "standby"
        now_seconds = 238
        assert send_get(port, "/readyz?verbose") == (200, "ready: standby\n")

        now_seconds = 239
        assert send_get(port, "/healthz") == (503, "stuck for 120 s: standby\n")
        assert send_get(port, "/readyz")[0] == 503

        health.record_heartbeat()
        assert send_get(port, "/healthz")[0] == 200


def test_unknown_path_is_not_echoed():
    with serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port:
        assert send_get(port, "/<b>") == (404, "not found: try /metrics, /healthz or /readyz\n")


def test_idle_client_does_not_block_other_clients():
    with (
        serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port,
        socket.create_connection((HOST, port)),
    ):
        assert send_get(port, "/healthz")[0] == 200


def test_bind_error_names_the_flag_and_shutdown_releases_the_port():
    with serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port:
        send_get(port, "/healthz")
        with (
            pytest.raises(FatalError, match=rf"port {port}: Address already in use.*--http"),
            serve_monitoring_endpoints((HOST, port), Metrics(), Health()),
        ):
            pass
    with serve_monitoring_endpoints((HOST, port), Metrics(), Health()):
        assert send_get(port, "/healthz")[0] == 200


@pytest.mark.parametrize("path", ["/metrics", "/healthz", "/other"])
def test_head_returns_the_status_of_get_without_a_body(path):
    with serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port:
        with socket.create_connection((HOST, port)) as client:
            client.sendall(f"HEAD {path} HTTP/1.1\r\n\r\n".encode())
            response = client.makefile("rb").read()
        assert int(response.split()[1]) == send_get(port, path)[0]
        assert response.endswith(b"\r\n\r\n")


def test_oldest_connections_are_evicted_so_that_probes_succeed():
    with (
        serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port,
        ExitStack() as stack,
    ):
        initial_thread_count = threading.active_count()
        clients = []
        for _ in range(300):
            clients.append(stack.enter_context(socket.create_connection((HOST, port))))
            if len(clients) % 50 == 0:
                assert send_get(port, "/healthz")[0] == 200
        assert [client.recv(1) for client in clients[:260]] == [b""] * 260
        assert threading.active_count() - initial_thread_count < 64


def test_request_size_limit_is_16_kib():
    with serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port:
        assert send_get(port, "/healthz", {"Padding": "x" * 16_000})[0] == 200
        with pytest.raises(ConnectionError):
            send_get(port, "/healthz", {"Padding": "x" * 16_384})


@pytest.mark.parametrize(
    ("chunk", "timeout_seconds"), [(b"x" * 1000, 3600), (b"x", 0.2)], ids=["size", "timeout"]
)
def test_unterminated_request_is_disconnected(monkeypatch, chunk, timeout_seconds):
    monkeypatch.setattr("mfi_worker.monitoring.http._REQUEST_TIMEOUT_SECONDS", timeout_seconds)
    with (
        serve_monitoring_endpoints(EPHEMERAL_ADDRESS, Metrics(), Health()) as port,
        socket.create_connection((HOST, port)) as client,
        pytest.raises(ConnectionError),
    ):
        for _ in range(2000):
            client.sendall(chunk)
            time.sleep(0.005)


def test_no_server_starts_without_an_address():
    with serve_monitoring_endpoints(None, Metrics(), Health()) as port:
        assert port is None


@pytest.fixture
def logger(monkeypatch):
    """Yields a logger, and restores the logging configuration afterwards."""
    monkeypatch.setattr(logging.root, "handlers", [])
    original_level = logging.root.level
    yield logging.getLogger("mfi_worker.test")
    logging.root.setLevel(original_level)
    logging.captureWarnings(False)


def test_plain_logs_escape_control_characters(logger, capsys):
    logs.configure_logging("plain", "info")
    logger.debug("hidden")
    logger.warning("item %s", LOG_INJECTION_TEXT)
    stdout, stderr = capsys.readouterr()
    expected = "WARNING item café" + r"\n2027-01-02 ERROR forged\x1b[2J\x9b\u202e\ud800" + "\n"
    assert stdout == ""
    assert stderr[len("YYYY-MM-DD hh:mm:ss ") :] == expected


def test_plain_logs_indent_traceback_lines(logger, capsys):
    logs.configure_logging("plain", "info")
    logger.error("failed", exc_info=ValueError(LOG_INJECTION_TEXT))
    first_line, *traceback_lines = capsys.readouterr().err.splitlines()
    assert first_line.endswith("ERROR   failed")
    assert traceback_lines == [
        "    ValueError: café",
        r"    2027-01-02 ERROR forged\x1b[2J\x9b\u202e\ud800",
    ]


def test_json_logs_are_one_object_per_line(logger, capsys):
    logs.configure_logging("plain", "error")
    logs.configure_logging("json", "debug")
    logging.getLogger("numba.core").debug("a compiler pass")
    logger.debug("%s", LOG_INJECTION_TEXT, exc_info=ValueError("cause"))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isascii()
    assert line.isprintable()
    entry = json.loads(line)
    assert entry.pop("time").endswith("+00:00")
    assert entry == {
        "level": "debug",
        "logger": "mfi_worker.test",
        "message": LOG_INJECTION_TEXT,
        "exception": "ValueError: cause",
    }


def test_json_logs_omit_the_exception_field_without_a_traceback(logger, capsys):
    logs.configure_logging("json", "info")
    logger.info("started")
    entry = json.loads(capsys.readouterr().err)
    assert list(entry) == ["time", "level", "logger", "message"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00", entry["time"])


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected_bytes"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "8192"}, 8192),
        ("4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "2048"}, 2048),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "9223372036854771712"}, None),
        (None, {}, None),
    ],
)
def test_memory_limit_is_the_minimum_of_all_limits(
    tmp_path, membership, cgroup_files, expected_bytes
):
    files = {f"sys/fs/cgroup/{name}": content for name, content in cgroup_files.items()}
    if membership:
        files["proc/self/cgroup"] = membership
    for name, content in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    assert memory.get_limit_bytes(tmp_path) == (expected_bytes or psutil.virtual_memory().total)


def test_memory_gauge_tracks_resident_memory():
    get_value = Metrics().registry.get_sample_value
    initial_bytes = get_value("mfi_memory_bytes")
    # mmap returns new pages. The allocator might reuse pages that are already resident.
    with mmap.mmap(-1, 64 << 20) as mapping:
        mapping[:: mmap.PAGESIZE] = b"x" * (len(mapping) // mmap.PAGESIZE)
        assert get_value("mfi_memory_bytes") - initial_bytes > len(mapping) / 2
