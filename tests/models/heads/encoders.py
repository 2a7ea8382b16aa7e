"""Tiny random encoders with each head, and their relevance by autograd."""

import contextlib
import json
import sys

import torch
import transformers
from tokenizers import pre_tokenizers

from models.families.autograd_rules import identity_rule, rules
from tiny_models import edit_json, save_random

FAMILIES = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "ModernBert")
LABELS = ("O", "B-LOC", "I-LOC")
WORDS = ["the", "film", "was", "good", "bad", "who", "in", "paris", "rome", "?", "."]
_SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
_IDS = {"pad_token_id": 0, "cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
_CONFIGS = {
    "DistilBert": {"dim": 12, "n_layers": 2, "n_heads": 3, "hidden_dim": 20},
    "Roberta": _SIZES | {"type_vocab_size": 1},
    "ModernBert": _SIZES | _IDS | {"num_hidden_layers": 3, "local_attention": 4, "global_attn_every_n_layers": 2},
}


def _save_wordpiece(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##ly"]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")


def _save_byte_pairs(folder):
    """Each of the words is one token after a space, and its letters at the start of a text."""
    merges = dict.fromkeys((f"Ġ{word[:end]}", word[end]) for word in WORDS for end in range(len(word)))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet, *map("".join, merges)]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in merges))


def _save_pieces(folder):
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    pieces = [(piece, -1.0) for piece in (*(f"▁{word}" for word in WORDS), "ly", "?", ".")]
    transformers.XLMRobertaTokenizer(vocab=special + pieces).save_pretrained(folder)


def save_encoder(family, head, folder, **options):
    """`head` ends the name of transformers' class. Return that model, in float64, and its tokenizer."""
    sizes = {"vocab_size": 300, "max_position_embeddings": 40} | _CONFIGS.get(family, _SIZES)
    labels = {"id2label": dict(enumerate(LABELS))} if head.endswith("Classification") else {}
    config = getattr(transformers, f"{family}Config")(**sizes | labels | options)
    model = save_random(getattr(transformers, family + head), config, folder)
    {"Roberta": _save_byte_pairs, "XLMRoberta": _save_pieces}.get(family, _save_wordpiece)(folder)
    if family == "ModernBert":
        transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return model.double(), transformers.AutoTokenizer.from_pretrained(folder)


def inputs_for(peer, tokenizer, *texts, **options):
    inputs = tokenizer(*texts, return_tensors="pt", **options)
    return {k: v for k, v in inputs.items() if k != "token_type_ids" or peer.config.model_type == "bert"}


def relevance(peer, run, attention="attnlrp"):
    """The score that `run()` gives, and the relevance of every token that `peer` embeds on the way."""
    embedded = []

    def keep(module, inputs, output):
        embedded.append(output.detach().requires_grad_())
        return embedded[-1]

    with rules(peer, attention), contextlib.ExitStack() as hooks:
        hooks.enter_context(peer.get_input_embeddings().register_forward_hook(keep))
        if gelu := getattr(sys.modules[type(peer).__module__], "gelu", None):  # RoBERTa's head does not own its own
            hooks.enter_context(gelu.register_forward_hook(lambda _, inputs, y: identity_rule(y, inputs[0])))
        score = run()
        gradients = torch.autograd.grad(score, embedded)
    return score.item(), torch.cat([(x * g)[0].sum(-1) for x, g in zip(embedded, gradients, strict=True)]).detach()


def logits_of(output):
    """A question answerer's two are side by side."""
    return output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], -1)


def score_of(e, logits):
    """What the explanation `e` says that it explains, from one row of the peer's logits."""
    if e.target_kind == "answer":
        return logits[e.at[0], 0] + logits[e.at[1], 1]
    row = logits[e.at[0]] if logits.ndim == 2 else logits
    return row[e.target_id] - (row.mean() if len(row) > 1 else 0)
