"""The common part of the programs that run an installed framework's code on Shunter."""

import argparse
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import adapt
import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

TOPK, LOCAL_EXPERTS = 4, 4
# Rounding differs between dispatchers, and in time changes a few of the router's choices.
FIRST_TOLERANCE, TOLERANCE = 0.002, 0.02
RunRank = Callable[[argparse.Namespace], None]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--nodes", type=int, default=1, help="split the ranks into this many nodes, joined by TCP")
    return parser


def launch(parser: argparse.ArgumentParser, package: str, run_rank: RunRank, backend: str | None = "gloo") -> None:
    """Is the main of a program whose ranks share this host, and its first GPU if it has one.

    The process group has that backend on a GPU. With None, the framework makes the group as it would under torchrun.
    """
    options = parser.parse_args()
    if not 1 <= options.nodes <= options.ranks or options.ranks % options.nodes:
        parser.error(f"{options.ranks} ranks do not make {options.nodes} equal nodes")
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        parser.error(f"{package} is not installed")
    adapt.require_shunter()
    adapt.write_no_bytecode()
    os.environ.update(SHUNTER_RANKS_PER_NODE=str(options.ranks // options.nodes), SHUNTER_TRANSPORT="tcp")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = adapt.choose_device()
    if backend is None and device != "cuda":
        parser.error(f"this run of {package} needs a GPU")
    with adapt.reserved_port() as port:
        arguments = options, port, run_rank, backend if device == "cuda" else "gloo"
        start_processes(_rank, arguments, options.ranks, start_method="spawn" if device == "cuda" else "fork")
    print(f"{package} {version} passed on {device}, with {options.ranks} ranks on {options.nodes} nodes")


def _rank(rank: int, options: argparse.Namespace, port: int, run_rank: RunRank, backend: str | None) -> None:
    # NCCL refuses two ranks on one GPU unless it takes them for separate hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    if backend is None:
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(options.ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    else:
        adapt.join_on_loopback(rank, options.ranks, port, backend)
    run_rank(options)
    dist.barrier()
    dist.destroy_process_group()


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def check_buffer(buffer: Any, options: argparse.Namespace) -> None:
    """Checks that the framework's calls went through Shunter, and over the network if there are nodes."""
    buffer.runtime.check()
    assert options.nodes == 1 or buffer.runtime.network_bytes() > 0, "no bytes took the network"


def compare_losses(name: str, got: Tensor, want: Tensor) -> None:
    gaps = (got - want).abs() / want
    report(
        f"{name}: the loss went from {got[0]:.4f} to {got[-1]:.4f} in {len(got)} steps, and with the framework's own "
        f"dispatcher from {want[0]:.4f} to {want[-1]:.4f}; the largest gap is {gaps.max():.2%}"
    )
    assert gaps[:3].max() < FIRST_TOLERANCE and gaps.max() < TOLERANCE and got[-1] < got[0]


class Layer:
    """This rank's tokens, and a layer whose experts multiply each channel by a gain and take the tanh."""

    def __init__(self, tokens: list[int], hidden: int, seed: int = 0) -> None:
        rank, device = dist.get_rank(), adapt.choose_device()
        self.experts, self.first = len(tokens) * LOCAL_EXPERTS, rank * LOCAL_EXPERTS
        self.mine, everyone = slice(sum(tokens[:rank]), sum(tokens[: rank + 1])), sum(tokens)
        torch.manual_seed(seed)
        self.all_x = torch.randn(everyone, hidden).bfloat16().to(device)
        self.all_weights, self.all_ids = torch.randn(everyone, self.experts).to(device).softmax(dim=1).topk(TOPK)
        self.gains = torch.randn(self.experts, hidden).to(device)
        self.x, self.ids, self.weights = (
            part[self.mine].clone() for part in (self.all_x, self.all_ids, self.all_weights)
        )

    def unsplit(self) -> Tensor:
        """Returns the output for the tokens of all ranks, in plain PyTorch."""
        rows = torch.tanh(self.all_x.float()[:, None] * self.gains[self.all_ids])
        return (self.all_weights[:, :, None] * rows).sum(dim=1)

    def by_rank(self, rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns each row's weighted sum over those of its ids that are this rank's."""
        here = (ids >= self.first) & (ids < self.first + LOCAL_EXPERTS)
        outputs = weights[:, :, None] * torch.tanh(rows.float()[:, None] * self.gains[ids.clamp(0, self.experts - 1)])
        return outputs.where(here[:, :, None], 0).sum(dim=1).bfloat16()

    def batched(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Runs the experts on rows [local experts, any, hidden]. Rows beyond an expert's count give NaN."""
        outputs = torch.tanh(rows.float() * self.gains[self.first : self.first + LOCAL_EXPERTS, None])
        used = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
        return outputs.where(used[:, :, None], torch.nan).bfloat16()

    def check(self, name: str, got: Tensor, fp8: bool = False) -> None:
        assert_near(name, got, self.unsplit()[self.mine], 0.06 if fp8 else 0.02)


def assert_near(name: str, got: Tensor | None, want: Any, share: float = 0.03) -> None:
    """Allows for rounding, but not for one wrong or missing row."""
    assert got is not None and got.shape == want.shape, name
    errors = (got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1).mean()
    assert (errors < share).all(), f"{name}: row {errors.argmax()} is off by {errors.max():.1%}"


def quantize(x: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Stands in for a framework's kernel that casts to FP8, with a scale for every 128 values."""
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(dim=2).clamp(min=1e-4) / 448
    return (blocks / scales[:, :, None]).flatten(1).to(torch.float8_e4m3fn), scales


def dequantize(x: Tensor, scales: Tensor | None) -> Tensor:
    return x if scales is None else x.float() * scales.repeat_interleave(128, dim=-1)
