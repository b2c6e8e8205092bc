"""The HTTP server for /metrics, /healthz and /readyz.

It runs on its own threads, so it responds while the poll loop is busy. The standard library parses
requests, and prometheus_client renders the metrics. This module adds the limits on clients.

The limits are implemented here because the embeddable servers lack them. prometheus_client's
starts a thread for every connection, without a limit. waitress stops accepting at its connection
limit, so idle clients would block the probes. The timeouts of waitress and cheroot restart on
every byte received.
"""

import io
import logging
import socket
import time
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from threading import Lock, Thread
from typing import Any, override

from prometheus_client import MetricsHandler

from mfi_worker.model.errors import FatalError
from mfi_worker.monitoring.health import Health
from mfi_worker.monitoring.metrics import Metrics

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 32
_MAX_REQUEST_BYTES = 16 << 10
_REQUEST_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 10
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.1


@contextmanager
def serve_monitoring_endpoints(
    address: tuple[str, int] | None, metrics: Metrics, health: Health
) -> Iterator[int | None]:
    """Serves the endpoints on `address` until the context exits, and yields the bound port.

    If `address` is None, starts no server and yields None.

    Raises:
        FatalError: If `address` cannot be bound.
    """
    if address is None:
        yield None
        return
    try:
        server = _MonitoringServer(address, metrics, health)
    except OSError as error:
        host, port = address
        raise FatalError(
            f"cannot serve metrics on {host} port {port}: {error.strerror}. "
            "Set another address with --http HOST:PORT, or disable the server with --http off."
        ) from None
    with server:
        thread = Thread(
            target=server.serve_forever,
            args=(_SHUTDOWN_POLL_INTERVAL_SECONDS,),
            name="http",
            daemon=True,
        )
        thread.start()
        try:
            yield server.socket.getsockname()[1]
        finally:
            server.shutdown()


# The base class is not ThreadingHTTPServer, which blocks on a reverse DNS lookup when it binds.
class _MonitoringServer(ThreadingTCPServer):
    """A thread-per-connection server that keeps at most `_MAX_CONNECTIONS` connections open."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: tuple[str, int], metrics: Metrics, health: Health) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.registry = metrics.registry
        self.probes = {"/healthz": health.check_liveness, "/readyz": health.check_readiness}
        self._connections: list[socket.socket] = []
        self._connections_lock = Lock()
        super().__init__(address, _RequestHandler)

    @override
    def process_request(self, request: Any, client_address: Any) -> None:
        # Evicting the oldest connection, and not the newest, means that slow clients cannot
        # block a probe.
        with self._connections_lock:
            self._connections.append(request)
            if len(self._connections) > _MAX_CONNECTIONS:
                with suppress(OSError):
                    self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    @override
    def shutdown_request(self, request: Any) -> None:
        # An evicted connection is no longer in the list.
        with self._connections_lock, suppress(ValueError):
            self._connections.remove(request)
        super().shutdown_request(request)

    @override
    def handle_error(self, request: Any, client_address: Any) -> None:
        # The default prints a traceback between the log lines whenever a scraper disconnects.
        log.debug("An HTTP request failed", exc_info=True)


class _BoundedRequestReader(io.RawIOBase):
    """Reads from a connection, with one deadline and one size limit for the entire request."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._deadline_seconds = time.monotonic() + _REQUEST_TIMEOUT_SECONDS
        self._total_bytes = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer) -> int:
        # A timeout of 0 would make the socket non-blocking.
        self._connection.settimeout(max(0.001, self._deadline_seconds - time.monotonic()))
        byte_count = self._connection.recv_into(buffer)
        self._connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        self._total_bytes += byte_count
        if self._total_bytes > _MAX_REQUEST_BYTES:
            raise ConnectionAbortedError(f"the request exceeds {_MAX_REQUEST_BYTES} bytes")
        return byte_count


class _RequestHandler(MetricsHandler):
    """Handles one GET or HEAD request, after which the connection is closed (HTTP/1.0)."""

    server: _MonitoringServer

    @override
    def setup(self) -> None:
        super().setup()
        self.registry = self.server.registry
        self.rfile.close()
        self.rfile = io.BufferedReader(_BoundedRequestReader(self.connection))

    @override
    def end_headers(self) -> None:
        super().end_headers()
        if self.command == "HEAD":
            # Discards the body that `do_GET` writes next.
            self.wfile = io.BytesIO()

    def do_HEAD(self) -> None:
        self.do_GET()

    @override
    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif run_probe := self.server.probes.get(path):
            passed, status_line = run_probe()
            status = HTTPStatus.OK if passed else HTTPStatus.SERVICE_UNAVAILABLE
            self._send_text(status, status_line)
        else:
            self._send_text(HTTPStatus.NOT_FOUND, "not found: try /metrics, /healthz or /readyz")

    def _send_text(self, status: HTTPStatus, line: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{line}\n".encode())
