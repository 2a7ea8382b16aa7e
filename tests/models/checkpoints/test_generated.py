"""Whatever transformers, PEFT and sentence-transformers save loads with their outputs, or is refused with the reason.

Both sides run in float64. transformers still works out RoPE and some norms in float32, which sets the tolerance.
"""

import copy
import random
import re
import warnings
from pathlib import Path

import peft
import pytest
import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers.sentence_transformer import modules

from headwise_models import CheckpointError, SentenceEmbedder, UnsupportedModelError, load
from models.checkpoints.random_models import FAMILIES, build, error_of, options_of, perturb, their_outputs
from support import relative_error
from tiny_models import edit_json, save_byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:ignoring config options")
CLOSE = 5e-5
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(1, 5))]
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float64}
# A refusal may name an option by its other spelling.
SPELLINGS = {"rope_parameters": "rope|rota", "feed_forward_proj": "feed_forward_proj|dense_act_fn"}


def check(given, peer, expected, reasons, **options):
    """Return whether it loaded. A refusal must name one of `reasons`."""
    try:
        model = load(given, device="numpy", dtype="float64", **options)
    except UnsupportedModelError as error:
        message = str(error).partition(": ")[2] or str(error)
        assert any(re.search(SPELLINGS.get(reason, reason), message, re.I) for reason in reasons), message
        return False
    assert error_of(model, peer, expected) < CLOSE
    return True


def reload(peer, folder):
    return type(peer).from_pretrained(folder, **EAGER).eval()


def save(peer, folder, rng):
    options = {"save_original_format": rng.random() < 0.5, "max_shard_size": rng.choice(["20KB", "1GB"])}
    peer.to(rng.choice([torch.float32, torch.bfloat16, torch.float16])).save_pretrained(folder, **options)
    if peer.main_input_name == "pixel_values":
        edit_json(folder / "preprocessor_config.json", size=peer.config.image_size)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saves(family, seed, tmp_path):
    rng, options, loaded = random.Random(f"{family}{seed}"), options_of(family), 0
    for attempt in range(40):
        chosen = {name: rng.choice(options[name]) for name in rng.sample(sorted(options), rng.randint(1, 4))}
        head, folder = rng.choice(FAMILIES[family][1]), tmp_path / str(attempt)
        try:
            save(peer := build(family, head, **chosen), folder, rng)
            expected = their_outputs(peer := reload(peer, folder))
        except Exception:  # transformers itself does not take these options together
            continue
        print(head, chosen)
        loaded += check(folder, peer, expected, chosen)
        check(peer, peer, expected, chosen)
        if loaded == (8 if seed else 2):
            return
    pytest.fail(f"only {loaded} of {attempt + 1} loaded")


TASK_TYPES = {
    "ForCausalLM|LMHeadModel|(Gemma3|Qwen3_5)ForConditional": "CAUSAL_LM",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "Model": "FEATURE_EXTRACTION",
}
LORA_OPTIONS = [
    {"use_rslora": True},
    {"use_dora": True},
    {"bias": "all"},
    {"bias": "lora_only"},
    {"lora_bias": True},
    {"alpha_pattern": {r".*1\..*": 3}},
    {"rank_pattern": {r".*0\..*": 1}},
    {"init_lora_weights": "pissa"},
    {"ensure_weight_tying": True},
    {"trainable_token_indices": [7]},
]


def adapt(base, rng):
    """A PEFT model with a random LoRA, and the options that it has."""

    def names(*kinds):
        found = {path.rpartition(".")[2] for path, module in base.named_modules() if isinstance(module, kinds)}
        return sorted(name for name in found if not name.isdecimal())

    linear = names(torch.nn.Linear, transformers.Conv1D, torch.nn.Embedding)
    task = next((task for ending, task in TASK_TYPES.items() if re.search(ending, type(base).__name__)), None)
    options = {"target_modules": rng.choice(["all-linear", rng.sample(linear, 2), rng.sample(linear, 4)])}
    options |= {"task_type": rng.choice([task, task, None]), "r": 2}
    if rng.random() < 0.3:
        options["modules_to_save"] = [rng.choice([*linear, *names(torch.nn.LayerNorm)])]
    for option in rng.sample(LORA_OPTIONS, rng.randrange(3)):
        options |= copy.deepcopy(option)  # PEFT adds to the patterns
    if base.main_input_name == "input_ids" and rng.random() < 0.2:
        base.resize_token_embeddings(70, mean_resizing=False)
    return perturb(peft.get_peft_model(base, peft.LoraConfig(**options))).eval(), options


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_what_peft_saves(family, seed, tmp_path):
    rng, loaded = random.Random(f"{family}{seed}"), 0
    for attempt in range(40):
        folder, heads = tmp_path / str(attempt), FAMILIES[family][1]
        head, ties = rng.choice([heads[0], *heads]), {"tie_word_embeddings": family == "Bart" or rng.random() < 0.5}
        save(base := build(family, head, **ties if family not in ("ViT", "Swin") else {}), folder / "base", rng)
        try:
            peer, options = adapt(reload(base, folder / "base"), rng)
            is_longer = getattr(peer.config.get_text_config(), "vocab_size", None) == 70
            peer.save_pretrained(folder / "adapter", save_embedding_layers=is_longer or "auto")
            expected = their_outputs(peer)
        except Exception:  # PEFT itself does not take these options together
            continue
        saved = load_file(folder / "adapter/adapter_model.safetensors").values()
        if is_longer and not any(70 in tensor.shape for tensor in saved):  # PEFT has left the new tokens out
            continue
        print(head, ties, options)
        reasons = [*options, "target_parameters", "both stacks share", "convolution", *["new rows"] * is_longer]
        loaded += check(folder / "adapter", peer, expected, reasons)
        check(peer, peer, expected, reasons)
        if loaded == (5 if seed else 1):
            return
    pytest.fail(f"only {loaded} of {attempt + 1} loaded")


