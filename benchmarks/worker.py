"""A process that does one piece of work each time that it is sent a line. Memory figures need Linux."""

import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

_ANSWER_SIZE = 4096


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    module, function = sys.argv[1].split(".")
    work = getattr(import_module(f"benchmarks.work.{module}"), function)(*json.loads(sys.argv[2]))

    peak, before = _resident("VmHWM"), _resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    result = work()
    memory = {"added": _resident("VmHWM") - before, "peak": max(peak, _resident("VmHWM"))}
    answer = np.zeros(0) if result is None else np.asarray(result).ravel()
    spread = answer[:: answer.size // _ANSWER_SIZE | 1]  # an odd step reaches every channel
    print(json.dumps({**memory, "answer": spread.tolist()}), file=replies)

    for line in sys.stdin:
        calls, start = int(line), time.perf_counter()
        for _ in range(calls):
            work()
        print((time.perf_counter() - start) / calls, file=replies)


if __name__ == "__main__":
    main()
