"""`python -m benchmarks`, from the root of a checkout."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import click

from benchmarks import report, rows
from benchmarks.contest import ROOT
from benchmarks.work.models import downloaded

_PACKAGES = {
    "lxt": (["transformers==4.57.6"], ["--no-deps", "lxt==2.1", "zennit==0.5.1"]),
    "transformer-lens": (["transformer-lens==4.5.0"],),
}
_AGAINST_LXT = ("explain", "bfloat16", "first", "memory", "command", "torch_counts", "any_torch_model")
_AGAINST_LLAMA = ("decode", "prompt")
_MODELS = ("generate", "footprint", "residual", "t5", "modernbert", "dataset", "patching", "edges", "inside")
_MACHINES = ("uncompiled", "busy", "quota")
_KERNELS = ("attention", "softcap", "window", "latent", "delta")
_GROUPS = (*_AGAINST_LXT, *_AGAINST_LLAMA, *_MODELS, *_MACHINES, *_KERNELS, "growth", "long", "billion")


@cache
def _environment(peer: str, given: str | None = None) -> str:
    """These peers need an older transformers than the others do."""
    if given is not None:
        return given
    folder = ROOT / "build" / peer
    python, ready = str(folder / "bin" / "python"), folder / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (["torch==2.13.0"], *_PACKAGES[peer]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        ready.touch()
    return python


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(_GROUPS))
@click.option(
    "--output", type=Path, default=ROOT / "build" / "benchmarks", help="The folder for the JSON and the plot."
)
@click.option("--lxt-python", help="An interpreter that has LXT.  [default: one is set up in build/lxt]")
@click.option(
    "--tokens", type=click.Choice([16, 64, 128, 512, 2048]), multiple=True, help="Only these, where there are several."
)
def main(groups: tuple[str, ...], output: Path, lxt_python: str | None, tokens: tuple[int, ...]) -> None:
    """Measure GROUPS, or all of them, and print a Markdown table. Exit status 1 means that a target was missed."""
    if not set(groups or _GROUPS).isdisjoint(_AGAINST_LLAMA) and not shutil.which("llama-bench"):
        raise click.UsageError(f"{' and '.join(_AGAINST_LLAMA)} need llama.cpp's llama-bench on the PATH")
    os.environ.pop("OPENBLAS_CORETYPE", None)  # it holds NumPy to older kernels
    subprocess.run([sys.executable, "-m", "headwise_numpy"], check=True)
    downloaded("135M")
    output.mkdir(parents=True, exist_ok=True)
    click.echo(f"{report.machine()}\n\n{report.HEADING}")
    measured, lxt = [], partial(_environment, "lxt", lxt_python)
    peers = dict.fromkeys(_AGAINST_LXT, lxt) | {"edges": partial(_environment, "transformer-lens")}
    for name in groups or _GROUPS:
        group: Callable[..., Iterator[rows.Row]] = getattr(rows, name)
        lengths = tokens if name in ("explain", "bfloat16", "any_torch_model") else ()
        for row in group(peers[name], *lengths) if name in peers else group():
            measured.append(row)
            click.echo(report.line(row))
            results = {"machine": report.machine(), "rows": list(map(asdict, measured))}
            (output / "results.json").write_text(json.dumps(results))
    if races := [row for row in measured if row.is_race]:
        report.plot(races, output / "speed.png")
    sys.exit(0 if all(row.met for row in measured) else 1)


main()
