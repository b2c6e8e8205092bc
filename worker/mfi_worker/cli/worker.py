"""`mfi run`, `mfi demo` and `mfi reset`: the commands that run the worker or manage its state.

Each imports the worker only after it has validated its arguments and installed its signal
handlers, because the import is slow.
"""

import logging
import math
import sys
from typing import Annotated

from mfi_worker.cli import get_exit_code
from mfi_worker.cli.options import (
    WORKER_SETTINGS,
    collect_names,
    define_option,
    inject_settings,
    require_stream_settings,
)
from mfi_worker.cli.process import install_stop_handlers, load_kernels, prepare_kernels
from mfi_worker.config import Settings
from mfi_worker.display.stdio import print_stderr
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.text import escape_control_characters
from mfi_worker.monitoring import logs

logger = logging.getLogger(__name__)


@inject_settings(WORKER_SETTINGS)
def run(*, settings: Settings) -> None:
    stop_event = install_stop_handlers()
    require_stream_settings(settings)
    if settings.basket_by and not (settings.basket_gap or settings.basket_every):
        raise UsageError(
            "--basket-by needs --basket-gap or --basket-every on a stream, "
            "or no basket would ever close."
        )
    from mfi_worker.runtime.worker import run_worker

    try:
        run_worker(settings, stop_event, load_kernels)
    except FatalError as error:
        if settings.log_format == "plain":
            raise
        # A JSON log collector could drop the plain-text line in which `main` reports the error.
        logger.error("%s", error)
        sys.exit(get_exit_code(error))


def demo(
    *,
    seconds: Annotated[
        float, define_option("The duration of the generated stream.", show_default=True)
    ] = 25,
    keep_open: Annotated[
        bool, define_option("Keep serving the page after the stream ends, until Ctrl-C.")
    ] = False,
) -> None:
    if not 1 <= seconds < math.inf:
        raise UsageError("--seconds must be at least 1.")
    stop_event = install_stop_handlers()
    # The worker would only warn about features that the embedded cluster lacks.
    logs.configure_logging("plain", "error")
    prepare_kernels()
    from mfi_worker.cli.web import serve_demo_page
    from mfi_worker.commands.demo import run_demo
    from mfi_worker.runtime.worker import run_worker

    run_demo(run_worker, serve_demo_page, seconds, keep_open, stop_event)


@inject_settings(
    collect_names("brokers", "group", "input_topic", "changes_topic", "x"), hidden=WORKER_SETTINGS
)
def reset(
    *,
    settings: Settings,
    yes: Annotated[bool, define_option("Skip the confirmation prompt.")] = False,
) -> None:
    if not yes:
        _confirm_reset(settings)
    from mfi_worker.kafka.reset import reset_group

    print(escape_control_characters(reset_group(settings)))


def _confirm_reset(settings: Settings) -> None:
    """Prompts on stderr, and raises an error unless the answer on stdin is yes."""
    print_stderr(
        f"Discard the state of group {settings.group} on {settings.brokers}? [y/N]", end=" "
    )
    answer = sys.stdin.readline()
    if not answer:
        raise UsageError("Nothing was discarded. To reset without a prompt, pass --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise FatalError("Nothing was discarded.")
