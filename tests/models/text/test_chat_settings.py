"""Prefill, template arguments and the end of a turn, against transformers; and the limits on a template."""

import copy
import json
import os
import pickle
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import headwise as hw
from headwise_models import CheckpointError, PromptError, evaluate, explain_dataset, load
from headwise_models._text import template_process
from headwise_models._text.chat import ChatTemplate
from support import run_command
from tiny_models import edit_json, save_tiny

REASONING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is not false %}<think>\n{% endif %}{% endif %}"
)
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
HI, DIRECT = {"role": "user", "content": "Hi"}, {"enable_thinking": False}


@pytest.fixture
def chatting(folder):
    def with_template(template, **options):
        edit_json(folder / "tokenizer_config.json", chat_template=template, **options)
        return load(folder)

    return with_template


def text_of(model, prompt, **options):
    return "".join(model.explain(prompt, **options).tokens)


@pytest.mark.parametrize(("template", "ending"), [(REASONING, "<assistant>cat"), (SPACED, "[/INST] cat")])
def test_prefill_equals_continue_final_message(chatting, folder, template, ending):
    model, peer = chatting(template), AutoTokenizer.from_pretrained(folder)
    assert text_of(model, [HI, {"role": "assistant", "content": "cat"}]).endswith(ending)

    @settings(max_examples=20, suppress_health_check=[HealthCheck.too_slow])
    @given(st.text(" \nHi", max_size=4), st.sampled_from([{}, {"thinking": "hm"}, {"reasoning_content": None}]))
    def check(content, fields):
        messages = [HI, {"role": "assistant", "content": content, **fields}]
        assert text_of(model, messages) == peer.apply_chat_template(
            messages, continue_final_message=True, tokenize=False
        )

    check()


def test_the_caller_may_close_the_last_message(chatting):
    model, messages = chatting(REASONING), [HI, {"role": "assistant", "content": "cat"}]
    for switch in ({"continue_final_message": False}, {"add_generation_prompt": True}):
        assert text_of(model, messages, template_args=switch).endswith("cat</s><assistant><think>\n")
    assert text_of(model, messages[1:]) == "<assistant>cat"
    assert text_of(model, [HI], template_args={"add_generation_prompt": False}) == "<user>Hi</s>"
    with pytest.raises(PromptError, match="drops or rewrites the last message"):
        chatting("{{ messages[0].content }}").explain(messages)


def test_template_arguments_reach_every_call(chatting, folder, tmp_path):
    model, prompts = chatting(REASONING), ["Hi", "Yo"]
    peer, options = AutoTokenizer.from_pretrained(folder), {"template_args": DIRECT}
    text = peer.apply_chat_template([HI], add_generation_prompt=True, tokenize=False, **DIRECT)
    assert text_of(model, "Hi", **options) == text_of(model, [HI], **options) == text != text_of(model, [HI])
    assert "".join(model.explain_batch(prompts, **options)[0].tokens) == text
    assert "".join(model.explain_answer("Hi", "a", **options).tokens) == text
    assert model.generate("Hi", 6, **options) == model.generate(text, 6) != model.generate([HI], 6)
    assert list(model.stream("Hi", 6, **options)) == list(model.stream(text, 6))
    typed = evaluate(model, [text, text.replace("Hi", "Yo")], methods=["attnlrp"], steps=2).to_dict()
    assert evaluate(model, prompts, methods=["attnlrp"], steps=2, **options).to_dict() == typed

    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("Hi\nYo\n")
    explain_dataset(model, source, output, **options)
    assert "".join(json.loads(output.read_text().splitlines()[0])["tokens"]) == text
    with pytest.raises(hw.FormatError, match="template_args was"):
        explain_dataset(model, source, output, template_args={"enable_thinking": True})

    def printed(*command):
        return run_command(command[0], folder, *command[1:], "--json", "--template-arg", "enable_thinking=False").stdout

    assert "".join(json.loads(printed("explain", "Hi"))["tokens"]) == text
    assert "".join(json.loads(printed("explain", "--input", source).splitlines()[0])["tokens"]) == text
    assert json.loads(printed("generate", "Hi"))["token_ids"] == model.generate(text).token_ids
    assert json.loads(printed("evaluate", "--input", source, "--method", "attnlrp", "--steps", 2)) == typed


