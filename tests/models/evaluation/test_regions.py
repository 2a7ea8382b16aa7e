"""`evaluate` on images."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import headwise as hw
from headwise_models import evaluate, load
from models.heads.restated import save_classifier
from support import relative_error, run_command

IMAGES = list(np.random.default_rng(0).integers(256, size=(2, 30, 40, 3), dtype=np.uint8))
# ViT drops a row of pixels. Swin has 19 x 10 patches, the last of them part filler, and so regions of 2 x 2 patches.
CASES = {"ViT": ({}, (4, 2)), "Swin": ({"image_size": (37, 19)}, (4, 4))}


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    folder, (options, region) = tmp_path_factory.mktemp(request.param), CASES[request.param]
    peer = save_classifier(request.param, folder, **options)
    peer.set_attn_implementation("eager")
    return load(folder, dtype="float64"), peer, region


def restated_curves(model, peer, region, image):
    x, target = torch.tensor(hw.to_numpy(model.preprocess(image))).requires_grad_(), model.explain(image).target_id
    corners = [(top, left) for top in range(0, x.shape[2], region[0]) for left in range(0, x.shape[3], region[1])]
    masks = torch.zeros(len(corners), 1, *x.shape[2:])
    for mask, (top, left) in zip(masks, corners, strict=True):
        mask[:, top : top + region[0], left : left + region[1]] = 1

    def score(pixels):
        logits = peer(pixel_values=pixels).logits
        return logits[:, target] - logits.mean(1)

    def integrated(scales):
        points = x * torch.tensor(scales)[:, None, None, None]
        return (torch.autograd.grad(score(points).sum(), points)[0].sum(0) * x * masks).sum((1, 2, 3))

    def of_patches(patches):
        (high, wide), values = model.pipeline.processor.patch_size, np.zeros(len(corners))
        for (row, col), value in np.ndenumerate(patches):
            values[corners.index((row * high // region[0] * region[0], col * wide // region[1] * region[1]))] += value
        return values

    values = {
        "attnlrp": of_patches(model.explain(image, attention="attnlrp", residual_gamma=0, gamma=0.25).relevance),
        "reslrp": of_patches(model.explain(image, attention="attnlrp", residual_gamma=1, gamma=0.25).relevance),
        "gradient_x_input": integrated([1.0]),
        "integrated_gradients": integrated((np.arange(16) + 0.5) / 16),
        "occlusion": (score(x) - score(x * (1 - masks))).round(decimals=12),
        "center": np.array([-math.dist(corner, np.divide(corners[-1], 2)) for corner in np.array(corners)]),
    }
    if peer.config.model_type == "vit":
        layers = [(a[0].mean(0) + torch.eye(13)) / 2 for a in peer(pixel_values=x, output_attentions=True).attentions]
        values["rollout"] = of_patches((layers[1] @ layers[0])[0, 1:].reshape(3, 4).detach().numpy())
        del values["center"]  # its regions are not square
    for name, own in values.items():
        falling = sorted(range(len(corners)), key=lambda place, own=own: -round(own[place].item(), 12))
        counts = [math.floor(step * len(corners) / 4 + 0.5) for step in range(5)]
        gone = torch.stack([masks[order[:count]].sum(0) for order in (falling, falling[::-1]) for count in counts])
        yield name, score(x * (1 - gone)).reshape(2, 5).detach().numpy()


def test_curves_match_a_plain_loop_over_transformers(saved):
    expected = dict(restated_curves(*saved, IMAGES[1]))
    found = evaluate(saved[0], IMAGES, methods=list(expected), steps=4)
    for method, curves in expected.items():
        assert relative_error(np.array([found.most_first[method][1], found.least_first[method][1]]), curves) < 1e-5, (
            method
        )


def test_the_command_takes_images_or_a_file_of_paths(saved, tmp_path):
    model, paths = saved[0], [tmp_path / f"{index}.png" for index in range(2)]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    expected, options = evaluate(model, IMAGES, steps=2), ("--steps", 2, "--dtype", "float64", "--json")
    assert ("rollout" in expected.methods) == (saved[1].config.model_type == "vit")
    assert "2 images" in expected.caption
    ran = run_command("evaluate", model.name, *paths, *options, "--png", tmp_path / "curves.png")
    assert json.loads(ran.stdout) == expected.to_dict()
    (tmp_path / "in.txt").write_text(f"{paths[0]}\n{tmp_path / 'gone.png'}\n{paths[1]}\n")
    ran = run_command("evaluate", model.name, "--input", tmp_path / "in.txt", *options)
    assert (ran.exit_code, "line 2: the image" in ran.stderr) == (1, True)
    assert json.loads(ran.stdout) == expected.to_dict()


def test_what_is_for_text_is_refused(saved, tiny):
    for prompts, options, message in (
        (None, {}, "images of your own"),
        (IMAGES, {"deletion": "remove"}, "must be 'zero'"),
        (IMAGES, {"methods": ["recency"]}, "baseline for a text"),
        (IMAGES, {"evidence": ["a", "b"]}, "does not go with an image"),
    ):
        with pytest.raises(hw.HeadwiseError, match=message):
            evaluate(saved[0], prompts, **options)
    assert "takes no IMAGES" in run_command("evaluate", tiny, "a.png", "b.png").stderr
