"""Limits on the number of connections, their idle time and the size of request headers.

uvicorn's options do not cover these limits. `limit_concurrency` responds 503 to new clients and
leaves idle ones connected. `timeout_keep_alive` and `limit_connection_max_age` apply only after a
response. Header size is bounded only with the h11 parser, which responds 400 and not 431.

The limits are therefore enforced by an asyncio protocol in front of uvicorn's. It calls only the
methods of `asyncio.Protocol` on it, and is installed through uvicorn's `http` option.
"""

import asyncio
import time
from collections import OrderedDict
from typing import Any, cast, override

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_CONNECTIONS = 512
_MAX_HEADER_BYTES = 32 << 10
_IDLE_TIMEOUT_SECONDS = 15
_HEADER_TERMINATOR = b"\r\n\r\n"
_HEADERS_TOO_LARGE_RESPONSE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\n\r\n"
)


class ConnectionLimiter:
    """Tracks the connections of one server, and closes the least recently active ones.

    A connection is active when it opens, completes a request's headers, or drains a response.
    """

    def __init__(self) -> None:
        # The monotonic time of each connection's last activity, least recent first.
        self._last_activity_seconds: OrderedDict[asyncio.Transport, float] = OrderedDict()

    def create_protocol_class(self) -> type[asyncio.Protocol]:
        """Returns the value for uvicorn's `http` option."""
        return type("LimitedHttpProtocol", (_LimitedHttpProtocol,), {"limiter": self})

    async def close_idle_connections(self) -> None:
        """Enforces the idle timeout until it is cancelled."""
        while True:
            await asyncio.sleep(_IDLE_TIMEOUT_SECONDS / 10)
            cutoff_seconds = time.monotonic() - _IDLE_TIMEOUT_SECONDS
            while next(iter(self._last_activity_seconds.values()), cutoff_seconds) < cutoff_seconds:
                self._evict_least_recent()

    def record_activity(self, transport: asyncio.Transport) -> None:
        self._last_activity_seconds[transport] = time.monotonic()
        self._last_activity_seconds.move_to_end(transport)
        # Evicting an old connection, and not the new one, means that slow clients block no one.
        if len(self._last_activity_seconds) > _MAX_CONNECTIONS:
            self._evict_least_recent()

    def remove_connection(self, transport: asyncio.Transport) -> None:
        self._last_activity_seconds.pop(transport, None)

    def _evict_least_recent(self) -> None:
        transport, _ = self._last_activity_seconds.popitem(last=False)
        transport.abort()


class _LimitedHttpProtocol(asyncio.Protocol):
    """Applies the limits to one connection, and forwards its events to uvicorn's protocol."""

    limiter: ConnectionLimiter
    _transport: asyncio.Transport

    def __init__(self, **uvicorn_arguments: Any) -> None:
        self._delegate: asyncio.Protocol = HttpToolsProtocol(**uvicorn_arguments)
        self._incomplete_headers = b""

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._delegate.connection_made(transport)
        self.limiter.record_activity(self._transport)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self.limiter.remove_connection(self._transport)
        self._delegate.connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        # Requests with a body are rejected, so the input is a sequence of header blocks.
        header_blocks = (self._incomplete_headers + data).split(_HEADER_TERMINATOR)
        self._incomplete_headers = header_blocks[-1]
        if max(map(len, header_blocks)) > _MAX_HEADER_BYTES:
            self._transport.write(_HEADERS_TOO_LARGE_RESPONSE)
            self._transport.close()
            return
        if len(header_blocks) > 1:
            self.limiter.record_activity(self._transport)
        self._delegate.data_received(data)

    @override
    def eof_received(self) -> bool | None:
        return self._delegate.eof_received()

    @override
    def pause_writing(self) -> None:
        self._delegate.pause_writing()

    @override
    def resume_writing(self) -> None:
        self.limiter.record_activity(self._transport)
        self._delegate.resume_writing()
