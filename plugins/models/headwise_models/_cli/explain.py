"""`headwise explain`."""

from typing import Any

import click

from headwise import ConfigError
from headwise._internal.passes import ATTENTION_RULES
from headwise._internal.services import print_json
from headwise_models._cli.activation import activation_options
from headwise_models._cli.dataset import dataset_options, run_dataset
from headwise_models._cli.options import (
    chat_options,
    check_media,
    check_outputs,
    conversation,
    ids_option,
    load_model,
    media_arguments,
    media_options,
    model_options,
    read_id,
    read_ids,
    read_prompt,
    refuse,
    setting_option,
)
from headwise_models._cli.terminal import print_explanation
from headwise_models._heads.base import SCORES
from headwise_models._models.encoders import SentenceEmbedder
from headwise_models._models.language import LanguageModel
from headwise_models._models.vision import ImageModel
from headwise_models._results.explanation import BaseExplanation

_METHOD = ("target", "contrast", "score", "attention", "residual_gamma", "recompute")
_TRANSCRIPT_TOKENS = 128
_FOR_EMBEDDERS = ("prompt_name", "pair_prompt_name")
_PASSED_ON = ("template_args", "answer", "settings", "attention_maps", "pair", "at", "token_type_ids", *_FOR_EMBEDDERS)
_FOR_LANGUAGE_MODELS = ("chat", "system", "template_args", "answer", "generate", "settings", "span")


@click.command("explain")
@model_options
@click.argument("text", required=False)
@ids_option
@chat_options
@media_options
@click.option(
    "--pair", metavar="TEXT", help="A passage to rank, a hypothesis, a question's context; or a second image."
)
@click.option(
    "--token-type-ids", type=int, metavar="N", help="Give every token this type, even after a typed separator."
)
@click.option("--at", metavar="WORD", help="The word whose tag to explain, for a token classifier.")
@click.option("--at-index", type=int, metavar="N", help="In place of --at, a token's index; it also picks among masks.")
@click.option("--prompt-name", metavar="NAME", help="Which of an embedder's prompts goes before TEXT, such as query.")
@click.option("--pair-prompt-name", metavar="NAME", help="The same, for --pair.")
@click.option("--target", help="The token or label to explain, such as ' Paris'.  [default: the predicted one]")
@click.option(
    "--contrast", help="Explain the target's logit minus this one's, or an answer's score minus this answer's."
)
@click.option("--answer", help="Explain this whole continuation, such as ' Paris, of course'.")
@click.option("--generate", type=click.IntRange(1), metavar="N", help="Generate up to N tokens, and explain them all.")
@setting_option
@click.option("--span", is_flag=True, help="Explain the answer as one span, which is quicker than token by token.")
@click.option(
    "--score",
    type=click.Choice(SCORES),
    help="The logit minus the mean logit, which is the default where a softmax follows; or the raw logit.",
)
@click.option("--attention", type=click.Choice(ATTENTION_RULES), default="attnlrp", show_default=True, help="The rule.")
@click.option("--residual-gamma", type=float, help="The residual rule's strength, such as 1; 0 is off.")
@click.option("--gamma", type=float, help="The gamma rule's strength, for an image or a sound; 0 is off.")
@click.option("--recompute", is_flag=True, help="Save memory by running each block twice.")
@click.option("--words", is_flag=True, help="Show whole words in place of tokens.")
@click.option("--account", is_flag=True, help="Show how much of the score reached the tokens, and what took the rest.")
@click.option("--layers", is_flag=True, help="Show where the relevance lies after each layer.")
@click.option("--heads", is_flag=True, help="Show the heads that carry the most relevance.")
@click.option("--attention-maps", is_flag=True, help="Also find where each head looks.")
@click.option("--html", metavar="FILE", help="Write an interactive page that works offline.")
@click.option("--png", metavar="FILE", help="Write a plot.")
@dataset_options
@activation_options
def explain_command(**given: Any) -> None:
    """Show which tokens of TEXT caused MODEL's next token, its whole answer, its label, or a likeness to --pair.

    MODEL is a hub name or a folder. Without TEXT, the prompt is read from standard input.

    \b
    Examples:
      headwise explain distilbert/distilgpt2 "The Eiffel Tower is in" --heads
      headwise explain distilbert/distilgpt2 "Once upon a" --generate 8 --html page.html
      headwise explain distilbert/distilgpt2 --input in.csv --output out.jsonl
      headwise explain distilbert/distilgpt2 "The Eiffel Tower is in" --stage m3.n120 --token max
      headwise explain dslim/bert-base-NER "She flew to Paris." --at Paris
      headwise explain google/vit-base-patch16-224 --image cat.jpg --png why.png
      headwise explain openai/whisper-tiny --audio speech.wav --html page.html
    """
    if given["audio"] is not None and not _is_answer(given) and given["target"] is None and not given.get("activation"):
        given["generate"] = _TRANSCRIPT_TOKENS
    _check_combinations(given)
    if given["at_index"] is not None:
        given["at"] = given["at_index"]
    if given["dataset"] is not None:
        _explain_dataset(given)
        return
    check_outputs({"--html": given["html"], "--png": given["png"]}, {f"--{n}": given[n] for n in ("image", "audio")})
    _explain_one(given)


