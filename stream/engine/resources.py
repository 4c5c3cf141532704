"""The memory and the CPUs that are available to this process."""

import contextlib
import functools
import os
from pathlib import Path

from ..settings import MIN_MEMORY_BYTES, EngineSettings

_FALLBACK_MEMORY_LIMIT_BYTES = 4 * 2**30


def get_memory_budget(settings: EngineSettings, partition_count: int = 1) -> int:
    """Return one partition's share in bytes of `settings.memory`, which defaults to half of the memory limit."""
    total_bytes = settings.memory or max(_read_memory_limit() // 2, MIN_MEMORY_BYTES)
    return total_bytes // max(partition_count, 1)


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


@functools.cache
def _read_memory_limit(root_directory: Path = Path("/")) -> int:
    """Return the minimum of the physical memory and the limits of this process's cgroups and their ancestors."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))

    cgroups = {Path("/")}
    with contextlib.suppress(OSError):
        for line in (root_directory / "proc/self/cgroup").read_text().splitlines():
            cgroup = Path(line.split(":", 2)[2])
            cgroups.update([cgroup, *cgroup.parents])
    for cgroup in cgroups:
        for limit_file in (f"{cgroup}/memory.max", f"memory{cgroup}/memory.limit_in_bytes"):  # cgroup v2 and v1
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path(f"{root_directory}/sys/fs/cgroup/{limit_file}").read_text()))
    return min(limits, default=_FALLBACK_MEMORY_LIMIT_BYTES)
