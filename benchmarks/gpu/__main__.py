"""`python -m benchmarks.gpu`, from the root of a checkout."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from benchmarks.gpu import checks
from benchmarks.gpu.processes import ROOT, Checkout
from benchmarks.gpu.record import Record

_DEVICES = ("cupy", "cupy:tensor-cores", "torch:cuda")
_QUICK_SHARE, _BENCHMARK_SHARE = 0.5, 0.6  # of the time that is left, at most


@click.command()
@click.option(
    "--device",
    "devices",
    multiple=True,
    default=_DEVICES,
    show_default=True,
    type=click.Choice([*_DEVICES, "torch"]),
    help="May be repeated. 'torch' is the CPU, for a rehearsal.",
)
@click.option("-k", "pattern", default="", metavar="PATTERN", help="Only the conformance cases that match.")
@click.option("--tokens", type=click.IntRange(16), default=8192, show_default=True, help="The benchmarks' length.")
@click.option("--minutes", type=click.FloatRange(0.1, 1440), default=9.5, show_default=True, help="When to stop.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    default=ROOT / "build" / "gpu",
    help="The folder for report.md and report.json.  [default: build/gpu]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def main(devices: tuple[str, ...], pattern: str, tokens: int, minutes: float, output: Path, as_json: bool) -> None:
    """Run the quick conformance, then the benchmarks, then all conformance and the diff. The report grows as it goes.

    Exit status: 0 if all is correct, whatever the speed; 1 if something failed or did not finish; 2 if a device cannot
    run at all.
    """
    started, devices = time.monotonic(), tuple(dict.fromkeys(devices))
    deadline = started + 60 * minutes
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--output") from error
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Checkout(Path(scratch))
        machines = {device: _describe(checkout, device, deadline) for device in devices}

        quick, thorough = dict(checks.quick(devices, pattern)), dict(checks.thorough(devices, pattern))
        planned = [*quick, *(f"benchmarks {device}" for device in devices), *thorough]
        record = Record(output, machines, tokens, pattern, planned)

        def run_all(commands: dict[str, list[str]], until: float) -> None:
            def run(name: str) -> None:
                record.add(checks.judge(name, checkout.python(until, *commands[name])))

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(run, commands))

        run_all(quick, time.monotonic() + _QUICK_SHARE * (deadline - time.monotonic()))
        share = _BENCHMARK_SHARE * (deadline - time.monotonic()) / len(devices)
        for device in devices:  # one at a time, so that each has the GPU to itself
            ran = checkout.python(time.monotonic() + share, "-m", "benchmarks.gpu.measure", device, str(tokens))
            lines = [json.loads(line) for line in ran.stdout.splitlines() if line.startswith("{") and line[-1] == "}"]
            record.measured[device] = {line["name"]: line for line in lines}
            errors = [f"{line['name']}: {line['error']}" for line in lines if "error" in line]
            summary = f"{len(lines) - len(errors)} measured" if ran.status == 0 else ran.problem
            record.add(
                checks.Check(f"benchmarks {device}", ran.status == 0 and not errors, summary, errors, ran.seconds)
            )
        run_all(thorough, deadline)

    click.echo((output / ("report.json" if as_json else "report.md")).read_text(encoding="utf-8"))
    sys.exit(0 if record.ok else 1)


def _describe(checkout: Checkout, device: str, deadline: float) -> str:
    found = checkout.python(deadline, "-m", "benchmarks.gpu.describe", device)
    if found.status != 0:
        click.echo(f"Error: {found.problem.removeprefix('headwise._errors.BackendUnavailableError: ')}", err=True)
        sys.exit(2)
    return found.stdout.strip()


main()
