"""The `mfi` command. Subcommands are imported lazily, so that `mfi --help` starts quickly."""

import os
import re
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, UnusedCliTokensError

from mfi_core import LimitError
from mfi_worker.display.stdio import print_stderr
from mfi_worker.model.errors import FatalError, ServiceUnavailableError, UsageError

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130  # The shell's convention: 128 + SIGINT.

# The name, module and summary of each subcommand. Its function has the subcommand's name.
_COMMANDS = (
    ("demo", "worker", "Run the worker on a generated shop stream. Needs no Kafka."),
    ("run", "worker", "Mine a topic's sliding window and publish the results."),
    ("reset", "worker", "Discard a stopped group's state."),
    ("send", "topics", "Produce a file's baskets to the input topic."),
    ("tail", "topics", "Show the results on the output topic."),
    ("serve", "web", "Serve a live page and an API of the results."),
    ("mine", "mining", "Mine a file, as one batch or as a stream."),
    ("remine", "mining", "Mine a range of the input topic with H-mine."),
    ("verify", "mining", "Recompute a published result from its offsets."),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments`, by default `sys.argv[1:]`, and returns its exit code."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    try:
        app = _build_app()
        app(tokens, print_error=False, exit_on_error=False, result_action="return_value")
        sys.stdout.flush()
    except CycloptsError as error:
        print_stderr(f"Error: {_format_parser_error(error, tokens)}")
        return EXIT_USAGE
    except BrokenPipeError:
        # The interpreter flushes stdout again at exit, which would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except (FatalError, ServiceUnavailableError, OSError, LimitError) as error:
        print_stderr(f"Error: {error}")
        return get_exit_code(error)
    return EXIT_SUCCESS


def get_exit_code(error: Exception) -> int:
    return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE


def _build_app() -> App:
    app = App(
        name="mfi",
        help="Exact maximal frequent itemsets over sliding windows of a Kafka stream.",
        help_format="plaintext",
        version=_get_version,
        suppress_keyboard_interrupt=False,
    )
    for index, (name, module, summary) in enumerate(_COMMANDS):
        app.command(f"{__name__}.{module}:{name}", name=name, help=summary, sort_key=index)
    return app


def _get_version() -> str:
    from importlib.metadata import version

    return version("mfi-stream")


def _format_parser_error(error: CycloptsError, tokens: list[str]) -> str:
    """Returns the parser's message without unused tokens or values, which may be secrets."""
    if isinstance(error, UnusedCliTokensError):
        return "Too many arguments. Quote a value that contains spaces, and see --help."
    message = str(error)
    for token in tokens:
        if match := re.match(r"([\w.-]+)=.", token):
            message = message.replace(token, match[1])
    return message
