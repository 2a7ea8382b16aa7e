"""Shares jobs among the ranks of a torch.distributed run.

Rank 0 leads: it alone reads and writes files, so machines need no shared disk. Messages are JSON, since torch's own
collectives for objects unpickle what arrives.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice
from typing import Any

import numpy as np

from headwise import BackendUnavailableError, ConfigError, HeadwiseError, StateError, get_backend

_GPU = re.compile(r"(?P<kind>cuda|hip|rocm|cupy|torch:cuda|torch:xpu)(?::(?P<index>\d+))?(?P<mode>:.+)?")
_PATIENCE = timedelta(hours=24)  # a rank waits for the slowest batch, and for a large file of results to be checked


def under_torchrun() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


def own_device(device: str | None) -> str:
    """The device of this rank: a GPU that has no index gets the rank's place on its machine."""
    asked = device or os.environ.get("HEADWISE_DEVICE", "").strip() or "cpu"
    name = ":".join(part.strip() for part in asked.lower().split(":")).removesuffix(":")
    if name == "auto":
        name = get_backend(name).name.removesuffix(":0")
    if not (gpu := _GPU.fullmatch(name)):
        return name
    kind, mode = gpu["kind"], gpu["mode"] or ""
    if gpu["index"] is None:
        return f"{kind}:{os.environ.get('LOCAL_RANK', '0')}{mode}"
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise ConfigError(
            f"device {name!r} would put every rank on one GPU; give {kind + mode!r}, and each takes its own"
        )
    return name


def message_device(backends: str, model_device: str) -> str:
    """Where messages must lie for a group with these backends, such as "cpu:gloo,cuda:nccl".

    A group that was started with no backend's name has only that of the machine's accelerator.
    """
    kinds = [entry.partition(":")[0] for entry in backends.split(",")]
    if "cpu" in kinds:
        return "cpu"
    gpu = _GPU.fullmatch(model_device)  # torch's current GPU is the first on every rank, unless the caller set it
    return f"{kinds[0]}:{gpu['index'] or 0}" if gpu else kinds[0]


class Ranks:
    """One process, which does every job itself."""

    rank, size = 0, 1

    def map(self, work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        """On rank 0: yield `work(job)` for each job, in order. The other ranks must be in `serve`."""
        remaining = iter(jobs)
        while turn := list(islice(remaining, self.size)):
            for rank, job in enumerate(turn[1:], 1):
                self._send(rank, {"job": job})
            # Every answer is taken before anything is raised, or a rank would be left waiting to send.
            answers = [_attempt(work, turn[0]), *map(self._receive, range(1, len(turn)))]
            for rank, answer in enumerate(answers):
                if "failure" in answer:
                    raise answer["failure"] if rank == 0 else StateError(f"rank {rank} failed: {answer['failure']}")
                yield answer["result"]

    def serve(self, work: Callable[[Any], Any]) -> Any:
        """On the other ranks: do jobs until rank 0 calls `dismiss`, and return what that was given."""
        while "job" in (message := self._receive(0)):
            answer = _attempt(work, message["job"])
            self._send(0, {"failure": str(answer["failure"]) or "out of memory"} if "failure" in answer else answer)
        return message["ending"]

    def dismiss(self, ending: Any) -> None:
        for rank in range(1, self.size):
            self._send(rank, {"ending": ending})

    def _send(self, rank: int, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def _receive(self, rank: int) -> dict[str, Any]:
        raise NotImplementedError


def _attempt(work: Callable[[Any], Any], job: Any) -> dict[str, Any]:
    try:
        return {"result": work(job)}
    except (HeadwiseError, MemoryError) as error:
        return {"failure": error}


class _TorchRanks(Ranks):
    def __init__(self, torch: Any, device: str) -> None:
        self._torch, self._distributed = torch, torch.distributed
        self.rank, self.size = self._distributed.get_rank(), self._distributed.get_world_size()
        self._device = message_device(self._distributed.get_backend_config(), device)

    def _send(self, rank: int, message: dict[str, Any]) -> None:
        data = np.frombuffer(bytearray(json.dumps(message).encode()), np.uint8)
        with self._reaching(rank):
            for part in (np.array([data.size], np.int64), data):
                self._distributed.send(self._torch.from_numpy(part).to(self._device), rank)

    def _receive(self, rank: int) -> dict[str, Any]:
        torch = self._torch
        with self._reaching(rank):
            self._distributed.recv(size := torch.empty(1, dtype=torch.int64, device=self._device), rank)
            self._distributed.recv(data := torch.empty(int(size), dtype=torch.uint8, device=self._device), rank)
        message: dict[str, Any] = json.loads(data.cpu().numpy().tobytes())
        return message

    @contextmanager
    def _reaching(self, rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StateError(f"rank {rank} is gone; the same command goes on from the results so far") from error


@contextmanager
def joined_ranks(device: str) -> Iterator[Ranks]:
    """Use the caller's process group, or start one: NCCL if `device` is a GPU of torch's, and gloo otherwise."""
    try:
        import torch
    except ImportError as error:
        raise BackendUnavailableError("sharing prompts among ranks needs torch: pip install torch") from error
    distributed: Any = torch.distributed
    if distributed.is_initialized():
        yield _TorchRanks(torch, device)
        return
    if not under_torchrun():
        yield Ranks()
        return
    on_gpu = device.startswith("torch:cuda") and distributed.is_nccl_available()
    if on_gpu:
        torch.cuda.set_device(device.removeprefix("torch:"))
    distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=_PATIENCE)
    try:
        yield _TorchRanks(torch, device)
    finally:
        with suppress(RuntimeError):  # a rank that is gone has been reported
            distributed.destroy_process_group()
