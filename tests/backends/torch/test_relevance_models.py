"""`relevance` on transformers' models: against headwise's own families, and by conservation on every architecture."""

import random

import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import headwise as hw
from headwise_models import load
from headwise_torch import Recording, relevance
from support import relative_error
from transformers_engine.tiny_architectures import ADDS_CONSTANTS, ARCHITECTURES, NotBuiltError, tiny_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {},
    "qwen3_5_text": {"linear_num_key_heads": 2},
}
REFUSED = {"reformer": "_ReversibleFunction"}


def token_relevance(model, ids, target=5, **options):
    def logit(embeddings):
        return model(inputs_embeds=embeddings, use_cache=False).logits[0, -1, target]

    return relevance(logit, model.get_input_embeddings()(ids), **options)[0].sum(-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_agrees_with_headwises_own_family(family, tmp_path):
    model, ids = tiny_model(family, **FAMILIES[family]), tiny_ids(70 if "qwen3_5" in family else 9)
    model.save_pretrained(tmp_path)
    native = load(tmp_path, device="torch", dtype="float64")
    for options in ({}, {"attention": "cplrp"}, {"residual_gamma": 1.0}):
        expected = native.explain(ids[0].tolist(), target=5, score="logit", **options).relevance
        for implementation in ("eager",) if family == "gemma2" else ("eager", "sdpa"):  # SDPA has no soft cap
            model.set_attn_implementation(implementation)
            assert relative_error(token_relevance(model, ids, **options), expected) < 1e-4, (options, implementation)


class Sources(TorchFunctionMode):
    """Marks each embedding lookup as an input. If asked, it keeps each sum of a live value and a constant too."""

    def __init__(self, recording, with_constants):
        self.recording, self.with_constants, self.constants = recording, with_constants, {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, key = func(*args, **(kwargs or {})), len(self.recording.values)
        if func is nn.functional.embedding:
            return self.recording.input(key, result)
        if self.with_constants and getattr(func, "__name__", "") in ("add", "sub"):
            live = [isinstance(x, torch.Tensor) and x.requires_grad and not isinstance(x, nn.Parameter) for x in args]
            if sum(live) == 1:
                self.constants[key] = args[live[0]] * (-1 if func.__name__ == "sub" and live[0] else 1)
                return self.recording.keep(key, result)
        return result


def conservation_gap(architecture):
    """Under CP-LRP and without biases, what every embedding lookup gets adds up to the score."""
    model = tiny_model(architecture, biases=False)
    with Recording(attention="cplrp") as recording, Sources(recording, architecture in ADDS_CONSTANTS) as sources:
        if architecture == "whisper":  # it indexes its table of positions
            model.model.decoder.embed_positions.register_forward_hook(lambda m, args, y: recording.input("places", y))
        score = model(input_ids=tiny_ids(), use_cache=False).logits.flatten(0, -2)[-1].max()
    gradients = recording.backward(score).gradients
    total = sum((gradients[key] * value).sum() for key, value in (recording.values | sources.constants).items())
    return abs(total / score - 1).item()


SAMPLE = {"bloom", "gemma4_text", "gpt_oss", "kimi_linear", "mamba2", "reformer"}
SAMPLE |= set(random.Random(0).sample(ARCHITECTURES, 4))


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.large) for name in ARCHITECTURES]
)
def test_an_architecture_conserves_or_is_refused_by_name(architecture):
    try:
        if architecture in REFUSED:
            with pytest.raises(hw.UnsupportedRuleError, match=REFUSED[architecture]):
                conservation_gap(architecture)
        else:
            assert conservation_gap(architecture) < 1e-4
    except NotBuiltError as error:
        pytest.skip(str(error)[:200])


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "cohere", "falcon", "phi", "bloom", "opt", "mixtral"])
def test_the_residual_rule_acts_once_for_each_branch_or_parallel_block(architecture, monkeypatch):
    from headwise_torch._relevance import rules

    found, rule = [], rules._residual_sum
    monkeypatch.setattr(rules, "_residual_sum", lambda *args: found.append(args[3] is None) or rule(*args))
    model = tiny_model(architecture, attn_implementation="eager")
    token_relevance(model, tiny_ids(), residual_gamma=1.0)
    assert sum(found) == model.config.num_hidden_layers * (
        1 if architecture in ("gpt_neox", "cohere", "falcon", "phi") else 2
    )


