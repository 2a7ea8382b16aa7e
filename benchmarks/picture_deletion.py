"""`python -m benchmarks.picture_deletion MODEL PHOTO...`: does a map point at what the prediction needs?

A picture is cut into 14 x 14 cells. The quarter of them that a method ranks highest, and then the quarter that it ranks
lowest, is set to the model's mean colour, and the fall of the predicted label's centered logit is averaged over photos.
"""

import click
import numpy as np

import headwise as hw
from headwise.services import print_json, print_table
from headwise_models import load

_CELLS = 14
_METHODS = {
    "AttnLRP, gamma 0.25": {},
    "CP-LRP, gamma 0.25": {"attention": "cplrp"},
    "AttnLRP, gamma 0": {"gamma": 0},
}


@click.command(help=__doc__)
@click.argument("model_name")
@click.argument("photos", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print each photo's two falls as JSON.")
def main(model_name: str, photos: tuple[str, ...], as_json: bool) -> None:
    model, rng = load(model_name), np.random.default_rng(0)
    falls: dict[str, list[list[float]]] = {name: [] for name in (*_METHODS, "random")}
    for photo in photos:
        pixels, maps = hw.to_numpy(model.preprocess(photo)), {"random": rng.random((_CELLS, _CELLS))}
        for name, options in _METHODS.items():
            e = model.explain(photo, **options)
            maps[name] = e.relevance.reshape(_CELLS, len(e.relevance) // _CELLS, _CELLS, -1).sum(axis=(1, 3))
        for name, cells in maps.items():
            kept = np.array([cells < np.quantile(cells, 0.75), cells > np.quantile(cells, 0.25)])
            kept = kept.repeat(pixels.shape[2] // _CELLS, axis=1).repeat(pixels.shape[3] // _CELLS, axis=2)
            logits = hw.to_numpy(model.logits(pixels * kept[:, None]))
            falls[name].append((e.score - (logits[:, e.target_id] - logits.mean(axis=1))).tolist())
    if as_json:
        print_json(falls)
        return
    rows = []
    for name, pairs in falls.items():
        top, bottom = np.transpose(pairs)
        rows.append((name, f"{top.mean():.2f}", f"{bottom.mean():.2f}", f"{(top > bottom).sum()} of {len(photos)}"))
    print_table(("method", "fall without top", "fall without bottom", "top falls more"), rows)


if __name__ == "__main__":
    main()
