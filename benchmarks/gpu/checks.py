"""The checks of correctness. Each is a process, so that they run side by side and a fault on the GPU ends only one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.gpu.processes import Finished

_DTYPES = ("float32", "float64", "float16", "bfloat16")
_QUICK_JOBS = 4  # so that kernels are compiled side by side


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    summary: str
    failures: Sequence[str]
    seconds: float


def quick(devices: Sequence[str], pattern: str) -> Iterator[tuple[str, list[str]]]:
    """Each check's name, and its arguments to Python."""
    for device in devices:
        selection = ["--quick", "-k", pattern or "*", "--jobs", str(_QUICK_JOBS)]
        yield f"quick conformance {device}", ["-m", "headwise", "conformance", device, *selection, "--json"]


def thorough(devices: Sequence[str], pattern: str) -> Iterator[tuple[str, list[str]]]:
    """The longest come first."""
    for device in devices:
        for dtype in _DTYPES[2:] if device.endswith("tensor-cores") else _DTYPES:
            selection = ["-k", f"{pattern}*/{dtype}"]
            yield f"conformance {device} {dtype}", ["-m", "headwise", "conformance", device, *selection, "--json"]
    for device in devices:
        for dtype in ("bfloat16",) if device.endswith("tensor-cores") else ("float32", "bfloat16"):
            yield f"diff {device} {dtype}", ["-m", "headwise", "diff", f"{device}:{dtype}", "reference", "--json"]
    if "cupy" in devices and "torch:cuda" in devices:
        yield "DLPack, streams and devices", ["-m", "benchmarks.gpu.exchange"]


def judge(name: str, done: Finished) -> Check:
    try:
        found = json.loads(done.stdout)
    except json.JSONDecodeError:
        return Check(name, False, done.problem, done.stderr.splitlines()[-12:], done.seconds)
    if "counts" in found:
        summary = ", ".join(f"{count} {status}" for status, count in found["counts"].items() if count)
        failures = [f"{r['rerun']}: {r['message']}" for r in found["results"] if r["status"] in ("failed", "stale")]
    else:
        failures = [json.dumps(stage) for stage in found["stages"] if not stage["ok"]]
        summary = f"{len(found['stages']) - len(failures)} of {len(found['stages'])} stages agree"
    return Check(name, done.status == 0, summary, failures, done.seconds)
