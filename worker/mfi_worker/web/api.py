"""The HTTP endpoints of `mfi serve`, as documented in docs/serve.md."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from mfi_worker.model.errors import ServiceUnavailableError
from mfi_worker.model.results import EntryListName, Json
from mfi_worker.web.indexed_result import IndexedResult
from mfi_worker.web.rendering import encode_page_data, render_document
from mfi_worker.web.result_store import ResultLocation, ResultStore, WindowHistory
from mfi_worker.web.trend_store import TrendStore

_JSON_MEDIA_TYPE = "application/json"
_WAIT_TIMEOUT_SECONDS = 5.0
_WAIT_POLL_INTERVAL_SECONDS = 0.02
_HISTORY_TIMEOUT_SECONDS = 0.5
_RETRY_AFTER_SECONDS = 2
_DEFAULT_KEY_LIMIT = 10_000
_MAX_INTEGER_DIGITS = 15
_RESPONSE_CHUNK_ENTRIES = 1000
_RESPONSE_CHUNK_BYTES = 256 << 10


class _RequestedResult(NamedTuple):
    """The latest result of the window that a request selects."""

    history: WindowHistory
    location: ResultLocation
    result: IndexedResult


class Api:
    """The request handlers. `trend_store` is None if no trends topic is configured."""

    def __init__(
        self,
        result_store: ResultStore,
        trend_store: TrendStore | None,
        item_labels: Mapping[str, str],
    ) -> None:
        self._result_store = result_store
        self._result_tailer = result_store.tailer
        self._trend_store = trend_store
        self._item_labels = item_labels
        self._document = render_document()
        # The last body that /api/page encoded. The lock allows one encoding at a time.
        self._cached_page_tag = ""
        self._cached_page_data = b""
        self._page_lock = asyncio.Lock()

    def build_routes(self) -> list[Route]:
        return [
            Route("/api/suggest", self._get_suggestions),
            Route("/api/itemsets", partial(self._get_entries, "itemsets")),
            Route("/api/rules", partial(self._get_entries, "rules")),
            Route("/api/trends", self._get_trends),
            Route("/api/keys", self._get_keys),
            Route("/api/page", self._get_page_data),
            Route("/", self._get_document),
            Route("/healthz", self._get_liveness),
            Route("/readyz", self._get_readiness),
        ]

    async def _get_document(self, request: Request) -> Response:
        return Response(self._document, media_type="text/html")

    async def _get_liveness(self, request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _get_readiness(self, request: Request) -> Response:
        if not self._result_tailer.is_ready:
            return PlainTextResponse("not ready\n", HTTPStatus.SERVICE_UNAVAILABLE)
        return PlainTextResponse("ok\n")

    async def _get_keys(self, request: Request) -> Response:
        substring = request.query_params.get("contains", "").casefold()
        await self._wait_until(lambda: self._result_tailer.is_ready)
        limit = _parse_integer(request, "top")
        matches = [
            history
            for history in self._result_store.index.histories.values()
            if substring in (history.key or "").casefold()
        ]
        first_matches = heapq.nsmallest(
            _DEFAULT_KEY_LIMIT if limit is None else limit,
            matches,
            key=lambda history: (history.key or "", history.input_partition or 0),
        )
        keys = [
            {
                **_build_key_fields(history),
                "sequence": history.latest_location.sequence,
                "window": history.window_info,
                "age": _compute_age_seconds(history.latest_location.timestamp_ms),
            }
            for history in first_matches
        ]
        return build_json_response(
            {
                "keys": keys,
                "total": len(matches),
                "searching": self._result_tailer.is_backfilling,
                **self._build_warning_field(),
            }
        )

    async def _get_suggestions(self, request: Request) -> Response:
        cart = request.query_params.getlist("item")
        limit = _parse_integer(request, "top")
        _, location, result = await self._load_requested_result(request, "rules")
        return build_json_response(
            {
                "sequence": location.sequence,
                "age": _compute_age_seconds(location.timestamp_ms),
                **self._build_warning_field(),
                "suggestions": result.suggest_items(cart, limit),
            }
        )

    async def _get_entries(self, entry_type: EntryListName, request: Request) -> Response:
        """Streams the itemsets or rules that match the request's filters."""
        min_size = _parse_integer(request, "min_size") or 1
        limit = _parse_integer(request, "top")
        _, location, result = await self._load_requested_result(request, entry_type)
        table = result.tables[entry_type]
        rows = table.select_rows(request.query_params.getlist("contains"), min_size, limit)
        fields = {
            **result.header,
            "age": _compute_age_seconds(location.timestamp_ms),
            **self._build_warning_field(),
        }

        async def generate_chunks() -> AsyncIterator[bytes]:
            yield _encode_object_prefix(fields, entry_type) + b"["
            for start in range(0, len(rows), _RESPONSE_CHUNK_ENTRIES):
                chunk_rows = rows[start : start + _RESPONSE_CHUNK_ENTRIES].tolist()
                separator = b"," if start else b""
                yield separator + b",".join(map(table.encoded_entries.__getitem__, chunk_rows))
                await asyncio.sleep(0)
            yield b"]}"

        return StreamingResponse(generate_chunks(), media_type=_JSON_MEDIA_TYPE)

    async def _get_trends(self, request: Request) -> Response:
        trend_store = self._trend_store
        if trend_store is None:
            raise HTTPException(
                HTTPStatus.CONFLICT, "Trends need --trends-topic, for the worker and for mfi serve."
            )
        history, location, _ = await self._load_requested_result(request, "itemsets")
        await self._wait_until(lambda: trend_store.tailer.is_ready)
        events = trend_store.get_events(history.window_id)[: _parse_integer(request, "top")]
        for event in events:
            event["age"] = _compute_age_seconds(event.pop("timestamp"))
        return build_json_response(
            {
                **_build_key_fields(history),
                "sequence": location.sequence,
                "age": _compute_age_seconds(location.timestamp_ms),
                **self._build_warning_field(),
                "trends": events,
            }
        )

    async def _get_page_data(self, request: Request) -> Response:
        """Returns the data that the page renders.

        The `tag` field works like an ETag: if the request's `tag` matches, `result` is omitted.
        """
        history, location, result = await self._load_requested_result(
            request, "itemsets", default_to_latest=True
        )
        earlier_results = await self._load_earlier_results(history, location)
        events = self._trend_store.get_events(history.window_id) if self._trend_store else None
        tag = _build_page_tag(location, len(earlier_results), events or [])
        fields = {
            "tag": tag,
            "age": _compute_age_seconds(location.timestamp_ms),
            "now": int(1000 * time.time()),
            "keys": len(self._result_store.index.histories),
            **self._build_warning_field(),
        }
        if request.query_params.get("tag") == tag:
            return build_json_response(fields)
        async with self._page_lock:
            if self._cached_page_tag != tag:
                encoded = await asyncio.to_thread(
                    encode_page_data, result, earlier_results, events, self._item_labels
                )
                self._cached_page_tag = tag
                self._cached_page_data = bytes(encoded)
            page_data = self._cached_page_data

        async def generate_chunks() -> AsyncIterator[bytes]:
            yield _encode_object_prefix(fields, "result")
            for start in range(0, len(page_data), _RESPONSE_CHUNK_BYTES):
                yield page_data[start : start + _RESPONSE_CHUNK_BYTES]
                await asyncio.sleep(0)
            yield b"}"

        return StreamingResponse(generate_chunks(), media_type=_JSON_MEDIA_TYPE)

    async def _load_earlier_results(
        self, history: WindowHistory, latest_location: ResultLocation
    ) -> list[IndexedResult]:
        """Returns the results before `latest_location` that load in time, oldest first."""
        locations = [
            location for location in history.locations if location.is_before(latest_location)
        ]
        # A load that times out continues in the background, so a later request finds it cached.
        with suppress(TimeoutError, ServiceUnavailableError):
            async with asyncio.timeout(_HISTORY_TIMEOUT_SECONDS):
                for location in reversed(locations):
                    await self._result_store.load_result(history.window_id, location)
        return list(filter(None, map(self._result_store.get_cached_result, locations)))

    async def _load_requested_result(
        self, request: Request, entry_type: EntryListName, default_to_latest: bool = False
    ) -> _RequestedResult:
        """Returns the latest result of the window that the request's `key` and `partition` select.

        Args:
            entry_type: The table that the result must have.
            default_to_latest: Whether a request without `key` selects the most recently published
                of several windows. Otherwise it is rejected.

        Raises:
            HTTPException: With status 400, 404, 409 or 503.
        """
        key = request.query_params.get("key") or None
        partition = _parse_integer(request, "partition")
        tailer = self._result_tailer
        find_history = partial(self._find_history, key, partition, default_to_latest)
        await self._wait_until(
            lambda: tailer.is_ready and (find_history() is not None or not tailer.is_backfilling)
        )
        history = find_history()
        try:
            latest = await self._result_store.load_latest_result(history) if history else None
        except ServiceUnavailableError:
            raise _build_unavailable_error(
                "The broker is unavailable, and this result is not cached."
            ) from None
        if history is None or latest is None:
            qualifier = "" if key is None else " for this key"
            raise HTTPException(
                HTTPStatus.NOT_FOUND, f"There is no result{qualifier} on {tailer.topic} yet."
            )
        location, result = latest
        if entry_type not in result.tables:
            raise HTTPException(
                HTTPStatus.CONFLICT,
                "The results have no rules. "
                "Rules and suggestions need the worker to run with --min-confidence.",
            )
        return _RequestedResult(history, location, result)

    def _find_history(
        self, key: str | None, partition: int | None, default_to_latest: bool
    ) -> WindowHistory | None:
        """Returns the selected window's history, or None if it is not (yet) in the index."""
        index = self._result_store.index
        history = index.find_history(key, partition)
        window_count = len(index.histories)
        if history or key or window_count == 0:
            return history
        # During the backfill, a single window may be only the first of several.
        if default_to_latest or (window_count == 1 and not self._result_tailer.is_backfilling):
            return next(reversed(index.histories.values()))
        if window_count > 1:
            raise HTTPException(
                HTTPStatus.BAD_REQUEST, "The parameter key is required. /api/keys lists the keys."
            )
        return None

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Polls `condition`. Raises a 503 error on timeout, or if the topic cannot be read."""
        deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
        while not condition():
            if self._result_tailer.last_error:
                raise _build_unavailable_error(
                    "The broker is unavailable, or denies access. See the server's log."
                )
            if time.monotonic() > deadline:
                raise _build_unavailable_error(
                    f"Still reading {self._result_tailer.topic}. Try again in a moment."
                )
            await asyncio.sleep(_WAIT_POLL_INTERVAL_SECONDS)

    def _build_warning_field(self) -> Json:
        """Returns the `warning` field while the output topic cannot be read, otherwise {}."""
        if self._result_tailer.last_error:
            return {"warning": "The broker is unavailable, so this may not be the latest result."}
        return {}


def build_json_response(
    content: Json, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, _JSON_MEDIA_TYPE)


def _encode_object_prefix(fields: Json, last_field_name: str) -> bytes:
    """Returns the JSON of an object with the non-empty `fields`, up to its last field's value."""
    return b'%b,"%b":' % (msgspec.json.encode(fields)[:-1], last_field_name.encode())


def _parse_integer(request: Request, name: str) -> int | None:
    """Returns the query parameter `name` as a non-negative integer, or None if it is absent."""
    text = request.query_params.get(name)
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_INTEGER_DIGITS):
        raise HTTPException(
            HTTPStatus.BAD_REQUEST, f"{name} must be a non-negative integer, such as 10."
        )
    return int(text)


def _build_key_fields(history: WindowHistory) -> Json:
    if history.input_partition is None:
        return {"key": history.key}
    return {"key": history.key, "partition": history.input_partition}


def _build_page_tag(location: ResultLocation, earlier_count: int, events: list[Json]) -> str:
    """Returns a string that changes whenever the result, its history or its events change."""
    components = [
        location.timestamp_ms,
        location.partition,
        location.first_offset,
        earlier_count,
        len(events),
    ]
    if events:
        components.append(events[0]["timestamp"])
    return "-".join(map(str, components))


def _compute_age_seconds(timestamp_ms: int) -> float:
    return max(0.0, round(time.time() - timestamp_ms / 1000, 3))


def _build_unavailable_error(message: str) -> HTTPException:
    headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)}
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, headers)