@pytest.mark.parametrize("architecture", ["bloom", "qwen3_5_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(architecture, reentrant):
    model, ids = tiny_model(architecture), tiny_ids()
    expected = token_relevance(model, ids, residual_gamma=1.0)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert relative_error(token_relevance(model, ids, residual_gamma=1.0), expected) < 1e-6
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("form", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "by channel"])
@pytest.mark.parametrize("attention", ["attnlrp", "cplrp"])
def test_the_delta_rule_has_headwises_rule_as_a_whole(form, attention):
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    from transformers.models.qwen3_5 import modeling_qwen3_5

    torch.manual_seed(0)
    q, k, v, state = torch.randn(4, 2, 4, 4, 4, dtype=torch.float64) / 2  # the output and the state have one shape
    log_alpha, beta = -torch.rand(2, 4, 4, dtype=torch.float64), torch.rand(2, 4, 4, dtype=torch.float64)

    def score(q, k, v, state):
        function = chunk_kimi_delta_attention if form == "by channel" else getattr(modeling_qwen3_5, form)
        g = log_alpha[..., None].expand(q.shape) if form == "by channel" else log_alpha
        out, final = function(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)
        return out.sum() + 2 * final.sum()

    heads_first = [x.transpose(1, 2) for x in (q, k, v, log_alpha, beta)]
    options = {"scale": 0.5, "initial_state": state, "wrt": ("initial_state",)}
    (out, final), pull = hw.functional.vjp(hw.functional.gated_delta_rule, *heads_first, **options)
    *expected, _, _, on_state = pull.propagate_relevance(
        (out, 2 * final), hw.LRPConfig(epsilon=1e-12, attention=attention)
    )
    found = relevance(score, q, k, v, state, attention=attention)
    assert relative_error(torch.stack(found), torch.stack([*(x.transpose(1, 2) for x in expected), on_state])) < 1e-6


def test_another_function_with_the_delta_rules_parameters_is_refused():
    def other(query, key, value, g, beta):
        return query * key + value

    with pytest.raises(hw.UnsupportedRuleError, match="other has the parameters"):
        relevance(lambda x: other(x, x, x, -x[..., 0].abs(), x[..., 0].sigmoid()).sum(), torch.ones(1, 3, 2, 4))


def test_offloaded_weights(tmp_path):
    import accelerate

    model, ids = tiny_model("llama"), tiny_ids()
    expected = token_relevance(model, ids, gamma=0.25)
    accelerate.dispatch_model(
        model,
        {
            "model.layers": "disk",
            **dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"),
        },
        main_device="cpu",
        offload_dir=tmp_path,
    )
    assert relative_error(token_relevance(model, ids, gamma=0.25), expected) < 1e-6
    model.train().gradient_checkpointing_enable()
    assert relative_error(token_relevance(model, ids, gamma=0.25), expected) < 1e-6
    assert model.model.layers[0].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize("options", [{}, {"gamma": 0.25, "residual_gamma": 1.0}])
def test_a_resnet_conserves(options):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], num_labels=3)
    model, pixels = (
        transformers.ResNetForImageClassification(config).double().eval(),
        torch.randn(1, 3, 32, 32).double(),
    )
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "running_var")):
            tensor.uniform_(0.5, 2).mul_("var" in name)
    found = relevance(lambda x: model(x).logits[0, 1], pixels, **options)
    assert relative_error(found.sum(), model(pixels).logits[0, 1]) < 1e-10
    (gradient,) = torch.autograd.grad(model(pixels.requires_grad_()).logits[0, 1], pixels)
    assert (relative_error(found, pixels * gradient) < 1e-10) == (not options)


@pytest.mark.hub
@pytest.mark.large
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
@pytest.mark.parametrize("attention", ["attnlrp", "cplrp"])
def test_real_weights_agree_with_headwises_own_family(name, attention):
    expected = load(name, device="torch").explain("The Eiffel Tower is in", score="logit", attention=attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found = token_relevance(model, torch.tensor([list(expected.token_ids)]), expected.target_id, attention=attention)
    assert relative_error(found, expected.relevance) < 1e-4
