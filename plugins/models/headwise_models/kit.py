"""What a model family is written with. See docs/guides/adding-a-model-family.md."""

from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.table import LLAMA_TENSORS, Entry, Stored, Table, expert_tensors, within
from headwise_models._encoder_heads import encoder_architectures, encoder_task, text_encoder
from headwise_models._errors import CheckpointError, PromptError, UnsupportedModelError
from headwise_models._family import Family, Plan
from headwise_models._networks.blocks import BLANK, MLP, Block, Part, PostNormBlock, blank, last_tokens
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.encoder import DensePool, Encoder, TextStem, first_token
from headwise_models._networks.encoder_decoder import CrossBlock, EncoderDecoder, Stack
from headwise_models._networks.ends import Chain, Pool, word_transform
from headwise_models._networks.experts import Experts, Routing
from headwise_models._vision.patches import Patching

__all__ = [
    "BLANK",
    "LLAMA_TENSORS",
    "MLP",
    "Block",
    "Chain",
    "Checkpoint",
    "CheckpointError",
    "Config",
    "CrossBlock",
    "Decoder",
    "DensePool",
    "Encoder",
    "EncoderDecoder",
    "Entry",
    "Experts",
    "Family",
    "Part",
    "Patching",
    "Plan",
    "Pool",
    "PostNormBlock",
    "PromptError",
    "Routing",
    "Stack",
    "Stored",
    "Table",
    "TextStem",
    "UnsupportedModelError",
    "blank",
    "encoder_architectures",
    "encoder_task",
    "expert_tensors",
    "first_token",
    "last_tokens",
    "text_encoder",
    "within",
    "word_transform",
]
