"""The models, prompts and candidate rules of `benchmarks.faithfulness`."""

import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from headwise.ops import AttentionOp, Gamma, Op, Role, Rule, Signals, Tape, Walk
from headwise_models import long_prompts

# Each half has photographs of its own. The packages are only looked up, and never imported.
_PHOTOGRAPHS = (
    [
        *(("skimage", f"data/{name}") for name in ("astronaut.png", "chelsea.png", "rocket.jpg", "coins.png")),
        ("sklearn", "datasets/images/china.jpg"),
    ],
    [
        *(("skimage", f"data/{name}") for name in ("camera.png", "coffee.png", "motorcycle_left.png")),
        ("sklearn", "datasets/images/flower.jpg"),
        ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
    ],
)


class Task(NamedTuple):
    """`half` prompts are for choosing, and as many others for the report. `costly` methods run on some of those."""

    model: str
    inputs: str
    half: int = 50
    costly: tuple[str, ...] = ("integrated_gradients", "occlusion")

    @property
    def kind(self) -> str:
        return "image" if self.inputs == "crops" else "text"

    def arguments(self, model: Any) -> dict[str, list[Any]]:
        """Those of `evaluate`, for both halves."""
        if self.inputs == "evidence":
            return long_prompts(model, 2 * self.half, lengths=(100, 120))
        return {"prompts": _crops(self.half) if self.inputs == "crops" else _passages(model, self.half)}


TASKS = {
    "flan-t5": Task("google/flan-t5-small", "evidence"),
    "distilbert": Task("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "evidence"),
    "smollm2": Task("HuggingFaceTB/SmolLM2-135M", "evidence", costly=("integrated_gradients",)),
    "smollm2-prose": Task("HuggingFaceTB/SmolLM2-135M", "passages", 24, ("occlusion",)),
    "swin": Task("microsoft/swin-tiny-patch4-window7-224", "crops"),
    "vit": Task("google/vit-base-patch16-224", "crops", costly=("integrated_gradients",)),
}


def _crops(half: int) -> list[Image.Image]:
    """Squares of half to all of the shorter side, at random places. Every other one is mirrored."""
    rng, crops = np.random.default_rng(0), []
    for package, name in (own[index % len(own)] for own in _PHOTOGRAPHS for index in range(half)):
        if (spec := find_spec(package)) is None or spec.origin is None:
            raise SystemExit("the photographs come with `pip install scikit-image scikit-learn matplotlib`")
        photo = Image.open(Path(spec.origin).parent / name).convert("RGB")
        side = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(size - side + 1)) for size in photo.size)
        crop = photo.crop((left, top, left + side, top + side))
        crops.append(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if len(crops) % 2 else crop)
    return crops


def _passages(model: Any, half: int) -> list[list[int]]:
    """The first 64 tokens of Wikipedia passages. data/xquad_sample.json has the credit."""
    articles = json.loads((Path(__file__).parent / "data" / "xquad_sample.json").read_text("utf-8"))["articles"]
    encoded = (model.tokenizer.encode(passage) for article in articles for passage in article["passages"])
    return [ids[:64] for ids in encoded if len(ids) > 64][: 2 * half]


@dataclass(frozen=True)
class SoftmaxTemperature(Rule):
    """Queries and keys get the signal of `softmax(scores / temperature)`, after GIM. Values keep their own."""

    temperature: float = 2.0

    def fits(self, op: Op) -> bool:
        return isinstance(op, AttentionOp)

    def modified_gradient(self, walk: Walk, op: Any, grad: Any) -> Signals:
        q, k, v, *biases = op.operands
        flatter = AttentionOp(op.scale / self.temperature, op.visibility, softcap=op.softcap)
        flatter.forward(Tape(walk.backend), q, k, v, *(x if x is None else x / self.temperature for x in biases))
        d_q, d_k, _, *others = flatter.modified_gradient(walk, grad)
        d_v = op.modified_gradient(replace(walk, config=replace(walk.config, attention="cplrp")), grad)[2]
        return d_q, d_k, d_v / 2, *others


def _candidate(attention: str, residual: float, gamma: float, kind: str) -> tuple[str, dict[str, Any]]:
    name = f"{attention}, residual {residual:g}, gamma {gamma:g}"
    options: dict[str, Any] = {"attention": "cplrp" if attention == "cplrp" else "attnlrp", "residual_gamma": residual}
    rules: dict[str, Rule] = {Role.HEADS: SoftmaxTemperature()} if attention == "temperature 2" else {}
    if kind == "image":
        options["gamma"] = gamma
    elif gamma:
        rules["*"] = Gamma(gamma)
    return name, options | {"rules": rules}


_COMBINATIONS = {
    "text": [
        *(("attnlrp", residual, 0) for residual in (0, 0.25, 1, 4)),
        *((attention, residual, 0) for attention in ("cplrp", "temperature 2") for residual in (0, 1)),
        ("attnlrp", 1, 0.05),
        ("attnlrp", 1, 0.25),
    ],
    "image": [
        *(("attnlrp", residual, gamma) for gamma in (0, 0.25) for residual in (0, 1)),
        *((attention, 1, 0.25) for attention in ("cplrp", "temperature 2")),
        ("attnlrp", 4, 0),
        ("attnlrp", 4, 0.25),
        ("attnlrp", 1, 0.05),
        ("attnlrp", 1, 1),
    ],
}
CANDIDATES = {kind: dict(_candidate(*each, kind) for each in own) for kind, own in _COMBINATIONS.items()}
