import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import headwise as hw
from headwise_models import load
from models.heads.restated import by_patch, relevance, save_classifier
from support import relative_error, run_command

EXACT = 1e-9  # float64 on both sides
PICTURE = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)


@pytest.fixture(scope="module", params=["ViT", "Swin"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_classifier(request.param, folder)


@pytest.fixture(scope="module")
def model(saved):
    return load(saved[0], dtype="float64")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ViT", {}),
        ("ViT", {"new_names": True, "qkv_bias": False, "num_channels": 1, "hidden_act": "gelu_new"}),
        ("Swin", {}),
        ("Swin", {"new_names": True, "qkv_bias": False, "use_absolute_embeddings": True, "mlp_ratio": 1.5}),
        ("Swin", {"image_size": (9, 9), "window_size": 4, "depths": [3], "num_heads": [2], "num_channels": 1}),
    ],
)
def test_logits_equal_transformers(tmp_path, device, rng, family, options):
    peer = save_classifier(family, tmp_path, **options)
    pixels = rng.normal(size=(2, peer.config.num_channels, *peer.config.image_size))
    expected = peer(torch.tensor(pixels)).logits.detach()
    assert relative_error(load(tmp_path, device=device).logits(pixels), expected) < 1e-5
    assert relative_error(load(tmp_path, device=device, dtype="float64").logits(pixels), expected) < EXACT


def test_swin_takes_any_size_that_fills_a_window_and_no_call_changes_it(tmp_path, rng):
    peer, model = save_classifier("Swin", tmp_path), load(tmp_path, dtype="float64")
    for size in [(17, 35), (33, 27), (17, 17), (33, 27)]:
        pixels = rng.normal(size=(1, 3, *size))
        fresh = type(peer).from_pretrained(tmp_path).double()  # a small picture turns transformers' shift off for good
        assert relative_error(model.logits(pixels), fresh(torch.tensor(pixels)).logits.detach()) < EXACT
    with pytest.raises(hw.ShapeError, match=r"at least \(17, 17\)"):
        model.logits(np.zeros((1, 3, 16, 40)))


@pytest.mark.parametrize("attention", ["attnlrp", "cplrp"])
@pytest.mark.parametrize(("gamma", "contrast"), [(0, None), (0.25, None), (3.0, 0)])
def test_relevance_equals_the_restated_rules(saved, device, attention, gamma, contrast):
    model = load(saved[0], device=device, dtype="float64")
    e = model.explain(PICTURE, target="GLAD", contrast=contrast, attention=attention, gamma=gamma)
    score, pixels = relevance(saved[1], model.preprocess(PICTURE), 2, contrast, attention=attention, gamma=gamma)
    assert e.score == pytest.approx(score, rel=EXACT)
    assert relative_error(e.relevance, by_patch(pixels, e)) < EXACT


@pytest.mark.parametrize("rule", ["epsilon", "gamma"])
def test_the_gradient_form_equals_the_rules_with_their_denominators(model, rule):
    e = model.explain(PICTURE, score="logit", gamma=0.25 * (rule == "gamma"))
    network = model.pipeline.engine.network
    config = hw.LRPConfig(epsilon=1e-15, bias_in_denominator=True, rule=rule)
    network.supports_lrp_rule = lambda rule: True  # attention offers only epsilon, whatever its projections do
    found = model.explain(PICTURE, score="logit", exact=config, gamma=0)
    del network.supports_lrp_rule
    assert relative_error(e.relevance, found.relevance) < EXACT


def test_recompute_gives_the_same_explanation(model):
    found, expected = model.explain(PICTURE, recompute=True), model.explain(PICTURE)
    for name in ("relevance", "layer_relevance", "head_relevance"):
        assert relative_error(getattr(found, name), getattr(expected, name)) < EXACT


