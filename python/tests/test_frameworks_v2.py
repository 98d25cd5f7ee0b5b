"""The ways in which vLLM, SGLang, Megatron-LM and torchtitan call the second API."""

import pytest
import torch
from ranks import on_threads
from reference import Batch, cast, same
from reference_v2 import Arrivals
from test_frameworks import TOKENS, late

import deep_ep
import deep_ep_v25


@torch.inference_mode()
def test_vllm_with_a_cap_for_each_batch_and_eager_prefill(rank):
    me = rank.number
    buffer = deep_ep.ElasticBuffer(
        group=rank.group,
        num_max_tokens_per_rank=64,
        hidden=256,
        num_topk=4,
        use_fp8_dispatch=False,
        allow_hybrid_mode=False,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=False,
        explicitly_destroy=True,
    )
    assert buffer.get_theoretical_num_sms(num_experts=16, num_topk=4) > 0
    for tokens, cap in (((1, 0, 1, 1), 1), (TOKENS, 32), (TOKENS, None)):
        batch, eager = Batch(tokens), cap is None
        x, ids, weights = batch.inputs(me, rank.device)
        rows, ids, weights, handle, event = buffer.dispatch(
            x=late(x),
            topk_idx=ids,
            topk_weights=weights,
            num_experts=16,
            num_max_tokens_per_rank=cap,
            do_expand=eager,
            do_cpu_sync=eager,
            async_with_compute_stream=False,
        )
        want = Arrivals(batch, me, cap or 64, expand=eager)
        assert event.event is None and len(rows) == (want.counts.sum() if eager else 4 * cap)
        assert handle.num_recv_tokens_per_expert_list == (want.counts.tolist() if eager else [])
        assert handle.psum_num_recv_tokens_per_scaleup_rank[-1] == len(want.ids)
        want.check_choices(ids, weights)
        results = want.run_experts(rows)
        out, nothing, _ = buffer.combine(x=results, handle=handle, topk_weights=None, async_with_compute_stream=False)
        same(out, want.combined(by_rank=False))
        assert nothing is None
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.combine(results, handle)


@pytest.mark.parametrize("decode", [False, True])
def test_sglang_with_fp8_and_both_running_sums(rank, decode):
    me, batch = rank.number, Batch(TOKENS)
    buffer = rank.unified(2, deep_ep_v25.EPBuffer, sl_idx=0, prefer_overlap_with_compute=False, use_fp8_dispatch=True)
    sms = buffer.get_theoretical_num_sms(16, 4)
    queue = {"num_sms": sms, "num_qps": buffer.get_theoretical_num_qps(sms)}
    _, ids, weights = batch.inputs(me, rank.device)
    data, scales = zip(*(cast(part, True) for part in batch.x), strict=True)
    (rows, got_scales), ids, weights, handle, _ = buffer.dispatch(
        (data[me].to(rank.device), scales[me].to(rank.device)),
        topk_idx=ids,
        topk_weights=weights,
        num_experts=16,
        num_max_tokens_per_rank=32,
        expert_alignment=128,
        use_tma_aligned_col_major_sf=not decode,
        do_cpu_sync=not decode,
        do_expand=decode,
        **queue,
    )
    want = Arrivals(batch, me, 32, decode, 128)
    want.check_rows(rows, data)
    want.check_rows(got_scales, scales)
    want.check_choices(ids, weights)
    want.check_handle(handle, 2)
    assert got_scales.is_contiguous() == decode and buffer.num_rdma_ranks == 2

    results = torch.zeros(rows.shape, dtype=torch.bfloat16)
    results[want.used] = batch.arriving(batch.x, me)[want.tokens]
    out, _, _ = buffer.combine(want.run_experts(results.to(rank.device)), handle=handle, topk_weights=weights, **queue)
    same(out, want.combined(node=2))


@pytest.mark.parametrize("kind", ["ElasticBuffer", "EPBuffer"])
def test_megatron_with_its_backward_pass_on_another_thread(rank, kind):
    me, batch, kind = rank.number, Batch(TOKENS), getattr(deep_ep, kind)
    hint = kind.get_buffer_size_hint(rank.group, num_max_tokens_per_rank=32, hidden=256, num_topk=4)
    buffer = rank.unified(1, kind, num_bytes=hint)
    assert buffer.group == rank.group and buffer._groups.first.info()["HeapBytes"] <= buffer.num_bytes == hint
    want = Arrivals(batch, me, 32)

    def call(method, x, **arguments):
        x = late(x)
        streaming = {"async_with_compute_stream": True, "allocate_on_comm_stream": True}
        *results, event = method(x, previous_event=buffer.capture(), **streaming, **arguments)
        event.current_stream_wait()
        return results

    x, ids, probs = batch.inputs(me, rank.device)
    rows, ids, probs, handle = call(buffer.dispatch, x, topk_idx=ids, topk_weights=probs, num_experts=16, num_sms=8)
    want.check_choices(ids, probs)
    assert handle.num_recv_tokens_per_expert_list == want.counts.tolist() and handle.num_sms == 8
    same(call(buffer.combine, want.run_experts(rows), handle=handle, num_sms=8)[0], want.combined())

    def backward(_):
        slopes, *_ = call(buffer.dispatch, x, handle=handle, num_sms=handle.num_sms)
        want.check_rows(slopes, batch.x)
        return call(buffer.combine, want.run_experts(slopes), handle=handle, topk_weights=probs)

    ((x_slope, probs_slope),) = on_threads(backward, [None])
    same(x_slope, want.combined())
    same(probs_slope, want.returned_weights())


@pytest.mark.parametrize("inference", [False, True])
def test_torchtitan_with_the_batchs_size_for_a_cap(rank, inference):
    me, buffer = rank.number, rank.unified(deterministic=True)
    for count in (32, 5):
        batch = Batch((count,) * 4)
        x, ids, scores = batch.inputs(me, rank.device)
        options = {
            "num_sms": buffer.get_theoretical_num_sms(16, 4),
            "do_expand": inference,
            "do_cpu_sync": not inference,
        }
        rows, ids, scores, handle, _ = buffer.dispatch(x, ids, scores, None, 16, count, **options)
        want = Arrivals(batch, me, count, expand=inference)
        want.check_choices(ids, scores)
        same(handle.psum_num_recv_tokens_per_expert, want.counts.cumsum(0).int())
        out, _, event = buffer.combine(late(want.run_experts(rows)), handle=handle, async_with_compute_stream=True)
        event.current_stream_wait()
        same(out, want.combined())
        if not inference:
            want.check_rows(buffer.dispatch(x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0], batch.x)


@pytest.mark.gpu_only
@pytest.mark.parametrize(("nodes", "expand"), [(1, False), (2, True)])
def test_a_graph_replays_with_new_routing(rank, nodes, expand):
    me, buffer = rank.number, rank.unified(nodes)
    inputs = Batch(TOKENS).inputs(me, rank.device)

    def layer():
        rows, _, weights, handle, _ = buffer.dispatch(*inputs, num_experts=16, do_expand=expand, do_cpu_sync=False)
        out, weights, event = buffer.combine(rows, handle, weights, async_with_compute_stream=expand)
        with event:
            return rows, handle, out, weights

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, handle, out, weights = layer()
    for seed in (1, 2):
        batch = Batch(TOKENS, seed=seed)
        for tensor, fresh in zip(inputs, batch.inputs(me, rank.device), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        want = Arrivals(batch, me, 32, expand)
        want.check_rows(rows, batch.x)
        want.check_handle(handle, 4 // nodes)
        same(weights, want.returned_weights())
        same(out, layer()[2].cpu())
