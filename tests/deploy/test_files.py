"""Quick checks of the files in deploy/."""

import json
import random
import re
import runpy

import pytest
import yaml
from prometheus_client import generate_latest

from mfi_worker.config import Settings
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.web.auth import resolve_access_policy
from tests.deploy.support import (
    DEPLOY_DIRECTORY,
    METRIC_SELECTOR,
    ROOT,
    find_tool,
    get_all_queries,
    load_alert_rules,
    load_dashboard,
    run_command,
)


@pytest.fixture(scope="module")
def registry():
    metrics = Metrics()
    metrics.lag.labels(0).set(0)
    return metrics.registry


@pytest.fixture(scope="module")
def services():
    command = [
        find_tool("docker-compose"),
        "-f",
        DEPLOY_DIRECTORY / "compose.yaml",
        "config",
        "--format",
        "json",
    ]
    return json.loads(run_command(*command))["services"]


def build_kustomization(directory, page=False):
    documents = yaml.safe_load_all(
        run_command(find_tool("kustomize"), "build", DEPLOY_DIRECTORY / "kubernetes" / directory)
    )
    return {
        document["kind"]: document
        for document in documents
        if document["metadata"]["name"].endswith("-page") == page
    }


def parse_settings(variables):
    return Settings(
        **{name.removeprefix("MFI_").lower(): value for name, value in variables.items()}
    )


def test_promtool_accepts_the_metrics(registry):
    run_command(find_tool("promtool"), "check", "metrics", input=generate_latest(registry).decode())


def test_promtool_accepts_the_configuration_and_its_rules():
    report = run_command(
        find_tool("promtool"), "check", "config", DEPLOY_DIRECTORY / "prometheus/prometheus.yml"
    )
    assert f"{len(load_alert_rules())} rules found" in report


def test_the_rules_pass_their_unit_tests():
    run_command(
        find_tool("promtool"), "test", "rules", DEPLOY_DIRECTORY / "prometheus/rules.test.yml"
    )


def test_every_alert_is_tested_and_documented():
    alerts = {rule["alert"] for rule in load_alert_rules()}
    for file in (DEPLOY_DIRECTORY / "prometheus/rules.test.yml", ROOT / "docs/monitoring.md"):
        assert set(re.findall(r"Mfi[A-Z]\w+", file.read_text())) == alerts


def test_the_queries_and_the_declared_metrics_are_the_same(registry):
    queries = get_all_queries() + [
        variable["query"] for variable in load_dashboard()["templating"]["list"]
    ]
    queried_names = {name for query in queries for name, _ in METRIC_SELECTOR.findall(query)}
    families = [{sample.name for sample in family.samples} for family in registry.collect()]
    assert queried_names <= set().union(*families)
    assert [family for family in families if not family & queried_names] == []


def test_compose_publishes_only_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 5


def test_compose_services_are_configured_consistently(services):
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    for name in ("worker", "producer"):
        settings = parse_settings(services[name]["environment"])
        assert f"INNER://{settings.brokers}" in listeners.split(",")
        assert settings.input_topic in services["topic"]["command"]
    page = parse_settings(services["page"]["environment"])
    worker = parse_settings(services["worker"]["environment"])
    assert (page.brokers, page.trends_topic) == (worker.brokers, worker.trends_topic)
    assert resolve_access_policy(page) == (None, {"page"})
    for service in services.values():
        for volume in service.get("volumes", []):
            assert (DEPLOY_DIRECTORY / volume["source"]).exists()


def test_the_sample_baskets_contain_their_patterns():
    sample = runpy.run_path(DEPLOY_DIRECTORY / "sample_baskets.py")
    random.seed(0)
    baskets = [set(sample["generate_basket"]()) for _ in range(2000)]
    for pattern in sample["CONSTANT_ITEMSETS"]:
        assert sum(basket >= set(pattern) for basket in baskets) > 0.05 * len(baskets)


def test_the_kustomization_objects_reference_each_other():
    objects = build_kustomization("monitored")
    template = objects["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    labels = template["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    monitor = objects["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == objects["Service"]["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == objects["Service"]["spec"]["ports"][0]["name"]
    config = objects["ConfigMap"]
    assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
    assert parse_settings(config["data"]).effective_window.amount == 100_000


def test_the_base_is_hardened_and_needs_no_operator():
    objects = build_kustomization("base")
    assert set(objects) == {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    assert pod["enableServiceLinks"] is False
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert pod["volumes"][1]["secret"]["defaultMode"] == 0o440


def test_the_page_has_the_workers_image_and_settings_and_a_token():
    page = build_kustomization("page", page=True)
    base = build_kustomization("page")
    template = page["Deployment"]["spec"]["template"]
    worker_template = base["Deployment"]["spec"]["template"]
    assert base == build_kustomization("base")
    assert page["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert template["metadata"]["labels"] != worker_template["metadata"]["labels"]
    (container,) = template["spec"]["containers"]
    (worker,) = worker_template["spec"]["containers"]
    for field in ("image", "envFrom", "securityContext"):
        assert container[field] == worker[field]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert variables["MFI_TOKEN_FILE"] == container["volumeMounts"][2]["mountPath"] + "/token"
