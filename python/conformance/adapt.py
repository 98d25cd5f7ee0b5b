"""Lets programs that expect NCCL and a GPU per rank run on one GPU, or on none."""

import argparse
import contextlib
import os
import runpy
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

# The timing helpers make each call once, so that every Config still runs, and report this.
SECONDS = 1e-3


def bench(function: Callable[[], Any], *arguments: Any, **keywords: Any) -> tuple[float, float, float]:
    function()
    return SECONDS, SECONDS, SECONDS


def bench_kineto(
    function: Callable[[], Any], kernel_names: Any, *arguments: Any, num_kernels_per_period: int = 1, **keywords: Any
) -> Any:
    function()
    each = SECONDS if num_kernels_per_period == 1 else [SECONDS] * num_kernels_per_period
    return each if isinstance(kernel_names, str) else [each] * len(kernel_names)


def choose_device() -> str:
    return "cuda" if os.environ.get("SHUNTER_DEVICE") != "cpu" and torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Gives a port on which rank 0's store can listen. The kernel hands it to no other socket meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def join_on_loopback(rank: int, size: int, port: int, backend: str = "gloo") -> None:
    """Puts all ranks in a process group and on the first GPU."""
    torch.set_num_threads(1)
    if choose_device() == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.synchronize()
    dist.init_process_group(backend, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)


def join_like_deep_ep(rank: int, size: int, port: int) -> Any:
    """Returns a gloo group, and sets the defaults on which DeepEP's tests count."""
    join_on_loopback(rank, size, port)
    torch.set_default_dtype(torch.bfloat16)
    if choose_device() == "cuda":
        torch.set_default_device("cuda")
    return dist.new_group(list(range(size)))


def write_no_bytecode() -> None:
    """Keeps this process and its children from writing to a checkout."""
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    sys.dont_write_bytecode = True


def arguments_of(script: Path, words: list[str]) -> tuple[int, argparse.Namespace]:
    """Lets one of DeepEP's tests parse its arguments, but not start its ranks, which need the adaptations."""
    with (
        mock.patch("torch.multiprocessing.spawn") as launch,
        mock.patch("sys.argv", [str(script), *words]),
        mock.patch("sys.path", [str(script.parent), *sys.path]),
    ):
        runpy.run_path(str(script), run_name="__main__")
    per_node, arguments = launch.call_args.kwargs["args"]
    return per_node, arguments


@contextlib.contextmanager
def audit(buffers: Any, rank: int, nodes: int) -> Iterator[None]:
    """Fails if a buffer of that class ends with a failed call, or if there are several nodes but no traffic."""
    original, sent = buffers.destroy, []

    def destroy(buffer: Any) -> None:
        if choose_device() == "cuda":
            torch.cuda.synchronize()
        # The tests do not look at the results of the calls that they time.
        buffer.runtime.check()
        sent.append(buffer.runtime.network_bytes())
        original(buffer)

    with mock.patch.object(buffers, "destroy", destroy):
        yield
    if nodes > 1:
        assert sum(sent) > 0, "no bytes took the network"
        print(f"rank {rank} sent {sum(sent)} bytes over the network\n", end="")


def require_shunter() -> None:
    import deep_ep

    if "shunter" not in getattr(deep_ep, "__version__", ""):
        raise SystemExit("deep_ep is not Shunter: set SHUNTER_REPLACE_DEEP_EP=1")


def stage_collectives() -> None:
    """Takes collectives through the CPU, and gathers as bytes, since gloo lacks some types and shapes."""
    reduce, gather, exchange = dist.all_reduce, dist.all_gather, dist.all_to_all_single

    def all_reduce(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        staged = tensor.cpu()
        reduce(staged, *arguments, **keywords)
        tensor.copy_(staged)

    def gathered(tensor: torch.Tensor, group: Any) -> list[torch.Tensor]:
        mine = tensor.flatten().view(torch.uint8).cpu()
        parts = [mine.clone() for _ in range(dist.get_world_size(group))]
        gather(parts, mine, group)
        return [part.view(tensor.dtype) for part in parts]

    def all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None) -> None:
        for output, part in zip(outputs, gathered(tensor, group), strict=True):
            output.copy_(part.view(output.shape))

    def all_gather_into_tensor(output: torch.Tensor, tensor: torch.Tensor, group: Any = None) -> None:
        output.copy_(torch.cat(gathered(tensor, group)).view(output.shape))

    def all_to_all_single(output: torch.Tensor, tensor: torch.Tensor, *splits: Any) -> None:
        mine = tensor.unsqueeze(-1).view(torch.uint8).cpu()
        staged = mine.new_empty((len(output), *mine.shape[1:]))
        exchange(staged, mine, *splits)
        output.unsqueeze(-1).view(torch.uint8).copy_(staged)

    for function in (all_reduce, all_gather, all_gather_into_tensor, all_to_all_single):
        setattr(dist, function.__name__, function)


class OnCPU(TorchFunctionMode):
    """Reads device='cuda' as the CPU, and shrinks the matrices whose product only keeps a GPU busy."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        elif func is torch.randn and args == ((8192, 8192),):
            args = ((64, 64),)
        return func(*args, **kwargs)
