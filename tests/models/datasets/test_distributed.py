from pathlib import Path

import pytest
import torch
from torch.distributed.distributed_c10d import BackendConfig

import headwise as hw
from headwise_models import explain_dataset
from headwise_models._datasets.distributed import message_device, own_device
from models.datasets.files import write, write_prompts
from models.datasets.launching import torchrun

# Notes how many prompts each rank explains, and ends with two runs that must stop on both ranks.
SCRIPT = """
import functools, sys
from torch import distributed
import headwise as hw
from headwise_models import explain_dataset, load

distributed.init_process_group()
rank, model, seen = distributed.get_rank(), load(sys.argv[1]), []
inner = model.explain_batch

@functools.wraps(inner)
def counted(prompts, **options):
    seen.extend(prompts)
    if rank == 1 and options.get("score") == "logit":
        raise hw.StateError("no room")
    return inner(prompts, **options)

model.explain_batch = counted
with open(f"rank{rank}.txt", "w") as log:
    source = "in.jsonl" if rank == 0 else "not on this machine"
    print(explain_dataset(model, source, "out.jsonl", distributed=True), len(seen), sep="\\n", file=log)
    for options in ({"attention": ("attnlrp", "cplrp")[rank]}, {"score": "logit"}):
        try:
            explain_dataset(model, source, "other.jsonl", distributed=True, **options)
        except hw.HeadwiseError as error:
            print(error, file=log)
distributed.destroy_process_group()
"""


def test_the_same_command_under_torchrun_resumes_to_the_same_bytes(checkpoint, model):
    write_prompts(90)
    explain_dataset(model, "in.jsonl", "expected.jsonl")
    expected = Path("expected.jsonl").read_bytes()
    write("out.jsonl", expected[: len(expected) // 5])
    finished = torchrun(
        "-m", "headwise", "explain", checkpoint, "--input", "in.jsonl", "--output", "out.jsonl", "--json"
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count('"rows": 90') == 1
    assert Path("out.jsonl").read_bytes() == expected


def test_ranks_share_the_prompts_and_stop_together(checkpoint, model):
    write_prompts(90)
    write("in.jsonl", b"not json\n" + Path("in.jsonl").read_bytes())
    explain_dataset(model, "in.jsonl", "expected.jsonl")
    finished = torchrun(write("script.py", SCRIPT), checkpoint)
    assert finished.returncode == 0, finished.stderr
    assert Path("out.jsonl").read_bytes() == Path("expected.jsonl").read_bytes()
    leader, other = (Path(f"rank{rank}.txt").read_text().splitlines() for rank in range(2))
    assert leader[0] == other[0] == "DatasetSummary(rows=91, resumed=0, bad=1)"
    assert int(leader[1]) + int(other[1]) == 90
    assert 25 < int(other[1]) < 65
    assert leader[2:] == ["rank 1 has another model or other options than rank 0", "rank 1 failed: no room"]
    assert other[2:] == ["rank 0 stopped the run"] * 2


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        (None, "cpu"),
        ("torch", "torch"),
        (" CUDA", "cuda:3"),
        ("torch:cuda", "torch:cuda:3"),
        ("cupy", "cupy:3"),
        ("cupy:tensor-cores", "cupy:3:tensor-cores"),
        ("Torch : cuda", "torch:cuda:3"),
        ("hip:", "hip:3"),
        ("torch:cpu", "torch:cpu"),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, asked, given):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert own_device(asked) == given


@pytest.mark.parametrize(
    ("asked", "advice"),
    [("cuda:0", "cuda"), ("cupy:0:tensor-cores", "cupy:tensor-cores"), ("cupy: 1 : tensor-cores", "cupy:tensor-cores")],
)
def test_one_gpu_for_several_ranks_is_refused(monkeypatch, asked, advice):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(hw.ConfigError, match=f"give '{advice}'"):
        own_device(asked)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert own_device(asked) == asked.replace(" ", "")


@pytest.mark.parametrize(
    ("backend", "accelerator", "model", "expected"),
    [
        ("undefined", "cpu", "numpy", "cpu"),
        ("undefined", "cuda", "torch:cuda:2", "cuda:2"),
        ("undefined", "cuda", "cupy:1:tensor-cores", "cuda:1"),
        ("undefined", "cuda", "numpy", "cuda"),
        ("nccl", "cuda", "cupy", "cuda:0"),
        ("gloo", "cuda", "torch:cuda:2", "cpu"),
        ("cuda:nccl,cpu:gloo", "cuda", "torch:cuda:2", "cpu"),
    ],
)
def test_messages_lie_where_the_callers_group_can_send_them(monkeypatch, backend, accelerator, model, expected):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device(accelerator))
    assert message_device(str(BackendConfig(backend)), model) == expected
