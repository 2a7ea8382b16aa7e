"""A process that does one piece of work each time that it is sent a line. Memory figures need Linux."""

import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.work import Timed, Work

_ANSWER_SIZE = 4096


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _timed(work: Work) -> Timed:
    start = time.perf_counter()
    result = work()
    return result if isinstance(result, Timed) else Timed(time.perf_counter() - start, result)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    module, function = sys.argv[1].split(".")
    work = getattr(import_module(f"benchmarks.work.{module}"), function)(*json.loads(sys.argv[2]))

    peak, before = _resident("VmHWM"), _resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    first, result = _timed(work)
    memory = {"added": _resident("VmHWM") - before, "peak": max(peak, _resident("VmHWM"))}
    answer = np.zeros(0) if result is None else np.asarray(result).ravel()
    spread = answer[:: answer.size // _ANSWER_SIZE | 1]  # an odd step reaches every channel
    print(json.dumps({**memory, "first": first, "answer": spread.tolist()}), file=replies)

    for line in sys.stdin:
        print(sum(_timed(work).seconds for _ in range(int(line))) / int(line), file=replies)


if __name__ == "__main__":
    main()
