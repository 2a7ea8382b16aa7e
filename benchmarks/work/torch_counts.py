"""What an explanation asks of torch, counted and not timed, so that the figures say something about a GPU too."""

from collections import Counter
from typing import Any

from benchmarks.work import Work
from benchmarks.work.models import MODEL, _ids, folder


def counter() -> Any:
    """A context that counts the kernels that torch runs. A view or an empty tensor is none."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    aten = torch.ops.aten
    free = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.promote_types)

    class Counting(TorchDispatchMode):
        def __init__(self) -> None:
            super().__init__()
            self.totals, self.calls, self.written = Counter[str](), Counter[str](), Counter[str]()

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, kind = func(*args, **(kwargs or {})), func.overloadpacket
            if not func.is_view and kind not in free:
                size = sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
                self.totals.update({"operations": 1, "bytes written": size})
                self.calls[str(kind)] += 1
                self.written[str(kind)] += size
            if kind in (aten.mm, aten.addmm, aten.bmm):
                self.totals[f"{8 * args[-1].element_size()}-bit matmul flops"] += (
                    2 * result.numel() * args[-1].shape[-2]
                )
            return result

    return Counting()


def explain(engine: str, length: int, dtype: str) -> Work:
    """`engine` is one of `load`'s, "relevance" or "lxt". The weights and the libraries are in memory already."""
    import torch

    if engine in ("native", "transformers"):
        from headwise_models import load

        model = load(MODEL, engine=engine, device="torch", dtype=dtype)

        def run(ids: list[int]) -> Any:
            return model.explain(ids, score="logit").relevance
    elif engine == "lxt":
        from benchmarks.work import lxt_script

        peer = lxt_script.load(folder()).to(getattr(torch, dtype))

        def run(ids: list[int]) -> Any:
            return lxt_script.explain(peer, ids)
    else:
        from transformers import AutoModelForCausalLM

        from headwise_torch import relevance

        plain = AutoModelForCausalLM.from_pretrained(folder(), dtype=getattr(torch, dtype))

        def run(ids: list[int]) -> Any:
            def score(x: Any) -> Any:
                return plain(inputs_embeds=x, use_cache=False, logits_to_keep=1).logits.max()

            return relevance(score, plain.get_input_embeddings()(torch.tensor([ids]))).sum(-1)[0].tolist()

    ids = _ids(length)
    run(ids[:8])
    return lambda: run(ids)


def counts(engine: str, length: int, dtype: str) -> Work:
    """As on a device that has bfloat16, whether or not this one does."""
    work = explain(engine, length, dtype)
    if engine == "native":
        from headwise_torch import _matmul

        _matmul.cpu_has_bfloat16 = lambda: True

    def count() -> list[int]:
        with counter() as counting:
            work()
        return [counting.totals[name] for name in ("operations", "bytes written")]

    return count


def transfers(layers: int) -> Work:
    """The uploads and downloads of explaining two prompts of different lengths, on an emulated GPU."""
    from tempfile import TemporaryDirectory

    from transformers import AutoModelForCausalLM

    from benchmarks.work.emulated_gpu import DEVICE, emulated_gpu
    from headwise_models import load

    def count() -> list[int]:
        with TemporaryDirectory() as saved:
            AutoModelForCausalLM.from_pretrained(folder(), num_hidden_layers=layers).save_pretrained(saved)
            with emulated_gpu() as bus:
                model = load(saved, device=DEVICE)
                bus.transfers.clear()
                model.explain_batch([_ids(16), _ids(9)])
        return [bus.transfers.total()]

    return count
