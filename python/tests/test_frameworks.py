"""The ways in which vLLM, SGLang and Megatron-LM call the first API."""

import contextlib
import json
import threading
import weakref

import pytest
import torch
from ranks import on_threads
from reference import Batch, cast, dispatch, low_latency_round_trip, round_trip, same

from deep_ep import Buffer, Config
from deep_ep.utils import EventHandle, EventOverlap

TOKENS = (24, 0, 32, 7)


def new_stream(device):
    """Returns a context with a stream that starts behind the current one."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)


def late(tensor):
    """Returns a copy that a GPU writes only after a while, so that a missing wait shows."""
    copy = torch.zeros_like(tensor)
    if tensor.is_cuda:
        torch.cuda._sleep(5_000_000)
    return copy.copy_(tensor)


def hinted_bytes(size, hidden_bytes, *configs):
    configs = configs or (Buffer.get_dispatch_config(size), Buffer.get_combine_config(size))
    nvl = max(config.get_nvl_buffer_size_hint(hidden_bytes, size) for config in configs)
    return nvl, max(config.get_rdma_buffer_size_hint(hidden_bytes, size) for config in configs)


@torch.inference_mode()
def test_vllm_normal_with_two_micro_batches_on_two_threads(rank):
    me = rank.number
    buffer = Buffer(
        group=rank.group,
        num_nvl_bytes=16 << 20,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    assert weakref.ref(buffer)() is buffer
    Buffer.set_num_sms(20)
    turns = [threading.Semaphore(1), threading.Semaphore(0)]

    @contextlib.contextmanager
    def turn(index):
        assert turns[index].acquire(timeout=30)
        yield
        turns[1 - index].release()

    def micro_batch(index):
        batch = Batch(TOKENS, seed=index, repeats=True)
        with torch.inference_mode(), new_stream(rank.device):
            x, ids, weights = map(late, batch.inputs(me, rank.device))
            with turn(index):
                previous = buffer.capture()
                per_rank, per_node, per_expert, mask, _ = buffer.get_dispatch_layout(
                    topk_idx=ids, num_experts=16, previous_event=previous, async_finish=False
                )
                rows, _, _, counts, handle, event = buffer.dispatch(
                    x=x,
                    handle=None,
                    num_tokens_per_rank=per_rank,
                    num_tokens_per_rdma_rank=per_node,
                    is_token_in_rank=mask,
                    num_tokens_per_expert=per_expert,
                    topk_idx=ids,
                    topk_weights=weights,
                    expert_alignment=1,
                    config=Buffer.get_dispatch_config(4),
                    previous_event=previous,
                    async_finish=index == 0,
                    allocate_on_comm_stream=False,
                )
            assert (event.event is not None) == (index == 0) and counts == batch.counts(me).tolist()
            if event.event is not None:
                event.current_stream_wait()
            rows = late(rows)
            with turn(index):
                out, _, _ = buffer.combine(
                    x=rows, handle=handle, config=Buffer.get_combine_config(4), previous_event=buffer.capture()
                )
            same(out, batch.combined(me, lambda other: batch.x[me]))

    on_threads(micro_batch, [0, 1])
    buffer.destroy()
    assert buffer.runtime is None


@torch.inference_mode()
def test_vllm_low_latency(rank):
    batch, me = Batch(TOKENS, hidden=2048), rank.number
    size = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=32, hidden=2048, num_ranks=4, num_experts=16
    )
    buffer = Buffer(
        group=rank.group,
        num_nvl_bytes=1 << 20,
        num_rdma_bytes=size,
        low_latency_mode=True,
        num_qps_per_rank=4,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=False,
    )
    x, ids, weights = batch.inputs(me, rank.device)
    for overlapped in (False, True):
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            late(x),
            ids,
            32,
            16,
            use_fp8=False,
            round_scale=False,
            use_ue8m0=False,
            x_global_scale=torch.ones(1),
            async_finish=False,
            return_recv_hook=True,
        )
        hook()
        out = torch.empty_like(x)
        _, _, hook = buffer.low_latency_combine(
            batch.run_experts(me, rows), ids, weights, handle, zero_copy=False, return_recv_hook=overlapped, out=out
        )
        if overlapped:
            hook()
        same(counts, batch.counts(me))
        same(out, batch.weighted(me))
        raw = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
        assert raw.numel() == size
        raw.zero_()
    buffer.destroy()


@torch.inference_mode()
def test_sglang_switches_between_normal_and_low_latency(rank):
    batch, me = Batch(TOKENS, hidden=512), rank.number
    config = Config(**json.loads('{"num_sms": 4, "num_max_nvl_chunked_send_tokens": 16}'))
    nvl, rdma = hinted_bytes(4, 1024, config)
    rdma = max(rdma, Buffer.get_low_latency_rdma_size_hint(32, 512, 4, 16))
    buffer = Buffer(rank.group, nvl, rdma, low_latency_mode=True, num_qps_per_rank=4, allow_mnnvl=True, use_fabric=True)
    assert buffer.low_latency_mode and buffer.group_size == 4
    quantized, scales = zip(*(cast(x, True) for x in batch.x), strict=True)
    for use_hook in (False, True):
        x, ids, weights = map(late, batch.inputs(me, rank.device))
        pair = quantized[me].to(rank.device), late(scales[me].to(rank.device)).T.contiguous().T
        overlap = {"async_finish": True, "allocate_on_comm_stream": True}
        per_rank, per_node, per_expert, mask, event = buffer.get_dispatch_layout(
            ids, 16, previous_event=Buffer.capture(), **overlap
        )
        received, _, _, counts, handle, event = buffer.dispatch(
            pair,
            topk_idx=ids,
            topk_weights=weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=mask,
            num_tokens_per_expert=per_expert,
            previous_event=event,
            expert_alignment=128,
            config=config,
            **overlap,
        )
        event.current_stream_wait()
        same(received[0], batch.arriving(quantized, me))
        same(received[1], batch.arriving(scales, me))
        assert counts == [128] * 4
        rows = late(batch.dispatched(me)[0].to(rank.device))
        out, _, event = buffer.combine(rows, handle, previous_event=Buffer.capture(), config=config, **overlap)
        event.current_stream_wait()
        del handle
        same(out, batch.combined(me, lambda other: batch.x[me]))

        buffer.clean_low_latency_buffer(32, 512, 16)
        ending = {"async_finish": not use_hook, "return_recv_hook": use_hook}
        rows, _, handle, event, hook = buffer.low_latency_dispatch(late(x), ids, 32, 16, use_fp8=False, **ending)
        hook() if use_hook else event.current_stream_wait()
        rows = late(batch.run_experts(me, rows))
        with new_stream(rank.device):
            out, event, hook = buffer.low_latency_combine(
                x=rows, topk_idx=ids, topk_weights=weights, handle=handle, **ending
            )
        del handle
        # The hook belongs to the stream of its call.
        if use_hook:
            hook()
            rank.settle()
        else:
            event.current_stream_wait()
        same(out, batch.weighted(me))


@pytest.mark.parametrize("overlap", [False, True])
def test_megatron_forward_and_backward_across_a_rebuilt_buffer(rank, overlap):
    batch, me = Batch(TOKENS), rank.number
    buffers = [Buffer(rank.group, *hinted_bytes(4, 512, Config(2)))]

    def call(name, *arguments, **keywords):
        previous = EventOverlap(EventHandle()) if overlap else None
        *results, event = getattr(buffers[0], name)(
            *arguments, **keywords, previous_event=previous, async_finish=overlap, allocate_on_comm_stream=overlap
        )
        if overlap:
            event.current_stream_wait()
        return results

    class Scatter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights):
            per_rank, per_node, per_expert, mask = call("get_dispatch_layout", ids, 16)
            rows, _, probs, _, ctx.handle = call(
                "dispatch", x, None, per_rank, per_node, mask, per_expert, ids, weights
            )
            return rows, probs, ctx.handle

        @staticmethod
        def backward(ctx, rows, probs, _):
            return tuple(call("combine", rows.contiguous(), ctx.handle, topk_weights=probs.float()))

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, handle):
            ctx.handle = handle
            return call("combine", rows, handle=handle)[0]

        @staticmethod
        def backward(ctx, grad):
            return call("dispatch", grad.contiguous(), handle=ctx.handle)[0], None

    x, ids, weights = batch.inputs(me, rank.device)
    rows, probs, handle = Scatter.apply(x.requires_grad_(), weights.requires_grad_())
    out = Gather.apply(rows * (me + 1), handle)
    if rows.is_cuda:
        rows.record_stream(torch.cuda.current_stream())
    rows.untyped_storage().resize_(0)
    buffers[0] = Buffer(rank.group, *hinted_bytes(4, 1024, Config(2)))
    torch.autograd.backward([out, probs], [x.detach(), torch.full_like(probs, me + 1)])

    want = batch.combined(me, lambda other: batch.x[me] * (other + 1))
    same(out, want)
    same(x.grad, want)
    same(weights.grad, batch.combined(me, lambda other: torch.full(weights.shape, other + 1.0)))


def test_two_buffers_on_two_threads_at_once(rank):
    def run(job):
        nodes, buffer = job
        batch = Batch(TOKENS, seed=nodes)
        with new_stream(rank.device):
            for _ in range(5):
                round_trip(buffer, batch, rank.device)
                low_latency_round_trip(buffer, batch, rank.device, cap=32, node=4 // nodes)

    jobs = [(nodes, rank.buffer(nodes)) for nodes in (1, 2)]
    if rank.device.type == "cuda":
        # Streams may share a hardware queue, where a wait holds up the other group: ranks must keep one order.
        for job in jobs:
            on_threads(run, [job])
    else:
        on_threads(run, jobs)


@pytest.mark.gpu_only
def test_num_worst_tokens_in_a_graph(rank):
    me, buffer = rank.number, rank.buffer()
    x, ids, weights = Batch(TOKENS).inputs(me, rank.device)

    def layer():
        rows, *_, handle, _ = dispatch(buffer, x, ids, weights, 16, num_worst_tokens=128)
        return buffer.combine(rows, handle)[0]

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer()
    for seed in (1, 2):
        batch = Batch(TOKENS, seed=seed)
        for tensor, fresh in zip((x, ids, weights), batch.inputs(me, rank.device), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        same(out, batch.combined(me, lambda other, batch=batch: batch.x[me]))
