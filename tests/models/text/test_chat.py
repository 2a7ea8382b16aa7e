import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, processors

from headwise_models import CheckpointError, PromptError, load

MESSAGES = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "user", "content": " Where is 東京? {{ 7*7 }}"},
    {"role": "assistant", "content": "In Japan."},
    {"role": "user", "content": "And Paris?"},
]
# Whitespace control, special tokens, loop controls, tojson, the generation tag and the date, as real ones use them.
DEMANDING = """{{ bos_token }}
{% if tools is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message | tojson }}{{ strftime_now('%%') }}
        {% continue %}
    {% endif %}
    {% generation %}{{ message.content | trim | tojson }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}
>
{% endif %}
"""


@pytest.fixture
def with_settings(llama, tmp_path):
    """Gives the folder of a checkpoint whose tokenizer puts a token before every text."""
    folder = shutil.copytree(llama, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("^ $A", special_tokens=[("^", tokenizer.token_to_id("^"))])
    tokenizer.save(str(folder / "tokenizer.json"))

    def write(**settings):
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return write


@pytest.mark.parametrize("place", ["inline", "named", "file"])
def test_the_template_gives_what_transformers_gives(with_settings, place):
    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": DEMANDING}]
    folder = with_settings(
        chat_template={"inline": DEMANDING, "named": named, "file": "wrong"}[place],
        bos_token="^",
        eos_token={"__type": "AddedToken", "content": "~"},
    )
    if place == "file":
        (folder / "chat_template.jinja").write_text(DEMANDING)
    peer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = peer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert load(folder).explain(MESSAGES).token_ids == expected


@pytest.mark.hub
def test_a_real_template_gives_what_transformers_gives():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, peer = load(name, device="numpy"), transformers.AutoTokenizer.from_pretrained(name)
    for messages, opened in ((MESSAGES, False), (MESSAGES[1:2], False), (MESSAGES[:3], True)):
        expected = peer.apply_chat_template(messages, add_generation_prompt=not opened, continue_final_message=opened)
        assert model.explain(messages).token_ids == expected["input_ids"]
    e = model.explain_answer("What is the capital of France?", chat=True, max_new_tokens=12, per_token=False)
    assert "Paris" in e.answer


def test_chat_is_one_message_from_the_user_everywhere(model):
    text = "[user] Hi\n[assistant] "
    assert "".join(model.explain("Hi", chat=True).tokens) == text
    assert "".join(model.explain_batch(["Hi"], chat=True)[0].tokens) == text
    assert "".join(model.explain_answer("Hi", "ab", chat=True).tokens) == text + "a"
    assert model.generate("Hi", 6, chat=True) == model.generate(text, 6)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, PromptError, "has no chat template"),
        ("{% if %}", CheckpointError, "cannot be read"),
        ("{{ 1 / 0 }}", CheckpointError, "division by zero"),
        ("{{ raise_exception('roles must alternate') }}", PromptError, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", CheckpointError, "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", CheckpointError, "unsafe"),
        ("{{ messages.pop() }}", CheckpointError, "unsafe"),
        ("{% include 'config.json' %}", CheckpointError, "no loader"),
        ("{% for i in range(9999) %}{% for j in range(9999) %}text{% endfor %}{% endfor %}", CheckpointError, "limit"),
    ],
)
def test_a_template_that_misbehaves_is_stopped(with_settings, template, error, message):
    model = load(with_settings(chat_template=template))
    with pytest.raises(error, match=message):
        model.explain("Hi", chat=True)
    assert "".join(model.explain("Hi").tokens) == "^Hi"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([1, 2], "not token ids"), ([{"role": "user"}], "message 0 must"), ([MESSAGES[0], "Hi"], "message 1 must")],
)
def test_bad_messages_are_refused(model, prompt, message):
    with pytest.raises(PromptError, match=message):
        model.explain(prompt, chat=True)
