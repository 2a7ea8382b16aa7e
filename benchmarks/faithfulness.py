"""`python -m benchmarks.faithfulness`: choose a rule on one half of each task's prompts, and report the other half.

Every candidate runs on the first 10 prompts of each task. The best three for text, and for images, run on the rest of
the first half. The winner and every baseline then run on the second half, and the costly ones on 10 prompts of it.
It takes hours. Results are kept as they come, so a run that was stopped goes on where it was.
"""

import sys
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.contest import ROOT
from benchmarks.faithfulness_tasks import CANDIDATES, TASKS
from headwise_models import Estimate, Evaluation, evaluate, load
from headwise_models._evaluation.methods import METHODS, title_of

_SCREENED, _FINALISTS, _COSTLY, _BLOCK = 10, 3, 10, 2
_DELETION = {"steps": 2, "up_to": 0.5}
_BASELINES = ["attnlrp", "reslrp", "cplrp", "gradient_x_input", "rollout", "recency", "center", "random"]
_METHOD_NAMES = {("text", "attnlrp, residual 1, gamma 0"): "reslrp"}
_INAPPLICABLE = {"flan-t5": {"rollout", "center"}, "swin": {"rollout", "recency"}, "vit": {"recency"}}


@lru_cache(1)
def _loaded(task: str) -> tuple[Any, dict[str, list[Any]]]:
    model = load(TASKS[task].model, device="numpy")
    return model, TASKS[task].arguments(model)


class Study:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._deadline = folder, time.monotonic() + seconds

    def run(self, task: str, names: Sequence[str], prompts: range) -> Evaluation:
        """These methods and candidates on these prompts."""
        blocks = [self._block(task, names, start) for start in prompts[::_BLOCK]]
        curves, hits, first = {}, {}, blocks[0][names[0]]
        for name in names:
            found = [block[name] for block in blocks]
            curves[name] = np.concatenate([[x.most_first[name], x.least_first[name]] for x in found], 1, dtype=float)
            if found[0].by_method[name].hit_by_prompt is not None:
                hits[name] = np.concatenate([x.by_method[name].hit_by_prompt for x in found])
        run = {key: getattr(first, key) for key in ("model", "input_kind", "score_kind", "deletion", "fractions")}
        is_predicted = np.concatenate([block[names[0]].is_predicted for block in blocks])
        return Evaluation.from_curves(curves, hits, seed=0, is_predicted=is_predicted, **run)

    def ranked(self, kind: str, names: Sequence[str], count: int | None) -> list[str]:
        """By the mean over the tasks of a candidate's gap, as a share of that task's widest."""
        tasks = _tasks(kind)
        results = [self.run(task, names, range(count or TASKS[task].half)) for task in tasks]
        gaps = np.array([[result.gap(name).mean for result in results] for name in names])
        shares = (gaps / gaps.max(axis=0)).mean(axis=1)
        order = np.argsort(-shares, kind="stable")
        rows = ([names[i], *(f"{gap:.2f}" for gap in gaps[i]), f"{shares[i]:.0%}"] for i in order)
        _table(f"Choosing for {kind}, on {count or 'all'} of the first half", ["candidate", *tasks, "share"], rows)
        return [names[i] for i in order]

    def report(self, task: str, winner: str) -> None:
        half, costly = TASKS[task].half, TASKS[task].costly
        winner = _METHOD_NAMES.get((TASKS[task].kind, winner), winner)
        names = [winner, *(name for name in _BASELINES if name not in {winner, *_INAPPLICABLE.get(task, {"center"})})]
        for own, count in ((names, half), ([winner, *costly], _COSTLY))[: 1 + bool(costly)]:
            result = self.run(task, own, range(half, half + count))
            rows = (
                [title_of(name), _shown(result.gap(name)), _shown(result.difference(winner, name), "+.2f")]
                + ([_shown(result.hit_rate(name), ".0%")] if TASKS[task].inputs == "evidence" else [""])
                for name in own
            )
            title = f"{task}: {result.caption}; the model predicts {np.count_nonzero(result.is_predicted)} targets"
            _table(title, ["method", "gap", "the winner's lead", "hit rate"], rows)
            result.save(self._folder / f"{task}-{count}.json")
            result.save_png(self._folder / f"{task}-{count}.png")

    def _block(self, task: str, names: Sequence[str], start: int) -> dict[str, Evaluation]:
        """The evaluation that holds each name."""
        (folder := self._folder / task / str(start)).mkdir(parents=True, exist_ok=True)
        stored = [Evaluation.load(path) for path in folder.glob("*.json")]
        while missing := [name for name in names if not any(name in each.methods for each in stored)][:5]:
            if time.monotonic() > self._deadline:
                click.echo(f"stopped before {task}, prompt {start}; run it again to go on", err=True)
                sys.exit(3)
            model, arguments = _loaded(task)
            result = evaluate(
                model,
                **{key: values[start : start + _BLOCK] for key, values in arguments.items()},
                methods=[name for name in missing if name in METHODS],
                variants={name: CANDIDATES[TASKS[task].kind][name] for name in missing if name not in METHODS},
                seed=start,
                **_DELETION,
            )
            result.save(folder / f"{len(stored)}.json")
            stored.append(result)
        return {name: each for each in stored for name in each.methods}


def _tasks(kind: str) -> list[str]:
    return [name for name, task in TASKS.items() if task.kind == kind]


def _shown(estimate: Estimate, form: str = ".2f") -> str:
    return f"{estimate.mean:{form}} [{estimate.low:{form.lstrip('+')}}, {estimate.high:{form.lstrip('+')}}]"


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo(f"\n{title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        click.echo(f"| {' | '.join(row)} |")


@click.command(help=__doc__)
@click.option("--output", type=Path, default=ROOT / "build" / "faithfulness", help="Where results and plots are kept.")
@click.option("--seconds", type=float, default=float("inf"), help="Begin nothing after this long; exit status 3.")
@click.option("--kind", "kinds", type=click.Choice(list(CANDIDATES)), multiple=True, help="[default: both]")
@click.option("--screen", is_flag=True, help="Stop once every candidate has had its first prompts.")
def main(output: Path, seconds: float, kinds: tuple[str, ...], screen: bool) -> None:
    study = Study(output, seconds)
    for kind in kinds or CANDIDATES:
        finalists = study.ranked(kind, list(CANDIDATES[kind]), _SCREENED)[:_FINALISTS]
        if not screen:
            winner = study.ranked(kind, finalists, None)[0]
            for task in _tasks(kind):
                study.report(task, winner)


if __name__ == "__main__":
    main()
