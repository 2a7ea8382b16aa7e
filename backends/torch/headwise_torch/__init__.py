"""The torch backend of headwise, its layers as torch modules, and relevance for any torch model."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "MultiheadAttention",
    "Recording",
    "ReversePass",
    "RuleCall",
    "TorchModule",
    "as_torch_module",
    "from_torch_attention",
    "register_rule",
    "relevance",
]

if TYPE_CHECKING:
    from headwise_torch._bridge import TorchModule, as_torch_module
    from headwise_torch._drop_in import MultiheadAttention
    from headwise_torch._relevance.recording import Recording, ReversePass, relevance
    from headwise_torch._relevance.user_rules import RuleCall, register_rule
    from headwise_torch._torch_attention import from_torch_attention
else:
    _MODULES = {
        "MultiheadAttention": "_drop_in",
        "Recording": "_relevance.recording",
        "ReversePass": "_relevance.recording",
        "RuleCall": "_relevance.user_rules",
        "TorchModule": "_bridge",
        "as_torch_module": "_bridge",
        "from_torch_attention": "_torch_attention",
        "register_rule": "_relevance.user_rules",
        "relevance": "_relevance.recording",
    }

    def __getattr__(name):
        """Finding the plugin imports this package, and must not cost an import of torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
