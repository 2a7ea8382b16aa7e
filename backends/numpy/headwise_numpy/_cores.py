"""How many cores the process may keep busy. In a container that is often far fewer than it can see."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """Those of the thread's affinity, but no more than the CPU quota, to the nearest whole core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min(cores, quota() + 0.5)), 1)


@cache
def quota(root: Path = Path("/")) -> float:
    """In cores: the tightest limit on the process's control group or on any above it."""
    limits = [math.inf]
    with suppress(OSError):  # only Linux has them
        for folder in _groups(root):
            for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):  # version 2, and version 1
                with suppress(OSError, ValueError):
                    allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                    limits.append(allowed / period)
    return min(limit for limit in limits if limit > 0)  # no limit is "max" in version 2, and -1 in version 1


def _groups(root: Path) -> Iterator[Path]:
    memberships, mounts = (os.fsdecode((root / "proc/self" / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    own: dict[str, Path] = {}  # by controller; version 2 has one group for all, under ""
    for line in memberships.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        own |= dict.fromkeys(controllers.split(","), Path(group))
    for line in mounts.splitlines():
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        controller = "" if system[0] == "cgroup2" else "cpu"
        if controller in own and (not controller or (system[0] == "cgroup" and "cpu" in system[-1].split(","))):
            top, point = place[3:5]  # a container sees only the part of the tree under `top`
            inner = own[controller].relative_to(top) if own[controller].is_relative_to(top) else Path()
            yield from (root / point.lstrip("/") / folder for folder in (inner, *inner.parents))
