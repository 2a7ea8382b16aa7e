"""How much of the host's memory this process can still take."""

import sys
from contextlib import suppress
from pathlib import Path

# A container's limit, what it uses, and the line of memory.stat for the part of that which the kernel can drop.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_host_memory() -> int:
    """In bytes: the least of what the machine has available, and what a cgroup or `ulimit -v` leaves."""
    import psutil

    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(limit - process.memory_info().vms)
        free += _cgroup_room()
    return max(0, int(min(free)))


def _cgroup_room() -> list[int]:
    """A batch job's limit is on its own cgroup or on one above it."""
    room = []
    with suppress(OSError):
        own = {line.split(":", 2)[2].lstrip("/") for line in Path("/proc/self/cgroup").read_text().splitlines()}
        for root, limit, usage, droppable in _CGROUPS:
            for folder in {Path(root, part) for path in own for part in (Path(path), *Path(path).parents)}:
                with suppress(OSError, ValueError, KeyError):  # there is no such group, or its limit is "max"
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    room.append(left + int(stat[droppable]))
    return room