def test_layers_and_heads_equal_what_passes_through_transformers(tmp_path):
    peer, model, passing = save_classifier("Swin", tmp_path), load(tmp_path, dtype="float64"), {}

    def tap(key, value):
        value.register_hook(lambda gradient: passing.__setitem__(key, (value * gradient).detach()))

    blocks = [block for stage in peer.swin.encoder.layers for block in stage.blocks]
    for index, block in enumerate(blocks):
        block.register_forward_hook(lambda _, inputs, output, index=index: tap(("layer", index), output[0]))
        block.attention.o_proj.register_forward_pre_hook(
            lambda _, inputs, index=index: tap(("heads", index), inputs[0])
        )
    e = model.explain(PICTURE)
    relevance(peer, model.preprocess(PICTURE), e.target_id, gamma=0.25)

    assert e.head_counts == [2, 2, 3, 3, 4, 4]
    for index, count in enumerate(e.head_counts):
        heads = passing["heads", index].unflatten(-1, (count, -1)).sum((0, 1, 3))
        assert relative_error(e.head_relevance[index, :count], heads) < EXACT
        side, layer = 2 ** (index // 2), e.layer_relevance[index]
        tokens = np.add.reduceat(np.add.reduceat(layer, range(0, 11, side)), range(0, 9, side), axis=1)
        assert relative_error(tokens.ravel(), passing["layer", index][0].sum(-1)) < EXACT


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(saved, model, dtype):
    e = load(saved[0], device="torch", dtype=dtype).explain(PICTURE, target=1)
    assert e.relevance.dtype == np.float32
    assert np.corrcoef(e.relevance.ravel(), model.explain(PICTURE, target=1).relevance.ravel())[0, 1] > 0.99


def test_the_dict_is_plain_json(model):
    e = model.explain(PICTURE, target="sad", contrast="glad")
    plain = e.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert (plain["format_version"], plain["target"], plain["contrast_id"], plain["gamma"]) == (1, "Sad", 2, 0.25)
    assert plain["relevance"] == e.relevance.tolist()
    assert sum(plain["account"].values()) == pytest.approx(e.score)


def test_the_png_colours_the_right_places(model, tmp_path):
    e = model.explain(np.full((60, 90, 3), 255, np.uint8))
    marked = np.zeros_like(e.relevance)
    marked[0, -1], marked[-1, 0] = 1, -1
    type(e)(**vars(e) | {"relevance": marked, "target": r"$\bad{$ <b>" + "\x1b[2J"}).save_png(tmp_path / "why.png")
    drawn = np.asarray(Image.open(tmp_path / "why.png").convert("RGB"), int)[:-70]  # without the legend
    warmth = drawn[..., 0] - drawn[..., 2]
    (red_row, red_col), (blue_row, blue_col) = (np.argwhere(sign * warmth > 100).mean(axis=0) for sign in (1, -1))
    assert red_row < blue_row
    assert red_col > blue_col > drawn.shape[1] / 2
    assert Image.open(io.BytesIO(e._repr_png_())).format == "PNG"


def test_the_command_gives_what_python_does(saved, tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "photo.png")
    options = ["--image", tmp_path / "photo.png", "--png", tmp_path / "why.png", "--target", "2", "--gamma", "0"]
    result = run_command("explain", saved[0], *options, "--json")
    assert json.loads(result.stdout) == load(saved[0]).explain(PICTURE, target=2, gamma=0).to_dict()
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")


def test_a_png_that_cannot_be_written_is_one_error(model, tmp_path):
    with pytest.raises(hw.FileError, match="cannot write"):
        model.explain(PICTURE).save_png(tmp_path / "absent" / "why.png")
    assert not list(tmp_path.iterdir())


def test_bad_requests_are_refused(model):
    with pytest.raises(hw.ShapeError, match=r"pixels must have shape \(N, 3, height, width\)"):
        model.logits(PICTURE[None] / 255)
    with pytest.raises(hw.DTypeError, match="preprocess"):
        model.logits(PICTURE.transpose(2, 0, 1)[None])
    with pytest.raises(hw.ShapeError, match="pixels"):
        model.logits(np.zeros((1, 3, 8, 13)))
    for gamma in (-1, float("nan"), "much"):
        with pytest.raises(hw.ConfigError, match="gamma"):
            model.explain(PICTURE, gamma=gamma)
