"""Liveness and readiness of the worker, derived from the heartbeats of its poll loop."""

import time
from collections.abc import Callable

LIVENESS_TIMEOUT_SECONDS = 120


class Health:
    """The state behind /healthz and /readyz.

    The poll loop records a heartbeat on every iteration, and sets `is_ready` and `state` when they
    change. Heartbeats continue during a long mining run, a state restore and a broker outage.
    Liveness therefore fails only if the loop is blocked, which a restart can fix.

    Attributes:
        ready: Whether the replica is processing, or is a standby that could take over.
        state: The name of the worker's state, which both probes report.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        """`clock` returns a monotonic time in seconds."""
        self.is_ready = False
        self.state = "starting"
        self._clock = clock
        self._last_heartbeat_seconds = clock()

    def record_heartbeat(self) -> None:
        """Records a heartbeat of the poll loop."""
        self._last_heartbeat_seconds = self._clock()

    def check_liveness(self) -> tuple[bool, str]:
        """Returns whether a heartbeat arrived within the liveness timeout, and a status line."""
        elapsed_seconds = self._clock() - self._last_heartbeat_seconds
        if elapsed_seconds >= LIVENESS_TIMEOUT_SECONDS:
            return False, f"stuck for {elapsed_seconds:.0f} s: {self.state}"
        return True, f"alive: {self.state}"

    def check_readiness(self) -> tuple[bool, str]:
        """Returns whether the replica is both alive and `is_ready`, and a status line."""
        is_alive, status_line = self.check_liveness()
        if not is_alive:
            return False, status_line
        if not self.is_ready:
            return False, f"not ready: {self.state}"
        return True, f"ready: {self.state}"
