"""Runs Python on this checkout, as if its distributions were installed, against a deadline."""

import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
EXTRA_PACKAGES = ROOT / "build" / "gpu-packages"
_PROJECTS = (ROOT, *(ROOT / "backends" / name for name in ("numpy", "torch", "cupy")))


class Finished(NamedTuple):
    """`status` is None if the deadline came first."""

    status: int | None
    stdout: str
    stderr: str
    seconds: float

    @property
    def problem(self) -> str:
        if self.status is None:
            return "it did not finish in time"
        return self.stderr.strip().rpartition("\n")[2] or f"exit status {self.status}"


class Checkout:
    """pip cannot build a wheel without a network, so the metadata that holds the entry points is written here."""

    def __init__(self, scratch: Path) -> None:
        path = [scratch]
        for folder in _PROJECTS:
            settings = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))
            name, version, points = (settings["project"][key] for key in ("name", "version", "entry-points"))
            record = scratch / f"{name.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            lines = ["[headwise]", *(f"{key} = {module}" for key, module in points["headwise"].items())]
            (record / "entry_points.txt").write_text("\n".join(lines))
            packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
            path += [(folder / package).parent for package in packages]
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [*path, *inherited, EXTRA_PACKAGES])),
            "OMP_NUM_THREADS": "1",  # many of these run at once
        }

    def python(self, deadline: float, *arguments: str) -> Finished:
        """`deadline` is on the clock of `time.monotonic`."""
        started = time.monotonic()
        if started >= deadline:
            return Finished(None, "", "", 0.0)
        command, status = [sys.executable, *arguments], None
        try:
            done = subprocess.run(
                command, cwd=ROOT, env=self._environment, capture_output=True, timeout=deadline - started, check=False
            )
            status, streams = done.returncode, (done.stdout, done.stderr)
        except subprocess.TimeoutExpired as late:
            streams = (late.stdout or b"", late.stderr or b"")
        stdout, stderr = (stream.decode(errors="replace") for stream in streams)
        return Finished(status, stdout, stderr, time.monotonic() - started)
