"""Buffers go on after a fault: by a recovery, or with enable_shrink by themselves. Ranks are threads here."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ranks import Comm, local_buffers, on_threads, variables
from reference import BF16, Batch, low_latency_round_trip, round_trip, same

import deep_ep
import shunter

CAP = 8


def batch_without(*lost):
    """Returns a batch whose ranks send what they would anyway, and expect nothing of those that are lost."""
    batch, whole = Batch((CAP,) * 4), Batch((CAP,) * 4)
    for rank in lost:
        batch.ids[rank].fill_(-1)
        batch.masks[rank].fill_(False)
        for ids, mask in zip(batch.ids, batch.masks, strict=True):
            ids[batch.is_on(ids, rank)] = -1
            mask[:, rank] = False
    batch.inputs = whole.inputs
    return batch


def mask_of(buffer, device="cpu"):
    status = torch.full((buffer.group_size,), 7, dtype=torch.int32, device=device)
    buffer.low_latency_query_mask_buffer(status)
    return status.nonzero().flatten().tolist()


def without(buffers, *ranks):
    return [buffer for buffer in buffers if buffer.rank not in ranks]


@pytest.mark.parametrize("ranks_per_node", [4, 2])
def test_survivors_go_on_and_a_new_rank_takes_the_place(ranks_per_node):
    buffers = local_buffers(4, SHUNTER_RANKS_PER_NODE=ranks_per_node)
    buffers[0].destroy()

    def survive(buffer):
        with pytest.raises(shunter.BrokenError, match=r"rank 0 .* recover the group"):
            round_trip(buffer, batch_without(), "cpu")
        assert buffer.runtime.recover() == [0]
        low_latency_round_trip(buffer, batch_without(0), "cpu", CAP, ranks_per_node)
        _, ids, _ = batch_without().inputs(buffer.rank, "cpu")
        same(buffer.runtime.lacking(ids, 16), ((ids >= 0) & (ids < 4)).any(1))

    on_threads(survive, buffers[1:])
    settings = {"SHUNTER_DEVICE": "cpu", "SHUNTER_RANKS_PER_NODE": ranks_per_node}
    with variables(**settings, SHUNTER_INVITATION=buffers[3].runtime.invitation()), ThreadPoolExecutor() as threads:
        newcomer = threads.submit(deep_ep.Buffer, None, 1 << 20, comm=Comm(0, [None] * 4, None))
        assert on_threads(lambda buffer: buffer.runtime.recover(range(4)), buffers[1:]) == [[]] * 3
        buffers[0] = newcomer.result()
    on_threads(lambda buffer: round_trip(buffer, batch_without(), "cpu"), buffers)


def test_a_rank_that_is_left_out_is_told_so():
    buffers = local_buffers(3)
    assert on_threads(lambda buffer: buffer.runtime.recover([0, 2]), without(buffers, 1)) == [[1]] * 2
    with pytest.raises(shunter.BrokenError, match="gone on without this rank") as caught:
        buffers[1].runtime.recover()
    assert (caught.value.cause, caught.value.ranks) == ("excluded", (1,))
    for named, message in (([], "no survivors"), ([0, 3], "rank 3"), ([2], "not itself")):
        with pytest.raises(shunter.ShunterError, match=message):
            buffers[0].runtime.recover(named)


def test_the_second_api_recovers_too(rank):
    with variables(SHUNTER_DEVICE=rank.device.type):
        buffer = deep_ep.ElasticBuffer(rank.group, num_max_tokens_per_rank=CAP, hidden=256, explicitly_destroy=True)
    x, ids, weights = Batch((CAP,) * 4).inputs(rank.number, rank.device)
    torch.distributed.barrier()
    if rank.number == 1:
        buffer.destroy()
        return
    options = {"topk_idx": ids, "topk_weights": weights, "num_experts": 16}
    with pytest.raises(shunter.BrokenError, match="rank 1 "):
        buffer.dispatch(x, **options)
    assert buffer.runtime.recover() == [1]
    rows, _, _, handle, _ = buffer.dispatch(x, **options)
    batch = batch_without(1)
    same(rows, batch.dispatched(rank.number)[0])
    same(buffer.combine(rows, handle)[0], batch.combined(rank.number, lambda _: batch.x[rank.number]))
    buffer.destroy()


@pytest.mark.tier("full")
def test_ranks_that_go_silent_are_masked(rank):
    """As in DeepEP's own test, one misses a dispatch, one a combine and one the cleaning."""
    rank.buffer()  # On a GPU the first group compiles the kernels, which takes longer than this timeout.
    with variables(SHUNTER_TIMEOUT=3, SHUNTER_DEVICE=rank.device.type):
        buffer = deep_ep.Buffer(rank.group, 0, 1 << 24, True, explicitly_destroy=True, enable_shrink=True)
    me, device = rank.number, rank.device

    def calls():
        if me == 0:
            return
        low_latency_round_trip(buffer, batch_without(0), device, CAP)
        assert mask_of(buffer, device) == [0]
        batch = batch_without(0, 3)
        x, ids, weights = batch.inputs(me, device)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
        if me == 3:
            return
        out, _, hook = buffer.low_latency_combine(
            batch.run_experts(me, rows), ids, weights, handle, return_recv_hook=True
        )
        hook()
        assert mask_of(buffer, device) == [0, 3]
        same(out, batch.weighted(me))
        if me == 1:
            buffer.clean_low_latency_buffer(CAP, 256, 16)
            assert mask_of(buffer, device) == [0, 2, 3]

    calls()
    rank.settle()
    torch.distributed.barrier()
    buffer.destroy()