TEXTS = ["a cat", "Two dogs barked."]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def save_body(family, head, folder, template):
    build(family, head, vocab_size=256, num_labels=1, pad_token_id=93).save_pretrained(folder)
    save_byte_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", pad_token="~")
    if template:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def embedder(rng, folder):
    """A SentenceTransformer, the folder that has it, and the reasons for which it may be refused."""
    family = rng.choice(["Bert", "ModernBert", "Qwen3", "GPT2", "Mistral"])
    head = rng.choice(["Model", FAMILIES[family][1][2 if "Bert" in family else 0]])
    reasons = ["chat template"] * (rng.random() < 0.2)
    body = save_body(family, head, folder / "body", bool(reasons))
    if rng.random() < 0.4:
        return sentence_transformers.SentenceTransformer(body, device="cpu"), body, reasons
    parts = [modules.Transformer(body), modules.Pooling(24, rng.choice(modules.Pooling.POOLING_MODES))]
    extras = {"Dense": modules.Dense(24, 24), "LayerNorm": modules.LayerNorm(24)}
    extras |= {"Sigmoid": modules.Dense(24, 24, activation_function=torch.nn.Sigmoid())}
    for name in rng.choice([[], [], ["Dense"], ["Dense"], ["LayerNorm"], ["Sigmoid"]]):
        parts, reasons = [*parts, extras[name]], reasons + [name] * (name != "Dense")
    parts += [modules.Normalize()] * rng.randrange(2)
    options = rng.choice([{}, {"truncate_dim": 5}, {"prompts": {"q": "Q: "}, "default_prompt_name": "q"}])
    peer = sentence_transformers.SentenceTransformer(modules=parts, device="cpu", **options)
    peer.save(str(folder / "saved"), create_model_card=False)
    return peer, folder / "saved", reasons


@pytest.mark.parametrize("seed", SEEDS)
def test_what_a_sentence_transformer_saves(seed, tmp_path):
    rng = random.Random(seed)
    for attempt in range(12):
        peer, folder, reasons = embedder(rng, tmp_path / str(attempt))
        expected = peer.double().encode(TEXTS, convert_to_tensor=True)
        for given in (folder, peer)[: 1 + (attempt % 3 == 0)]:
            if reasons:
                with pytest.raises(UnsupportedModelError, match="|".join(reasons)):
                    load(given, expect=SentenceEmbedder)
            else:
                assert (
                    relative_error(load(given, dtype="float64", expect=SentenceEmbedder).embed(TEXTS), expected) < CLOSE
                )


@pytest.mark.parametrize(
    ("family", "head", "template", "reason"),
    [
        ("Bert", "ForSequenceClassification", False, None),
        ("Qwen3", "ForSequenceClassification", False, None),
        ("Qwen3", "ForSequenceClassification", True, "chat template"),
        ("Qwen3", "ForCausalLM", True, "LogitScore"),
    ],
)
def test_what_a_cross_encoder_saves(family, head, template, reason, tmp_path):
    body = save_body(family, head, tmp_path / "body", template)
    if head == "ForCausalLM":
        edit_json(tmp_path / "body/tokenizer_config.json", unk_token="?")  # which stands for its "yes" and "no"
    peer = sentence_transformers.CrossEncoder(body, device="cpu").double()
    peer.save(str(tmp_path / "saved"), create_model_card=False)
    for given in (tmp_path / "saved", peer):
        if reason:
            with pytest.raises(UnsupportedModelError, match=reason):
                load(given)
        else:
            expected = peer.predict([TEXTS], activation_fn=torch.nn.Identity())
            assert relative_error(load(given, dtype="float64").run(TEXTS[0], pair=TEXTS[1]).logits[0], expected) < CLOSE


def test_a_sparse_encoder_is_not_taken_for_a_masked_model(tmp_path):
    body = save_body("Bert", "ForMaskedLM", tmp_path / "body", False)
    sentence_transformers.SparseEncoder(body, device="cpu").save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.raises(UnsupportedModelError, match="SpladePooling"):
        load(tmp_path / "saved")


@pytest.mark.large
@pytest.mark.parametrize("family", FAMILIES)
def test_no_key_that_transformers_reads_is_passed_over_as_unknown(family, tmp_path):
    """Loading only warns of an unknown key. So each that transformers looks for must be known."""
    peer, library = build(family, FAMILIES[family][1][0]), Path(transformers.__file__).parent
    save(peer, tmp_path, random.Random(0))
    files = [library / f"{name}.py" for name in ("modeling_utils", "modeling_layers", "masking_utils")]
    files += [library / "modeling_rope_utils.py", library.parent / f"{type(peer).__module__.replace('.', '/')}.py"]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    keys = set(re.findall(r"(?:get|has)attr\((?:self\.|model\.)?(?:text_)?config, \"(\w+)\"", source))
    keys = {key for key in keys if not hasattr(peer.config, key)}
    keys |= {"per_layer_config", "configuration_files", *peer.config.attribute_map}
    unknown, config = [], (tmp_path / "config.json").read_text()
    for key in sorted(keys):
        (tmp_path / "config.json").write_text(config)
        edit_json(tmp_path / "config.json", **{key: 3})
        with warnings.catch_warnings(action="error"):
            try:
                load(tmp_path, device="reference")
            except UserWarning:
                unknown.append(key)
            except CheckpointError:
                continue
    assert not unknown, " ".join(unknown)
