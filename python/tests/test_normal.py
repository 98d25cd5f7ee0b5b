"""Layout, dispatch and combine, to the bit."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import local_buffers, on_threads
from reference import BF16, Batch, cast, dispatch, low_latency_round_trip, round_trip, same

import deep_ep
from shunter import RefusedError

TOKENS = (37, 0, 64, 5)


def test_layout(rank):
    batch, me = Batch(TOKENS, repeats=True), rank.number
    per_rank, per_node, per_expert, mask, event = rank.buffer().get_dispatch_layout(batch.ids[me].to(rank.device), 16)
    same(per_rank, batch.masks[me].sum(dim=0).int())
    same(per_expert, batch.per_expert(me))
    same(mask, batch.masks[me])
    assert per_node is None and event.event is None and mask.device.type == rank.device.type


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": TOKENS, "repeats": True},
        {"tokens": (0, 0, 0, 0)},
        {"tokens": TOKENS, "hidden": 2880, "topk": 1},
        {"tokens": TOKENS, "hidden": 7, "topk": 40, "experts": 50},
        {"tokens": TOKENS, "topk": 2, "experts": 3},
    ],
    ids=["repeats", "empty", "top-1", "odd", "idle-rank"],
)
def test_round_trip(rank, shape, nodes):
    buffer = rank.buffer(nodes)
    round_trip(buffer, Batch(**shape), rank.device)
    assert (buffer.runtime.network_bytes() > 0) == (nodes > 1)


def test_a_small_budget_and_any_config_cost_only_speed(rank):
    buffer, batch = rank.buffer(heap=1), Batch((200, 3, 150, 0), hidden=4096)
    assert buffer._groups.first.info()["HeapBytes"] < 8 << 20
    for config in (deep_ep.Config(1, 512, 4, 100, 1), deep_ep.Config(0), deep_ep.Config(1000)):
        round_trip(buffer, batch, rank.device, config=config)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.int32], ids=str)
def test_fp8_with_column_major_scales_fresh_and_cached(rank, scale_type):
    batch, me, buffer = Batch(TOKENS, hidden=512), rank.number, rank.buffer()
    rows, scales = zip(*(cast(x, False) for x in batch.x), strict=True)
    scales = [part.view(scale_type) for part in scales]
    x = rows[me].to(rank.device), scales[me].to(rank.device).T.contiguous().T
    fresh, _, _, counts, handle, _ = dispatch(buffer, x, *batch.inputs(me, rank.device)[1:], 16, expert_alignment=8)
    cached, *nothing, _ = buffer.dispatch(x, handle)
    assert nothing == [None] * 4
    assert counts == [-(-count // 8) * 8 for count in batch.counts(me).tolist()]
    same(handle[0][:, me], torch.stack([mask[:, me].sum() for mask in batch.masks]).cumsum(0).int())
    for got in (fresh, cached):
        same(got[0], batch.arriving(rows, me))
        same(got[1], batch.arriving(scales, me))
        assert got[1].is_contiguous()


def by_own_layout(rank, batch, with_ids=True, **options):
    me = rank.number
    x, ids, weights = batch.inputs(me, rank.device)
    mask, per_expert = batch.masks[me].to(rank.device), batch.per_expert(me).to(rank.device)
    if with_ids:
        options.update(topk_idx=ids, topk_weights=weights)
    return rank.buffer().dispatch(options.pop("x", x), None, mask.sum(dim=0).int(), None, mask, per_expert, **options)


def test_a_mask_alone_routes_and_any_values_can_be_summed(rank):
    batch, me = Batch(TOKENS), rank.number
    rows, ids, weights, counts, handle, _ = by_own_layout(rank, batch, with_ids=False)
    same(rows, batch.dispatched(me)[0])
    assert (ids, weights, counts) == (None, None, batch.counts(me).tolist())
    values = batch.arriving(batch.weights, me).to(rank.device) * (me + 1)
    group, bias = rank.buffer()._groups.first, batch.noise(TOKENS[me], 256).to(BF16)
    with mock.patch.object(group, "run", wraps=group.run) as run:
        out, summed, _ = rank.buffer().combine(rows, handle, values, bias=bias.to(rank.device))
    # On a GPU, a second round would put the ranks out of step whenever the first is refused.
    assert run.call_count == 1
    same(out, batch.combined(me, lambda other: batch.x[me], [bias]))
    same(summed, batch.combined(me, lambda other: batch.weights[me] * (other + 1)))


@pytest.mark.parametrize("odd_ranks", [(), (2,), (0, 2, 3)], ids=str)
def test_the_mask_decides_where_it_differs_from_the_ids(rank, odd_ranks):
    batch, me = Batch(TOKENS), rank.number
    for odd in odd_ranks:
        batch.masks[odd][::2] ^= True
    scales = [batch.noise(count, 3) for count in TOKENS]
    x = batch.x[me].to(rank.device), scales[me].to(rank.device)
    (rows, got_scales), ids, weights, counts, handle, _ = by_own_layout(rank, batch, x=x)
    for got, want in zip((rows, ids, weights), batch.dispatched(me), strict=True):
        same(got, want)
    same(got_scales, batch.arriving(scales, me))
    assert counts == batch.counts(me).tolist()
    out, summed, _ = rank.buffer().combine(rows, handle, weights)
    same(out, batch.combined(me, lambda other: batch.x[me]))
    same(summed, batch.combined(me, lambda other: torch.where(batch.is_on(batch.ids[me], other), batch.weights[me], 0)))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edited", ["mask", "ids", "counts"])
def test_an_edit_in_place_after_the_layout_is_noticed(rank, edited, inference):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer()
    with torch.inference_mode(inference):
        x, ids, weights = batch.inputs(me, rank.device)
        per_rank, _, per_expert, mask, _ = buffer.get_dispatch_layout(ids, 16)
        counts = batch.counts(me) + 4 * (edited == "counts")
        # PyTorch tracks no edit through .data, as it tracks none by another library's kernel.
        if edited == "mask":
            for tensor in (mask.data, *batch.masks):
                tensor[:, 1] = False
        elif edited == "ids":
            for tensor in (ids.data, *batch.ids):
                tensor[::2] = -1
        else:
            per_expert.data.add_(1)
        want, given = batch.dispatched(me), (x, None, per_rank, None, mask, per_expert, ids, weights)
        *received, got_counts, _, _ = buffer.dispatch(*given)
        assert got_counts == counts.tolist()
        for got, part in zip(received, want, strict=True):
            same(got, part)
        if edited == "ids":
            with pytest.raises(RefusedError, match="its routing map sends token 0 to a rank that has none"):
                buffer.dispatch(*given, num_worst_tokens=128)
                rank.check()
            rank.settle()
        else:
            for got, part in zip(buffer.dispatch(*given, num_worst_tokens=128), want, strict=False):
                same(got[: len(part)], part)


def test_a_layout_that_follows_from_the_ids_is_counted_once(rank):
    count = deep_ep._normal.Call._count
    with mock.patch("deep_ep._normal.Call._count", autospec=True, side_effect=count) as spy:
        by_own_layout(rank, Batch(TOKENS))
    assert spy.call_count == 1


def test_ranks_that_pack_different_things_into_equally_many_scales(rank):
    batch = Batch(TOKENS)
    batch.masks[0][:] = True
    x, ids, weights = batch.inputs(rank.number, rank.device)
    given = {"x": (x, weights)} if rank.number == 2 else {"topk_weights": weights}
    with pytest.raises(RefusedError, match="4 ids or weights per token that travel apart with a weight each"):
        by_own_layout(rank, batch, with_ids=False, topk_idx=ids, **given)
        rank.check()


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("tight", [False, True])
def test_num_worst_tokens(rank, tight, nodes):
    batch, me, buffer = Batch((90, 0, 7, 5), topk=1), rank.number, rank.buffer(nodes)
    want = batch.dispatched(me)
    used = len(want[0])
    # A tight bound differs from rank to rank, and is below rank 0's own tokens.
    room = used + 1 if tight else 4 * 90
    rows, ids, weights, counts, handle, _ = dispatch(buffer, *batch.inputs(me, rank.device), 16, num_worst_tokens=room)
    assert counts == [] and len(rows) == len(ids) == len(weights) == room
    for got, part in zip((rows, ids, weights), want, strict=True):
        same(got[:used], part)
    assert (ids[used:] == -1).all()
    same(buffer.combine(rows, handle)[0], batch.combined(me, lambda other: batch.x[me]))
    same(buffer.dispatch(batch.x[me].to(rank.device), handle)[0][:used], want[0])


def test_biases(rank):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer()
    rows, *_, handle, _ = dispatch(buffer, *batch.inputs(me, rank.device), 16)
    first, second = (batch.noise(TOKENS[me], 256).to(BF16) for _ in range(2))
    a, b = first.to(rank.device), second.to(rank.device)
    for bias, terms in ((a, [first]), ((a, b), [first, second]), ((None, b), [second])):
        same(buffer.combine(rows, handle, bias=bias)[0], batch.combined(me, lambda other: batch.x[me], terms))


def test_handles_coexist_move_and_outlive_their_buffer(rank):
    me, batches = rank.number, [Batch(TOKENS, seed=seed) for seed in range(4)]
    first = deep_ep.Buffer(rank.group, 4 << 20, explicitly_destroy=True)
    results = [dispatch(first, *batch.inputs(me, rank.device), 16) for batch in batches]
    first.destroy()
    first.destroy()
    moves = (
        lambda handle: [tensor.cpu().clone().to(rank.device) for tensor in handle],
        copy.deepcopy,
        lambda handle: pickle.loads(pickle.dumps(handle)),
        tuple,
    )
    for batch, (rows, *others, _, handle, _), move in zip(batches, results, moves, strict=True):
        want = batch.combined(me, lambda other, batch=batch: batch.x[me])
        same(rank.buffer().combine(rows, move(handle))[0], want)
        for tensor in (rows, *others, *handle):
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.Stream())
            tensor.untyped_storage().resize_(0)


def test_the_arguments_of_a_dispatch_may_be_reused_before_its_combine(rank):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer()
    x, ids, weights = batch.inputs(me, rank.device)
    per_rank, _, per_expert, mask, _ = buffer.get_dispatch_layout(ids, 16)
    rows, *_, handle, _ = buffer.dispatch(x, None, per_rank, None, mask, per_expert, ids, weights)
    for argument in (x, ids, weights, per_rank, per_expert, mask):
        argument.zero_().resize_(1, 1)
    same(buffer.combine(rows, handle)[0], batch.combined(me, lambda other: batch.x[me]))
    same(buffer.dispatch(batch.x[me].to(rank.device), handle)[0], batch.dispatched(me)[0])


def test_a_subgroup_of_three(rank):
    group = dist.new_group([1, 2, 3])
    if rank.number > 0:
        buffer = deep_ep.Buffer(group, 4 << 20)
        assert (buffer.rank, buffer.group_size, buffer.group) == (rank.number - 1, 3, group)
        batch = Batch((9, 20, 1), experts=8)
        round_trip(buffer, batch, rank.device)
        low_latency_round_trip(buffer, batch, rank.device, cap=21)


def test_a_second_device_is_set_up_through_the_first():
    def run(buffer):
        first = buffer._groups.first
        second = buffer._groups.by_device[first.where] = first.on_device(first.where)
        assert second.number != first.number and second.fingerprint == first.fingerprint and second.nodes == 2
        first.close()
        round_trip(buffer, Batch((5, 9, 2)), "cpu")

    on_threads(run, local_buffers(3, SHUNTER_RANKS_PER_NODE=2))


def test_sixteen_ranks_round_each_node_and_have_the_long_handle():
    batch = Batch([6 + rank for rank in range(16)], topk=8, experts=64)

    def run(buffer):
        me = buffer.rank
        handle = round_trip(buffer, batch, "cpu", node=8)
        assert len(handle) == 10
        same(handle[-4], torch.stack([mask[:, me].sum() for mask in batch.masks]).cumsum(0).int())
        per_node = buffer.get_dispatch_layout(batch.ids[me], 64)[1]
        same(per_node, batch.masks[me].view(-1, 2, 8).any(dim=2).sum(dim=0).int())
        rows = buffer.internode_dispatch(batch.x[me], handle)[0]
        out = buffer.internode_combine(rows, handle, bias=batch.x[me])[0]
        same(out, batch.combined(me, lambda other: batch.x[me], [batch.x[me]], node=8))

    on_threads(run, local_buffers(16, SHUNTER_RANKS_PER_NODE=8))


def test_size_hints_are_deep_eps():
    config = deep_ep.Config(24, 8, 512, 12, 128)
    assert config.get_nvl_buffer_size_hint(14336, 16) == 12 * 8 * (16 + 12 + 512 * 16392)
    assert config.get_rdma_buffer_size_hint(14336, 16) == 12 * 2 * (144 + 2 * 132 * 16408)
    assert config.get_rdma_buffer_size_hint(14336, 8) == 0
    assert deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 288) == 4 * 288 * 128 * 14560 + 2 * 1152 + 128
    assert deep_ep.Buffer.get_dispatch_config(3).num_sms == deep_ep.Buffer.num_sms
