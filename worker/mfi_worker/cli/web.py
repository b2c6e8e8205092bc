"""`mfi serve` and the demo's page. The web server is installed only with the extra `serve`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mfi_worker.cli.options import collect_names, inject_settings
from mfi_worker.cli.process import install_stop_handlers
from mfi_worker.config import Settings
from mfi_worker.config.sections import KafkaSection, PageSection
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.extras import require_extra
from mfi_worker.runtime.tuning import tune_interpreter
lazy from mfi_worker.cli.output import load_labels

logger = logging.getLogger(__name__)

# Requests create reference cycles, and a short collection delays fewer requests.
_GC_THRESHOLD_OBJECTS = 20_000
# A request acquires the GIL several times, so other threads must release it sooner.
_SWITCH_INTERVAL_SECONDS = 0.0001


@inject_settings(
    collect_names("brokers", "output_topic", "trends_topic", "x", "labels", "encoding", PageSection)
    - {"html", "token"},
    hidden=collect_names(KafkaSection, "token"),
)
def serve(*, settings: Settings) -> None:
    stop_event = install_stop_handlers()
    with require_extra("serve", "mfi serve"):
        from mfi_worker.web.server import run_web_server

    with run_web_server(settings, load_labels(settings), stop_event) as url:
        tune_interpreter(_GC_THRESHOLD_OBJECTS, _SWITCH_INTERVAL_SECONDS)
        logger.info("Serving %s at %s", settings.output_topic, url)
        stop_event.wait()


@contextmanager
def serve_demo_page(settings: Settings, stop_event: threading.Event) -> Iterator[str]:
    """Serves the page, and yields a message with its URL or with the reason it is unavailable."""
    with ExitStack() as stack:
        try:
            with require_extra("serve", "The live page"):
                from mfi_worker.web.server import run_web_server
            try:
                url = stack.enter_context(run_web_server(settings, {}, stop_event))
            except FatalError:
                # The default port is in use, so bind an ephemeral one.
                host, _ = settings.listen
                fallback_settings = settings.model_copy(update={"listen": (host, 0)})
                url = stack.enter_context(run_web_server(fallback_settings, {}, stop_event))
            message = f"The same, live in a browser: {url}"
        except UsageError as error:
            message = str(error)
        yield message
