import gc
import sys
from contextlib import closing

import pytest

from tests.support.environment import KafkaTestEnvironment


@pytest.fixture
def environment(real_brokers, tmp_path):
    with closing(KafkaTestEnvironment(real_brokers, tmp_path)) as environment:
        yield environment


@pytest.fixture
def own_environment(own_broker, tmp_path):
    with closing(KafkaTestEnvironment(own_broker.address, tmp_path)) as environment:
        yield environment


@pytest.fixture(autouse=True)
def shorten_worker_intervals(monkeypatch):
    """Shortens the commit and metadata intervals of workers on threads, but not of processes."""
    monkeypatch.setattr("mfi_worker.runtime.committer.LINGER_MS", 20)
    monkeypatch.setattr("mfi_worker.kafka.topics._REFRESH_INTERVAL_SECONDS", 0.1)


@pytest.fixture(autouse=True)
def restore_interpreter_settings():
    """Undoes the GC and GIL settings that a worker on a thread applies to this interpreter."""
    thresholds = gc.get_threshold()
    switch_interval = sys.getswitchinterval()
    yield
    gc.unfreeze()
    gc.set_threshold(*thresholds)
    sys.setswitchinterval(switch_interval)
