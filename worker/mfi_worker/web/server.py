"""Runs the HTTP server and the topic tailers on one event loop, in a background thread."""

import asyncio
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.model.errors import FatalError
from mfi_worker.web.api import Api, build_json_response
from mfi_worker.web.auth import AuthMiddleware, resolve_access_policy
from mfi_worker.web.connections import ConnectionLimiter
from mfi_worker.web.result_store import ResultStore
from mfi_worker.web.trend_store import TrendStore

_LISTEN_BACKLOG = 1024
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.05
_GRACEFUL_SHUTDOWN_TIMEOUT_SECONDS = 2


@contextmanager
def run_web_server(
    settings: Settings, item_labels: Mapping[str, str], stop_event: threading.Event
) -> Iterator[str]:
    """Serves the page and the API until the context exits, and yields the page's URL.

    Args:
        item_labels: Display names by item, for the page.
        stop_event: Set if the server fails. Its exception is raised when the context exits.

    Raises:
        FatalError: If `settings.listen` cannot be bound.
    """
    token, allowed_hosts = resolve_access_policy(settings)
    client_factory = ClientFactory(settings)
    # Creating a client validates the -X properties, so that invalid ones fail at startup.
    client_factory.get_admin_client()
    shutdown_event = threading.Event()

    async def run_application(listener: socket.socket) -> None:
        result_store = ResultStore(client_factory, settings.group, settings.output_topic)
        with closing(result_store):
            tasks = [asyncio.create_task(result_store.tailer.run_forever())]
            trend_store = None
            if settings.trends_topic:
                trend_store = TrendStore(client_factory, settings.group, settings.trends_topic)
                tasks.append(asyncio.create_task(trend_store.tailer.run_forever()))
            app = Starlette(
                routes=Api(result_store, trend_store, item_labels).build_routes(),
                exception_handlers={HTTPException: _handle_http_exception},
            )
            limiter = ConnectionLimiter()
            tasks.append(asyncio.create_task(limiter.close_idle_connections()))
            server = _create_server(AuthMiddleware(app, token, allowed_hosts), limiter)
            await _run_until_shutdown(server, listener, tasks, shutdown_event)

    def stop_on_failure(future: Future[None]) -> None:
        if future.exception():
            stop_event.set()

    with (
        _bind_listener(settings.listen) as listener,
        ThreadPoolExecutor(1, "mfi-serve") as executor,
    ):
        host = settings.listen[0]
        port = listener.getsockname()[1]
        server_future = executor.submit(uvloop.run, run_application(listener))
        server_future.add_done_callback(stop_on_failure)
        try:
            yield f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        finally:
            shutdown_event.set()
        server_future.result()


def _create_server(app: ASGIApp, limiter: ConnectionLimiter) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=limiter.create_protocol_class(),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


async def _run_until_shutdown(
    server: uvicorn.Server,
    listener: socket.socket,
    background_tasks: list[asyncio.Task[None]],
    shutdown_event: threading.Event,
) -> None:
    """Serves until `shutdown_event` is set or a task fails, in which case its error is raised."""
    server_task = asyncio.create_task(server.serve([listener]))
    tasks = [*background_tasks, server_task]
    while not shutdown_event.is_set() and not any(task.done() for task in tasks):
        await asyncio.sleep(_SHUTDOWN_POLL_INTERVAL_SECONDS)
    server.should_exit = True
    await server_task
    for task in background_tasks:
        if not task.cancel():
            task.result()


def _bind_listener(address: tuple[str, int]) -> socket.socket:
    host, port = address
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=_LISTEN_BACKLOG)
    except OSError as error:
        raise FatalError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            "Set another address with --listen HOST:PORT."
        ) from None
    # asyncio sets TCP_NODELAY only on sockets that were created with an explicit IPPROTO_TCP.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _handle_http_exception(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return build_json_response({"error": error.detail}, error.status_code, error.headers)
