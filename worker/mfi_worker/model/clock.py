"""The worker's time source. Tests substitute a simulated clock."""

import time


class Clock:
    """The system clocks, in milliseconds."""

    def get_monotonic_ms(self) -> int:
        """Returns monotonic time. The origin is undefined, so only differences are meaningful."""
        return time.monotonic_ns() // 1_000_000

    def get_wall_time_ms(self) -> int:
        """Returns the time since the Unix epoch."""
        return time.time_ns() // 1_000_000

    def sleep_ms(self, duration_ms: int) -> None:
        time.sleep(duration_ms / 1000)
