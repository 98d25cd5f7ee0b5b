"""An ExpertGroup goes on after the loss of a rank, and replicas take over."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import layers
import pytest
import torch
import torch.distributed as dist
from ranks import full, variables
from reference import Batch, same

import shunter
from shunter import Placement, _library
from shunter._placement import Placer

TOKENS = (19, 5, 32, 7)
LOST = 1
# Only the lost rank has expert 3.
TABLE = Placement(8, [[0, 1, 2], [3, 0, 4], [7, 6, 5], [4, 1]])


def new_group(rank, nodes):
    with rank.settings(rank.size // nodes):
        return shunter.ExpertGroup(8)


def batch_without(*experts):
    batch = Batch(TOKENS, experts=8)
    batch.ids[LOST].fill_(-1)
    for ids in batch.ids:
        ids[torch.isin(ids, torch.tensor(experts, dtype=ids.dtype))] = -1
    return batch


def lose_a_rank(group, layer):
    """Returns whether this rank goes on."""
    layer()
    group.check()
    dist.barrier()
    if group.rank == LOST:
        group.close()
        return False
    with pytest.raises(shunter.BrokenError, match=f"rank {LOST} "):
        # On a GPU, a call with a cap reports late.
        layer().cpu()
        group.check()
    assert group.recover() == group.lost() == [LOST]
    return True


@pytest.mark.parametrize("nodes", [full(1), 2])
@pytest.mark.parametrize("max_tokens", [None, full(32)])
def test_training_goes_on_without_a_ranks_experts(rank, nodes, max_tokens):
    group, batch = new_group(rank, nodes), Batch(TOKENS, experts=8)
    layer = functools.partial(layers.layer, group, max_tokens=max_tokens)
    x, ids, weights, mine = layers.inputs(batch, group)
    earlier = group.dispatch(x, ids, weights, max_tokens=max_tokens)
    if not lose_a_rank(group, lambda: layer(x, ids, weights, mine)):
        return
    with pytest.raises(shunter.RefusedError, match="recover"):
        group.combine(earlier.rows, earlier).cpu()
        group.check()
    same(group.lacking(ids), ((ids == 2) | (ids == 3)).any(1).cpu())
    *wanted, all_experts = layers.unsplit(batch_without(2, 3), rank.number)
    wanted.append(all_experts[list(group.local_experts)])
    for got, want in zip(layers.train(layer, batch, group), wanted, strict=True):
        layers.close(got, want)


@pytest.mark.parametrize("nodes", [full(1), 2])
def test_replicas_take_over_and_a_new_rank_gets_experts(rank, nodes):
    group, batch = new_group(rank, nodes), Batch(TOKENS, experts=8)
    seating = group.seat(TABLE, seats=4)
    x, ids, weights, mine = layers.inputs(batch, group, [*seating.local_experts, 0, 0][:4])
    counts, whole = torch.ones(8), layers.unsplit(batch, rank.number)[0]

    def layer():
        return layers.layer(group, x, ids, weights, mine, seating=seating)

    news = [None]
    if lose_a_rank(group, layer):
        same(group.lacking(ids, seating=seating), (ids == 3).any(1).cpu())
        layers.close(layer(), layers.unsplit(batch_without(3), rank.number)[0])
        table = seating.plan(counts)
        assert table.ranks[LOST] == ()
        missing = seating.swap(table, [mine])
        assert missing == [3] * (3 in seating.local_experts)
        for expert in missing:
            mine.detach()[seating.local_experts.index(expert)] = layers.matrices(batch)[expert]
        assert not group.lacking(ids, seating=seating).any()
        layers.close(layer(), whole)
        news = [(group.invitation(), table)]

    dist.broadcast_object_list(news)
    invitation, table = news[0]
    if rank.number == LOST:
        with variables(SHUNTER_INVITATION=invitation):
            group, mine = new_group(rank, nodes), torch.zeros_like(mine)
    else:
        assert group.recover(range(rank.size)) == []
    seating = group.seat(table, seats=4)
    assert seating.swap(seating.plan(counts), [mine]) == []
    assert len(seating.local_experts) == 4
    layers.close(layer(), whole)


@pytest.mark.parametrize("its_experts", [full([]), [3, 0], full([0, 3])])
def test_a_rank_that_comes_back_has_missed_a_swap(rank, its_experts):
    group, batch = new_group(rank, 2), Batch(TOKENS, experts=8)
    seating = group.seat(TABLE)
    table = Placement(8, [[0, 1, 2], its_experts, [7, 6, 5], [4, 3]])
    x, ids, weights, mine = layers.inputs(batch, group, [*seating.local_experts, 0][:3])
    if rank.number != LOST:
        group.recover([0, 2, 3])
        for expert in seating.swap(table, [mine]):
            mine.detach()[seating.local_experts.index(expert)] = layers.matrices(batch)[expert]
    dist.barrier()
    assert group.recover(range(rank.size)) == [] and seating.placement == table
    if its_experts == [0, 3]:
        for call in lambda: group.dispatch(x, ids, weights, seating=seating), lambda: seating.swap(TABLE, [mine]):
            with pytest.raises(shunter.RefusedError, match=f"rank {LOST} .* missed a swap"):
                call()
        seating = group.seat(table)
        mine = layers.inputs(batch, group, [*seating.local_experts, 0][:3])[3]
    layers.close(layers.layer(group, x, ids, weights, mine, seating=seating), layers.unsplit(batch, rank.number)[0])


def test_mistakes_are_named(rank):
    group = rank.native(1, 8)
    ids = torch.zeros(2, 2, dtype=torch.int32, device=rank.device)
    assert group.lacking(ids).tolist() == [False, False]
    for reason, call in {
        "tensor of integers": lambda: group.lacking(ids.float()),
        "not list": lambda: group.lacking([[0]]),
        "that this group has made": lambda: group.lacking(ids, seating=TABLE),
        "survivors must be a sequence of whole numbers": lambda: group.recover(3),
    }.items():
        with pytest.raises(shunter.ShunterError, match=reason):
            call()


@contextlib.contextmanager
def finished_by_a_recovery(group, failing):
    """Within this, a commit takes effect, but raises on the failing ranks, which learn of it from the recovery."""
    commit, control = Placer._commit, _library.control

    def in_doubt(placer, placement, call):
        placer._next = placement
        call()
        raise shunter.BrokenError("the commit is in doubt")

    def completed(verb, **arguments):
        response = control(verb, **arguments)
        response.get("Progress", {})["Completed"] = True
        return response

    fails = group.rank in failing
    outcome = pytest.raises(shunter.BrokenError) if fails else contextlib.nullcontext()
    with mock.patch.object(Placer, "_commit", in_doubt if fails else commit), outcome:
        yield
    with mock.patch.object(_library, "control", completed):
        group.recover()


def numbered(seating, device):
    """Returns a parameter that has one more than the id of each seat's expert, and 0 for an empty seat."""
    ids = [*seating.local_experts, *[-1] * seating.seats][: seating.seats]
    return (torch.tensor(ids, dtype=torch.float32, device=device)[:, None] + 1).repeat(1, 3).requires_grad_()


