"""The recipes that feed another program, and trends across kills, on a real broker."""

import json
import os
import random
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import permutations
from pathlib import Path

import pytest

from tests.conftest import soak
from tests.support.baskets import generate_shop_baskets, inject_pattern
from tests.support.data import read_invoice_lines
from tests.support.environment import SHORT_SESSION_TIMEOUT

RECIPES_PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


@contextmanager
def run_recipe(environment, directory, title, wait_until_ready=lambda: None, **variables):
    """Starts the recipe's worker, and after `wait_until_ready()` its script, on this test's topics.

    Yields the script's process. `variables` are added to its environment.
    """
    section = RECIPES_PAGE.split(f"## {title}\n")[1].split("\n## ")[0]
    section = section.replace("localhost:9092", environment.address)
    section = section.replace('"pager"', f'"{environment.input_topic}"')
    section = section.replace("alert-trends", f"{environment.group}-trends")
    section = re.sub(r"--output-topic \S+", f"--output-topic {environment.output_topic}", section)
    worker_command, command = re.findall(r"```sh\n(.*?)```", section, re.S)
    arguments = shlex.split(worker_command.replace("\\\n", ""))[2:]
    settings = {
        flag[2:].replace("-", "_"): value
        for flag, value in zip(arguments[::2], arguments[1::2], strict=True)
    }
    environment.start_worker(
        **settings | {"input_topic": environment.input_topic, "max_wait": "300ms"}
    )
    wait_until_ready()
    script = re.search(r"```python\n(.*?)```", section, re.S)[1]
    (directory / re.search(r"\w+\.py", command)[0]).write_text(script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables |= {"PATH": path, "MFI_BROKERS": environment.address}
    with subprocess.Popen(
        command,
        shell=True,
        cwd=directory,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def send_json(environment, values, **options):
    environment.send_records(
        [{"value": json.dumps(value), "partition": 0, **options} for value in values]
    )


def test_customers_also_bought(environment, tmp_path):
    environment.create_topic()
    orders = [["tea", "pot", "bag"]] * 4 + [["tea", "cup"]] * 3 + [["bag"]] * 20
    send_json(environment, [{"skus": skus} for skus in orders], timestamp=int(time.time() * 1000))
    with run_recipe(
        environment, tmp_path, "Customers also bought", lambda: environment.wait_for_results(1)
    ) as process:
        partners = json.loads(process.stdout.read())
    assert partners == {"pot": ["bag", "tea"], "cup": ["tea"], "tea": ["pot", "cup"]}


def test_page_me_on_a_new_combination_of_alerts(environment, tmp_path):
    pages = []
    rng = random.Random(0)
    now = int(time.time() * 1000)

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            pages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    def build_notification(minute, names):
        alerts = [{"status": "firing", "labels": {"alertname": name}} for name in names]
        value = json.dumps({"status": "firing", "alerts": alerts})
        return {"value": value, "partition": 0, "timestamp": now + 60_000 * minute}

    environment.create_topic()
    normal_alerts = [["DiskFull", "SlowWrites"], ["HighLatency"], ["CertExpiry"], ["Backlog"]]
    environment.send_records(
        [build_notification(minute, rng.choice(normal_alerts)) for minute in range(-700, -10, 2)]
    )
    environment.send_records(
        [build_notification(minute, ["HighLatency", "CertExpiry"]) for minute in range(-10, 0)]
    )
    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        title = "Page me on a new combination of alerts"
        with run_recipe(
            environment, tmp_path, title, environment.wait_for_commit, WEBHOOK_URL=url, no_proxy="*"
        ):
            environment.wait_until(lambda: pages, "a page")
        server.shutdown()
    assert pages == [{"text": "new: CertExpiry + HighLatency"}]
    assert len(environment.read_topic(f"{environment.group}-trends")) == 1


def test_into_a_database(environment, tmp_path):
    def read_rows():
        with closing(sqlite3.connect(tmp_path / "itemsets.db")) as database:
            tables = database.execute("SELECT name FROM sqlite_master").fetchall()
            return tables and sorted(database.execute("SELECT shop, items, count FROM itemsets"))

    environment.create_topic()
    send_json(environment, [{"shop": shop, "items": ["a", shop]} for shop in "xyxy"])
    with run_recipe(
        environment, tmp_path, "Into a database", lambda: environment.wait_for_results(2)
    ):
        environment.wait_until(
            lambda: read_rows() == [("x", '["a", "x"]', 2), ("y", '["a", "y"]', 2)], "both shops"
        )
        send_json(environment, [{"shop": "x", "items": ["a", "x"]}])
        environment.wait_until(
            lambda: read_rows() == [("x", '["a", "x"]', 3), ("y", '["a", "y"]', 2)], "a new count"
        )


@pytest.mark.parametrize("kill_count", [1, soak(15)])
def test_trend_events_across_kills_equal_those_of_a_file(environment, tmp_path, kill_count):
    baskets = generate_shop_baskets(random.Random(0), 3000 * (kill_count + 1), 50)
    for start in range(2500, len(baskets), 3000):
        baskets = inject_pattern(
            baskets, [f"{prefix}{start}" for prefix in "xyz"], range(start, start + 900, 9)
        )
    flags = ["--window=1000", "--min-count=20"]
    topic = f"{environment.group}-trends"
    environment.create_topic()
    for start in range(0, len(baskets), 3000):
        worker = environment.spawn_worker(
            window=1000, min_count=20, trends_topic=topic, x=SHORT_SESSION_TIMEOUT
        )
        environment.send_records(baskets[start : start + 2800])
        environment.wait_for_commit()
        environment.send_records(baskets[start + 2800 : start + 3000])
        if start < 3000 * kill_count:
            worker.kill()
    environment.wait_for_commit()
    file = tmp_path / "baskets.jsonl"
    file.write_text("\n".join(map(json.dumps, baskets)))
    command = [sys.executable, "-m", "mfi_worker", "mine", file, "--json", "--trends", *flags]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    events = [message.value() for message in environment.read_topic(topic)]
    assert events == [line for line in lines if b'"event"' in line]
    assert len(events) > 2 * kill_count


@pytest.mark.soak
def test_rules_for_a_week_of_online_retail_match_pair_counts(environment, capsys):
    orders = defaultdict(set)
    for row in read_invoice_lines():
        if row["Country"] == "United Kingdom" and "2011-11-14" < row["InvoiceDate"] < "2011-11-21":
            orders[row["InvoiceNo"]].add(row["StockCode"].strip())
    item_counts = Counter(item for order in orders.values() for item in order)
    pair_counts = Counter(pair for order in orders.values() for pair in permutations(order, 2))
    expected = {
        pair
        for pair, count in pair_counts.items()
        if count >= 3 and 10 * count >= 3 * item_counts[pair[0]]
    }
    environment.create_topic()
    environment.send_records(map(sorted, orders.values()))
    environment.start_worker(
        window=len(orders), slide=len(orders), max_size=2, min_count=3, min_confidence="30%"
    )
    environment.wait_for_commit()
    assert environment.run_command("tail", "--json", "--no-follow") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["status"], result["min_count"]) == ("exact", 3)
    assert {(*rule["antecedent"], *rule["consequent"]) for rule in result["rules"]} == expected
    assert environment.run_command("verify") == 0
    print(f"{len({antecedent for antecedent, _ in expected}):,} products have a suggestion")
