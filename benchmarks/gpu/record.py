"""The report on disk. It is written after every check, so a machine that is taken away leaves what it had found."""

import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks.gpu import report
from benchmarks.gpu.checks import Check


class Record:
    """A check that is `planned` has not passed until it is added."""

    def __init__(
        self, folder: Path, machines: Mapping[str, str], tokens: int, pattern: str, planned: Iterable[str]
    ) -> None:
        self._folder, self._setting = folder, {"machines": machines, "tokens": tokens, "pattern": pattern}
        self._machines, self._tokens, self._lock = machines, tokens, threading.Lock()
        self._checks = {name: Check(name, False, "it has not run", [], 0.0) for name in planned}
        self.measured: dict[str, dict[str, Any]] = {}
        self._write()

    def add(self, check: Check) -> None:
        with self._lock:
            click.echo(f"{check.name}: {check.summary}", err=True)
            self._checks[check.name] = check
            self._write()

    def _write(self) -> None:
        done, table = list(self._checks.values()), list(report.rows(self.measured, self._tokens))
        self.ok = all(check.passed for check in done) and all(row.verdict != "wrong answer" for row in table)
        found = {"checks": list(map(asdict, done)), "speed": list(map(asdict, table))}
        texts = {
            "report.json": json.dumps({"format_version": 1, "ok": self.ok, **self._setting, **found}, indent=1),
            "report.md": report.markdown(self._machines, done, table, self._tokens),
        }
        for name, text in texts.items():
            (draft := self._folder / f"{name}.part").write_text(text, encoding="utf-8")
            draft.replace(self._folder / name)
