"""The worker on SASL_SSL with SCRAM, under exactly the ACLs that docs/deployment.md lists."""

import re
import subprocess

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from tests.deploy import support
from tests.deploy.support import (
    EXPECTED_ITEMSETS,
    ROOT,
    WORKER_COMMAND,
    SampleJob,
    start_process,
    wait_until,
)

ACL_ROW = re.compile(r"^\| (Topic|Group|TransactionalId) \| `(.+?)` \| (\w+) \| (.+) \|$", re.M)


def to_constant_name(name):
    """Converts a Kafka name such as DescribeConfigs to the client's DESCRIBE_CONFIGS."""
    return re.sub(r"\B(?=[A-Z])", "_", name).upper()


def parse_documented_acls(job, group):
    names = {"input-topic": job.input_topic, "output-topic": job.output_topic, "group": group}
    rows = ACL_ROW.findall((ROOT / "docs/deployment.md").read_text())
    return [
        AclBinding(
            ResourceType[to_constant_name(resource)],
            re.sub("<(.+)>", lambda match: names.get(match[1], match[1]), name),
            ResourcePatternType[to_constant_name(pattern)],
            "User:worker",
            "*",
            AclOperation[to_constant_name(operation)],
            AclPermissionType.ALLOW,
        )
        for resource, name, pattern, operations in rows
        for operation in operations.split(", ")
    ]


@pytest.fixture(scope="module")
def job(secured_broker):
    job = SampleJob(
        secured_broker.address, secured_broker.get_client_properties("admin"), "secured"
    )
    admin = AdminClient(job.client_config)
    for future in admin.create_acls(parse_documented_acls(job, "secured")).values():
        future.result(60)
    return job


def build_worker_command(job, directory, properties):
    """Writes `properties` like a mounted Kubernetes Secret, and returns the worker's command."""
    (directory / "..data").mkdir()
    for name, value in properties.items():
        (directory / "..data" / name).write_text(value)
        (directory / name).symlink_to(f"..data/{name}")
    return [
        *WORKER_COMMAND,
        *job.flags,
        "--http",
        "off",
        "--log-level",
        "debug",
        "--secrets-dir",
        directory,
    ]


def test_the_documented_acls_are_enough(secured_broker, job, tmp_path, capfd):
    properties = secured_broker.get_client_properties("worker")
    del properties["ssl.ca.location"]
    properties["ssl.ca.pem"] = secured_broker.certificate.read_text()
    with start_process(*build_worker_command(job, tmp_path, properties)) as worker:
        assert wait_until(job.poll_first_result, worker)["itemsets"] == EXPECTED_ITEMSETS
        worker.terminate()
        assert worker.wait(120) == 0
    assert properties["sasl.password"] not in "".join(capfd.readouterr())


def test_a_wrong_password_is_named_and_not_shown(secured_broker, job, tmp_path):
    properties = secured_broker.get_client_properties("worker") | {"sasl.password": "open-sesame"}
    completed = subprocess.run(
        build_worker_command(job, tmp_path, properties),
        env=support.get_clean_environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert completed.returncode == 1
    assert "password" in completed.stderr.lower()
    assert "open-sesame" not in completed.stdout + completed.stderr
