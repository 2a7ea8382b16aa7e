"""What a circuit and its scores say, in words."""

import math
import re
from itertools import pairwise

from headwise._internal.services import printable
from headwise_models._report.wording import counted, listed, quoted
from headwise_models._results.circuit import Circuit, Scores, ends_of

MOST_DRAWN = 300
ENOUGH = 0.8  # the faithfulness that a circuit is usually asked to reach
_METHODS = {
    "relp": "relevance patching (RelP)",
    "gradient": "attribution patching",
    "integrated": "integrated gradients",
    "patch": "activation patching",
}
_PARTS = {
    r"a(\d+)\.h(\d+)": r"head \2 of layer \1",
    r"m(\d+)\.n(\d+)": r"neuron \2 of layer \1's MLP",
    r"m(\d+)": r"the MLP of layer \1",
    r"layers\.(\d+)\.output": r"the output of layer \1",
    "input": "the embedding",
    "logits": "the model's output",
}


def lead(circuit: Circuit) -> str:
    scores, count = circuit.scores, len(circuit.parts)
    parts = f"The strongest {count:,} of {counted(len(scores), scores.of.removesuffix('s'))}"
    if (share := circuit.faithfulness.get(count)) is None:
        return parts
    return f"{parts} {'carries' if count == 1 else 'carry'} {share:.0%} of the gap between corrupt and clean"


def caption(scores: Scores) -> str:
    steps = f" in {counted(scores.steps, 'step')}" if scores.steps else ""
    return printable(f"{scores.model}, scored by {_METHODS.get(scores.method, scores.method)}{steps}.")


def left_out(circuit: Circuit) -> str:
    return f"Only the strongest {MOST_DRAWN} are drawn." if len(circuit.parts) > MOST_DRAWN else ""


def metric(scores: Scores) -> str:
    """Stored scores may not say what their target was."""
    what = "the target's logit minus the contrast's, or minus the mean logit"
    if scores.target is not None:
        rival = "the mean logit" if scores.contrast is None else f"that of {quoted(scores.contrast)}"
        own = f"the logit of {quoted(scores.target)} minus {rival}"
        what = own if scores.prompts == 1 else f"a difference of logits (in the first pair, {own})"
    mean = f", as a mean over {scores.prompts:,} pairs of prompts" * (scores.prompts > 1)
    ends = f"{scores.m_clean:+.3f} clean and {scores.m_corrupt:+.3f} corrupt"
    return f"The task is to predict the next token. The metric is {what}{mean}: {ends}."


def prompts(scores: Scores) -> list[tuple[str, list[str], list[str]]]:
    """Of the task's first row: the name and the tokens of each prompt that is known, and the other's tokens."""
    both = (("clean", scores.tokens, scores.corrupt_tokens), ("corrupt", scores.corrupt_tokens, scores.tokens))
    return [(f"{'first ' * (scores.prompts > 1)}{name}".capitalize(), own, other) for name, own, other in both if own]


def task_lines(scores: Scores) -> list[str]:
    """For a terminal or a plot. The end of a long prompt is shown."""
    texts = ((name, "".join(tokens)) for name, tokens, _ in prompts(scores))
    return [metric(scores), *(f"{name}: {'…' * (len(text) > 200)}{printable(text[-200:])}" for name, text in texts)]


def effect(scores: Scores) -> str:
    where = ", at that token alone," if scores.by_token else " alone"
    estimate = "" if scores.method == "patch" else " These are estimates."
    how = f"how far the metric falls when that part{where} takes its value from the corrupt run"
    return f"A score is a patching effect: {how}.{estimate}"


def meaning(name: str) -> str:
    """A node's, a neuron's or a layer's name, spelt out."""
    return next((match.expand(words) for form, words in _PARTS.items() if (match := re.fullmatch(form, name))), name)


def notation(names: list[str]) -> str:
    """How to read the names, by the first of each kind among them."""
    nodes = [end for name in names for end in ends_of(name)[:2]]
    firsts = (next((node for node in nodes if re.fullmatch(form, node)), None) for form in list(_PARTS)[:3])
    named = listed([f"{name} is {meaning(name)}" for name in firsts if name])
    edges = " An edge a->b is what a writes and b reads; <q>, <k> and <v> mark a head's query, key and value."
    return (f"{named}, counting from 0." * bool(named) + edges * any("->" in name for name in names)).strip()


def enough(circuit: Circuit) -> str:
    """How many parts it takes to reach `ENOUGH`, between the sizes that were measured on a logarithmic axis."""
    points, noun = sorted(circuit.faithfulness.items()), circuit.scores.of.removesuffix("s")
    if points[0][1] >= ENOUGH:
        return f"{ENOUGH:.0%} is reached by {counted(points[0][0], noun)}, the fewest that were measured."
    for (few, low), (many, high) in pairwise(points):
        if high >= ENOUGH:
            size = math.ceil(few * (many / few) ** ((ENOUGH - low) / (high - low)))
            if size >= many:
                return f"{ENOUGH:.0%} is reached by {counted(many, noun)}."
            measured = f"between the measured {few:,} ({low:.0%}) and {many:,} ({high:.0%})"
            check = f"To measure that, give --size {size} or sizes=[{size}]."
            return f"{ENOUGH:.0%} takes about {counted(size, noun)}, going by the line {measured}. {check}"
    return f"{ENOUGH:.0%} is not reached by {counted(points[-1][0], noun)}, the most that were measured."
