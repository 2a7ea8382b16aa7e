"""The built-in prompts: short ones from a list, and long ones, with known evidence, that are made from a seed."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from random import Random
from typing import Any, NamedTuple

from headwise import ConfigError
from headwise._internal.checks import whole_number
from headwise_models._errors import PromptError
from headwise_models._heads.logits import LabelHead, NextTokenHead
from headwise_models._pipeline import Pipeline
from headwise_models._processors.text import TextProcessor

LENGTHS = (100, 500)
_FACTS = 4  # the evidence, and three distractors
_SHORTEST, _LONGEST, _MOST_PROMPTS = 100, 100_000, 100_000
_NARROWEST = 20  # a range of lengths must have room for one more sentence


class _Task(NamedTuple):
    """What a prompt says apart from its filler."""

    evidence: str
    distractors: list[str]
    ending: str
    target: int


def short_prompts() -> list[str]:
    """Short English beginnings of sentences, written by a language model."""
    return files(__package__).joinpath("short_prompts.txt").read_text(encoding="utf-8").splitlines()


def long_prompts(
    model: Any, count: int = 100, *, lengths: Sequence[int] = LENGTHS, seed: int = 0
) -> dict[str, list[Any]]:
    """Prompts whose evidence is one sentence in their first half, as `evaluate(model, **long_prompts(model))` takes.

    A model that generates is asked for one person's fact, among those of three others. A classifier of sentiment gets
    one opinion. The rest is filler. A smaller `count` gives the first of the same prompts.

    Args:
        lengths: the fewest and the most tokens, by the model's tokenizer. Its context is a limit too.

    Returns:
        "prompts", "targets" and "evidence", each with an entry for each prompt.
    """
    pipeline = getattr(model, "pipeline", None)
    if not (isinstance(pipeline, Pipeline) and isinstance(processor := pipeline.processor, TextProcessor)):
        raise ConfigError(f"the long prompts are for a loaded model that reads text, got {model!r:.200}")
    if whole_number("count", count) > _MOST_PROMPTS:
        raise ConfigError(f"count must be at most {_MOST_PROMPTS}, got {count}")
    if not isinstance(lengths, list | tuple) or len(lengths) != 2:
        raise ConfigError(f"lengths must be the fewest and the most tokens, such as {LENGTHS}; got {lengths!r:.200}")
    low, high = (whole_number("lengths", each, _SHORTEST) for each in lengths)
    if (limit := min(high, processor.vocabulary.context_length, _LONGEST)) < low + _NARROWEST:
        cut = f", and this model's prompts can have at most {limit}" if limit < high else ""
        raise ConfigError(f"lengths must span {_NARROWEST} tokens or more; they are {low} and {high}{cut}")
    encode, draw_task = processor.vocabulary.tokenizer_for("a built-in prompt").encode, _tasks(pipeline)
    found: dict[str, list[Any]] = {"prompts": [], "targets": [], "evidence": []}
    for index in range(count):
        rng = Random(f"{whole_number('seed', seed, 0)} {index}")
        task = draw_task(rng)
        found["prompts"].append(_written(task, rng, lambda text: len(encode(text)), low, limit))
        found["targets"].append(task.target)
        found["evidence"].append(task.evidence)
    return found


@cache
def _parts() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("long_prompts.toml").read_text(encoding="utf-8"))


def _tasks(pipeline: Pipeline) -> Callable[[Random], _Task]:
    head = pipeline.head
    if isinstance(head, NextTokenHead):
        asks = bool(pipeline.processor.example().decoder_input_ids)
        facts = [fact | {"values": _single_tokens(head, fact["values"])} for fact in _parts()["facts"]]
        if usable := [fact for fact in facts if len(fact["values"]) >= _FACTS]:
            return partial(_fact, usable, asks)
        reason = "answers that are one token each, and this model's tokenizer splits them"
    else:
        with suppress(PromptError):
            if isinstance(head, LabelHead) and not head.required:
                return partial(_opinion, {label: head.ids("label", label)[0] for label in ("positive", "negative")})
        reason = "a model that generates, or a classifier with the labels 'positive' and 'negative'"
    raise ConfigError(f"the long prompts need {reason}; give prompts and evidence of your own")


def _single_tokens(head: NextTokenHead, words: Sequence[str]) -> dict[str, int]:
    """The id of each word that is one token within a sentence. An unknown token stands for several."""
    ids = {word: head.vocabulary.continuation("an answer", f" {word}").ids for word in words}
    return {word: own[0] for word, own in ids.items() if len(own) == 1 and list(ids.values()).count(own) == 1}


def _fact(facts: Sequence[Mapping[str, Any]], asks: bool, rng: Random) -> _Task:
    fact = rng.choice(facts)
    names, values = rng.sample(_parts()["names"], _FACTS), rng.sample(list(fact["values"]), _FACTS)
    said = [fact["statement"].format(name=name, value=value) for name, value in zip(names, values, strict=True)]
    ending = f"Question: {fact['question']}" if asks else "As we know, " + _uncapitalised(fact["statement"])
    return _Task(said[0], said[1:], ending.removesuffix(" {value}.").format(name=names[0]), fact["values"][values[0]])


def _uncapitalised(template: str) -> str:
    return template[0].lower() + template[1:]


def _opinion(labels: Mapping[str, int], rng: Random) -> _Task:
    opinions, label = _parts()["opinions"], rng.choice(list(labels))
    return _Task(f"{rng.choice(opinions['subjects'])} was {rng.choice(opinions[label])}.", [], "", labels[label])


def _written(task: _Task, rng: Random, measure: Callable[[str], int], low: int, high: int) -> str:
    """Filler is added until the text has about the length that was drawn. A sentence that overshoots is drawn again."""
    filler, wanted, sentences = _parts()["filler"], rng.randint(low, high), list(task.distractors)
    length, misses = measure(" ".join([task.evidence, *sentences, task.ending]).strip()), 0
    while length < wanted and misses < 50:
        sentence = " ".join(rng.choice(filler[part]) for part in ("who", "did", "when")) + "."
        if length + (more := measure(f"{sentence} {sentence}") - measure(sentence)) > high:
            misses += 1
            continue
        sentences.append(sentence)
        length += more
    for _ in range(50):
        rng.shuffle(sentences)
        place = rng.randint(1, max(len(sentences) // 2, 1))  # never first: a decoder parks its attention there
        before, after = [*sentences[:place], task.evidence], [*sentences[place:], task.ending]
        text = " ".join(before + after).strip()
        if low <= (length := measure(text)) <= high and 2 * measure(" ".join(before)) <= length:
            return text
    raise ConfigError(f"this model's tokenizer makes too many tokens of a sentence for {low} to {high}; raise lengths")
