"""Takes a layer forward and backward through the installed torchtitan's dispatchers, and compares with plain PyTorch.

The dispatchers for DeepEP and HybridEP run unchanged, with their operators. The rest of torchtitan is stubbed. On a
GPU, the modes that do not wait on the host are also replayed from a graph.
"""

import argparse
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import adapt
import frameworks
import stubs
import torch
import torch.distributed as dist
from frameworks import LOCAL_EXPERTS, TOPK, Layer, assert_near
from torch import Tensor
from torch._library import opaque_object

HIDDEN, MOST_TOKENS = 1024, 64
DISPATCHERS, DEEP_EP, HYBRID_EP = (
    "models.common.moe.token_dispatcher",
    *(f"distributed.deepep.{name}" for name in ("deepep", "hybridep")),
)


class Module:
    """Stands in for torchtitan's base class, without activation checkpointing."""

    _remat_module_fqn = ""
    remat_region_name = str

    @dataclass(kw_only=True, slots=True)
    class Config:
        pass


def load(name: str) -> Any:
    return importlib.import_module(f"torchtitan.{name}")


def register_for_cpu() -> None:
    """torchtitan registers its operators for CUDA alone."""
    deepep, hybridep = load(DEEP_EP), load(HYBRID_EP)
    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    for name in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
        operator = getattr(hybridep, f"_{name}_impl")
        operator.register_kernel("cpu", operator._init_fn)


def run_layer(dispatcher: Any, layer: Layer, gains: Tensor) -> Tensor:
    rows, counts, metadata = dispatcher.dispatch(layer.x, layer.weights, layer.ids, None)
    numbers, ends = torch.arange(len(rows), device=rows.device), counts.cumsum(0)
    # Rows beyond the last expert's are undefined, and must not reach the gains' gradient.
    used, experts = (numbers < ends[-1])[:, None], torch.bucketize(numbers, ends[:-1], right=True)
    outputs = torch.tanh(rows.where(used, 0).float() * gains[experts]).where(used, 0).bfloat16()
    out: Tensor = dispatcher.combine(outputs, metadata, layer.x)
    return out


def replayed(function: Callable[[], Any]) -> Any:
    """Returns the results of a function from the replay of a graph, or on the CPU from a call."""
    if adapt.choose_device() == "cpu":
        return function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        function()
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = function()
    graph.replay()
    return results


def check_training(name: str, dispatcher: Any, tokens: int, capture: bool) -> None:
    layer = Layer([tokens] * dist.get_world_size(), HIDDEN, tokens)
    slope, held = torch.randn_like(layer.all_x), slice(layer.first, layer.first + LOCAL_EXPERTS)
    gains = layer.gains[held].clone()
    leaves = [leaf.requires_grad_() for leaf in (layer.x, layer.weights, gains)]

    def step() -> tuple[Tensor, ...]:
        out = run_layer(dispatcher, layer, gains)
        return out.detach(), *torch.autograd.grad(out, leaves, slope[layer.mine])

    results = replayed(step) if capture else step()
    whole = [leaf.requires_grad_() for leaf in (layer.all_x, layer.all_weights, layer.gains)]
    out = layer.unsplit()
    wanted = out, *torch.autograd.grad(out, whole, slope.float())
    for got, want, share in zip(results, wanted, (*[layer.mine] * 3, held), strict=True):
        assert_near(name, got, want[share])


def run_rank(options: argparse.Namespace) -> None:
    if adapt.choose_device() == "cpu":
        register_for_cpu()
    sizes = {"num_experts": options.ranks * LOCAL_EXPERTS, "top_k": TOPK}
    sizes.update(hidden_dim=HIDDEN, num_max_tokens_per_rank=MOST_TOKENS)

    def make(kind: Any, **settings: Any) -> Any:
        dispatcher = kind(kind.Config(**sizes, **settings))
        dispatcher.init_buffer()
        return dispatcher

    dispatcher = make(load(DISPATCHERS).DeepEPTokenDispatcher, cuda_graph_compatible=True)
    for tokens in (MOST_TOKENS, 37):
        check_training("deepep", dispatcher, tokens, False)
        layer = Layer([tokens] * options.ranks, HIDDEN)
        with torch.no_grad():
            held = layer.gains[layer.first : layer.first + LOCAL_EXPERTS]
            layer.check("deepep in inference", replayed(functools.partial(run_layer, dispatcher, layer, held)))
    frameworks.report("deepep: matched in training and in inference")

    hybrid, hybridep = load(DISPATCHERS).HybridEPTokenDispatcher, load(HYBRID_EP)
    for factor, pad in ((None, None), (None, 16), (1.0, None), (1.0, 16)):
        name = f"hybridep with non_blocking_capacity_factor={factor}, pad_multiple={pad}"
        dispatcher = make(hybrid, non_blocking_capacity_factor=factor, pad_multiple=pad)
        for tokens in (MOST_TOKENS, 37):
            check_training(name, dispatcher, tokens, factor is not None)
        frameworks.report(f"{name}: matched in training")
    assert not hybridep.check_hybridep_over_budget()
    run_layer(make(hybrid, non_blocking_capacity_factor=0.01), layer, held)
    assert hybridep.check_hybridep_over_budget()
    frameworks.report("hybridep: a capacity that is too small is reported")
    for module in (load(DEEP_EP), hybridep):
        module._buffer.runtime.check()


MESH = SimpleNamespace(get_group=lambda: dist.group.WORLD, size=dist.get_world_size)
VALUES = {
    "Module": Module,
    "spmd_sparse_mesh": lambda: {"ep": MESH},
    "region": lambda function, name, recompute: function,
}
# torchtitan uses the name that a later PyTorch gives this class.
vars(opaque_object).setdefault("CustomClassBase", vars(opaque_object).get("OpaqueBase"))
stubs.isolate("torchtitan", (DISPATCHERS, DEEP_EP, HYBRID_EP), VALUES, ["spmd_types", "torch_remat"])

if __name__ == "__main__":
    frameworks.launch(frameworks.new_parser(__doc__), "torchtitan", run_rank)
