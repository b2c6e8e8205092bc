"""A real Prometheus, with the shipped configuration, scrapes a real worker."""

import json
from urllib.parse import urlencode

import yaml

from tests.deploy import support
from tests.deploy.support import (
    DEPLOY_DIRECTORY,
    METRIC_SELECTOR,
    WORKER_COMMAND,
    SampleJob,
    find_tool,
    http_get,
    start_process,
    wait_until,
)
from tests.support.broker import find_free_port


def build_prometheus_command(directory, port, worker_port):
    config = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [
        str(DEPLOY_DIRECTORY / "prometheus" / name) for name in config["rule_files"]
    ]
    (scrape,) = config["scrape_configs"]
    scrape["static_configs"] = [{"targets": [f"127.0.0.1:{worker_port}"]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    return [
        find_tool("prometheus"),
        f"--config.file={directory / 'prometheus.yml'}",
        f"--storage.tsdb.path={directory / 'series'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]


def test_every_query_names_series_that_exist(real_brokers, tmp_path):
    port = find_free_port()
    worker_port = find_free_port()

    def query_series(query):
        body = http_get(port, "/api/v1/query?" + urlencode({"query": query}))
        assert body, f"Prometheus rejected {query}"
        return json.loads(body)["data"]["result"]

    with (
        start_process(*build_prometheus_command(tmp_path, port, worker_port)) as prometheus,
        start_process(
            *WORKER_COMMAND, *SampleJob(real_brokers).flags, "--http", f"127.0.0.1:{worker_port}"
        ) as worker,
    ):
        wait_until(lambda: http_get(port, "/-/ready"), prometheus)
        wait_until(lambda: query_series('mfi_results_total{kind="window"} offset 2s > 0'), worker)
        wait_until(lambda: query_series("mfi_lag_records"), worker)

        queries = support.get_all_queries()
        selectors = {match[0] for query in queries for match in METRIC_SELECTOR.finditer(query)}
        assert [selector for selector in selectors if not query_series(selector)] == []
        assert [query for query in support.get_panel_queries() if not query_series(query)] == []
        for query, expected in {
            "mfi_records_total": "5",
            "mfi_baskets_total": "4",
            "mfi_window_baskets": "4",
            'mfi_dead_letters_total{reason="unreadable"}': "1",
            'mfi_itemsets{kind="window"}': "2",
            "mfi_lag_records": "0",
            "mfi_leader": "1",
            "mfi_broker_up": "1",
        }.items():
            assert [sample["value"][1] for sample in query_series(query)] == [expected], query
