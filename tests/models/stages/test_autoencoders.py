"""Autoencoders that SAELens wrote, against its own outputs, and their relevance against headwise_torch."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import headwise as hw
from headwise_models import (
    Activation,
    Apply,
    CheckpointError,
    ModelNotFoundError,
    Set,
    SparseAutoencoder,
    UnsupportedModelError,
    load,
)
from models.checkpoints.test_hub import NAME, hub  # noqa: F401 (a fixture)
from models.stages import hooked
from models.stages.test_targets import CLOSE, EXACT, NO_EPSILON
from support import DEVICES, ROOT, relative_error
from tiny_models import edit_json

DATA = Path(os.environ.get("HEADWISE_SAE_LENS_DATA", ROOT / "tests" / "data" / "sae_lens"))
CASES, THEIRS = sorted(os.listdir(DATA / "autoencoders")), load_file(DATA / "outputs.safetensors")
IDS, OUTPUT = THEIRS["ids"][0].tolist(), "layers.0.output"
FLOAT32 = 1e-4  # SAELens ran in float32


@cache
def model_of(family, device="reference", dtype="float64"):
    return load(DATA / family, device=device, dtype=dtype)


def opened(case, **options):
    return SparseAutoencoder.load(DATA / "autoencoders", case, **options)


@pytest.fixture
def changed(tmp_path):
    """A copy of a case with some settings changed. With `flat`, it is spelled as before SAELens 6."""

    def change(case, flat=False, tensors=None, **settings):
        folder = shutil.copytree(DATA / "autoencoders" / case, tmp_path / str(len(os.listdir(tmp_path))))
        if flat:
            sizes = {key: json.loads((folder / "cfg.json").read_text())[key] for key in ("d_in", "d_sae")}
            (folder / "cfg.json").write_text(json.dumps(sizes | {"lr": 0.1, "wandb_id": None}))
        edit_json(folder / "cfg.json", **settings)
        state = load_file(folder / "sae_weights.safetensors")
        state = {name: x for name, x in (state | (tensors(state) if tensors else {})).items() if x is not None}
        save_file(state, folder / "sae_weights.safetensors")
        return folder

    return change


def features_of(sae, family="GPT2"):
    return model_of(family).run(IDS, edit=Apply(sae.stage, sae), read=sae.features_stage)[sae.features_stage]


@pytest.mark.parametrize("case", CASES)
def test_features_and_their_ablation_are_those_of_sae_lens(case, device):
    sae = opened(case)
    model, edit, expected = (
        model_of(sae.config["model_name"], device),
        Apply(sae.stage, sae),
        THEIRS[f"{case}.features"],
    )
    out = model.run([IDS, IDS[:3]], edit=edit, read=sae.features_stage)
    assert 0 < np.count_nonzero(expected) < expected.size
    assert relative_error(out[sae.features_stage][:1], expected) < FLOAT32
    assert relative_error(out[sae.features_stage][1, -3:], expected[0, :3]) < FLOAT32
    assert relative_error(out.logits, model.run([IDS, IDS[:3]]).logits) < 1e-12
    edits = [edit, Set(sae.features_stage, 0, units=int(expected.sum((0, 1)).argmax()))]
    if sae.stage.endswith("attention_residual"):  # TransformerLens's bridge changes only what the MLP reads of it
        edits = Set("m1", model.run(IDS, edit=edits, read="m1")["m1"])
    ablated = model.logits([IDS], edit=edits)
    assert relative_error(ablated, THEIRS[f"{case}.ablated"]) < FLOAT32 < relative_error(ablated, model.logits([IDS]))


def restated(sae, source):
    """The features and the reconstruction, in torch. headwise_torch holds a deviation and a comparison constant."""
    w, config = {name: torch.tensor(x).double() for name, x in sae.state_dict().items()}, sae.config
    x, mean, scale, divisor, norms = source, 0, 1, 1, 1
    if config["normalize_activations"] == "layer_norm":
        mean, scale = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        divisor = scale + 1e-5
    elif config["normalize_activations"] == "constant_norm_rescale":
        divisor = scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
    norms = w["W_dec"].norm(dim=1) if config.get("rescale_acts_by_decoder_norm") else 1
    before = (((x - mean) / divisor - config["apply_b_dec_to_input"] * w["b_dec"]) @ w["W_enc"] + w["b_enc"]) * norms
    active = (before > 0) & (before > w.get("threshold", 0))
    features = before * (active & (before >= before.topk(config.get("k", 12)).values[..., -1:]))
    output = features / norms @ w["W_dec"] + w["b_dec"]
    if "transcoder" not in config["architecture"]:
        return features, output * scale + mean
    return features, output + (source @ w["W_skip"].T if "W_skip" in w else 0)


@pytest.mark.parametrize(
    ("case", "stage"),
    [
        *((case, OUTPUT) for case in ("standard", "topk", "layer_norm", "rescaled", "centered")),
        ("heads", "layers.0.attention.context"),
        ("neurons", "layers.0.mlp.activation"),
        *((case, "layers.1.mlp.down_proj") for case in ("skip", "parallel", "folded")),
    ],
)
def test_relevance_goes_through_the_features_and_the_error_keeps_its_share(case, stage):
    is_transcoder, seen = stage.endswith("down_proj"), {}
    hook = {"hook_name": "blocks.0.hook_resid_post"} if is_transcoder or case == "centered" else {"hook_name": None}
    sae, peer = opened(case, **hook), transformers.AutoModelForCausalLM.from_pretrained(DATA / "GPT2").double()

    def replace(x):
        source = seen["source"] if is_transcoder else x - (case == "centered") * x.mean(-1, keepdim=True)
        seen["features"], output = restated(sae, source)
        seen["error"] = (x - output).detach()
        return output + seen["error"]

    hooks = [(OUTPUT, lambda x: seen.update(source=x) or x), (stage, replace)]
    expected = hooked.run(model_of("GPT2"), peer, IDS, hooked.logit(2), [stage], hooks)
    on_error = (expected.on_stages[stage] / expected.values[stage] * seen["error"][0].numpy()).sum()
    token, unit = divmod(int(seen["features"].argmax()), 12)
    of_feature = hooked.run(model_of("GPT2"), peer, IDS, lambda *_: seen["features"][0, token, unit], edits=hooks)
    for device, options in zip(DEVICES, ({"exact": NO_EPSILON}, {"recompute": True}, {}), strict=True):
        options |= {"edit": Apply(stage, sae)}
        e = model_of("GPT2", device).explain(IDS, target=2, score="logit", read=f"{stage}*", **options)
        assert relative_error(e.relevance, expected.relevance) < CLOSE
        assert e.stage_relevance[stage].sum() - e.stage_relevance[f"{stage}.reconstruction"].sum() == pytest.approx(
            on_error
        )
        target = Activation(f"{stage}.features", unit=unit, token=token)
        e = model_of("GPT2", device).explain(IDS, target=target, **options)
        assert e.score == pytest.approx(of_feature.score)
        assert relative_error(e.relevance, of_feature.relevance) < CLOSE


@pytest.mark.parametrize("case", ["rescaled", "rms_norm", "skip"])
def test_the_account_of_a_model_without_biases_leaves_nothing_over(case):
    sae = opened(case)
    account = model_of("Gemma2").explain(IDS, edit=Apply(sae.stage, sae), recompute=True).account
    assert abs(account.biases) < EXACT < abs(account.edits)


@pytest.mark.parametrize("case", ["standard", "transcoder", "heads"])
def test_generation_changes_only_with_a_feature(case, device):
    sae, model = opened(case), model_of("GPT2", device)
    edit, plain = [Apply(sae.stage, sae)], model.generate(IDS, 6, stop_at_eos=False)
    assert model.generate(IDS, 6, edit=edit, stop_at_eos=False) == plain
    edit.append(Set(sae.features_stage, np.linspace(-20, 30, 12)))
    new = model.generate(IDS, 6, edit=edit, stop_at_eos=False).token_ids
    assert model.run(IDS + new[:-1], read="logits", edit=edit)["logits"][0, 6:].argmax(axis=1).tolist() == new


@pytest.mark.parametrize("case", ["heads", "neurons", "parallel", "centered"])
@pytest.mark.parametrize("device", ["numpy", "torch"])
def test_the_float32_kernels_agree(case, device):
    sae = opened(case)
    edit = [Apply(sae.stage, sae), Apply("a1.h1", hw.Linear(4, 4, seed=0)), Set(sae.features_stage, 0.5, units=1)]
    read, family = [sae.features_stage, "a1.h1.*", "*.weights"], sae.config["model_name"]
    found, expected = (
        model.explain_batch([IDS, IDS[:3]], targets=[2, 2], edit=edit, read=read)[1]
        for model in (model_of(family, device, "float32"), model_of(family))
    )
    assert relative_error(found.relevance, expected.relevance) < FLOAT32
    assert all(relative_error(found.stage_relevance[name], x) < FLOAT32 for name, x in expected.stage_relevance.items())


@pytest.mark.parametrize("device", ["numpy", "torch"])
def test_a_16_bit_model_keeps_its_outputs_and_k_features(device):
    sae, model = opened("layer_norm"), model_of("GPT2", device, "bfloat16")
    sae.load_state_dict(sae.state_dict() | {"W_enc": np.zeros((8, 12)), "b_enc": np.ones(12)})  # all are tied
    e = model.explain(IDS, edit=Apply(sae.stage, sae), read=sae.features_stage)
    assert e.score == pytest.approx(model.explain(IDS).score, rel=0.02)
    assert e.activations[sae.features_stage].tolist() == [[1] * 4 + [0] * 8] * 7


def test_one_head_has_an_autoencoder_of_its_own(changed):
    def narrower(w):
        return {"W_enc": w["W_enc"][:4].copy(), "W_dec": w["W_dec"][:, :4].copy(), "b_dec": w["b_dec"][:4]}

    sae = SparseAutoencoder.load(changed("heads", tensors=narrower, d_in=4), hook_head_index=1)
    head = torch.tensor(model_of("GPT2").run(IDS, read="a0.h1")["a0.h1"])
    assert sae.stage == "a0.h1"
    assert relative_error(features_of(sae), restated(sae, head)[0]) < EXACT


def test_files_of_earlier_versions_give_the_same_features(changed):
    def check(case, family="GPT2", tensors=None, **settings):
        sae = SparseAutoencoder.load(changed(case, True, tensors, **settings))
        assert relative_error(features_of(sae, family), THEIRS[f"{case}.features"]) < FLOAT32

    # These were trained on a centered stream, and do not say so.
    check("centered", hook_point="blocks.0.hook_resid_pre", tensors=lambda _: {"scaling_factor": np.ones(12, "f")})
    check("centered", hook_name="blocks.0.hook_resid_pre", sae_lens_training_version="3.13.0")
    check("not_centered", "Gemma2", hook_point="blocks.1.hook_resid_pre", apply_b_dec_to_input=False)
    check(
        "standard", hook_name="blocks.0.hook_resid_post", sae_lens_training_version="5.1.0", normalize_activations=False
    )
    check("standard", hook_name="transformer.h.0", model_class_name="AutoModelForCausalLM")
    top_k = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 4}, "normalize_activations": "layer_norm"}
    check("layer_norm", hook_name="blocks.0.hook_attn_out", **top_k)
    check(
        "jumprelu",
        tensors=lambda w: {"threshold": None, "log_threshold": np.log(np.maximum(w["threshold"], 1e-30))},
        architecture="jumprelu",
        hook_name="blocks.0.hook_mlp_out",
    )


def test_a_scaling_factor_that_was_not_folded_in_is_given(changed):
    def unfolded(w):
        return {"W_enc": w["W_enc"] / 4, "W_dec": w["W_dec"] * 4, "b_dec": w["b_dec"] * 4}

    folder = changed("standard", tensors=unfolded, normalize_activations="expected_average_only_in")
    outs = [
        model_of("GPT2").run(IDS, edit=Apply(OUTPUT, sae), read=f"{OUTPUT}.*")
        for sae in (SparseAutoencoder.load(folder, norm_scaling_factor=4), opened("standard"))
    ]
    assert all(relative_error(outs[0][name], outs[1][name]) < EXACT for name in outs[1])


def test_only_the_chosen_folder_comes_from_the_hub(hub):  # noqa: F811
    hub.push(DATA / "autoencoders")
    assert relative_error(features_of(SparseAutoencoder.load(NAME, "topk")), THEIRS["topk.features"]) < FLOAT32
    assert set(hub.asked) == {"topk/cfg.json", "topk/sae_weights.safetensors"}
    with pytest.raises(ModelNotFoundError, match=r"has no cfg.json.*subfolder"):
        SparseAutoencoder.load(NAME)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"architecture": "gated"}, UnsupportedModelError, "architecture='gated'"),
        ({"architecture": "batchtopk", "topk_threshold_lr": 0.1}, UnsupportedModelError, "architecture='batchtopk'"),
        ({"normalize_activations": "covariance_whitening"}, UnsupportedModelError, "normalize_activations="),
        ({"normalize_activations": "expected_average_only_in"}, UnsupportedModelError, "norm_scaling_factor"),
        ({"reshape_activations": "other"}, UnsupportedModelError, "reshape_activations="),
        ({"novel": 2}, UnsupportedModelError, "the setting 'novel'"),
        ({"flat": True, "activation_fn_str": "tanh-relu"}, UnsupportedModelError, "activation_fn='tanh-relu'"),
        ({"flat": True, "finetuning_scaling_factor": True}, UnsupportedModelError, "finetuning_scaling_factor"),
        ({"flat": True, "activation_fn": "topk", "activation_fn_kwargs": {"signed": True}}, CheckpointError, "signed"),
        ({"flat": True, "hook_point": "blocks.0.attn.hook_z"}, UnsupportedModelError, "fold_value_biases"),
        (
            {"metadata": {"hook_name": "blocks.0.attn.hook_q"}},
            UnsupportedModelError,
            "hook_name='blocks.0.attn.hook_q'",
        ),
        ({"metadata": {"hook_name": "blocks.0.ln2.hook_normalized"}}, UnsupportedModelError, "inside a norm"),
        ({"metadata": {"hook_name": "hook_embed", "hook_head_index": 1}}, UnsupportedModelError, "hook_head_index"),
        ({"metadata": [1]}, CheckpointError, "metadata must be an object"),
        ({"architecture": "topk", "k": 13}, CheckpointError, "only 12 features"),
        ({"architecture": "jumprelu"}, CheckpointError, "threshold has the shape.*missing"),
        ({"d_sae": 10**12}, CheckpointError, r"W_enc has the shape .*but it is \(8, 12\)"),
        ({"d_in": "8"}, CheckpointError, "d_in"),
        ({"tensors": lambda w: {"b_gate": w["b_enc"]}}, UnsupportedModelError, "the tensor 'b_gate'"),
        ({"tensors": lambda w: {"b_enc": w["b_enc"] * np.nan}}, CheckpointError, "b_enc holds NaN"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(changed, settings, error, message):
    with pytest.raises(error, match=message):
        SparseAutoencoder.load(changed("standard", **settings))


def test_a_wrong_place_is_refused_before_any_work():
    model = model_of("GPT2")
    with pytest.raises(hw.ShapeError, match="the stage is 6 wide, and does not fit"):
        model.stream(IDS, edit=Apply("layers.0.mlp.activation", opened("standard", hook_name=None)))
    for stage, kind in (("layers.1.output", "standard"), ("m0", "transcoder")):
        with pytest.raises(hw.ConfigError, match="was trained on"):
            model.stream(IDS, edit=Apply(stage, opened(kind)))
    with pytest.raises(hw.ConfigError, match="before TransformerLens 3"):
        model.stream(IDS, edit=Apply("m1", opened("transcoder", model_class_name="HookedTransformer")))
    with pytest.raises(hw.HeadwiseError, match="centre_writing_weights is no setting"):
        opened("standard", centre_writing_weights=True)
