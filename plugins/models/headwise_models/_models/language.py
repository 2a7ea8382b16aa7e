"""Models that generate text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headwise._internal.checks import check_bools
from headwise.backend import Array
from headwise_models._circuits import study
from headwise_models._circuits.task import Task
from headwise_models._citing import cite
from headwise_models._errors import PromptError
from headwise_models._explaining.explain import explain_answer, logit_attribution
from headwise_models._generating.detokenizer import NewToken
from headwise_models._inputs import Batch
from headwise_models._models.base import HasLens, TextModel, checked_mask
from headwise_models._pipeline import UnknownArgumentError
from headwise_models._processors.text import Prompt
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.circuit import Circuit, Scores
from headwise_models._results.citation import Citation
from headwise_models._results.run import Generation
from headwise_models._running import forward, generation
from headwise_models._stages.edits import Edits
from headwise_models._text.chat import TemplateArgs

_OF_THE_PROMPT = ("chat", "template_args", "image", "audio")


class LanguageModel(TextModel, HasLens):
    """What `load` returns for a causal language model. A target is a token: its id, or its text.

    A prompt may also be a list of messages, which goes through the chat template. `chat=True` makes a user's message
    of a text, and `template_args` are variables for the template. A model that reads them takes `image` or `audio` too.
    """

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens at which generation stops. A chat also stops at the tokenizer's own."""
        return self.pipeline.engine.eos_token_ids

    def logits(self, ids: Any, *, padding_mask: Any = None, edit: Edits = ()) -> Array:
        """(N, L) token ids -> (N, L, vocabulary), as an array of the model's device."""
        checked = self._vocabulary.check_ids("ids", ids, "N", "L")
        mask = checked_mask("padding_mask", padding_mask, checked.shape)
        return forward.logits(self.pipeline, Batch(size=len(checked), input_ids=checked, attention_mask=mask), edit)

    def generate(self, prompt: Prompt | None = None, max_new_tokens: int = 32, **options: Any) -> Generation:
        """Continue `prompt`. It takes the options of `stream`."""
        return generation.collected(self.stream(prompt, max_new_tokens, **options), max_new_tokens)

    def stream(
        self, prompt: Prompt | None = None, max_new_tokens: int = 32, *, edit: Edits = (), **options: Any
    ) -> Iterator[NewToken]:
        """Yield new tokens as they are made: greedily, unless `do_sample` or a setting of sampling asks otherwise.

        The checkpoint's generation settings apply. Options such as `repetition_penalty=1.2` take their place, and None
        turns one off. `seed` and `stop_at_eos` are options too. In `edit`, indices refer to the prompt, and
        `tokens=None` covers new tokens too.
        """
        names = {*_OF_THE_PROMPT, *self.pipeline.processor.arguments}
        model_input = self.pipeline.process(prompt, **{name: options.pop(name, None) for name in names})
        settings = {k: v for k, v in options.items() if v is not None or k not in ("temperature", "top_k", "top_p")}
        return generation.stream(self.pipeline, model_input, max_new_tokens, settings, edit)

    def explain_answer(
        self,
        prompt: Prompt | None = None,
        answer: str | Sequence[int] | None = None,
        *,
        max_new_tokens: int = 32,
        settings: Mapping[str, Any] | None = None,
        per_token: bool = True,
        contrast: str | Sequence[int] | None = None,
        **options: Any,
    ) -> AnswerExplanation:
        """Explain every token of a continuation, from one forward pass. It also takes the options of `explain`.

        Args:
            answer: text or ids. By default it is what `generate` gives for `max_new_tokens` and `settings`.
            settings: options of `generate`, such as `{"repetition_penalty": 1.0}`.
            per_token: give `matrix` and `steps`, at one reverse pass for each token. Without it, the answer is
                explained as one span, in one reverse pass.
            contrast: another answer, whose score is subtracted. Each is then one span, and the result has only the
                prompt's tokens.
        """
        check_bools(per_token=per_token)
        pipeline, (chosen, arguments) = self.pipeline, self.pipeline.split_options(options)
        model_input = pipeline.process(prompt, **arguments)
        other = None if contrast is None else generation.answer_tokens(pipeline, model_input, contrast, name="contrast")
        tokens = generation.answer_tokens(pipeline, model_input, answer, max_new_tokens, settings, chosen.edit)
        return explain_answer(pipeline, model_input, tokens, other, per_token, chosen)

    def cite(
        self,
        question: str | None = None,
        passages: Sequence[str] | None = None,
        answer: str | None = None,
        *,
        prompt: str | None = None,
        check: bool = False,
        max_new_tokens: int = 64,
        settings: Mapping[str, Any] | None = None,
        chat: bool | None = None,
        template_args: TemplateArgs = None,
        **options: Any,
    ) -> Citation:
        """Rank `passages`, and their sentences, by how much they add to an answer, under the rules of `explain`.

        It costs one forward pass, and one reverse pass for each sentence of the answer.

        Args:
            question: with none, as for a summary, the passages are the whole prompt. With no passages, it is `prompt`.
            answer: by default what the model says, for `max_new_tokens` and `settings`.
            prompt: your own, to cite as it stands. `passages` are then parts of it, by default its paragraphs.
            check: also leave out each leading passage and sentence in turn, at one forward pass each, for `drops`.
            chat: whether to use the chat template; by default, if the checkpoint has one.
        """
        chosen, unknown = self.pipeline.split_options(options)
        if unknown:
            raise UnknownArgumentError(f"{next(iter(unknown))} is not an option of cite")
        return cite(
            self.pipeline,
            question,
            passages,
            answer,
            chosen,
            prompt=prompt,
            check=check,
            max_new_tokens=max_new_tokens,
            settings=settings,
            chat=chat,
            template_args=template_args,
        )

    def logit_attribution(
        self, prompt: Prompt, target: int | str | None = None, contrast: int | str | None = None, **options: Any
    ) -> Scores:
        """What the input, each head and each MLP adds directly to the score, and "biases". They add up to it.

        The final norm's deviation is held. It takes `score`, `edit`, `chat` and `template_args`, as `explain` does.
        """
        if unknown := sorted(options.keys() - {"score", "edit", *_OF_THE_PROMPT[:2]}):
            raise UnknownArgumentError(f"{unknown[0]} is not an option of logit_attribution")
        chosen, arguments = self.pipeline.split_options(options)
        request = self.pipeline.request(prompt, chosen.edit, target=target, contrast=contrast, **arguments)
        return logit_attribution(self.pipeline, request, chosen)

    def attribute(
        self,
        task: Task,
        *,
        of: str = "nodes",
        method: str | None = None,
        steps: int = 5,
        only: Iterable[str] | None = None,
        by_token: bool = False,
    ) -> Scores:
        """Score each part by how much the task's metric falls when it alone takes its value from the corrupt run.

        Args:
            of: "nodes" (the input, the heads and the MLPs), "edges", "neurons" or "layers" (each block's output).
            method: "patch" measures that fall. "relp", "gradient" and "integrated" estimate it for all parts at once.
                The default is "relp", and for layers "patch".
            steps: how many runs "integrated" averages.
            only: the names to score, all of one kind. "patch" needs them for edges and neurons.
            by_token: give each node or layer a score for each position, at which alone it is patched.
        """
        return study.attribute(self.pipeline, task, of, method, steps, only, by_token)

    def faithfulness(self, task: Task, names: Iterable[str]) -> float:
        """The share of the metric's gap, from corrupt to clean, that these edges or these nodes carry by themselves."""
        return study.faithfulness(self.pipeline, task, names)

    def circuit(
        self,
        task: Task,
        *,
        of: str = "nodes",
        method: str = "relp",
        steps: int = 5,
        top: int = 30,
        sizes: Iterable[int] | None = None,
    ) -> Circuit:
        """`attribute`, then the faithfulness of the strongest parts, as something to draw.

        Args:
            top: how many parts the circuit has.
            sizes: the counts of parts to measure besides; by default several, each about three times the last.
        """
        return study.circuit(self.pipeline, task, of, method, steps, top, sizes)


