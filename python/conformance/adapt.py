"""Lets programs that expect NCCL and a GPU per rank run on one GPU, or on none."""

import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode


def choose_device() -> str:
    return "cuda" if os.environ.get("SHUNTER_DEVICE") != "cpu" and torch.cuda.is_available() else "cpu"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def join_gloo(rank: int, size: int, port: int) -> None:
    """Puts all ranks in a gloo group and on the first GPU."""
    torch.set_num_threads(1)
    if choose_device() == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.synchronize()
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)


def require_shunter() -> None:
    import deep_ep

    if "shunter" not in getattr(deep_ep, "__version__", ""):
        raise SystemExit("deep_ep is not Shunter: set SHUNTER_REPLACE_DEEP_EP=1")


def stage_collectives() -> None:
    """Takes collectives through the CPU, and gathers as bytes, since gloo lacks some types and shapes."""
    reduce, gather = dist.all_reduce, dist.all_gather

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

    for function in (all_reduce, all_gather, all_gather_into_tensor):
        setattr(dist, function.__name__, function)


class OnCPU(TorchFunctionMode):
    """Reads device='cuda' as the CPU, and shrinks the matrices whose product only keeps a GPU busy."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        elif func is torch.randn and args == ((8192, 8192),):
            args = ((64, 64),)
        return func(*args, **kwargs)
