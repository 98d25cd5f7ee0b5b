"""ElasticBuffer, EPBuffer and their handle."""

import copy
import dataclasses
import inspect
import itertools
from unittest import mock

import pytest
import reference
import torch
from ranks import variables
from reference import Batch, cast, same
from reference_v2 import Arrivals, round_trip

import deep_ep
from deep_ep import ElasticBuffer, EPBuffer, EPHandle
from shunter import RefusedError

TOKENS = (24, 0, 32, 7)


@pytest.mark.parametrize(
    ("nodes", "hybrid", "several"),
    [(1, True, True), (1, True, False), (2, True, True), (2, False, True), (2, True, False)],
)
def test_each_layout_sizing_and_tree(rank, nodes, hybrid, several):
    buffer = rank.unified(nodes, allow_hybrid_mode=hybrid, allow_multiple_reduction=several)
    assert buffer.get_physical_domain_size() == (nodes, 4 // nodes)
    assert buffer.get_logical_domain_size() == ((nodes, 4 // nodes) if hybrid else (1, 4))
    batch = Batch(TOKENS, hidden=64, topk=6, repeats=True)
    for expand, sync in itertools.product((False, True), repeat=2):
        options = {"async_with_compute_stream": expand != sync}
        want, rows, handle = round_trip(buffer, batch, rank.device, 32, expand, 8, sync, **options)
        exact, worst = (want.aligned.sum(), 4 * 32 * 4 + 32) if expand else (len(want.ids), 4 * 32)
        assert len(rows) == (exact if sync else worst)
        assert len(handle.recv_src_metadata) == handle.num_recv_tokens == (len(want.ids) if sync else 4 * 32)


def test_the_reference_tells_the_trees_apart():
    want = Arrivals(Batch(TOKENS, hidden=64, topk=6, repeats=True), 0, 32, expand=True)
    sums = want.combined(by_rank=False), want.combined(), want.combined(node=2)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(sums, 2))


def test_uneven_nodes_are_one_domain(rank):
    with variables(SHUNTER_RANKS_PER_NODE=3):
        buffer = ElasticBuffer(rank.group, num_max_tokens_per_rank=32, hidden=64, allow_multiple_reduction=False)
        hint = ElasticBuffer.get_buffer_size_hint(rank.group, 32, 64, allow_multiple_reduction=False)
    assert (buffer.get_physical_domain_size(), buffer.get_logical_domain_size()) == ((2, 3), (1, 4))
    round_trip(buffer, Batch(TOKENS, hidden=64, experts=10), rank.device, expand=True)
    assert buffer._groups.first.info()["HeapBytes"] <= buffer.num_bytes == hint


@pytest.mark.parametrize("sync", [False, True])
def test_a_cached_dispatch_with_scales_padding_and_statistics(rank, sync):
    me, buffer, batch = rank.number, rank.unified(), Batch(TOKENS)
    x, ids, weights = batch.inputs(me, rank.device)
    running = torch.ones(4, dtype=torch.int32, device=rank.device)
    *_, handle, _ = buffer.dispatch(x, ids, None, running, 16, 32, 5, do_expand=True, do_cpu_sync=sync)
    for argument in (x, ids):
        argument.fill_(-1).resize_(1, 1)
    data, scales = zip(*(cast(part, False) for part in batch.x), strict=True)
    sent = data[me].to(rank.device), scales[me].to(rank.device).T.contiguous().T
    options = {"do_expand": True, "do_zero_padding": True, "use_tma_aligned_col_major_sf": True}
    (rows, got_scales), ids, weights, again, _ = buffer.dispatch(sent, topk_weights=weights, handle=handle, **options)

    want = Arrivals(batch, me, 32, True, 5)
    want.check_rows(rows, data)
    want.check_rows(got_scales, scales)
    want.check_choices(ids, weights)
    want.check_handle(again, 4)
    same(running, want.counts + 1)
    assert again is handle and got_scales.stride() == (1, -(-len(rows) // 4) * 4)
    gaps = sorted(set(range(want.aligned.sum())) - set(want.used.tolist()))
    assert gaps and not any(part.cpu()[gaps].any() for part in (rows.view(torch.uint8), got_scales, weights))


@pytest.mark.parametrize("sync", [False, True])
def test_a_handle_that_is_rebuilt_from_its_tensors(rank, sync):
    buffer, batch = rank.unified(2), Batch(TOKENS)
    want, rows, handle = round_trip(buffer, batch, rank.device, sync=sync)
    values = [getattr(handle, field.name) for field in dataclasses.fields(EPHandle)]
    moved = [value.cpu().clone().to(rank.device) if torch.is_tensor(value) else None for value in values]
    copied = copy.deepcopy(handle)
    copied.token_metadata_at_forward = torch.empty(handle.token_metadata_at_forward.shape)
    handle.dst_buffer_slot_idx.fill_(-1)
    for other in (EPHandle(*moved), copied):
        same(buffer.combine(want.run_experts(rows), other)[0], want.combined(node=2))
        again, ids, *_ = buffer.dispatch(batch.x[rank.number].to(rank.device), handle=other)
        want.check_rows(again, batch.x)
        same(ids[: len(want.ids)], want.ids)


@pytest.mark.parametrize(("nodes", "sync"), [(1, True), (2, False)])
def test_deferred_epilogues_with_other_calls_in_between(rank, nodes, sync):
    me, buffer = rank.number, rank.unified(nodes, EPBuffer)
    batches = [Batch(TOKENS, seed=seed) for seed in range(3)]
    deferred = {"async_with_compute_stream": True, "defer_epilogue": True}
    options = {"num_experts": 16, "do_expand": True, "do_cpu_sync": sync, **deferred}
    sending = [buffer.dispatch(*batch.inputs(me, rank.device), **options) for batch in batches]
    returning = []
    for batch, event in zip(batches, sending, strict=True):
        rows, ids, weights, handle = event.current_stream_wait()
        want = Arrivals(batch, me, 32, expand=True)
        want.check_choices(ids, weights)
        want.check_handle(handle, 4 // nodes)
        returning.append((want, buffer.combine(want.run_experts(rows), handle, weights, **deferred)))
    for want, event in reversed(returning):
        out, weights = event.wait()
        same(out, want.combined(node=2 if nodes > 1 else None))
        same(weights, want.returned_weights())


@pytest.mark.parametrize("between", ["nothing", "later calls", "waves"])
@pytest.mark.parametrize(
    ("nodes", "expand", "several"), [(1, False, True), (1, True, True), (2, True, True), (2, True, False)]
)
def test_a_deferred_combine_reads_its_bias_at_the_wait(rank, between, nodes, expand, several):
    waves = between == "waves"
    buffer = rank.unified(nodes, EPBuffer, num_bytes=1 if waves else 8 << 20, allow_multiple_reduction=several)
    me, batch = rank.number, Batch(TOKENS, hidden=7168 if waves else 64, topk=6, repeats=True)
    want, terms = Arrivals(batch, me, 32, expand), [batch.x[me].roll(1, 1), batch.x[me] * 77]
    # One rank has no bias, and another has only the second.
    terms = {2: [], 3: terms[1:]}.get(me, terms)
    with torch.inference_mode():
        inputs = batch.inputs(me, rank.device)
        rows, _, weights, handle, _ = buffer.dispatch(*inputs, None, 16, do_expand=expand, do_cpu_sync=False)
        bias = [torch.full_like(inputs[0], torch.nan) for _ in terms]
        options = {"async_with_compute_stream": True, "defer_epilogue": True}
        event = buffer.combine(want.run_experts(rows), handle, weights, (None, None, *bias)[-2:], **options)
        if between == "later calls":
            buffer.dispatch(*inputs, None, 16)
        rank.settle()
        for tensor, term in zip(bias, terms, strict=True):
            tensor.copy_(term)
    with mock.patch("torch.zeros_like", side_effect=torch.zeros_like) as summed_by_pytorch:
        out, weights = event.wait()
    assert summed_by_pytorch.called == (between != "nothing" and me != 2)
    same(out, want.combined(terms, several, 2 if several and nodes == 2 else None))
    same(weights, want.returned_weights())


def test_both_apis_take_turns(rank):
    batch = Batch(TOKENS)
    for buffer in (rank.unified(), rank.unified(1, EPBuffer)):
        reference.round_trip(rank.buffer(), batch, rank.device)
        buffer.barrier(with_cpu_sync=True)
        round_trip(buffer, batch, rank.device)
        buffer.barrier(False)


@pytest.mark.parametrize("sync", [False, True])
def test_one_ranks_mistake_is_refused_on_all(rank, sync):
    buffer, batch, culprit = rank.unified(), Batch(TOKENS), rank.number == 2
    x, ids, weights = batch.inputs(rank.number, rank.device)
    _, rows, handle = round_trip(buffer, batch, rank.device, sync=sync)
    _, _, foreign = round_trip(rank.unified(1, EPBuffer), batch, rank.device, sync=sync)

    def refused(message, call, arguments, **wrong):
        with pytest.raises(RefusedError, match=message) as caught:
            call(**(arguments | wrong if culprit else arguments))
            rank.check()
        assert 2 in caught.value.ranks
        rank.settle()

    fresh = {"x": x, "topk_idx": ids, "topk_weights": weights, "num_experts": 16, "do_cpu_sync": sync}
    refused("32 tokens, but num_max_tokens_per_rank is 31", buffer.dispatch, fresh, num_max_tokens_per_rank=31)
    refused("64", buffer.dispatch, fresh, num_max_tokens_per_rank=64)
    refused("128", buffer.dispatch, fresh, expert_alignment=128)
    refused("num_experts must be an integer", buffer.dispatch, fresh, num_experts=None)
    refused("topk_idx must be torch.int64", buffer.dispatch, fresh, topk_idx=ids.int())
    refused("scales of x must have the shape", buffer.dispatch, fresh, x=(x, weights[1:]))
    again, back = {"x": x, "handle": handle}, {"x": rows, "handle": handle}
    refused("do_expand is True, but the handle", buffer.dispatch, again, do_expand=True)
    refused("31 tokens, but the handle 32", buffer.dispatch, again, x=x[1:])
    refused("another buffer", buffer.dispatch, again, handle=foreign)
    refused("another buffer", buffer.combine, back, handle=foreign)
    refused("not an EPHandle", buffer.combine, back, handle=())
    refused("x has 1 rows", buffer.combine, back, x=rows[:1])
    round_trip(buffer, batch, rank.device, sync=sync)


def test_what_is_missing_says_so_and_is_not_found_by_a_probe():
    import deep_ep_v25

    assert deep_ep_v25.EPBuffer is EPBuffer and not hasattr(deep_ep_v25, "Buffer")
    missing = (ElasticBuffer, "engram_fetch"), (ElasticBuffer, "pp_send"), (ElasticBuffer, "all_gather")
    for owner, name in (*missing, (EPBuffer, "lb_reduce_grads"), (deep_ep, "BufferAllocator")):
        assert not hasattr(owner, name)
        with pytest.raises(RuntimeError, match=f"{name} is not implemented"):
            getattr(owner, name)
    with pytest.raises(RuntimeError, match="Engram"):
        ElasticBuffer(None, num_cpu_bytes=1)
    with pytest.raises(RuntimeError, match="load balancing"):
        EPBuffer(None, lb_allocation_plan_or_num_bytes=1)


@pytest.mark.parametrize("name", ["__init__", "dispatch", "combine"])
def test_signatures_name_what_works(name):
    for kind in (ElasticBuffer, EPBuffer):
        parameters = inspect.signature(getattr(kind, name)).parameters
        assert {parameter.kind for parameter in parameters.values()} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
        assert ("defer_epilogue" in parameters) == (kind is EPBuffer and name != "__init__")