class EncoderDecoderModel(LanguageModel):
    """What `load` returns for T5, BART or Whisper. It is a language model whose prompt is the source.

    An explanation's tokens are the source's, and then the decoder's, which `segments` marks with 1. Its layers are the
    encoder's, and then the decoder's, each of which lists its own heads and then those that read the source.
    """

    @property
    def decoder_start_token_id(self) -> int:
        return self.pipeline.processor.example().decoder_input_ids[0]

    def logits(
        self,
        ids: Any,
        *,
        decoder_ids: Any = None,
        padding_mask: Any = None,
        decoder_padding_mask: Any = None,
        edit: Edits = (),
    ) -> Array:
        """Sources (N, S) and the decoder's tokens (N, T) -> (N, T, vocabulary), as an array of the model's device.

        `decoder_ids` begin with `decoder_start_token_id`, and by default they are that token alone.
        """
        source = self._vocabulary.check_ids("ids", ids, "N", "S")
        given = np.full((len(source), 1), self.decoder_start_token_id) if decoder_ids is None else decoder_ids
        if len(written := self._vocabulary.check_ids("decoder_ids", given, "N", "T")) != len(source):
            raise PromptError(f"decoder_ids must have a row for each of the {len(source)} of ids, got {len(written)}")
        batch = Batch(
            size=len(source),
            input_ids=source,
            attention_mask=checked_mask("padding_mask", padding_mask, source.shape),
            decoder_input_ids=written,
            decoder_attention_mask=checked_mask("decoder_padding_mask", decoder_padding_mask, written.shape),
        )
        return forward.logits(self.pipeline, batch, edit)