def _check_combinations(given: dict[str, Any]) -> None:
    if given["dataset"] is not None:
        refuse("is for one prompt, and does not go with --input", "text", "image", "audio", "html", "png")
    if given["image"] is None and given["audio"] is None:
        refuse("needs --image or --audio", "gamma")
    if given["at"] is not None:
        refuse("does not go with --at", "at_index")
    if given["ids"]:
        refuse("needs a text, and does not go with --ids", "chat", "system", "template_args")
    if given["answer"] is not None:
        refuse("does not go with --answer, which gives the answer itself", "generate")
    if given["generate"] is None:
        refuse("needs --generate", "settings")
    if _is_answer(given):
        refuse("is for one token, and does not go with --answer or --generate", "target")
    elif not (given["dataset"] or {}).get("answer_column"):
        refuse("needs --answer or --generate", "span")


def _is_answer(given: dict[str, Any]) -> bool:
    return given["answer"] is not None or given["generate"] is not None


def _chosen(given: dict[str, Any], *names: str) -> dict[str, Any]:
    """Those of `names` that have a value, as the Python interface takes them."""
    contrast = read_ids if _is_answer(given) else read_id
    parsers = {"target": read_id, "contrast": contrast, "answer": read_ids} if given["ids"] else {}
    chosen = {n: parsers[n](given[n]) if n in parsers else given[n] for n in names if given[n] is not None}
    return chosen | {"target": given["activation"]} if given["activation"] and "target" in names else chosen


def _explain_dataset(given: dict[str, Any]) -> None:
    options = _chosen(given, "as_json", "ids", "chat", "system", *_PASSED_ON, *_METHOD)
    options |= {"max_new_tokens": given["generate"], "per_token": False if given["span"] else None}
    run_dataset(given["model"], given["dataset"], device=given["device"], dtype=given["dtype"], **options)


def _explain_one(given: dict[str, Any]) -> None:
    media, chat = media_arguments(given), given["chat"] or given["template_args"] is not None
    text = None if media and given["text"] is None else read_prompt(given["text"], given["ids"])
    prompt: Any = conversation(text or "", chat, given["system"]) or None
    options = _chosen(given, "gamma", *_PASSED_ON, *_METHOD)
    model = load_model(given["model"], device=given["device"], dtype=given["dtype"])
    if isinstance(model, ImageModel):
        if "image" not in media:
            raise ConfigError(f"{model.name} reads only images, so it takes --image FILE")
        refuse(f"does not go with {model.name}, which reads only images", "text", "ids", "words", "attention_maps")
        prompt = media.pop("image")
    check_media(model, media)
    if not isinstance(model, LanguageModel):
        refuse(f"needs a language model, and {model.name} is a {model.pipeline.task}", *_FOR_LANGUAGE_MODELS)
    if isinstance(model, SentenceEmbedder):
        refuse(f"does not go with {model.name}, an embedder, which has only a similarity", "target", "contrast")
    else:
        refuse(f"needs a sentence embedder, and {model.name} is not one", *_FOR_EMBEDDERS)
    if "at" not in model.pipeline.arguments:
        refuse(f"needs a token classifier or a masked language model, and {model.name} is neither", "at", "at_index")
    if "pair" not in model.pipeline.arguments:
        refuse(f"needs a model that reads two texts, and {model.name} is a {model.pipeline.task}", "pair")

    if given["generate"] is not None:
        options["max_new_tokens"] = given["generate"]
    evidence: BaseExplanation
    if isinstance(model, LanguageModel) and _is_answer(given):
        evidence = model.explain_answer(prompt, per_token=not given["span"], **options, **media)
    else:
        evidence = model.explain(prompt, **options, **media)
    _show(evidence, given)


def _show(evidence: BaseExplanation, given: dict[str, Any]) -> None:
    if given["html"] is not None:  # files come first, since `| head` ends the command as it prints
        evidence.save_html(given["html"], words=given["words"])
    if given["png"] is not None:
        evidence.save_png(given["png"], words=given["words"])
    if given["as_json"]:
        print_json(evidence.to_dict())
    else:
        print_explanation(evidence, [name for name in ("words", "account", "layers", "heads") if given[name]])
