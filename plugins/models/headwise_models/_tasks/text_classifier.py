"""A classifier of texts: logits and explanation."""

from collections.abc import Sequence
from typing import Any

from headwise import LRPConfig
from headwise.backend import Array
from headwise.ops import Padding
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.explanation import Explanation
from headwise_models._explaining.method import Method, Rules
from headwise_models._family import Plan
from headwise_models._networks.network import Feed
from headwise_models._tasks.model import Classifier, TextModel, needed
from headwise_models._text.prompts import Prompt, Question, Vocabulary, ask_each
from headwise_models._text.segments import Segments, checked_types
from headwise_models._text.tokenizer import Tokenizer, Tokens
from headwise_models._text.wordpiece import wordpiece_tokenizer


class TextClassifier(Classifier, TextModel):
    """What `load` returns for a sequence classifier.

    Attributes:
        name: the hub name or folder that it came from.
        config: the values of its config.json.
        labels: the name of each logit.
        tokenizer: None if the checkpoint has none; prompts must then be token ids.
    """

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        tokenizer, size = Tokenizer._from(self._source, wordpiece_tokenizer), plan.network.embedding.data.shape[0]
        segments = Segments.of(plan.token_types, tokenizer, self.config.get("sep_token_id"))
        self._vocabulary = Vocabulary(size, needed(plan, "context_length"), tokenizer, segments=segments)

    def logits(self, ids: Any, *, padding_mask: Any = None, token_type_ids: Any = None, edit: Edits = ()) -> Array:
        """(N, L) token ids -> (N, labels), as an array of the model's device. Pads may be on either side.

        By default, what follows a row's first separator has the second token type.
        """
        checked, segments = self._vocabulary.ids("ids", ids, "N", "L"), self._vocabulary.segments
        padding, types = Padding.of(self._network.backend, padding_mask, *checked.shape), None
        if token_type_ids is not None:
            types = checked_types(token_type_ids, checked.shape, segments)
        elif segments is not None:
            types = segments.types(checked, True if padding is None else padding.real)
        return self._logits(Feed([self._network.embed(checked)], {"padding_mask": padding, "token_types": types}), edit)

    def explain(
        self,
        prompt: Prompt,
        *,
        target: int | str | None = None,
        contrast: int | str | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> Explanation:
        """How much each token of `prompt` adds to the score of a label.

        `target` and `contrast` are label names in any letter case, or indices. The target is by default the predicted
        label. The other options are those of `LanguageModel.explain`.
        """
        question = self._question(prompt, target, contrast)
        return self._explain([question], Method(score, attention, recompute, attention_maps, exact, rules, edit=edit))[
            0
        ]

    def explain_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        targets: Sequence[int | str | None] | None = None,
        contrasts: Sequence[int | str | None] | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> list[Explanation]:
        """`explain` for each of `prompts`, in one padded pass. `targets` and `contrasts` have an entry for each."""
        questions = ask_each(self._question, prompts, targets, contrasts)
        return self._explain(questions, Method(score, attention, recompute, attention_maps, exact, rules, edit=edit))

    def _question(self, prompt: Prompt, target: int | str | None, contrast: int | str | None) -> Question:
        return Question(
            self._vocabulary.prompt(prompt), self._label("target", target), self._label("contrast", contrast)
        )

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return self.labels[target_id]
