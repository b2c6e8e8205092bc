"""A process's peak memory, as Linux reports it."""

from pathlib import Path


def get_peak_rss_bytes(pid="self"):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
