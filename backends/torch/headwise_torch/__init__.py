"""The torch backend of headwise. Use it with `device="torch"`, or with a torch device as in `"torch:cuda:1"`."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["MultiheadAttention", "TorchModule", "as_torch_module", "from_torch_attention"]

if TYPE_CHECKING:
    from headwise_torch._bridge import TorchModule, as_torch_module
    from headwise_torch._drop_in import MultiheadAttention
    from headwise_torch._torch_attention import from_torch_attention
else:
    _MODULES = {
        "MultiheadAttention": "_drop_in",
        "TorchModule": "_bridge",
        "as_torch_module": "_bridge",
        "from_torch_attention": "_torch_attention",
    }

    def __getattr__(name):
        """Finding the plugin imports this package, and must not cost an import of torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
