"""An encoder-decoder, as a language model whose prompt is the source and the decoder's opening."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise.backend import Array
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._errors import PromptError
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.findings import Columns
from headwise_models._family import Plan
from headwise_models._generating.loop import NewToken, Opening
from headwise_models._networks.network import Feed
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.reading import MASKS
from headwise_models._text.prompts import left_padded
from headwise_models._text.sources import SourceVocabulary, sides
from headwise_models._text.tokenizer import Tokens


class EncoderDecoderModel(LanguageModel):
    """What `load` returns for T5 or BART. It has the methods of a language model, whose prompt is then the source.

    An explanation's tokens are the source's, and then the decoder's, which `segments` marks with 1. Its layers are the
    encoder's, and then the decoder's, each of which lists its own heads and then those that read the source.

    Attributes:
        decoder_start_token_id: the token with which the decoder starts.
    """

    _vocabulary: SourceVocabulary

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        opening = self._generation.decoder_opening()
        fields: dict[str, Any] = vars(self._vocabulary) | {"opening": opening}
        self._vocabulary = SourceVocabulary(**fields)
        self.decoder_start_token_id = opening[0]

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
        source = self._vocabulary.ids("ids", ids, "N", "S")
        given = np.full((len(source), 1), self.decoder_start_token_id) if decoder_ids is None else decoder_ids
        if len(written := self._vocabulary.ids("decoder_ids", given, "N", "T")) != len(source):
            raise PromptError(f"decoder_ids must have a row for each of the {len(source)} of ids, got {len(written)}")
        masks = dict(zip(MASKS, (padding_mask, decoder_padding_mask), strict=True))
        return self._logits(Feed([self._network.embed(source), self._network.embed(written)], masks), edit)

    def _feed(self, rows: Sequence[Tokens], last: int | None = None) -> Feed:
        ids, real = zip(*(left_padded(side) for side in zip(*map(sides, rows), strict=True)), strict=True)
        return Feed([*map(self._network.embed, ids)], dict(zip(MASKS, real, strict=True)) | {"last": last})

    def _columns(self, feed: Feed, row: int, count: int | None = None) -> list[Columns]:
        source, written = (np.flatnonzero(feed.options[mask][row]) for mask in MASKS)
        return [source, written[: None if count is None else count - len(source)]]

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return self._vocabulary.text(target_id, sides(prompt)[1][len(self._vocabulary.opening) :])

    def _output_name(self, index: int, fields: dict[str, Any]) -> str:
        return self._vocabulary.text(index, ())

    def _opening(self, prompt: Tokens) -> Opening:
        source, written = sides(prompt)
        return Opening(written[:1], source, self._vocabulary.unspoken)

    def _stream(
        self, prompt: Tokens, count: int, options: Mapping[str, Any], insist: bool = True
    ) -> Iterator[NewToken]:
        if not insist and "forced_bos_token_id" in options:
            raise ConfigError("an answer is explained after the checkpoint's own forced_bos_token_id; leave it out")
        return super()._stream(prompt, count, options, insist)
