"""Attention layers that can be run, differentiated and explained on any backend.

The public interface is what this module and its sub-modules export. Any name that starts with an underscore is private.
"""

from headwise import _start_up, functional, ops  # noqa: F401 (it must come before the slow imports)
from headwise._devices import DeviceRecord, devices, get_backend
from headwise._diff.api import diff, save_trace
from headwise._diff.outcome import DiffOutcome, PositionDiff
from headwise._diff.result import Diff, StageDiff
from headwise._errors import (
    BackendUnavailableError,
    ConfigError,
    DeviceError,
    DTypeError,
    FileError,
    FormatError,
    HeadwiseError,
    MissingFileError,
    ShapeError,
    StateError,
    UnsupportedRuleError,
)
from headwise._graph import Graph, Node
from headwise._inference import inference
from headwise._lrp import LRPConfig
from headwise._modules.cache import Cache
from headwise._modules.containers import ModuleList, Sequential
from headwise._modules.gated_delta import GatedDeltaNet
from headwise._modules.latent import EGMLA, MLA
from headwise._modules.linear import Linear
from headwise._modules.module import Module, load_module
from headwise._modules.multi_head import MultiHeadAttention
from headwise._modules.norms import LayerNorm, RMSNorm
from headwise._modules.rope import RoPE
from headwise._modules.shifted_window import ShiftedWindowAttention
from headwise._modules.softmax import Softmax
from headwise._op_type import OpType
from headwise._parameter import Parameter
from headwise._registry import register_plugin
from headwise._transfer import asarray, to_numpy
from headwise.backend import Backend

__version__ = "0.3.0"

__all__ = [
    "EGMLA",
    "MLA",
    "Backend",
    "BackendUnavailableError",
    "Cache",
    "ConfigError",
    "DTypeError",
    "DeviceError",
    "DeviceRecord",
    "Diff",
    "DiffOutcome",
    "FileError",
    "FormatError",
    "GatedDeltaNet",
    "Graph",
    "HeadwiseError",
    "LRPConfig",
    "LayerNorm",
    "Linear",
    "MissingFileError",
    "Module",
    "ModuleList",
    "MultiHeadAttention",
    "Node",
    "OpType",
    "Parameter",
    "PositionDiff",
    "RMSNorm",
    "RoPE",
    "Sequential",
    "ShapeError",
    "ShiftedWindowAttention",
    "Softmax",
    "StageDiff",
    "StateError",
    "UnsupportedRuleError",
    "asarray",
    "devices",
    "diff",
    "functional",
    "get_backend",
    "inference",
    "load_module",
    "ops",
    "register_plugin",
    "save_trace",
    "to_numpy",
]
