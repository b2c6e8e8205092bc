import os
import shutil
import threading
from contextlib import ExitStack

import pytest

from mfi_worker.config import Settings
from mfi_worker.web.server import run_web_server
from tests.kafka.conftest import (  # noqa: F401
    environment,
    own_environment,
    restore_interpreter_settings,
    shorten_worker_intervals,
)
from tests.support.api_client import Client

CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def start_server(monkeypatch):
    """Yields a function that starts a server in this process and returns its client."""
    monkeypatch.setattr("mfi_worker.web.topic_tailer._METADATA_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("mfi_worker.web.topic_tailer._RETRY_BACKOFF_SECONDS", 0.05)
    with ExitStack() as stack:

        def start_server(base_settings, item_labels=None, **overrides) -> Client:
            server_stack = stack.enter_context(ExitStack())
            settings = Settings(**base_settings | {"listen": "127.0.0.1:0"} | overrides)
            server = run_web_server(settings, item_labels or {}, threading.Event())
            return Client(server_stack.enter_context(server), server_stack.close)

        yield start_server


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium")
    if not executable_path:
        if os.environ.get("CI") == "true":
            pytest.fail("chromium is not installed")
        pytest.skip("chromium is not installed")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable_path, args=CHROMIUM_OFFLINE_FLAGS
        )


@pytest.fixture
def page(browser):
    """Yields a page. A script error, a dialog or a CSP violation on it fails the test."""
    errors = []

    def record_csp_violation(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", record_csp_violation)
        yield page
    assert errors == []
