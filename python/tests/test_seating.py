"""Placement tables through the native API."""

import functools
from unittest import mock

import layers
import pytest
import torch
import torch.distributed as dist
from ranks import full
from reference import Batch, same

import shunter
from shunter import Placement, _exchange

TOKENS = (19, 0, 32, 7)
FIRST = Placement(8, [[0, 1, 2], [3, 0], [7, 6, 5, 0], [4, 3]])
SECOND = Placement(8, [[2, 1, 7, 4], [], [0, 6, 4], [4, 3, 5, 7]], [[1, 1, 3, 1], [], [1, 1, 1], [2, 1, 1, 1]])
nodes = pytest.mark.parametrize("nodes", [1, 2])


def held(seating):
    """Returns the expert in each seat, with any for an empty one."""
    return [*seating.local_experts, *[0] * (seating.seats - len(seating.local_experts))]


def skewed(seed=0):
    batch = Batch(TOKENS, experts=8, seed=seed)
    for ids in batch.ids:
        ids[:, 0] = 0
    return batch


@nodes
@pytest.mark.parametrize("way", ["exact", "capacity", full("compiled")])
def test_replicas_share_the_tokens_and_sum_their_gradients(rank, nodes, way):
    group, batch = rank.native(nodes, 8), skewed()
    layer = functools.partial(layers.layer, group, max_tokens=32 if way == "capacity" else None)
    if way == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    *wanted, all_experts = layers.unsplit(batch, rank.number)
    for table, stance in (FIRST, "default"), (SECOND, "fail_on_recompile"):
        seating = group.seat(table)
        x, ids, weights, mine = layers.inputs(batch, group, held(seating))
        with torch.compiler.set_stance(stance):
            y = layer(x, ids, weights, mine, seating=seating)
        y.backward(layers.slope(y))
        partial = mine.grad.clone()
        seating.sum_gradients([mine])
        for got, want in zip((y, x.grad, weights.grad), wanted, strict=True):
            layers.close(got, want)
        used, copies = len(seating.local_experts), [None] * rank.size
        layers.close(mine.grad[:used], all_experts[list(seating.local_experts)])
        assert not mine.grad[used:].any()
        dist.all_gather_object(copies, dict(zip(seating.local_experts, mine.grad.cpu(), strict=False)))
        for seat, expert in enumerate(seating.local_experts):
            for copy in (theirs[expert] for theirs in copies if expert in theirs):
                same(mine.grad[seat], copy)
        assert table is SECOND or rank.number in (1, 3) or not torch.equal(partial, mine.grad)


@nodes
def test_a_swap_moves_the_weights_and_the_optimizers_state(rank, nodes):
    group, batch = rank.native(nodes, 8), skewed()
    seating = group.seat(FIRST, seats=5)
    x, ids, weights, mine = layers.inputs(batch, group, held(seating))
    # These have neither the size of a row nor its alignment.
    tags = (torch.arange(8)[:, None] + torch.arange(8195)).to(torch.int8)
    tagged = tags[held(seating)].to(rank.device)

    def stepped(parameter, experts):
        optimizer = torch.optim.Adam([parameter], lr=0.01)
        parameter.grad = (
            (torch.tensor(experts, device=rank.device) + 1)[:, None, None].expand_as(parameter).to(parameter)
        )
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    optimizer, address = stepped(mine, held(seating)), mine.data_ptr()
    before = layers.layer(group, x, ids, weights, mine, seating=seating)
    with mock.patch.object(_exchange, "_CALL_BYTES", 4 * 5 * 3 * 8192):
        assert seating.swap(SECOND, [mine, tagged], optimizer) == []
    assert seating.placement == SECOND and mine.data_ptr() == address
    layers.close(layers.layer(group, x, ids, weights, mine, seating=seating), before)

    fresh, used = layers.inputs(batch, group, held(seating))[3], len(seating.local_experts)
    state = stepped(fresh, held(seating)).state[fresh]
    pairs = [(optimizer.state[mine][name], state[name]) for name in ("exp_avg", "exp_avg_sq")]
    for got, want in (mine, fresh), (tagged, tags[held(seating)]), *pairs:
        same(got[:used], want[:used].detach().cpu())
        assert not got[used:].any()


