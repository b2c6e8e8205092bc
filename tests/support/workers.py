"""A worker under test: on a thread where possible, or as a process that can be signalled."""

import multiprocessing
import os
import resource
import signal
import threading
import time
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from mfi_worker.config import Settings
from mfi_worker.runtime.worker import run_worker
from tests.support.memory import get_peak_rss_bytes
from tests.support.preloaded import exec_command, run_command
from tests.support.topics import TIMEOUT_SECONDS

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload([run_command.__module__])
_OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, description, timeout_seconds=TIMEOUT_SECONDS):
    """Polls `condition`, and returns its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.03)
    return value


def build_flags(settings):
    """Returns `settings` as command-line arguments."""
    arguments = [
        f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name != "x"
    ]
    for name, value in settings.get("x", {}).items():
        arguments += ["-X", f"{name}={value}"]
    return arguments


class Worker:
    """A client of a worker's HTTP endpoints. `is_expected_alive` is False once it may exit."""

    def __init__(self, settings):
        self._http_address = settings["http"]
        self.is_expected_alive = True

    def get(self, path):
        """Returns the status and body of an HTTP GET, or `(0, "")` while nothing listens."""
        url = f"http://{self._http_address}{path}"
        try:
            with _OPENER_WITHOUT_PROXY.open(url, timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def get_metric(self, name, **labels):
        """Returns the sum of the series of `mfi_<name>` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"mfi_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_state(self, state):
        """Returns this worker, once `/healthz` reports `state`."""

        def is_in_state():
            self.assert_alive()
            return self.get("/healthz")[1] == f"alive: {state}\n"

        wait_until(is_in_state, f"the state '{state}'")
        return self


class WorkerThread(Worker):
    def __init__(self, settings):
        super().__init__(settings)
        self._stop_event = threading.Event()
        self._error = None
        self._thread = threading.Thread(target=self._run, args=[Settings(**settings)], daemon=True)
        self._thread.start()

    def assert_alive(self):
        if self._error:
            raise self._error

    def wait_for_error(self):
        """Returns the exception with which the worker exits."""
        self.is_expected_alive = False
        return wait_until(lambda: self._error, "the worker to fail")

    def stop(self):
        """Stops the worker, and raises its exception if it had one."""
        self.close()
        self.assert_alive()

    def close(self):
        self.is_expected_alive = False
        self._stop_event.set()
        self._thread.join(TIMEOUT_SECONDS)
        assert not self._thread.is_alive(), f"the worker did not stop within {TIMEOUT_SECONDS} s"

    def _run(self, settings):
        try:
            run_worker(settings, self._stop_event)
        except BaseException as error:
            self._error = error


class WorkerProcess(Worker):
    """`mfi run`, forked from a process that has already imported it."""

    def __init__(self, settings, log_path):
        super().__init__(settings)
        self._log_path = log_path
        self._process = self._create_process(["run", *build_flags(settings)])
        self._process.start()

    def _create_process(self, arguments):
        return _FORK_SERVER.Process(target=run_command, args=(arguments, self._log_path))

    @property
    def log(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    def assert_alive(self):
        assert self._process.exitcode is None, f"the worker has exited:\n{self.log}"

    def send_signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    def wait_for_exit(self):
        """Returns the exit code, or None after a timeout."""
        self.is_expected_alive = False
        self._process.join(TIMEOUT_SECONDS)
        return self._process.exitcode

    def stop(self, signal_number=signal.SIGTERM):
        """Sends the signal, and asserts a clean exit."""
        self.send_signal(signal_number)
        assert self.wait_for_exit() == 0, self.log

    def kill(self):
        """Asserts that the worker is running, and kills it with SIGKILL."""
        self.assert_alive()
        self.close()

    def close(self):
        self._process.kill()
        self.wait_for_exit()


class IsolatedWorker(WorkerProcess):
    """`mfi run` in a new interpreter, which shares no memory and may be of another release."""

    def __init__(self, settings, log_path, variables):
        self._variables = variables
        super().__init__(settings, log_path)

    def limit_memory(self, limit_bytes):
        """Sets RLIMIT_DATA, which counts all writable memory, resident or not."""
        resource.prlimit(self._process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    def get_peak_rss_bytes(self):
        return get_peak_rss_bytes(self._process.pid)

    def _create_process(self, arguments):
        return _FORK_SERVER.Process(
            target=exec_command, args=(arguments, self._log_path, self._variables)
        )
