"""Run as a script, this file is one rank."""

import sys

import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn

import headwise as hw
from headwise_torch import as_torch_module


def trained(rows, wrap):
    """Weights and gradients after two steps, in each of which the attention layer runs twice."""
    torch.manual_seed(0)
    attention = as_torch_module(hw.MultiHeadAttention(8, 2, causal=True, seed=0, device="torch"))
    model = nn.Sequential(nn.Linear(8, 8), attention, nn.Tanh(), attention).double()
    batches, runner = torch.randn(2, 4, 5, 8, dtype=torch.float64), wrap(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        optimiser.zero_grad()
        runner(batch[rows]).square().mean().backward()
        optimiser.step()
    return {name: torch.stack([p.detach(), p.grad]) for name, p in model.named_parameters()}


def test_two_ranks_have_the_gradients_of_one_process(tmp_path):
    from models.datasets.launching import torchrun

    finished = torchrun(__file__, tmp_path)
    assert finished.returncode == 0, finished.stderr
    expected = trained(slice(None), lambda model: model)
    for rank in range(2):
        torch.testing.assert_close(load_file(tmp_path / f"{rank}.safetensors"), expected, rtol=0, atol=1e-13)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    save_file(trained(slice(rank, None, 2), nn.parallel.DistributedDataParallel), f"{sys.argv[1]}/{rank}.safetensors")
    distributed.destroy_process_group()