@pytest.mark.parametrize("place", ["inline", "files"])
def test_tools_choose_their_template(chatting, folder, place):
    named, tools = {"default": "plain", "tool_use": "{{ tools | tojson }}"}, [{"name": "é"}]
    if place == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
        (folder / "chat_template.jinja").write_text(named["default"])
    model = chatting([{"name": name, "template": text} for name, text in named.items()] if place == "inline" else "no")
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template([HI], tools=tools, tokenize=False)
    assert (text_of(model, [HI], template_args={"tools": tools}), text_of(model, [HI])) == (expected, "plain")


def test_arguments_that_cannot_work_are_named(chatting):
    model = chatting(REASONING)
    for unread in ({"enable_thinkng": False}, {"tools": [{"name": "search"}]}):
        with pytest.raises(hw.ConfigError, match=f"does not read {next(iter(unread))}"):
            model.explain("Hi", template_args=unread)
    both = {"add_generation_prompt": True, "continue_final_message": True}
    for bad in ("enable_thinking", {"messages": []}, {"tools": [len]}, {"add_generation_prompt": "no"}, both):
        with pytest.raises(hw.ConfigError, match=r"template_args|add_generation_prompt"):
            model.explain("Hi", template_args=bad)


def test_control_tokens_that_should_be_spelt_out_are_refused(chatting):
    model = chatting(REASONING, sanitize_control_tokens=True, eos_token="~")
    assert "<user>Hi" in text_of(model, [HI])
    with pytest.raises(PromptError, match="'~', and sanitize_control_tokens"):
        model.explain("a~", chat=True)
    assert "a~" in text_of(model, "a~", template_args={"sanitize_control_tokens": False})


def test_a_chat_ends_at_the_tokenizers_end_token(tmp_path):
    save_tiny("Llama", tmp_path, vocab_size=257)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template=SPACED, eos_token="</s>")
    model = load(tmp_path)
    ids = model.tokenizer.encode("] cat</s> dog")
    script = {"sequence_bias": [[ids[:end], 99] for end in range(2, len(ids) + 1)]}
    found = model.generate("Hi", 9, chat=True, **script)
    assert (found.text, found.token_ids[-1]) == (" cat", 256)
    assert model.explain_answer([HI], settings=script, per_token=False).answer_ids == found.token_ids
    assert model.generate("Hi", 9, chat=True, stop_at_eos=False, **script).text == " cat</s> dog"
    assert model.generate("[/INST]", 9, **script).text == " cat</s> dog"  # a plain prompt, as in transformers


def test_a_model_can_be_copied_after_a_chat(chatting, folder, device):
    chatting(REASONING)
    model = load(folder, device=device)
    expected = model.explain("Hi", chat=True).relevance, model.generate("Hi", 4, chat=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.explain("Hi", chat=True).relevance, expected[0])
        assert twin.generate("Hi", 4, chat=True) == expected[1]


PARTS = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}~{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALLS = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_text_parts_and_tool_calls_give_transformers_ids(chatting, folder):
    edit_json(folder / "config.json", max_position_embeddings=1024)
    model, peer = chatting(PARTS), AutoTokenizer.from_pretrained(folder)
    texts = st.sampled_from(["Hi", "user", "é 東", "a\nb"])
    contents = texts | st.lists(texts, min_size=1, max_size=3).map(lambda each: parts(*each))
    spoken = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "tool"]), "content": contents})
    calls = st.sampled_from([CALLS, CALLS | {"content": None}, CALLS | {"content": ""}])

    @given(st.lists(spoken | calls, min_size=1, max_size=3))
    def check(messages):
        before, goes_on = copy.deepcopy(messages), messages[-1]["role"] == "assistant" and len(messages[-1]) == 2
        goes_on &= "content" in messages[-1]
        e = model.explain(messages)
        expected = peer.apply_chat_template(messages, add_generation_prompt=not goes_on, continue_final_message=goes_on)
        assert (e.token_ids, messages) == (expected["input_ids"], before)
        said = [message.get("content") or "" for message in messages]
        whole = "".join(each if isinstance(each, str) else "".join(part["text"] for part in each) for each in said)
        assert "".join(np.array(e.tokens, object)[~e.is_template]) == whole
        assert "".join(whole[start:end] for start, end in e.offsets) == whole

    check()


@pytest.mark.parametrize("use", ["'>' + m.content", "'>' ~ (m.content if m.content is string else '')"])
def test_a_template_that_takes_only_texts_is_given_the_parts_joined(chatting, use):
    e = chatting("{% for m in messages %}{{ " + use + " }}{% endfor %}").explain([HI | {"content": parts("a ", "b")}])
    assert (e.tokens, e.is_template.tolist()) == ([">", "a", " ", "b"], [True, False, False, False])


