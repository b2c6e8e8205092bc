"""`mfi demo`: the basket generator, the terminal output and the page."""

import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import nullcontext

import pytest

from mfi_worker.commands.demo import SUMMER_ITEMSET, WINTER_ITEMSET, generate_baskets, run_demo
from mfi_worker.model.errors import FatalError

DEMO_COMMAND = [sys.executable, "-m", "mfi_worker", "demo", "--seconds", "1"]
DEMO_TIMEOUT_SECONDS = 300
HTTP_TIMEOUT_SECONDS = 30


def compute_support(itemset, baskets):
    return sum(set(itemset) <= set(basket) for basket in baskets) / len(baskets)


def fetch_text(url):
    """Returns the response body. An error status raises HTTPError."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=HTTP_TIMEOUT_SECONDS) as response:
        return response.read().decode()


def read_stdout_until(process, marker):
    """Returns the output up to the line that contains `marker`, and fails if there is none."""
    output = ""
    for line in process.stdout:
        output += line
        if marker in line:
            return output
    pytest.fail(f"The demo exited without printing {marker!r}:\n{output}")


@pytest.fixture
def keep_open_demo():
    """Yields the process of `mfi demo --keep-open`, which is killed at the timeout."""
    command = [*DEMO_COMMAND, "--keep-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(DEMO_TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        yield process
        watchdog.cancel()
        process.kill()


def test_generated_baskets_are_deterministic_and_change_season_halfway():
    baskets = list(generate_baskets(4000))
    assert baskets == list(generate_baskets(4000))
    summer_baskets = baskets[:2000]
    winter_baskets = baskets[2000:]
    assert compute_support(SUMMER_ITEMSET, winter_baskets) == 0
    assert compute_support(WINTER_ITEMSET, summer_baskets) == 0
    assert compute_support(SUMMER_ITEMSET, summer_baskets) == pytest.approx(0.2, abs=0.03)
    assert compute_support(WINTER_ITEMSET, winter_baskets) == pytest.approx(0.2, abs=0.03)


def test_demo_propagates_a_worker_error():
    def run_failing_worker(settings, stop_event):
        raise FatalError("broken")

    with pytest.raises(FatalError, match="broken"):
        run_demo(run_failing_worker, lambda *_: nullcontext(""), 1, False, threading.Event())


def test_demo_prints_itemset_changes_to_a_pipe_and_ignores_user_settings():
    process = subprocess.run(
        DEMO_COMMAND,
        env=os.environ | {"MFI_BROKERS": "@", "MFI_MIN_SUPPORT": "99%"},
        capture_output=True,
        text=True,
        timeout=DEMO_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    assert [line for line in process.stdout.splitlines() if line.startswith(("+", "-"))] == [
        "+ arrived in result 14: cinnamon, oranges, red wine",
        "- left in result 16: burger buns, charcoal, sausages",
    ]
    assert "Result 24: 5 maximal itemsets in 2,500 baskets" in process.stdout
    assert "live in a browser: http://127.0.0.1:" in process.stdout
    assert "\x1b" not in process.stdout


def test_demo_serves_the_page_and_its_results_at_the_printed_url(keep_open_demo):
    output = read_stdout_until(keep_open_demo, "Ctrl-C ends it.")
    url_match = re.search(r"live in a browser: (http://127\.0\.0\.1:\d+/)", output)
    assert url_match, output
    url = url_match[1]

    assert "<title>What goes together</title>" in fetch_text(url)
    # The server has its own consumer, which may lag behind the terminal's.
    deadline = time.monotonic() + HTTP_TIMEOUT_SECONDS
    while (result := json.loads(fetch_text(f"{url}api/itemsets")))["sequence"] < 24:
        assert time.monotonic() < deadline, result
        time.sleep(0.1)
    assert list(WINTER_ITEMSET) in [itemset["items"] for itemset in result["itemsets"]]

    keep_open_demo.terminate()
    assert keep_open_demo.wait() == 0
