"""Writes tiny models, autoencoders of them, and what SAELens computes with each. It needs the sae-lens package.

`python tests/models/stages/write_sae_lens_data.py tests/data/sae_lens` renews the stored ones, and `tox -e sae` runs
the tests on new ones.
"""

import itertools
import sys
from pathlib import Path

import sae_lens
import torch
import transformers
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from sae_lens.config import LoggingConfig, SAETrainerConfig
from sae_lens.registry import get_sae_class, get_sae_training_class
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

WIDTH, FEATURES, IDS = 8, 12, torch.tensor([[5, 9, 3, 14, 8, 11, 6]])
SIZES = {"vocab_size": 16, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 16, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = {"intermediate_size": 6, "num_key_value_heads": 1, "head_dim": 4}
MODELS = {"GPT2": {"n_inner": 6}, "GPTNeoX": {"intermediate_size": 6, "rotary_pct": 0.5}, "Gemma2": GROUPED}
CENTERED, FOLDED = {"center_writing_weights": True}, {"fold_ln": True}
TO_MLP = {"hook_name_out": "blocks.1.hook_mlp_out"}
# The model, the architecture, the hook, the settings, and the metadata. The first four are trained.
CASES = {
    "standard": ("GPT2", "standard", "blocks.0.hook_resid_post", {"normalize_activations": "expected_average_only_in"}),
    "jumprelu": ("GPT2", "jumprelu", "blocks.0.hook_mlp_out", {}),
    "topk": ("GPT2", "topk", "blocks.1.hook_resid_mid", {"k": 3}),
    "batchtopk": ("Gemma2", "batchtopk", "blocks.0.hook_mlp_out", {"k": 4}),
    "centered": ("GPT2", "standard", "blocks.0.hook_resid_pre", {}, CENTERED),
    "not_centered": ("Gemma2", "standard", "blocks.1.hook_resid_pre", {"apply_b_dec_to_input": False}, CENTERED),
    "embedding": ("Gemma2", "standard", "hook_embed", {}),
    "layer_norm": ("GPT2", "topk", "blocks.0.hook_attn_out", {"k": 4, "normalize_activations": "layer_norm"}),
    "rescaled": ("Gemma2", "jumprelu", "blocks.0.hook_attn_out", {"normalize_activations": "constant_norm_rescale"}),
    "heads": ("GPT2", "standard", "blocks.0.attn.hook_z", {"reshape_activations": "hook_z"}),
    "neurons": ("Gemma2", "topk", "blocks.0.mlp.hook_post", {"d_in": 6, "k": 5, "rescale_acts_by_decoder_norm": True}),
    "transcoder": ("GPT2", "transcoder", "blocks.1.ln2.hook_normalized", {}, TO_MLP),
    "folded": ("GPT2", "topk_transcoder", "blocks.1.mlp.hook_in", {"k": 3}, TO_MLP | FOLDED),
    "skip": ("Gemma2", "jumprelu_skip_transcoder", "blocks.1.mlp.hook_in", {}, TO_MLP),
    "rms_norm": ("Gemma2", "jumprelu_transcoder", "blocks.1.ln2.hook_normalized", {}, TO_MLP),
    "parallel": (
        "GPTNeoX",
        "skip_transcoder",
        "blocks.1.ln2.hook_normalized",
        {"normalize_activations": "layer_norm"},
        TO_MLP,
    ),
}


def save_model(family, folder):
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**SIZES | MODELS[family])
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def bridge(folder, processing):
    words = Tokenizer(models.WordLevel({str(index): index for index in range(16)}, "0"))
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    return SAETransformerBridge.boot_transformers(str(folder), device="cpu", tokenizer=tokenizer, **processing).eval()


def save_trained(model, architecture, settings, folder):
    hook, (kind, config) = settings["metadata"].hook_name, get_sae_training_class(architecture)
    with torch.no_grad():
        activations = model.run_with_cache(torch.randint(16, (32, 8)))[1][hook].flatten(0, 1)
    training = SAETrainerConfig(
        256 * 150, 256, lr=0.01, lr_end=0.01, logger=LoggingConfig(log_to_wandb=False), n_batches_for_norm_estimate=2
    )
    SAETrainer(training, kind(config(**settings)), itertools.repeat(activations)).fit().save_inference_model(folder)


def save_random(architecture, settings, folder):
    kind, config = get_sae_class(architecture)
    own = {"d_out": WIDTH, "apply_b_dec_to_input": False} if architecture.endswith("transcoder") else {}
    sae = kind(config(**settings | own))
    with torch.no_grad():
        for parameter in sae.parameters():
            parameter.normal_(std=0.5)
    sae.save_model(folder)


def outputs(model, sae):
    """With the autoencoder in place: its features, and the logits once the strongest is zero."""
    name = model.get_sae_hook_name(sae)
    with torch.no_grad(), model.saes([sae], use_error_term=True):
        cache = model.run_with_cache(IDS)[1]
        kept = torch.arange(FEATURES) != cache[name].sum((0, 1)).argmax()
        ablated = model.run_with_hooks(IDS, fwd_hooks=[(name, lambda features, hook: features * kept)])
    return {"features": cache[name], "ablated": ablated}


def main(root):
    torch.manual_seed(0)
    for family in MODELS:
        save_model(family, root / family)
    found = {"ids": IDS}
    for index, (case, (family, architecture, hook, settings, *more)) in enumerate(CASES.items()):
        processing = {key: value for key, value in dict(*more).items() if key not in TO_MLP}
        metadata = SAEMetadata(model_name=family, hook_name=hook, model_from_pretrained_kwargs=processing)
        metadata.hook_name_out = dict(*more).get("hook_name_out")
        model, folder = bridge(root / family, processing), root / "autoencoders" / case
        settings = {"d_in": WIDTH, "d_sae": FEATURES, "metadata": metadata} | settings
        save_trained(model, architecture, settings, folder) if index < 4 else save_random(
            architecture, settings, folder
        )
        found |= {f"{case}.{k}": x.contiguous() for k, x in outputs(model, sae_lens.SAE.load_from_disk(folder)).items()}
    save_file(found, root / "outputs.safetensors", {"sae-lens": sae_lens.__version__})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