def test_what_a_template_cannot_show_is_refused(chatting):
    model = chatting("{% for m in messages %}{{ '>' + m.content }}{% endfor %}")
    with pytest.raises(PromptError, match="message 0 must have only parts like"):
        model.explain([HI | {"content": [{"type": "image", "url": "cat.png"}]}])
    with pytest.raises(PromptError, match="needs content in every message"):
        model.explain([HI, CALLS])


def test_the_template_is_read_at_load(folder, tmp_path, monkeypatch):
    (folder / "chat_template.jinja").write_text(SPACED)
    monkeypatch.chdir(folder.parent)
    model = load(folder.name)
    monkeypatch.chdir(tmp_path.parent)
    shutil.rmtree(folder)
    assert text_of(model, [HI]) == "[INST] Hi [/INST]"


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "/opt/app"), ("executable", "")])
def test_an_application_is_not_started_again(chatting, monkeypatch, name, value):
    model = chatting(SPACED)
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(template_process, "_worker", None)
    assert text_of(model, [HI]) == "[INST] Hi [/INST]"
    with pytest.raises(CheckpointError, match="unsafe"):
        chatting("{{ messages.__class__.__mro__ }}").explain([HI])


@pytest.mark.parametrize("chat", [False, True])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(chatting, folder, monkeypatch, chat):
    edit_json(folder / "config.json", max_position_embeddings=131_072)
    model = chatting(SPACED)
    monkeypatch.setattr(model.tokenizer, "tokenize", None)
    with pytest.raises(PromptError, match="context of 131072 tokens"):
        model.explain("A few words. " * 1_230_000, chat=chat)


def test_a_huge_message_that_the_template_drops_is_no_fault(chatting):
    assert text_of(chatting("{{ messages[-1].content }}"), [HI | {"content": "a " * 100_000}, HI]) == "Hi"


LOOPS = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
ENDLESS = {
    "loops": LOOPS,
    "a power": "{{ 9 ** (9 ** 9) }}",
    "a comparison": "{% set n = namespace(a=[], b=[]) %}{% for i in range(99) %}"
    "{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}",
}
GREEDY = {
    "a product": "{{ 'a' * 10**10 }}",
    "a list": "{{ ([0] * 10**10) | length }}",
    "doubling": "{% set n = namespace(a='a' * 10**8) %}{% for i in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
    "a filter": "{{ 'a' | center(10**10) }}",
    "a format": "{{ '%02000000000d' % 1 }}",
    "a method": "{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_template_has_a_time_limit(chatting, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(template_process, "MOST_SECONDS", 0.2)
        with pytest.raises(CheckpointError, match=r"time limit of 0\.2 seconds"):
            chatting(ENDLESS[name]).explain([HI])
    assert text_of(chatting(SPACED), [HI]) == "[INST] Hi [/INST]"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's address space")
@pytest.mark.parametrize("name", GREEDY)
def test_a_template_has_a_memory_limit(chatting, monkeypatch, name):
    monkeypatch.setattr(template_process, "MOST_SECONDS", 60)
    with pytest.raises(CheckpointError, match="memory limit of 512 MiB"):
        chatting(GREEDY[name]).explain([HI])


def test_a_template_has_an_output_limit_whatever_the_context(chatting, folder):
    edit_json(folder / "config.json", max_position_embeddings=1 << 20)
    with pytest.raises(CheckpointError, match=r"limit of 1,0\d\d,\d+ characters"):
        chatting("{{ 'a' * 10**7 }}").explain([HI])
    with pytest.raises(PromptError) as refusal:
        chatting("{{ raise_exception('a' * 10**7) }}").explain([HI])
    assert len(str(refusal.value)) < 600
    long = [{"role": "user", "content": "é" * 1000}] * 3000
    assert len(ChatTemplate("m", SPACED, None).render(long)) == 3000 * 1015


def test_threads_each_get_their_own_text():
    template, words = ChatTemplate("m", SPACED, None), [f"w{index}" for index in range(50)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda word: template.render([HI | {"content": word}]), words)
    assert list(found) == [f"[INST] {word} [/INST]" for word in words]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer signal")
def test_an_interrupted_template_leaves_no_answer_behind(chatting):
    model, handler = chatting(LOOPS), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            model.explain([HI])
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert template_process._worker(os.getpid())._process is None
    assert text_of(chatting(SPACED), [HI]) == "[INST] Hi [/INST]"
