"""Builds and runs the image with buildah, which needs neither a Docker engine nor a registry."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress

import psutil
import pytest

from tests.deploy.support import (
    EXPECTED_ITEMSETS,
    ROOT,
    SampleJob,
    http_get,
    run_command,
    start_process,
    wait_until,
)
from tests.support.broker import CACHE_DIRECTORY, find_free_port
from tests.support.kernel_cache import EXPECTED_CACHE_REPORT, build_cache_report_script

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(
        not all(map(shutil.which, ("buildah", "debootstrap", "micromamba"))) or os.geteuid() != 0,
        reason="building the image needs buildah, debootstrap, micromamba and root",
    ),
]

BUILDAH = ["buildah", "--storage-driver", "vfs", "--root", str(CACHE_DIRECTORY / "images")]
BASE_IMAGE = "localhost/mfi-base:3.15"
IMAGE = "localhost/mfi-stream:test"
CERTIFICATES_PATH = "/etc/ssl/certs/ca-certificates.crt"


def build_base_image():
    """Builds a substitute for python:slim from Debian and conda-forge. Later runs reuse it."""
    with tempfile.TemporaryDirectory() as root:
        run_command(
            "debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root
        )
        prefix = f"{root}/usr/local"
        shutil.rmtree(prefix)
        options = ["--yes", "--always-copy", "--prefix", prefix, "--relocate-prefix", "/usr/local"]
        run_command("micromamba", "create", *options, "--channel", "conda-forge", "python=3.15")
        container = run_command(*BUILDAH, "from", "scratch")
        run_command(*BUILDAH, "add", container, root, "/")
        run_command(*BUILDAH, "config", "--env", f"SSL_CERT_FILE={CERTIFICATES_PATH}", container)
        run_command(*BUILDAH, "commit", "--rm", container, BASE_IMAGE)


@pytest.fixture(scope="module")
def container():
    if BASE_IMAGE not in run_command(*BUILDAH, "images", "--format", "{{.Name}}:{{.Tag}}"):
        build_base_image()
    options = ["--isolation", "chroot", "--pull-never", "--format", "docker", "--tag", IMAGE]
    options += ["--build-arg", f"BASE_IMAGE={BASE_IMAGE}"]
    options += ["--volume", f"{CERTIFICATES_PATH}:{CERTIFICATES_PATH}:ro"]
    run_command(*BUILDAH, "build", *options, "--file", "deploy/Dockerfile", ".", cwd=ROOT)
    name = run_command(*BUILDAH, "from", "--pull-never", IMAGE)
    yield name
    # The storage is this test's own, and an interrupted build leaves containers in it.
    run_command(*BUILDAH, "rm", "--all")
    run_command(*BUILDAH, "rmi", IMAGE)
    run_command(*BUILDAH, "rmi", "--prune")


def build_container_command(container, *command, **variables):
    options = [f"--env={name}={value}" for name, value in variables.items()]
    return [*BUILDAH, "run", "--isolation", "chroot", *options, container, "--", *command]


def terminate_worker(buildah):
    """Signals the container's main process and not its launcher, as a container engine does."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(buildah.pid).children(recursive=True):
            if process.name() == "mfi":
                process.terminate()


def test_the_user_can_write_only_scratch_and_finds_no_compiler(container):
    script = "id -u; find /opt /usr /etc ! -type l -writable 2>/dev/null; which cc gcc uv; true"
    assert run_command(*build_container_command(container, "sh", "-c", script)) == "10001"


def test_the_kernels_are_not_tied_to_this_cpu(container):
    script = "from numba import config; print(config.CPU_NAME, repr(config.CPU_FEATURES))"
    assert run_command(*build_container_command(container, "python", "-c", script)) in (
        "x86-64-v3 ''",
        "generic ''",
    )


def test_the_kernels_load_from_the_read_only_cache(container):
    script = build_cache_report_script("mfi_worker.runtime.worker")
    report = run_command(*build_container_command(container, "python", "-c", script))
    assert report.splitlines() == EXPECTED_CACHE_REPORT


def test_the_image_mines_from_kafka_and_stops_on_sigterm(container, real_brokers, capfd):
    config = json.loads(run_command(*BUILDAH, "inspect", container))["Docker"]["config"]
    job = SampleJob(real_brokers)
    port = find_free_port()
    variables = {"MFI_HTTP": f"127.0.0.1:{port}"}
    command = build_container_command(
        container, *config["Entrypoint"], *config["Cmd"], *job.flags, **variables
    )
    with start_process(*command) as buildah:
        try:
            start_time = time.monotonic()
            wait_until(lambda: http_get(port, "/readyz"), buildah)
            with capfd.disabled():
                print(f"Ready in {time.monotonic() - start_time:.1f} s, with the group join")
            assert wait_until(job.poll_first_result, buildah)["itemsets"] == EXPECTED_ITEMSETS
            run_command(
                *build_container_command(container, *config["Healthcheck"]["Test"][1:], **variables)
            )
            assert_page_is_served(container, config, real_brokers, job.output_topic)
        finally:
            terminate_worker(buildah)
        assert buildah.wait(120) == 0
    levels = {json.loads(line)["level"] for line in capfd.readouterr().err.splitlines()}
    assert "info" in levels
    assert "error" not in levels


def assert_page_is_served(container, config, brokers, topic):
    port = find_free_port()
    variables = {"MFI_LISTEN": port, "MFI_BROKERS": brokers, "MFI_OUTPUT_TOPIC": topic}
    with start_process(
        *build_container_command(container, *config["Entrypoint"], "serve", **variables)
    ) as buildah:
        try:
            body = wait_until(lambda: http_get(port, "/api/itemsets"), buildah)
            assert json.loads(body)["itemsets"] == EXPECTED_ITEMSETS
            assert "What goes together" in http_get(port, "/")
            run_command(
                *build_container_command(container, *config["Healthcheck"]["Test"][1:], **variables)
            )
        finally:
            terminate_worker(buildah)
        assert buildah.wait(120) == 0
