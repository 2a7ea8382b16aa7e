"""`python -m benchmarks.citing`: does `cite` find the passage and the sentence that an answer needs, and how fast?

The questions are from XQuAD, each with the five passages of its article. data/xquad_sample.json has the credit.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import click
import numpy as np

import headwise as hw
from headwise._internal.services import print_table
from headwise_models import Citation, LanguageModel, load

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _questions() -> list[tuple[dict, list[str]]]:
    articles = json.loads((Path(__file__).parent / "data" / "xquad_sample.json").read_text("utf-8"))["articles"]
    return [(question, article["passages"]) for article in articles for question in article["questions"]]


def _prompt(question: str, passages: list[str]) -> str:
    return "\n\n".join(["Answer the question from these passages.", *filter(None, passages), f"Question: {question}"])


def _share_of_largest_drop(model: LanguageModel, citation: Citation) -> float:
    """Every sentence is left out in turn."""

    def log_probability(passages: list[str]) -> float:
        prompt = model.run(_prompt(citation.question, passages), chat=True).token_ids[0].tolist()
        answer = model.tokenizer.encode(citation.answer, add_special_tokens=False)
        logits = hw.to_numpy(model.logits([prompt + answer[:-1]]))[0, -len(answer) :].astype(np.float64)
        return float((logits[np.arange(len(logits)), answer] - np.logaddexp.reduce(logits, axis=1)).sum())

    whole, drops = log_probability(citation.passages), []
    for source in citation.sources:
        passages = list(citation.passages)
        text = passages[source.passage]
        passages[source.passage] = (text[: source.start] + text[source.end :].lstrip()).rstrip()
        drops.append(whole - log_probability(passages))
    return drops[0] / max(drops)


def _ratio(ours: Callable[[], object], other: Callable[[], object], rounds: int = 3) -> float:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    other()
    return median(seconds(ours) / seconds(other) for _ in range(rounds))


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["passages", "sentences", "speed"]))
@click.option("--every", default=1, help="For sentences, take only every so-manieth question.")
def main(parts: tuple[str, ...], every: int) -> None:
    model, questions, rows = load(_MODEL, expect=LanguageModel), _questions(), []
    parts = parts or ("passages", "sentences", "speed")
    if "passages" in parts:
        for name, key in (("the labelled answer", "answer"), ("the model's own answer", None)):
            hits = sum(model.cite(q["question"], p, q.get(key)).ranking[0] == q["passage"] for q, p in questions)
            rows.append((f"labelled passage first, for {name}", f"{hits} of {len(questions)}", "85%"))
    if "sentences" in parts:
        shares = [_share_of_largest_drop(model, model.cite(q["question"], p)) for q, p in questions[::every]]
        rows.append(
            (f"top sentence's share of the largest drop, {len(shares)} questions", f"{np.mean(shares):.0%}", "80%")
        )
    if "speed" in parts:
        (q, passages), ids = questions[1], np.random.default_rng(0).integers(100, 20_000, 194).tolist()
        asked = _prompt(q["question"], passages)
        cite = _ratio(
            lambda: model.cite(q["question"], passages, q["answer"]),
            lambda: model.explain_answer(asked, q["answer"], chat=True, per_token=False),
        )
        each = _ratio(
            lambda: model.explain_answer(ids[:174], ids[174:]),
            lambda: model.explain_answer(ids[:174], ids[174:], per_token=False),
        )
        rows.append(("cite, against one summed explain_answer", f"{cite:.2f}x", "at most 1.3x"))
        rows.append(("20 tokens one by one after 174, against summed", f"{each:.1f}x", ""))
    print_table(("measure", "found", "target"), rows)


if __name__ == "__main__":
    main()
