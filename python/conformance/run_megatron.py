"""Trains a small GPT with the installed Megatron-Core, once with its own dispatcher and then with each of DeepEP's.

Every run starts from the same seed, and uses Megatron's model, data parallelism, schedule and optimizer unchanged. The
losses must follow those of its own dispatcher. Without a GPU, PyTorch's calls for CUDA are redirected to the CPU.
"""

import argparse
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import adapt
import frameworks
import torch
import torch.distributed as dist

# Rounding changes the experts of a few tokens in a hundred. A step needs enough tokens for that to average out.
VOCABULARY, LENGTH, SEQUENCES = 64, 16, 16
PADDED = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
# Each run has a backend, its further settings, and those that Megatron's own dispatcher is given too.
RUNS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "deepep": ("deepep", {}, {}),
    "deepepv2": ("deepepv2", {}, {}),
    "hybridep": ("hybridep", {}, {}),
    "hybridep-map": ("hybridep", {"moe_hybridep_routing_map_mode": "bool"}, {}),
    "hybridep-padded": ("hybridep", {}, PADDED),
}


@contextlib.contextmanager
def cuda_on_cpu() -> Iterator[None]:
    replacements = {
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.manual_seed": torch.default_generator.manual_seed,
        "torch.cuda.get_rng_state": lambda *arguments, **keywords: torch.get_rng_state(),
        "torch.cuda.random.get_rng_state": lambda *arguments, **keywords: torch.get_rng_state(),
        "torch.cuda._lazy_call": lambda *arguments, **keywords: None,
        "torch.cuda.synchronize": lambda *arguments: None,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.stream": lambda stream: contextlib.nullcontext(),
        **{f"torch.cuda.{name}": mock.MagicMock() for name in ("Stream", "Event", "current_stream", "nvtx")},
        "torch.Tensor.cuda": lambda tensor, *arguments, **keywords: tensor,
        "torch.Tensor.record_stream": lambda tensor, stream: None,
        "torch.distributed.all_to_all_single": functools.partial(_with_listed_sizes, dist.all_to_all_single),
        # The optimizer asserts that its tensors have these names.
        "torch.Tensor.type": _type_on_cuda,
    }
    with contextlib.ExitStack() as stack:
        for name, value in replacements.items():
            stack.enter_context(mock.patch(name, value))
        stack.enter_context(adapt.OnCPU())
        yield


def _with_listed_sizes(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Megatron turns a collective's sizes into numbers only if it finds them on a GPU."""
    listed = {name: value.tolist() for name, value in keywords.items() if isinstance(value, torch.Tensor)}
    return function(*arguments, **{**keywords, **listed})


def _type_on_cuda(tensor: torch.Tensor, *dtype: Any) -> Any:
    found = torch._C.TensorBase.type(tensor, *dtype)
    return found if dtype else f"torch.cuda.{str(found).rpartition('.')[2]}"


def build(options: argparse.Namespace, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the model in its wrapper for data parallelism, and the optimizer."""
    from megatron.core import distributed, optimizer, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig, module

    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=2,
        ffn_hidden_size=64,
        num_moe_experts=16,
        moe_router_topk=4,
        moe_router_dtype="fp32",
        init_method_std=0.1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        use_cpu_initialization=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        finalize_model_grads_func=distributed.finalize_model_grads,
        expert_model_parallel_size=options.expert_parallel or options.ranks,
        **settings,
    )
    layers = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    model = module.Float16Module(config, GPTModel(config, layers, VOCABULARY, LENGTH).cuda())
    model = distributed.DistributedDataParallel(config, distributed.DistributedDataParallelConfig(), model)
    adam = optimizer.OptimizerConfig(lr=3e-4, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0)
    return model, optimizer.get_megatron_optimizer(adam, [model])


def forward(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
    text = next(batches).to(adapt.choose_device())
    positions = torch.arange(LENGTH, device=text.device).expand(SEQUENCES, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=text.device).triu(1)
    losses = model(text[:, :-1], positions, future, labels=text[:, 1:])
    return losses, lambda losses: (losses.mean(), losses.detach().mean())


def counting() -> Iterator[torch.Tensor]:
    """Yields this rank's sequences, each of which counts in steps of its own."""
    random = torch.Generator().manual_seed(dist.get_rank())
    while True:
        starts, steps = (torch.randint(1, most, (SEQUENCES, 1), generator=random) for most in (VOCABULARY, 3))
        yield (starts + steps * torch.arange(LENGTH + 1)) % VOCABULARY


def train(options: argparse.Namespace, settings: dict[str, Any]) -> torch.Tensor:
    """Returns the loss of each step, averaged over the ranks."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    (model, optimizer), batches, losses = build(options, settings), counting(), []
    for _ in range(options.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        sizes = {"num_microbatches": 1, "seq_length": LENGTH, "micro_batch_size": SEQUENCES}
        losses += get_forward_backward_func()(forward_step_func=forward, data_iterator=batches, model=model, **sizes)
        assert optimizer.step()[0]
    total = torch.stack(losses)
    dist.all_reduce(total)
    return total.cpu() / dist.get_world_size()


def compare(options: argparse.Namespace) -> None:
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import fused_a2a

    parallel_state.initialize_model_parallel(expert_model_parallel_size=options.expert_parallel or options.ranks)
    own: dict[str, torch.Tensor] = {}
    for name in options.runs:
        backend, settings, common = RUNS[name]
        if repr(common) not in own:
            own[repr(common)] = train(options, {"moe_token_dispatcher_type": "alltoall", **common})
        flex = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}
        got, want = train(options, {**flex, **settings, **common}), own[repr(common)]
        (buffer,) = filter(None, (fused_a2a._buffer, fused_a2a._elastic_buffer, fused_a2a._hybrid_ep_buffer))
        frameworks.check_buffer(buffer, options)
        fused_a2a.reset_fused_a2a_buffers()
        frameworks.compare_losses(name, got, want)


def run_rank(options: argparse.Namespace) -> None:
    with cuda_on_cpu() if adapt.choose_device() == "cpu" else contextlib.nullcontext():
        compare(options)


if __name__ == "__main__":
    # Megatron compiles small functions, which would take longer than the runs.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    parser = frameworks.new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--expert-parallel", type=int, help="the ranks that share a set of experts (default: all)")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    frameworks.launch(parser, "megatron-core", run_rank, backend="nccl")
