"""`mfi demo`: runs the real worker on an embedded broker and a generated stream of shop baskets."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from mfi_worker.config import Settings
from mfi_worker.display.screen import Screen
from mfi_worker.display.tables import TableData, build_result_tables, format_items
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.embedded import run_embedded_cluster
from mfi_worker.kafka.result_reader import read_results
from mfi_worker.kafka.sender import KeyValue, produce_batches
from mfi_worker.model.errors import FatalError
from mfi_worker.model.results import Json

type WorkerRunner = Callable[[Settings, threading.Event], None]
type PageServer = Callable[[Settings, threading.Event], AbstractContextManager[str]]

SUMMER_ITEMSET = ("burger buns", "charcoal", "sausages")
WINTER_ITEMSET = ("cinnamon", "oranges", "red wine")
_SEASONAL_SUPPORT = 0.2
_YEAR_ROUND_SUPPORTS: dict[tuple[str, ...], float] = {
    ("bread", "butter", "jam"): 0.17,
    ("coffee", "milk"): 0.15,
    ("parmesan", "pasta", "tomato sauce"): 0.13,
    ("beer", "crisps"): 0.11,
}
_NOISE_ITEMS = (
    "apples",
    "bananas",
    "batteries",
    "carrots",
    "cheese",
    "chicken",
    "chocolate",
    "eggs",
    "flour",
    "honey",
    "lemons",
    "lettuce",
    "olive oil",
    "onions",
    "potatoes",
    "rice",
    "salmon",
    "shampoo",
    "soap",
    "sugar",
    "tea",
    "toothpaste",
    "water",
    "yoghurt",
)

_WINDOW_BASKETS = 2500
_SLIDE_BASKETS = 500
_MIN_SUPPORT = "7%"
_TRENDS_TOPIC = "trends"
# Even in the shortest demo, each season must fill the window and then leave it.
_MIN_SLIDE_COUNT = 24
# Added to the stream's duration to obtain the deadline for the last result.
_WORKER_TIMEOUT_SECONDS = 60
_WATCHDOG_INTERVAL_SECONDS = 0.05

_INTRODUCTION = [
    "A generated shop sends baskets to an embedded Kafka broker. The worker finds",
    f"the largest sets of two or more items in at least {_MIN_SUPPORT} of the last "
    f"{_WINDOW_BASKETS:,} baskets.",
    "Halfway through, summer turns to winter and the shoppers change their habits.",
]
_KEEP_OPEN_HINT = "To keep the page open afterwards: make demo ARGS=--keep-open"
_NEXT_STEPS = "Next: `mfi mine FILE` for a file of your own, `mfi run --help` for a topic."


def generate_baskets(basket_count: int, seed: int = 1) -> Iterator[list[str]]:
    """Yields baskets, with `SUMMER_ITEMSET` in the first half and `WINTER_ITEMSET` in the rest."""
    rng = random.Random(seed)
    for index in range(basket_count):
        seasonal_itemset = SUMMER_ITEMSET if index < basket_count // 2 else WINTER_ITEMSET
        supports = _YEAR_ROUND_SUPPORTS | {seasonal_itemset: _SEASONAL_SUPPORT}
        basket = rng.sample(_NOISE_ITEMS, rng.randint(1, 3))
        for itemset, support in supports.items():
            if rng.random() < support:
                basket += itemset
        yield basket


def run_demo(
    run_worker: WorkerRunner,
    serve_page: PageServer,
    duration_seconds: float,
    keep_open: bool,
    interrupt_event: threading.Event,
) -> None:
    """Produces baskets and prints the results as they are consumed from the output topic.

    Args:
        run_worker: Runs the worker until its event is set.
        serve_page: Serves the page, and yields the message that tells the user its URL.
        duration_seconds: The duration of the stream.
        keep_open: Whether to serve the page after the stream ends, until `interrupt_event`.
        interrupt_event: Ends the demo when it is set.
    """
    with run_embedded_cluster() as brokers:
        settings = _build_settings(brokers)
        client_factory = ClientFactory(settings)
        for topic in (settings.input_topic, settings.output_topic, _TRENDS_TOPIC):
            client_factory.ensure_topic(topic, -1, {})
        with serve_page(settings, interrupt_event) as page_message:
            hints = [] if keep_open else [_KEEP_OPEN_HINT]
            _print_lines(*_INTRODUCTION, page_message, *hints, "")
            _run_stream(run_worker, settings, duration_seconds, interrupt_event)
            if keep_open and not interrupt_event.is_set():
                _print_lines("", page_message, "Ctrl-C ends it.")
                interrupt_event.wait()
    _print_lines("", _NEXT_STEPS)


def _build_settings(brokers: str) -> Settings:
    """Returns settings that ignore the user's, so the demo connects only to its own cluster."""
    return Settings.model_validate(
        {
            "brokers": brokers,
            "window": _WINDOW_BASKETS,
            "slide": _SLIDE_BASKETS,
            "min_support": _MIN_SUPPORT,
            "min_size": 2,
            "min_confidence": "60%",
            "trends_topic": _TRENDS_TOPIC,
            "max_wait": "off",
            "remine_every": "off",
            "http": "off",
        }
    )


