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


def decode(dispatcher: Any) -> tuple[Layer, Any]:
    BATCH.extends, layer = False, Layer([5 + rank for rank in range(dist.get_world_size())], HIDDEN)
    return layer, dispatcher.dispatch(layer.x, SimpleNamespace(topk_ids=layer.ids.int(), topk_weights=layer.weights))


def check_nvfp4(dispatcher: Any) -> None:
    scale = torch.tensor(400.0, device=adapt.choose_device())
    dispatcher.set_quant_config({"input_global_scale": scale})
    layer, got = decode(dispatcher)
    packed, magnitudes = got.hidden_states.permute(2, 0, 1).long(), scale.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([packed & 15, packed >> 4], dim=3).flatten(2)]
    scales = got.hidden_states_scale.float().permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)[:, : values.shape[1]]
    outputs = layer.batched(values * scales.repeat_interleave(16, dim=2) / scale, got.masked_m)
    out = dispatcher.combine((outputs, got.topk_ids, got.topk_weights))
    frameworks.assert_near("NVFP4", out, layer.unsplit()[layer.mine], 0.25)
    frameworks.report("deepep, NVFP4: matched in decode")


def check_overlap(dispatcher: Any, blackwell: bool) -> None:
    """Has the combine start on a second stream, while the first has yet to write the experts' rows."""
    dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})
    layer, got = decode(dispatcher)
    outputs, BATCH.blackwell = layer.batched(got.hidden_states, got.masked_m), blackwell
    rows = torch.full_like(outputs, torch.nan)
    signals = torch.zeros(LOCAL_EXPERTS * (1 if blackwell else -(-rows.shape[1] // 64)), dtype=torch.int32).cuda()
    cuda = importlib.import_module("torch.cuda")
    started = cuda.Event()
    started.record()
    cuda._sleep(100_000_000)
    rows.copy_(outputs)
    signals.fill_(7)
    overlap = SimpleNamespace(overlap=True, stream=cuda.Stream(), wait_event=started, num_sms=3, threshold=7)
    overlap.signal = signals.view(torch.uint32) if blackwell else signals
    dispatcher.set_overlap_args(overlap, {"block_m": 64, "threshold": 7})
    layer.check("overlap", dispatcher.combine((rows, got.topk_ids, got.topk_weights)))
    frameworks.report(f"deepep, with the overlap for {'Blackwell' if blackwell else 'Hopper'}: matched in decode")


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
    check_nvfp4(dispatcher)
    for blackwell in (False, True) if adapt.choose_device() == "cuda" else ():
        check_overlap(dispatcher, blackwell)
    for fp8 in (False, True):
        dispatcher = load("token_dispatcher.deepep_v2").DeepEPv2Dispatcher(**sizes, use_fp8_dispatch=fp8)
        check("deepep_v2", second_api, dispatcher, fp8)


BATCH, RESOURCES = SimpleNamespace(extends=True, blackwell=False), SimpleNamespace(buffers={})
DEEP_GEMM = dict.fromkeys(("DEEPGEMM_SCALE_UE8M0", "DEEPGEMM_BLACKWELL", "DEEPGEMM_NEED_TMA_ALIGNED_SCALES"), False)
VALUES = {
    **dict.fromkeys(("is_npu", "is_hip", "is_sail", "use_aiter", "is_flashinfer_available"), lambda: False),
    "deep_gemm_wrapper": SimpleNamespace(ENABLE_JIT_DEEPGEMM=True, **DEEP_GEMM),
    "get_exec": lambda: SimpleNamespace(moe=SimpleNamespace(deepep_v2_mode="hybrid")),
    "get_flags": lambda: SimpleNamespace(moe=SimpleNamespace(deepep_config="", tbo_enabled=False)),
    "get_is_extend_in_batch": lambda: BATCH.extends,
    "is_blackwell": lambda: BATCH.blackwell,
    "get_resources": lambda: RESOURCES,
    "get_server_args": lambda: None,
    "sglang_per_token_group_quant_fp8": frameworks.quantize,
}
stubs.isolate("sglang", REAL, VALUES, ["msgspec"])

if __name__ == "__main__":
    frameworks.launch(frameworks.new_parser(__doc__), "sglang", run_rank)
