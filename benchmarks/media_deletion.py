"""Do the transformers engine's maps of images and sounds beat a random order?

    python -m benchmarks.media_deletion MODEL FILE... [--gamma G]...

The quarter of the input that a map ranks highest is greyed out, in an 8 x 8 grid, or silenced, in windows of 0.1 s.
transformers itself then scores the changed input. The figure is the fall of the explained number: the centered logit
of the top label, of an answer's next word or of each word of a transcript, or the cosine with the mirrored image.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np
import soundfile
import torch
import transformers
from PIL import Image, ImageOps

from headwise_models import load

_CELLS, _WINDOW_SECONDS, _SHARE, _RANDOM_ORDERS = 8, 0.1, 0.25, 3
_QUESTION = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is in the picture?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "The picture shows a"}]},
]
Maps = dict[float, Any]  # by gamma
Case = tuple[Maps, Callable[[Any], Any]]  # and from the parts to delete to the score of each map's row


def _centered(logits: torch.Tensor, targets: Any) -> Any:
    return (logits.gather(-1, torch.tensor(targets)[:, None])[:, 0] - logits.mean(-1)).numpy()


def _image_case(model: Any, peer: Any, processor: Any, path: str, gammas: list[float]) -> Case:
    image = Image.open(path).convert("RGB")
    mirrored, task = ImageOps.mirror(image), type(model).__name__
    found = {
        gamma: model.explain(_QUESTION, image=image, gamma=gamma)
        if task == "LanguageModel"
        else model.explain(image, gamma=gamma, **({"pair": mirrored} if task == "ImageEmbedder" else {}))
        for gamma in gammas
    }

    def score(deleted: Any) -> Any:
        mask = Image.fromarray(deleted.reshape(_CELLS, _CELLS)).resize(image.size, Image.Resampling.NEAREST)
        changed = Image.composite(Image.new("RGB", image.size, "grey"), image, mask)
        if task == "ImageEmbedder":
            first, second = peer(**processor(images=[changed, mirrored], return_tensors="pt")).pooler_output
            return torch.cosine_similarity(first, second, 0)[None].numpy()
        if task == "LanguageModel":
            text = processor.apply_chat_template(_QUESTION, continue_final_message=True)
            logits = peer(**processor(text=text, images=[changed], return_tensors="pt")).logits[:, -1]
        else:
            logits = peer(**processor(images=[changed], return_tensors="pt")).logits
        return _centered(logits, [found[gammas[0]].target_id])

    def by_cell(values: Any) -> Any:
        return np.asarray(Image.fromarray(values).resize((_CELLS, _CELLS), Image.Resampling.BOX)).reshape(1, -1)

    return {gamma: by_cell(e.image_relevance) for gamma, e in found.items()}, score


def _audio_case(model: Any, peer: Any, processor: Any, path: str, gammas: list[float]) -> Case:
    samples, rate = soundfile.read(path, dtype="float32")
    found = {gamma: model.explain_answer(audio=path, language="en", per_token=True, gamma=gamma) for gamma in gammas}
    first, count = found[gammas[0]], int(len(samples) / rate / _WINDOW_SECONDS)
    words = [index for index, token in enumerate(first.answer_tokens) if token.strip().isalpha()]

    def score(deleted: Any) -> Any:
        silenced = samples * ~deleted[np.arange(len(samples)) * count // len(samples)]
        features = processor(silenced, sampling_rate=rate, return_tensors="pt")
        logits = peer(**features, decoder_input_ids=torch.tensor([first.token_ids])).logits
        return _centered(logits[0, -len(first.answer_ids) :], first.answer_ids)[words]

    def by_window(values: Any) -> Any:
        return np.bincount(np.arange(len(values)) * count // len(values), values)

    return {
        gamma: np.array([by_window(e.steps[i].audio_relevance) for i in words]) for gamma, e in found.items()
    }, score


def _falls(maps: Maps, score: Callable[[Any], Any], rng: np.random.Generator) -> Iterator[tuple[str, list[float]]]:
    count = next(iter(maps.values())).shape[1]

    def top(values: Any) -> Any:
        return np.isin(np.arange(count), np.argsort(-values)[: round(_SHARE * count)])

    whole = score(np.zeros(count, bool))
    yield "random", np.mean([whole - score(top(rng.random(count))) for _ in range(_RANDOM_ORDERS)], axis=0).tolist()
    for gamma, rows in maps.items():
        yield f"gamma {gamma}", [float((whole - score(top(values)))[row]) for row, values in enumerate(rows)]


@click.command(help=__doc__)
@click.argument("name")
@click.argument("files", nargs=-1, required=True)
@click.option("--gamma", "gammas", type=float, multiple=True, help="By default, the model's own.")
@click.option("--json", "as_json", is_flag=True, help="Print each fall as JSON.")
def main(name: str, files: tuple[str, ...], gammas: tuple[float, ...], as_json: bool) -> None:
    options = {"do_image_splitting": False} if "SmolVLM" in name else {}
    peer = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0]).from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name, **options)
    model, falls = load(peer.float(), tokenizer=processor, engine="transformers"), dict[str, list[float]]()
    case, rng = _image_case if peer.main_input_name != "input_features" else _audio_case, np.random.default_rng(0)
    with torch.no_grad():
        for path in files:
            for order, values in _falls(*case(model, peer, processor, path, [*gammas] or [None]), rng):
                falls.setdefault(order.replace("gamma None", "relevance"), []).extend(values)
    if as_json:
        click.echo(json.dumps(falls))
        return
    for order, values in falls.items():
        wins = np.greater(values, falls["random"]).sum()
        click.echo(f"{order:12} mean fall {np.mean(values):6.3f}; above random in {wins} of {len(values)}")


if __name__ == "__main__":
    main()
