"""The low-latency calls, to the bit."""

import copy
import gc
import time

import pytest
import torch
from ranks import variables
from reference import BF16, Batch, cast, low_latency_round_trip, same, ue8m0

from deep_ep import Buffer

TOKENS, CAP = (13, 0, 16, 5), 16
MODES = {"plain": {}, "async": {"async_finish": True}, "hook": {"return_recv_hook": True}}


def finish(mode, event, hook):
    assert (event.event is not None, hook is not None) == (mode == "async", mode == "hook")
    with event:
        if hook:
            hook()


def gathered(parts, choosers):
    bits = torch.uint8 if parts[0].element_size() == 1 else parts[0].dtype
    return torch.cat([part.view(bits)[tokens] for part, tokens in zip(parts, choosers, strict=True)]).view(
        parts[0].dtype
    )


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_bf16_round_trip_with_handle_fields_and_statistics(rank, mode, nodes):
    batch, me, buffer = Batch(TOKENS, repeats=True), rank.number, rank.buffer(nodes)
    x, ids, weights = batch.inputs(me, rank.device)
    running = torch.full((4,), 100, dtype=torch.int32, device=rank.device)
    rows, counts, handle, *ending = buffer.low_latency_dispatch(x, ids, CAP, 16, running, use_fp8=False, **MODES[mode])
    finish(mode, *ending)
    same(counts, batch.counts(me))
    same(running, batch.counts(me) + 100)
    assert rows.shape == (4, 4 * CAP, 256) and handle[2:] == (CAP, 256, 16)
    for local, count in enumerate(counts.tolist()):
        choosers = batch.choosers(4 * me + local)
        lengths = torch.tensor([len(tokens) for tokens in choosers])
        same(rows[local, :count], gathered(batch.x, choosers))
        same(handle[0][local, :count], torch.cat(choosers).int())
        same(handle[1][local], ((lengths.cumsum(0) - lengths) << 32) + lengths)
    out, *ending = buffer.low_latency_combine(batch.run_experts(me, rows), ids, weights, handle, **MODES[mode])
    finish(mode, *ending)
    same(out, batch.weighted(me, 4 // nodes))


def test_a_single_rounding_gives_the_bytes_of_one_node(rank):
    with variables(SHUNTER_RANKS_PER_NODE=2, SHUNTER_SINGLE_ROUNDING=1):
        buffer = Buffer(rank.group, 0, 32 << 20)
    batch = Batch(TOKENS)
    assert not torch.equal(batch.weighted(0), batch.weighted(0, node=2))
    low_latency_round_trip(buffer, batch, rank.device, CAP)


def test_a_copy_of_a_handle_combines(rank):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer()
    x, ids, weights = batch.inputs(me, rank.device)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
    out, _, _ = buffer.low_latency_combine(batch.run_experts(me, rows), ids, weights, copy.deepcopy(handle))
    same(out, batch.weighted(me))


@pytest.mark.parametrize("hidden", [1024, 2880])
@pytest.mark.parametrize(("round_scale", "use_ue8m0"), [(False, False), (True, False), (True, True)])
def test_fp8(rank, hidden, round_scale, use_ue8m0):
    batch, me = Batch(TOKENS, hidden=hidden), rank.number
    x, ids, _ = batch.inputs(me, rank.device)
    (rows, scales), counts, *_ = rank.buffer().low_latency_dispatch(
        x, ids, CAP, 16, round_scale=round_scale, use_ue8m0=use_ue8m0
    )
    want_rows, want_scales = zip(*(cast(part, round_scale) for part in batch.x), strict=True)
    if use_ue8m0:
        want_scales = [ue8m0(part) for part in want_scales]
    assert scales.stride() == (want_scales[0].shape[1] * 4 * CAP, 1, 4 * CAP)
    same(counts, batch.counts(me))
    for local, count in enumerate(counts.tolist()):
        same(rows[local, :count], gathered(want_rows, batch.choosers(4 * me + local)))
        same(scales[local, :count], gathered(want_scales, batch.choosers(4 * me + local)))


@pytest.mark.parametrize(
    "shape", [{"hidden": 9, "topk": 22, "experts": 30}, {"topk": 2, "experts": 3}], ids=["odd", "idle-rank"]
)
def test_shapes_beyond_deep_ep(rank, shape):
    low_latency_round_trip(rank.buffer(), Batch(TOKENS, **shape), rank.device, cap=17)


def test_the_waiting_times_point_to_the_late_rank(rank):
    buffer = rank.buffer()
    x, ids, weights = Batch(TOKENS).inputs(rank.number, rank.device)
    waited = torch.ones((2, 4), dtype=torch.int64, device=rank.device)

    def straggle():
        rank.settle()
        torch.distributed.barrier()
        time.sleep(0.5 if rank.number == 3 else 0)

    straggle()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, None, waited[0], use_fp8=False)
    straggle()
    buffer.low_latency_combine(rows, ids, weights, handle, combine_wait_recv_cost_stats=waited[1])
    assert (waited >= 1).all()
    # Where processes share a GPU, as these may, the host waits in the kernel's stead and nothing is counted.
    if rank.number != 3 and rank.device.type == "cpu":
        assert (waited[:, 3] > 1).all() and (waited[:, 3:] >= waited).all(), waited


def test_a_small_budget_runs_in_waves(rank):
    low_latency_round_trip(rank.buffer(heap=1), Batch((64, 3, 0, 50), hidden=4096), rank.device, cap=64)


@pytest.mark.parametrize("mode", MODES)
def test_zero_copy_and_out(rank, mode):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer()
    x, ids, weights = batch.inputs(me, rank.device)
    for _ in range(3):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(batch.run_experts(me, rows))
        out = torch.empty_like(x)
        got, *ending = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True, out=out, **MODES[mode])
        finish(mode, *ending)
        assert got is out
        same(out, batch.weighted(me))


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_combine_drops_the_choices_that_have_become_minus_one(rank, mode, nodes):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer(nodes)
    x, ids, weights = batch.inputs(me, rank.device)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
    ids[:, 1], weights[:, 1] = -1, torch.nan
    out, *ending = buffer.low_latency_combine(batch.run_experts(me, rows), ids, weights, handle, **MODES[mode])
    finish(mode, *ending)
    same(out, batch.weighted(me, 4 // nodes, later=ids))


def test_two_calls_in_flight_and_a_dropped_hook(rank):
    me, buffer, batches = rank.number, rank.buffer(), [Batch(TOKENS, seed=seed) for seed in range(2)]
    inputs = [batch.inputs(me, rank.device) for batch in batches]
    buffer.low_latency_dispatch(*inputs[0][:2], CAP, 16, use_fp8=False, return_recv_hook=True)
    gc.collect()
    # These would take the memory of that call's outputs, had it been freed.
    decoys = [torch.zeros((4, 4 * CAP, 256), dtype=BF16, device=rank.device) for _ in range(4)]
    sent = [buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False, return_recv_hook=True) for x, ids, _ in inputs]
    combines = []
    for batch, (_, ids, weights), (rows, _, handle, _, hook) in zip(batches, inputs, sent, strict=True):
        hook()
        copied = (handle[0].clone(), handle[1].clone(), *handle[2:])
        combines.append(
            buffer.low_latency_combine(batch.run_experts(me, rows), ids, weights, copied, return_recv_hook=True)
        )
    for batch, (out, _, hook) in zip(batches, combines, strict=True):
        hook()
        same(out, batch.weighted(me))
    assert not any(decoy.any() for decoy in decoys)


@pytest.mark.gpu_only
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_graph_replays_with_new_routing(rank, mode, nodes):
    me, buffer, first = rank.number, rank.buffer(nodes), Batch(TOKENS)
    x, ids, weights = first.inputs(me, rank.device)

    def layer():
        rows, _, handle, *ending = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False, **MODES[mode])
        finish(mode, *ending)
        returned = first.run_experts(me, rows)
        out, *ending = buffer.low_latency_combine(returned, ids, weights, handle, **MODES[mode])
        finish(mode, *ending)
        return out

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer()
    for seed in range(1, 4):
        batch = Batch(TOKENS, seed=seed)
        for tensor, fresh in zip((x, ids, weights), batch.inputs(me, rank.device), strict=True):
            tensor.copy_(fresh)
        if me == seed:
            same(layer(), batch.weighted(me, 4 // nodes))
        else:
            graph.replay()
            same(out, batch.weighted(me, 4 // nodes))