@pytest.mark.parametrize("ranks_per_node", [4, 2])
def test_the_recovery_of_vllm_brings_a_late_rank_back(ranks_per_node):
    buffers = local_buffers(4, shrink=True, SHUNTER_TIMEOUT=2, SHUNTER_RANKS_PER_NODE=ranks_per_node)

    def step(buffer):
        x, ids, weights = batch_without().inputs(buffer.rank, "cpu")
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
        buffer.low_latency_combine(rows, ids, weights, handle)
        return mask_of(buffer)

    def recover(buffer):
        buffer.get_local_buffer_tensor(torch.int8).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert mask_of(buffer) == []
        low_latency_round_trip(buffer, batch_without(), "cpu", CAP)

    on_threads(recover, buffers)
    assert on_threads(step, without(buffers, 2)) == [[2]] * 3
    lacking = buffers[0].runtime.lacking(torch.arange(0, 16, 4)[:, None], 16)
    assert lacking.tolist() == [False, False, True, False]
    on_threads(lambda buffer: low_latency_round_trip(buffer, batch_without(2), "cpu", CAP), without(buffers, 2))
    assert step(buffers[2]) == [0, 1, 3]
    on_threads(recover, buffers)


def test_a_lost_relay_makes_its_tokens_nan_once():
    """Rank 2 is the relay through which rank 0 reaches rank 3. A dispatch that is never combined puts recovery off."""
    buffers = local_buffers(4, shrink=True, SHUNTER_RANKS_PER_NODE=2)
    batch = batch_without(2)

    def dispatch(buffer):
        x, ids, weights = batch.inputs(buffer.rank, "cpu")
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
        return batch.run_experts(buffer.rank, rows), ids, weights, handle

    def calls(buffer):
        me = buffer.rank
        out = buffer.low_latency_combine(*dispatch(buffer))[0]
        cut = batch.is_on(batch.ids[me], 3).any(1) & (me == 0)
        assert mask_of(buffer) == [2]
        assert cut.any() == (me == 0)
        assert out[cut].isnan().all()
        same(out[~cut], batch.weighted(me)[~cut])
        for _ in range(3):
            low_latency_round_trip(buffer, batch, "cpu", CAP)

    on_threads(dispatch, buffers)
    buffers[2].destroy()
    on_threads(calls, without(buffers, 2))


def test_a_masked_rank_gives_nan_for_what_it_had_dispatched():
    buffers = local_buffers(4, shrink=True)
    batch = batch_without()

    def dispatch(buffer):
        x, ids, weights = batch.inputs(buffer.rank, "cpu")
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
        return batch.run_experts(buffer.rank, rows), ids, weights, handle

    def go_on(buffer):
        buffer.low_latency_update_mask_buffer(1, True)
        same(buffer.low_latency_combine(*arguments[buffer.rank])[0], batch_without(1).weighted(buffer.rank))

    arguments = on_threads(dispatch, buffers)
    on_threads(go_on, without(buffers, 1))
    out, ids = buffers[1].low_latency_combine(*arguments[1])[0], batch.ids[1]
    away = ((ids >= 0) & ~batch.is_on(ids, 1)).any(1)
    assert away.any()
    assert out[away].isnan().all()
    same(out[~away], batch.weighted(1)[~away])


def test_callers_mask_a_rank_and_unmask_it():
    buffers = local_buffers(4, shrink=True)

    def calls(buffer):
        low_latency_round_trip(buffer, batch_without(), "cpu", CAP)
        buffer.low_latency_update_mask_buffer(1, True)
        assert mask_of(buffer) == [1]
        if buffer.rank != 1:
            low_latency_round_trip(buffer, batch_without(1), "cpu", CAP)
        time.sleep(0.1 * buffer.rank)
        buffer.low_latency_update_mask_buffer(1, False)
        low_latency_round_trip(buffer, batch_without(), "cpu", CAP)
        assert mask_of(buffer) == []

    on_threads(calls, buffers)


def test_a_normal_combine_cannot_do_without_a_rank():
    buffers = local_buffers(4, shrink=True)
    handles = on_threads(lambda buffer: round_trip(buffer, batch_without(), "cpu"), buffers)
    buffers[3].destroy()

    def calls(buffer):
        rows = torch.zeros(batch_without().dispatched(buffer.rank)[0].shape, dtype=BF16)
        with pytest.raises(shunter.BrokenError, match=r"rank 3 .* closed the group"):
            buffer.combine(rows, handles[buffer.rank])
        buffer.low_latency_clean_mask_buffer()
        low_latency_round_trip(buffer, batch_without(3), "cpu", CAP)

    on_threads(calls, buffers[:3])


def test_the_mask_calls_check_their_arguments():
    (plain,), (buffer,) = local_buffers(1), local_buffers(1, shrink=True)
    with pytest.raises(AssertionError, match="enable_shrink"):
        plain.low_latency_clean_mask_buffer()
    with pytest.raises(RuntimeError, match="cannot mask rank 1"):
        buffer.low_latency_update_mask_buffer(1, True)
    for status in (torch.zeros(1), torch.zeros(2, dtype=torch.int32), None):
        with pytest.raises(RuntimeError, match="mask_status"):
            buffer.low_latency_query_mask_buffer(status)
