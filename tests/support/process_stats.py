"""Reads the CPU time and the memory of a process from /proc."""

import os
from pathlib import Path


def get_process_cpu_seconds(pid: int) -> float:
    """Return the user and system CPU time of the process `pid`."""
    # The command name, in parentheses, can contain spaces.
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def get_process_memory_bytes(pid: int | str, field: str = "VmHWM") -> int:
    """Return `field` of the status of the process `pid`, or 0 if it has exited. The default is the peak RSS."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024
    except OSError, IndexError:
        return 0