def test_a_planned_table_evens_out_the_rows(rank):
    group = rank.native(2, 8)
    batch = Batch((400,) * 4, hidden=8, topk=2, experts=8)
    for ids in batch.ids:
        ids[:, 0] = rank.size - 1
    x, ids, weights = batch.inputs(rank.number, rank.device)
    seating = group.seat(Placement.default(8, 4), seats=3)

    def imbalance():
        rows = [None] * rank.size
        dist.all_gather_object(rows, len(group.dispatch(x, ids, weights, seating=seating).rows))
        return max(rows) * rank.size / sum(rows)

    assert imbalance() > 2
    table = seating.plan(torch.bincount(ids[ids >= 0], minlength=8))
    assert sum(map(len, table.ranks)) == 12
    seating.swap(table, [])
    assert imbalance() < 1.1


def test_a_refused_swap_changes_nothing(rank):
    group, batch = rank.native(2, 8), skewed()
    seating = group.seat(FIRST)
    x, ids, weights, mine = layers.inputs(batch, group, held(seating))
    before = layers.layer(group, x, ids, weights, mine, seating=seating).cpu()
    unstepped = mine.detach().clone().requires_grad_()
    unstepped.grad = torch.ones_like(mine)
    for reason, arguments in {
        "must be a Placement, not str": ("table.json", [mine]),
        "has 9 experts on 4 ranks": (Placement.default(9, 4), [mine]),
        "5 experts, but it has 4 seats": (Placement(8, [range(5), [5], [6], [7]]), [mine]),
        "differ in their placement tables": (FIRST, [mine]),
        "or their tensors": (SECOND, [mine.detach().float()]),
        "each of the 4 seats": (SECOND, [mine[:3]]),
        "has a gradient": (SECOND, [unstepped]),
    }.items():
        with pytest.raises(shunter.RefusedError, match=reason) as refusal:
            seating.swap(*(arguments if rank.number == 2 else (SECOND, [mine])))
        assert refusal.value.ranks == (2,) and seating.placement == FIRST
        same(layers.layer(group, x, ids, weights, mine, seating=seating), before)


def test_other_mistakes_are_named(rank):
    group, odd = rank.native(2, 8), rank.number == 1
    seating, foreign, counts = group.seat(FIRST), rank.native(1, 8).seat(FIRST), torch.ones(8)
    x, ids, weights = skewed().inputs(rank.number, rank.device)
    for reason, call in {
        "differ in their placement tables": lambda: group.seat(SECOND if odd else FIRST),
        "there are 3 seats": lambda: group.seat(FIRST, seats=3),
        "counts has 7 values": lambda: seating.plan(counts[1:] if odd else counts),
        "differ in the number of replicas": lambda: seating.plan(counts, 1 if odd else 2),
        "no room for 8 experts and 9 replicas": lambda: seating.plan(counts, 9),
        "that this group has made": lambda: group.dispatch(x, ids, weights, seating=foreign if odd else seating),
        "rank 0 .*token 0": lambda: group.dispatch(x, ids + 8, weights, seating=seating),
    }.items():
        with pytest.raises(shunter.ShunterError, match=reason):
            call()


@pytest.mark.gpu_only
def test_a_graph_follows_a_swap(rank):
    group, batch = rank.native(2, 8), skewed()
    seating = group.seat(FIRST)
    x, ids, weights = batch.inputs(rank.number, rank.device)
    scales = torch.tensor(held(seating), dtype=x.dtype, device=rank.device) + 1

    def layer():
        routed = group.dispatch(x, ids, weights, seating=seating, max_tokens=32)
        rows = torch.arange(len(routed.rows), dtype=torch.int32, device=rank.device)
        seats = torch.bucketize(rows, routed.ends, right=True).clamp(max=seating.seats - 1)
        return group.combine(routed.rows * scales[seats, None], routed)

    before, graph = layer(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer()
    seating.swap(SECOND, [scales])
    graph.replay()
    layers.close(y, before)
    same(y, layer().cpu())
