"""Takes a layer through the installed SGLang's two DeepEP dispatchers, and compares with plain PyTorch.

The dispatchers run unchanged, in prefill and in decode. What they import is stubbed, and PyTorch stands in for the
experts.
"""

import argparse
import importlib
import itertools
import logging
from types import SimpleNamespace
from typing import Any
from unittest import mock

import adapt
import frameworks
import stubs
import torch
import torch.distributed as dist
from frameworks import LOCAL_EXPERTS, TOPK, Layer

HIDDEN = 1024
MOE = "srt.layers.moe"
REAL = "srt.environ", f"{MOE}.utils", *(f"{MOE}.token_dispatcher.{name}" for name in ("base", "deepep", "deepep_v2"))


def load(name: str) -> Any:
    return importlib.import_module(f"sglang.{MOE}.{name}")


def first_api(dispatcher: Any, layer: Layer) -> Any:
    got = dispatcher.dispatch(layer.x, SimpleNamespace(topk_ids=layer.ids.int(), topk_weights=layer.weights))
    rows = frameworks.dequantize(got.hidden_states, got.hidden_states_scale)
    if BATCH.extends:
        outputs = layer.by_rank(
            rows, got.topk_ids.where(got.topk_ids < 0, got.topk_ids + layer.first), got.topk_weights
        )
    else:
        outputs = layer.batched(rows, got.masked_m)
    return dispatcher.combine((outputs, got.topk_ids, got.topk_weights)), got.hidden_states.dtype


def second_api(dispatcher: Any, layer: Layer) -> Any:
    got = dispatcher.dispatch(layer.x, SimpleNamespace(topk_ids=layer.ids.int(), topk_weights=layer.weights))
    rows, ends, align = frameworks.dequantize(*got[:2]), got.psum_num_recv_tokens_per_expert, got.expert_alignment
    assert got.is_expanded
    starts = (ends + align - 1) // align * align
    experts = torch.bucketize(torch.arange(len(rows), device=rows.device), starts, right=True) + layer.first
    outputs = layer.by_rank(rows, experts[:, None], got.topk_weights[:, None])
    combined = dispatcher.combine(load("token_dispatcher.deepep_v2").DeepEPv2CombineInput(outputs, None))
    return combined, got.hidden_states.dtype


def check(name: str, run_layer: Any, dispatcher: Any, fp8: bool) -> None:
    size = dist.get_world_size()
    for seed, BATCH.extends in enumerate((True, False, True, False)):
        layer = Layer([(7 * rank + seed // 2) % 23 for rank in range(size)], HIDDEN, seed)
        out, dtype = run_layer(dispatcher, layer)
        assert dtype == (torch.float8_e4m3fn if fp8 else torch.bfloat16)
        layer.check(name, out, fp8)
    for state in RESOURCES.buffers.values():
        state.buffer.runtime.check()
    frameworks.report(f"{name}, {'FP8' if fp8 else 'BF16'}: matched in prefill and decode")


def run_rank(options: argparse.Namespace) -> None:
    if adapt.choose_device() == "cpu":
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=2)).start()
    # SGLang's server adds this method.
    mock.patch.object(logging.Logger, "info_once", logging.Logger.info, create=True).start()
    sizes = {"group": dist.group.WORLD, "router_topk": TOPK, "hidden_size": HIDDEN, "params_dtype": torch.bfloat16}
    sizes.update(num_experts=options.ranks * LOCAL_EXPERTS, num_local_experts=LOCAL_EXPERTS)
    for fp8, hook in itertools.product((False, True), repeat=2):
        dispatcher = load("token_dispatcher.deepep").DeepEPDispatcher(**sizes, async_finish=True, return_recv_hook=hook)
        dispatcher.set_quant_config({"dispatcher_output_dtype": "fp8" if fp8 else "bf16"})
        check(f"deepep with return_recv_hook={hook}", first_api, dispatcher, fp8)
    for fp8 in (False, True):
        dispatcher = load("token_dispatcher.deepep_v2").DeepEPv2Dispatcher(**sizes, use_fp8_dispatch=fp8)
        check("deepep_v2", second_api, dispatcher, fp8)


BATCH, RESOURCES = SimpleNamespace(extends=True), SimpleNamespace(buffers={})
DEEP_GEMM = dict.fromkeys(("DEEPGEMM_SCALE_UE8M0", "DEEPGEMM_BLACKWELL", "DEEPGEMM_NEED_TMA_ALIGNED_SCALES"), False)
VALUES = {
    **dict.fromkeys(("is_npu", "is_hip", "is_sail", "use_aiter", "is_flashinfer_available"), lambda: False),
    "deep_gemm_wrapper": SimpleNamespace(ENABLE_JIT_DEEPGEMM=True, **DEEP_GEMM),
    "get_exec": lambda: SimpleNamespace(moe=SimpleNamespace(deepep_v2_mode="hybrid")),
    "get_flags": lambda: SimpleNamespace(moe=SimpleNamespace(deepep_config="", tbo_enabled=False)),
    "get_is_extend_in_batch": lambda: BATCH.extends,
    "get_resources": lambda: RESOURCES,
    "get_server_args": lambda: None,
    "sglang_per_token_group_quant_fp8": frameworks.quantize,
}
stubs.isolate("sglang", REAL, VALUES, ["msgspec"])

if __name__ == "__main__":
    frameworks.launch(frameworks.new_parser(__doc__), "sglang", run_rank)
