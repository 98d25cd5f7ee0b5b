"""Generates from a small MoE model with the installed vLLM, and checks the probabilities of the tokens.

It needs a GPU. Each rank is a data-parallel engine with prompts of its own, and decodes from CUDA graphs where the
backend allows them. Every token's log-probability must be near the one that Transformers gives for the same text, in
FP32 and on one device. Run it with vLLM's own backend too, to see how much of the gap is rounding.
"""

import argparse
import importlib
import os
import tempfile
from typing import Any

import frameworks
import torch
import torch.distributed as dist

VOCABULARY, NEW_TOKENS = 512, 24
OWN, BULK, DECODE = "allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency"
# vLLM turns graphs off for BULK, but only by itself if it compiles the model, which would take minutes here.
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 8]}
# Rounding now and then changes a router's choice, and with it one token. A missing expert would change most.
MEDIAN_TOLERANCE, MEAN_TOLERANCE = 0.03, 0.08


def new_model() -> Any:
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        max_position_embeddings=256,
        initializer_range=0.03,
    )
    return transformers.Qwen3MoeForCausalLM(config).bfloat16().eval()


def start_engine(options: argparse.Namespace, folder: str) -> Any:
    return importlib.import_module("vllm").LLM(
        folder,
        skip_tokenizer_init=True,
        distributed_executor_backend="external_launcher",
        data_parallel_size=options.ranks,
        enable_expert_parallel=True,
        all2all_backend=options.backend,
        attention_backend="TRITON_ATTN",
        compilation_config={"mode": 0, **({"cudagraph_mode": "NONE"} if options.backend == BULK else GRAPHS)},
        max_model_len=128,
        max_num_seqs=8,
        max_num_batched_tokens=128,
        # The ranks share the GPU, so none may size its cache by the free memory.
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=64 << 20,
        seed=0,
    )


def gaps(model: Any, prompt: list[int], completion: Any) -> torch.Tensor:
    tokens = list(completion.token_ids)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    want = logits.log_softmax(dim=1)[range(len(tokens)), tokens]
    got = torch.tensor([step[token].logprob for step, token in zip(completion.logprobs, tokens, strict=True)])
    return torch.abs(got - want)


def run_rank(options: argparse.Namespace) -> None:
    vllm, model = importlib.import_module("vllm"), new_model()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        engine = start_engine(options, folder)
    # The ranks differ in the number and the lengths of their prompts, and some finish before the others.
    rank = dist.get_rank()
    torch.manual_seed(rank)
    prompts = [torch.randint(VOCABULARY, (5 + 17 * i + rank,)).tolist() for i in range(4 - rank % 3)]
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS - 4 * (rank % 2), ignore_eos=True, logprobs=1, detokenize=False
    )
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    if options.backend != OWN:
        manager = importlib.import_module("vllm.distributed").get_ep_group().device_communicator.all2all_manager
        (buffer,) = manager.handle_cache._cache.values()
        frameworks.check_buffer(buffer, options)
    graphs = importlib.import_module("vllm.compilation.counter").compilation_counter.num_cudagraph_captured
    model.float()
    found = torch.cat([gaps(model, prompt, result.outputs[0]) for prompt, result in zip(prompts, results, strict=True)])
    print(
        f"{options.backend}, rank {rank}: {len(found)} tokens with {graphs} graphs; the log-probabilities are off by "
        f"{found.median():.4f} in the median, {found.mean():.4f} on average and {found.max():.4f} at most",
        flush=True,
    )
    assert found.median() < MEDIAN_TOLERANCE and found.mean() < MEAN_TOLERANCE
    assert graphs > 0 or options.backend == BULK, "no graph was captured"


if __name__ == "__main__":
    os.environ.update(
        HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_USE_FLASHINFER_SAMPLER="0"
    )
    parser = frameworks.new_parser(__doc__)
    parser.add_argument("backend", choices=(OWN, BULK, DECODE))
    frameworks.launch(parser, "vllm", run_rank, backend=None)
