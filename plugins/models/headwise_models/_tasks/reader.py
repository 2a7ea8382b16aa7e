"""What the models share that read a text, or a pair of texts, and write none."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise import LRPConfig
from headwise.backend import Array
from headwise.ops import Padding
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._errors import PromptError
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.explanation import Explanation
from headwise_models._explaining.method import Method, Rules
from headwise_models._explaining.reading import LensLayer
from headwise_models._explaining.scores import Score
from headwise_models._family import Plan
from headwise_models._networks.network import Feed
from headwise_models._tasks.model import TextModel, needed
from headwise_models._tasks.reading import Batch
from headwise_models._text.chat import TemplateArgs
from headwise_models._text.prompts import Prompt, Question, Vocabulary, ask_each, is_one_prompt
from headwise_models._text.segments import Segments, checked_types
from headwise_models._text.tokenizer import Tokens
from headwise_models._text.tokenizer_files import load_tokenizer

Choice = int | str | None


def readers_vocabulary(checkpoint: Checkpoint, plan: Plan) -> Vocabulary:
    tokenizer = load_tokenizer(checkpoint.source)
    segments = Segments.of(plan.token_types, tokenizer, checkpoint.config.get("sep_token_id"))
    size = plan.network.embedding.stored.shape[0]
    return Vocabulary(size, needed(plan, "context_length"), tokenizer, segments=segments)


class Reader(TextModel):
    """Attributes:
    name: the hub name or folder that it came from.
    config: the values of its config.json.
    tokenizer: None if the checkpoint has none; prompts must then be token ids.
    """

    _choices: tuple[str, ...] = ("target", "contrast", "pair")

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        self._vocabulary = readers_vocabulary(checkpoint, plan)

    def logits(self, ids: Any, *, padding_mask: Any = None, token_type_ids: Any = None, edit: Edits = ()) -> Array:
        """(N, L) token ids -> (N, labels), or (N, L, ...) if each token has its own, as an array of the model's device.

        Pads may be on either side. By default, what follows a row's first separator has the second token type.
        """
        checked, segments = self._vocabulary.ids("ids", ids, "N", "L"), self._vocabulary.segments
        padding, types = Padding.of(self._network.backend, padding_mask, *checked.shape), None
        real = np.ones(checked.shape, bool) if padding is None else padding.real
        if token_type_ids is not None:
            types = checked_types(token_type_ids, checked.shape, segments)
        elif segments is not None:
            types = segments.types(checked, real)
        options = {"padding_mask": padding} | ({} if types is None else {"token_types": types})
        return self._logits(Feed([self._network.embed(checked)], options | self._network.options(checked, real)), edit)

    def explain(
        self,
        prompt: Prompt,
        *,
        pair: str | None = None,
        at: Choice = None,
        target: Choice = None,
        contrast: Choice = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> Explanation:
        """How much each token of `prompt` adds to a score. The model's class says which, and what a target is.

        Args:
            pair: a second text, which the model reads after the first.
            at: where each token has logits of its own, a word or the index of a token.
            target: by default the prediction. This and the other options are those of `LanguageModel.explain`.
        """
        method = Method(score, attention, recompute, attention_maps, exact, rules, edit=edit)
        return self._explain([self._question(prompt, target, contrast, pair=pair, at=at)], method)[0]

    def explain_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        pairs: Sequence[str | None] | None = None,
        ats: Sequence[Choice] | None = None,
        targets: Sequence[Choice] | None = None,
        contrasts: Sequence[Choice] | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> list[Explanation]:
        """`explain` for each of `prompts`, in one padded pass. Each of the four other lists has an entry for each."""
        questions = ask_each(self._question, prompts, targets, contrasts, pair=pairs, at=ats)
        return self._explain(questions, Method(score, attention, recompute, attention_maps, exact, rules, edit=edit))

    def _question(
        self, prompt: Prompt, target: Choice, contrast: Choice, *, pair: str | None = None, at: Choice = None
    ) -> Question:
        tokens = self._vocabulary.prompt(prompt) if pair is None else self._vocabulary.pair(prompt, pair)
        position = self._position(tokens, at)
        return Question(tokens, self._id("target", target, tokens), self._id("contrast", contrast, tokens), position)

    def _check_choices(self, target: Choice, contrast: Choice) -> tuple[int | None, int | None]:
        return self._id("target", target, Tokens([], [])), self._id("contrast", contrast, Tokens([], []))

    def _id(self, name: str, choice: Choice, tokens: Tokens) -> int | None:
        """Of a target or a contrast."""
        raise NotImplementedError

    def _position(self, tokens: Tokens, at: Choice) -> int | slice:
        """See `Question`."""
        if at is not None:
            raise PromptError(f"at is for a token classifier or a masked language model, and {self!r} is neither")
        return -1

    def _batch(
        self, prompts: Any, last: int | None, chat: bool = False, template_args: TemplateArgs = None, pair: Any = None
    ) -> Batch:
        if pair is not None:
            prompts, pair = ([prompts], [pair]) if is_one_prompt(prompts) else (prompts, pair)
            asked = ask_each(self._pair_alone, prompts, None, None, pair=pair)
            prompts = [question.tokens for question in asked]
        return super()._batch(prompts, last, chat, template_args)

    def _pair_alone(self, prompt: Prompt, *_: None, pair: str) -> Question:
        return Question(self._vocabulary.pair(prompt, pair), None, None)


class PlaceReader(Reader):
    """Each token has logits of its own, and `at` says whose are meant."""

    _choices = ("target", "contrast", "pair", "at")

    def lens(
        self, prompt: Any, top: int = 5, *, at: Choice = None, edit: Edits = (), **options: Any
    ) -> list[LensLayer]:
        """As for a language model, with `at` as in `explain`."""
        pair = options.pop("pair", None)
        question = self._question(prompt, None, None, pair=pair, at=at)
        assert isinstance(question.position, int)
        return super().lens(question.tokens, top, at=question.position, edit=edit, **options)

    def _place(self, score: Score, tokens: Tokens) -> dict[str, Any]:
        return {"at": [range(len(tokens.ids))[score.ask.position]]}