def _run_stream(
    run_worker: WorkerRunner,
    settings: Settings,
    duration_seconds: float,
    interrupt_event: threading.Event,
) -> None:
    """Runs the producer, the worker and the display until the last result or `interrupt_event`."""
    slide_count = max(_MIN_SLIDE_COUNT, round(duration_seconds))
    timeout_seconds = duration_seconds + _WORKER_TIMEOUT_SECONDS
    stop_event = threading.Event()
    first_result_event = threading.Event()

    def stop_on_failure(future: Future[Any]) -> None:
        if future.exception():
            stop_event.set()

    with ThreadPoolExecutor() as executor:
        batches = _generate_batches(slide_count, duration_seconds, first_result_event, stop_event)
        worker_future = executor.submit(run_worker, settings, stop_event)
        producer_future = executor.submit(produce_batches, settings, batches)
        watchdog_future = executor.submit(
            _run_watchdog, timeout_seconds, interrupt_event, stop_event
        )
        worker_future.add_done_callback(stop_on_failure)
        producer_future.add_done_callback(stop_on_failure)
        try:
            results = read_results(
                settings, from_start=True, follow=True, stop=stop_event, kind="window"
            )
            _display_results(results, slide_count, first_result_event)
        finally:
            stop_event.set()
            first_result_event.set()  # Unblocks the producer if no result arrived.
        worker_future.result()
        producer_future.result()
        if watchdog_future.result():
            raise FatalError(
                f"The demo's worker did not publish its last result within {timeout_seconds:g} s."
            )


def _run_watchdog(
    timeout_seconds: float, interrupt_event: threading.Event, stop_event: threading.Event
) -> bool:
    """Sets `stop_event` on an interrupt or at the timeout, and returns whether it timed out."""
    deadline = time.monotonic() + timeout_seconds
    while not interrupt_event.is_set() and time.monotonic() <= deadline:
        if stop_event.wait(_WATCHDOG_INTERVAL_SECONDS):
            break
    stop_event.set()
    return time.monotonic() > deadline


def _generate_batches(
    slide_count: int,
    duration_seconds: float,
    first_result_event: threading.Event,
    stop_event: threading.Event,
) -> Iterator[list[KeyValue]]:
    """Yields one batch per slide, spread over `duration_seconds` from the first result."""
    baskets = generate_baskets(slide_count * _SLIDE_BASKETS)
    start_time = None
    for slide_number in range(1, slide_count + 1):
        batch = itertools.islice(baskets, _SLIDE_BASKETS)
        yield [(None, msgspec.json.encode(basket)) for basket in batch]
        if start_time is None:
            first_result_event.wait()
            start_time = time.monotonic()
        next_batch_time = start_time + duration_seconds * slide_number / slide_count
        if stop_event.wait(next_batch_time - time.monotonic()):
            return


def _display_results(
    results: Iterator[Json], last_sequence: int, first_result_event: threading.Event
) -> None:
    """Shows every result on a terminal; in a pipe, the first, the last and those with changes."""
    previous_itemsets: set[str] | None = None
    change_history: list[str] = []
    with Screen(live=True) as screen:
        screen.show_placeholder("Waiting for the worker to join its group")
        for result in results:
            first_result_event.set()
            sequence = result["sequence"]
            itemsets = {format_items(itemset["items"]) for itemset in result["itemsets"]}
            changes = []
            if previous_itemsets is not None:
                changes = _format_changes(previous_itemsets, itemsets, sequence)
            change_history += changes
            # The introduction already says that single items are omitted.
            del result["total_itemsets"]
            # Only the page shows the rules.
            del result["rules"]
            (table,) = build_result_tables(result, screen.max_rows)
            season = "summer" if sequence * 2 <= last_sequence else "winter"
            table = table._replace(heading=[f"{table.heading[0]} ({season})"])
            if screen.is_live:
                screen.show_tables([table._replace(footer=["", *change_history])])
            elif changes or previous_itemsets is None or sequence == last_sequence:
                screen.show_tables([table._replace(footer=changes)])
            previous_itemsets = itemsets
            if sequence == last_sequence:
                return


def _format_changes(previous: set[str], current: set[str], sequence: int) -> list[str]:
    """Returns one line per itemset that was added to or removed from result `sequence`."""
    return [
        *(f"+ arrived in result {sequence}: {itemset}" for itemset in sorted(current - previous)),
        *(f"- left in result {sequence}: {itemset}" for itemset in sorted(previous - current)),
    ]


def _print_lines(*lines: str) -> None:
    Screen(live=False).show_tables([TableData([], footer=list(lines))])
