"""What the methods and a run are called, in the terminal and in the figure."""

from collections.abc import Mapping
from typing import Any

from headwise.services import printable

METHODS = {
    "attnlrp": "AttnLRP",
    "cplrp": "CP-LRP",
    "gradient_x_input": "gradient x input",
    "rollout": "attention rollout",
    "random": "random",
}


def caption(result: Mapping[str, Any]) -> str:
    """One line that says what `Evaluation.to_dict` is about."""
    score = {"centered": "centered logit", "logit": "logit", "contrast": "difference of logits"}[result["score_kind"]]
    deletion = {"zero": "embeddings set to zero", "remove": "tokens removed"}[result["deletion"]]
    intervals = f"{result['confidence']:.0%} intervals"
    return f"{printable(result['model'])}: {result['prompts']} prompts, {score}, {deletion}, {intervals}"