@pytest.mark.parametrize("repeating", [full((2,)), (0, 2, 3)])
def test_a_swap_that_a_recovery_finishes_can_be_repeated(rank, repeating):
    group = new_group(rank, 1)
    seating, table = group.seat(TABLE), Placement(8, [[7, 6, 5], [], [3, 0, 1], [4, 2]])
    mine = numbered(seating, rank.device)
    if rank.number == LOST:
        return group.close()
    group.recover([0, 2, 3])
    with finished_by_a_recovery(group, failing=[2]):
        seating.swap(table, [mine])
    with pytest.raises(shunter.RefusedError, match=r"rank 2 .*experts \[3\]"):
        group.dispatch(*Batch(TOKENS, experts=8).inputs(rank.number, rank.device), seating=seating)
    if rank.number in repeating:
        assert seating.swap(table, [mine]) == ([3] if rank.number == 2 else [])
    wanted = numbered(seating, "cpu").detach()
    assert seating.placement == table
    same(mine, wanted * (wanted != 4))


@pytest.mark.parametrize("repeating", [full((2,)), (0, 1, 2, 3)])
def test_gradients_are_summed_once(rank, repeating):
    group = new_group(rank, 1)
    seating = group.seat(Placement(8, [[0, 1], [2, 3, 0], [4, 5, 0], [6, 7]]))
    mine = numbered(seating, rank.device)
    wanted = torch.where(mine.detach().cpu() == 1, 3.0, 1.0)
    mine.grad = torch.ones_like(mine)
    for _ in range(2):
        seating.sum_gradients([mine])
    same(mine.grad, wanted)
    # The replay of a graph writes without PyTorch's knowledge, as this does.
    mine.grad.data.fill_(1)
    with finished_by_a_recovery(group, failing=[2]):
        seating.sum_gradients([mine])
    if rank.number in repeating:
        seating.sum_gradients([mine])
    same(mine.grad, wanted)
    assert seating.steps == 2

    mine.grad = torch.ones_like(mine)
    if rank.number != 2:
        mine.detach().sub_(1)
    with pytest.raises(shunter.RefusedError, match="has stepped since") as refusal:
        seating.sum_gradients([mine])
    assert refusal.value.ranks == (2,)


@pytest.mark.tier("full")
def test_a_rank_that_comes_back_has_missed_a_step(rank):
    group = new_group(rank, 1)
    seating = group.seat(TABLE)
    mine = numbered(seating, rank.device)
    mine.grad = torch.ones_like(mine)
    if rank.number != LOST:
        group.recover([0, 2, 3])
        seating.sum_gradients([mine])
    dist.barrier()
    group.recover(range(rank.size))
    with pytest.raises(shunter.RefusedError, match=f"rank {LOST} .* missed a swap or a step"):
        seating.sum_gradients([mine])


def test_a_dropped_seating_frees_its_table_after_the_last_backward_pass(rank):
    group = rank.native(1, 8)
    seating = group.seat(TABLE)
    # This is what a compiled checkpoint saves.
    placer, saved = weakref.ref(seating._placer), seating._index.detach()
    del seating
    gc.collect()
    number = placer().number
    del saved
    gc.collect()
    assert placer() is None
    group.seat(TABLE)
    assert "Table" not in _library.control("placer", Number=group._group.number, Placer=number)


def test_a_backward_pass_notices_an_overwritten_shared_buffer(rank):
    group = new_group(rank, 1)
    x, ids, weights, _ = layers.inputs(Batch(TOKENS, experts=8), group)
    buffer = group.shared_buffer(ids.shape[1] * sum(TOKENS), x.shape[1])
    routed = group.dispatch(x, ids, weights, shared=True)
    y = group.combine(buffer[: len(routed.rows)].zero_(), routed)
    rank.settle()
    buffer[:1].fill_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
