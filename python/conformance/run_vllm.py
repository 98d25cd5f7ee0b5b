"""Takes a layer through the installed vLLM's three DeepEP backends, and compares with plain PyTorch.

vLLM's classes that make the buffers, and those that prepare and finalize a layer, run unchanged. The rest of vLLM is
stubbed, and PyTorch stands in for the experts.
"""

import argparse
import contextlib
import importlib
import itertools
import os
from types import SimpleNamespace
from typing import Any

import adapt
import frameworks
import stubs
import torch
import torch.distributed as dist
from frameworks import LOCAL_EXPERTS, TOPK, Layer

HIDDEN, MOST_TOKENS = 2048, 32
MOE, MANAGERS = "model_executor.layers.fused_moe", "distributed.device_communicators.all2all"
REAL = (
    *("envs", "utils.math_utils", "v1.worker.ubatching"),
    *(MANAGERS, "distributed.device_communicators.base_device_communicator"),
    *(f"{MOE}.{name}" for name in ("modular_kernel", "topk_weight_and_reduce")),
    *(f"{MOE}.prepare_finalize.deepep_{name}" for name in ("ht", "ll", "v2")),
)


def load(name: str) -> Any:
    return importlib.import_module(f"vllm.{name}")


def quantize_if_asked(x: torch.Tensor, scale: Any, quant_dtype: Any, *arguments: Any, **keywords: Any) -> Any:
    return (x, None) if quant_dtype is None else frameworks.quantize(x)


def quantization(fp8: bool) -> Any:
    return SimpleNamespace(
        **dict.fromkeys(("a1_scale", "a2_scale", "per_act_token_quant", "is_scale_swizzled", "mx_alignment")),
        quant_dtype=torch.float8_e4m3fn if fp8 else None,
        is_block_quantized=fp8,
        block_shape=[128, 128] if fp8 else None,
        act_scale_is_tensor_wide=lambda scale: False,
    )


def run_layer(backend: Any, layer: Layer, fp8: bool, asynchronous: bool) -> torch.Tensor:
    arguments = layer.x, layer.weights, layer.ids, layer.experts, None, False, quantization(fp8)
    prepared = finish(backend.prepare_async(*arguments)) if asynchronous else backend.prepare(*arguments)
    rows, scales, counted, ids, weights = prepared
    rows, reductions = frameworks.dequantize(rows, scales), load(f"{MOE}.topk_weight_and_reduce")
    if ids is None:
        outputs, reduction = layer.batched(rows, counted.expert_num_tokens), reductions.TopKWeightAndReduceDelegate()
        ids, weights = layer.ids, layer.weights
    else:
        # vLLM leaves the ids local if the experts' kernel adds the offset itself.
        if (offset := counted.rank_expert_offset) is not None:
            ids = ids.where(ids < 0, ids + offset)
        outputs, reduction = layer.by_rank(rows, ids, weights), reductions.TopKWeightAndReduceNoOP()
    out = torch.full_like(layer.x, torch.nan)
    back = out, outputs, weights, ids, False, reduction
    finish(backend.finalize_async(*back)) if asynchronous else backend.finalize(*back)
    return out


def finish(started: Any) -> Any:
    hook, receive = started if isinstance(started, tuple) else (lambda: None, started)
    hook()
    return receive()


def check(name: str, backend: Any, fp8: bool, capturable: bool) -> None:
    size = dist.get_world_size()
    for asynchronous, tokens in ((False, [MOST_TOKENS] * size), (True, [7 * rank % 23 for rank in range(size)])):
        layer = Layer(tokens, HIDDEN)
        CONTEXT.dp_metadata = SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(tokens))
        layer.check(name, run_layer(backend, layer, fp8, asynchronous), fp8)
    if capturable and adapt.choose_device() == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run_layer(backend, layer, fp8, True)
        graph.replay()
        layer.check(f"{name} in a graph", out, fp8)
    backend.buffer.runtime.check()
    frameworks.report(f"{name}, {'FP8' if fp8 else 'BF16'}: matched")


def run_rank(options: argparse.Namespace) -> None:
    managers, world, size = load(MANAGERS), dist.group.WORLD, options.ranks
    offset, experts = dist.get_rank() * LOCAL_EXPERTS, size * LOCAL_EXPERTS
    ht, ll, v2 = (load(f"{MOE}.prepare_finalize.deepep_{name}") for name in ("ht", "ll", "v2"))
    SAME_NODE[:] = [rank < size // options.nodes for rank in range(size)]

    manager = managers.DeepEPHTAll2AllManager(world)
    backend = ht.DeepEPHTPrepareAndFinalize(manager.get_handle({}), size, size, offset)
    for fp8 in (False, True):
        check("deepep_high_throughput", backend, fp8, False)
    manager.destroy()

    manager = managers.DeepEPLLAll2AllManager(world)
    sizes = {"max_num_tokens_per_dp_rank": MOST_TOKENS, "token_hidden_size": HIDDEN, "num_ep_ranks": size}
    buffer = manager.get_handle({**sizes, "num_global_experts": experts, "num_local_experts": LOCAL_EXPERTS})
    for fp8 in (False, True):
        check("deepep_low_latency", ll.DeepEPLLPrepareAndFinalize(buffer, MOST_TOKENS, size, fp8), fp8, True)
    manager.destroy()

    manager = managers.DeepEPV2All2AllManager(world)
    sizes = {"num_max_tokens_per_rank": MOST_TOKENS, "hidden": HIDDEN, "num_topk": TOPK, "use_fp8_dispatch": False}
    with adapt.OnCPU() if adapt.choose_device() == "cpu" else contextlib.nullcontext():
        buffer = manager.get_handle(sizes)
    for fp8, expand in itertools.product((False, True), repeat=2):
        backend = v2.DeepEPV2PrepareAndFinalize(buffer, size, size, offset, experts, TOPK, fp8, do_expand=expand)
        backend.defer_globalize = True
        check(f"deepep_v2 with do_expand={expand}", backend, fp8, True)
    manager.destroy()


CONTEXT, SAME_NODE = SimpleNamespace(), [True]
PARALLEL = SimpleNamespace(enable_fault_tolerance=False, all2all_timeout_seconds=None)
os.environ["EP_DISABLE_GIN"] = "1"
VALUES = {
    "PIN_MEMORY": False,
    "current_platform": SimpleNamespace(is_rocm=lambda: False),
    "get_current_vllm_config": lambda: SimpleNamespace(parallel_config=PARALLEL),
    "get_forward_context": lambda: CONTEXT,
    "in_the_same_node_as": lambda group, source_rank: SAME_NODE,
    "has_flashinfer_nvlink_one_sided": lambda: False,
    "has_flashinfer_nvlink_two_sided": lambda: False,
    "moe_kernel_quantize_input": quantize_if_asked,
}
stubs.isolate("vllm", REAL, VALUES)

if __name__ == "__main__":
    frameworks.launch(frameworks.new_parser(__doc__), "vllm", run_rank)
