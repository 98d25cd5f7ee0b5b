"""The drop-in's size hints suffice, and what it keeps is bounded."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import local_buffers, variables
from reference import Batch, same
from reference_v2 import Arrivals, round_trip

from deep_ep import Buffer, EPBuffer, _cache, _heap


@contextlib.contextmanager
def rank_0_first(rank):
    """Lets no other rank begin until rank 0 has returned, which it cannot do from a call that waits for them."""
    if rank.number != 0:
        dist.barrier()
    yield
    if rank.number == 0:
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier()


@pytest.mark.parametrize(("nodes", "several"), [(1, True), (1, False), (2, True)])
def test_a_decode_within_the_hint_is_deferred(rank, nodes, several):
    with variables(SHUNTER_RANKS_PER_NODE=4 // nodes, SHUNTER_DEVICE=rank.device.type):
        buffer = EPBuffer(rank.group, None, 128, 7168, 8, allow_multiple_reduction=several)
    batch = Batch((3, 2, 0, 1), hidden=7168, topk=8)
    want, deferred = Arrivals(batch, rank.number, 128), {"async_with_compute_stream": True, "defer_epilogue": True}
    with rank_0_first(rank):
        event = buffer.dispatch(*batch.inputs(rank.number, rank.device), None, 16, do_cpu_sync=False, **deferred)
    rows, _, weights, handle = event.wait()
    rows = want.run_experts(rows)
    with rank_0_first(rank):
        event = buffer.combine(rows, handle, weights, **deferred)
    same(event.wait()[0], want.combined(node=2 if nodes > 1 else None))


def test_a_low_latency_decode_within_the_hint_leaves_the_receive_to_its_hook(rank):
    # With so few experts on two nodes, DeepEP's own number would be too small.
    with variables(SHUNTER_RANKS_PER_NODE=2, SHUNTER_DEVICE=rank.device.type):
        buffer = Buffer(rank.group, 0, Buffer.get_low_latency_rdma_size_hint(64, 2048, 4, 8))
    batch = Batch((3, 2, 0, 1), hidden=2048, topk=8, experts=8)
    x, ids, weights = batch.inputs(rank.number, rank.device)
    with rank_0_first(rank):
        rows, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, 64, 8, use_fp8=False, return_recv_hook=True)
    hook()
    rows = batch.run_experts(rank.number, rows)
    with rank_0_first(rank):
        out, _, hook = buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True)
    hook()
    same(out, batch.weighted(rank.number, node=2))


def test_hints_for_large_groups_and_for_unusable_shapes():
    decode = _heap.hint(128, _heap.Demand(128, 7168, 8, 256, False))
    assert Buffer.get_low_latency_rdma_size_hint(128, 7168, 128, 256) >= decode > 800 << 20
    for shape, message in (((128, 7168, 2000, 256), "number of ranks"), ((128, 1 << 30, 8, 256), "hidden size")):
        with pytest.raises(RuntimeError, match=message):
            Buffer.get_low_latency_rdma_size_hint(*shape)


def zero_copy_layer(buffer, cap):
    """Checks a combine with that cap, and returns the storage that its experts wrote to."""
    batch = Batch((min(cap, 4),))
    x, ids, weights = batch.inputs(0, "cpu")
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, cap, 16, use_fp8=False)
    given = buffer.get_next_low_latency_combine_buffer(handle).copy_(batch.run_experts(0, rows))
    same(buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0], batch.weighted(0))
    return weakref.ref(given.untyped_storage())


def living_bytes(storages):
    return sum({storage().data_ptr(): storage().nbytes() for storage in storages if storage() is not None}.values())


@pytest.mark.parametrize("capturing", [False, True])
def test_the_memory_for_zero_copy_is_bounded_by_the_largest_cap(capturing):
    (buffer,) = local_buffers(1)
    buffer._groups.first.device.is_capturing = lambda: capturing
    storages = [zero_copy_layer(buffer, cap) for cap in (*range(1, 41), *range(40, 0, -1))]
    buffer._groups.first.device.is_capturing = lambda: False
    largest = 16 * 40 * 256 * 2
    if capturing:
        assert all(storage() is not None for storage in storages) and living_bytes(storages) < 4 * largest
    else:
        assert living_bytes(storages) == largest


def test_zero_copy_refuses_memory_that_was_given_for_another_shape():
    (buffer,) = local_buffers(1)
    x, ids, weights = Batch((4,)).inputs(0, "cpu")
    (rows, _, small, _, _), (_, _, large, _, _) = (buffer.low_latency_dispatch(x, ids, cap, 16) for cap in (4, 8))
    for handle in (small, large):
        buffer.get_next_low_latency_combine_buffer(handle)
    with pytest.raises(RuntimeError, match="call that first, with this handle"):
        buffer.low_latency_combine(rows[0], ids, weights, small, zero_copy=True)


@pytest.mark.gpu_only
def test_a_graph_keeps_its_memory_for_zero_copy_when_the_cap_grows(rank):
    me, batch, buffer = rank.number, Batch((4,) * 4), Buffer(rank.group, 8 << 20)
    x, ids, weights = batch.inputs(me, rank.device)

    def layer(cap):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, cap, 16, use_fp8=False)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(batch.run_experts(me, rows))
        return buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0]

    layer(8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(8)
    same(layer(64), batch.weighted(me))
    # These would take the memory that the graph writes to, had it been freed.
    decoys = [torch.zeros((4, 32, 256), dtype=torch.bfloat16, device=rank.device) for _ in range(8)]
    graph.replay()
    same(out, batch.weighted(me))
    assert not any(decoy.any() for decoy in decoys)


def test_what_is_kept_by_cap_is_bounded_and_old_handles_still_work(rank):
    buffer, first_api, batch = rank.unified(1, EPBuffer), rank.buffer(), Batch((4,) * 4)
    x, ids, _ = batch.inputs(rank.number, rank.device)
    want, rows, handle = round_trip(buffer, batch, rank.device, sync=False)
    with mock.patch.object(_cache, "MOST_KEPT", 3):
        for cap in range(100, 108):
            buffer.dispatch(x, ids, None, None, 16, cap, do_cpu_sync=False)
            first_api.low_latency_dispatch(x, ids, cap, 16)
    assert len(buffer._calls[x.device]._shapes) <= 3 >= len(first_api._low_latency[x.device]._shapes)
    same(buffer.combine(want.run_experts(rows), handle)[0], want.combined())


def test_a_cap_in_a_tensor_is_read_in_each_call():
    (buffer,), cap = local_buffers(1), torch.tensor(4)
    x, ids, _ = Batch((4,)).inputs(0, "cpu")
    for rows in (4, 9):
        assert buffer.low_latency_dispatch(x, ids, cap.fill_(rows), 16, use_fp8=False)[0].shape[1] == rows


@pytest.mark.parametrize("inference", [False, True])
def test_zeroing_the_local_buffer_allocates_nothing(rank, inference):
    with variables(SHUNTER_DEVICE=rank.device.type, SHUNTER_HEAP="8MB"), torch.inference_mode(inference):
        buffer = Buffer(rank.group, 1024, 1 << 50)
        whole = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        assert (whole.shape, whole.numel(), whole.dtype) == ((1 << 50,), 1 << 50, torch.int8)
        assert whole.device.type == rank.device.type

        words, tail = (buffer.get_local_buffer_tensor(torch.int32, offset=offset) for offset in (0, 8))
        assert not words.any()
        words[2:4] = 7
        assert tail[:3].tolist() == [7, 7, 0] and tail.data_ptr() == words.data_ptr() + 8
        assert buffer.get_local_buffer_tensor(torch.int32, (2, 2)).tolist() == [[0, 0], [7, 7]]
        tail.zero_()
        assert torch.equal(words, torch.zeros(256, dtype=torch.int32, device=rank.device))
