"""HybridEPBuffer, to the bit."""

import pytest
import torch
from ranks import full
from reference import BF16, same
from reference_map import MapBatch, rows_of

import hybrid_ep_cpp
from deep_ep.hybrid_ep_buffer import indices_to_map
from shunter import RefusedError

TOKENS = (19, 0, 32, 7)


def routing(batch, rank, by_ids):
    probs = batch.part(batch.probs, rank.number, rank.device)
    if not by_ids:
        return {"routing_map": batch.part(batch.map, rank.number, rank.device), "probs": probs}
    ids = batch.part(batch.ids(), rank.number, rank.device).short()
    return {"topk_idx": ids, "num_of_experts": batch.experts, "probs": probs}


def check_layer(rank, buffer, batch, align=1, room=None, by_ids=False, **options):
    """Makes the four calls of a layer's forward and backward passes, and returns whether rows were dropped."""
    me, x = rank.number, batch.part(batch.x, rank.number, rank.device)
    given, options = routing(batch, rank, by_ids), {"non_blocking": room is not None, **options}
    rows, probs, scales, counts, handle = buffer.dispatch_with_permute(
        hidden=x, num_of_experts_per_rank=batch.local, pad_multiple=align, num_permuted_tokens=room, **given, **options
    )
    for value in given.values():
        if isinstance(value, torch.Tensor):
            value.zero_()
    tokens, experts, dropped = batch.layout(me, align, room)
    used, kept = len(tokens), batch.kept(align, room)
    assert scales is None and len(rows) == len(probs) == (used if room is None else room)
    assert counts.device.type == (rank.device.type if options["non_blocking"] else "cpu")
    same(counts, (experts - me * batch.local).bincount(minlength=batch.local))
    same(handle[-1], torch.tensor([dropped], dtype=torch.int32))
    same(rows[:used], rows_of(batch.x, tokens))
    same(probs[:used], rows_of(batch.probs, tokens)[range(used), experts])

    # Neither padding nor unused rows may reach a sum.
    outputs = torch.full_like(rows, torch.nan)
    outputs[:used][tokens >= 0] = (rows * probs[:, None]).to(BF16)[:used][tokens >= 0]
    wanted = batch.part((batch.x * (batch.probs * kept).sum(1, keepdim=True) + 0).to(BF16), me)
    y, nothing = buffer.combine_with_unpermute(hidden=outputs, handle=handle)
    same(y, wanted)
    assert nothing is None
    size = torch.tensor(len(rows))
    again = buffer.dispatch_with_permute(hidden=2 * x, handle=handle, pad_multiple=align, num_permuted_tokens=size)
    same(again[0][:used], rows_of(2 * batch.x, tokens))
    y, spread = buffer.combine_with_unpermute(hidden=outputs, probs=probs, handle=handle, pad_multiple=align)
    same(y, wanted)
    same(spread, batch.part(batch.probs * kept, me))
    return dropped


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("by_ids", [False, True])
@pytest.mark.parametrize(("align", "room"), [(1, None), (8, None), (1, 0), (1, 33), (8, 24), (8, 128)])
def test_a_layer(rank, nodes, by_ids, align, room):
    dropped = check_layer(rank, rank.hybrid(nodes), MapBatch(TOKENS), align, room, by_ids)
    assert room == 33 or dropped == (room in (0, 24))


def test_a_blocking_call_with_a_size_gives_its_counts_on_the_host(rank):
    assert check_layer(rank, rank.hybrid(), MapBatch(TOKENS), 8, 24, non_blocking=False)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("room", [None, 40])
def test_a_token_may_have_every_expert(rank, nodes, room):
    check_layer(rank, rank.hybrid(nodes), MapBatch(TOKENS, experts=100, widest=100), room=room)


@pytest.mark.parametrize("room", [None, 200])
def test_calls_may_exceed_the_sizes_of_the_constructor(rank, room):
    buffer = rank.hybrid()
    assert buffer.configurer.buffer_config.max_num_of_tokens_per_rank == 32
    check_layer(rank, buffer, MapBatch((70,) * 4, experts=32, hidden=520), room=room)


def test_rows_travel_with_their_scales_and_weights_with_their_ids(rank):
    buffer, batch = rank.hybrid(), MapBatch(TOKENS)
    whole = batch.x.view(torch.uint8), batch.probs[:, :4], batch.ids(), batch.probs.gather(1, batch.ids().clamp(0))
    x, scales, ids, weights = (batch.part(part, rank.number, rank.device) for part in whole)
    first = buffer.dispatch_with_permute(
        hidden=x, scaling_factor=scales, topk_idx=ids, topk_weights=weights, num_of_experts=16, pad_multiple=4
    )
    probs = batch.part(batch.probs, rank.number, rank.device)
    second = buffer.dispatch_with_permute(hidden=x, scaling_factor=scales, probs=probs, handle=first[4])
    tokens, experts, _ = batch.layout(rank.number, 4, None)
    for rows, weights, scales, *_ in (first, second):
        same(rows, rows_of(whole[0], tokens))
        same(scales, rows_of(whole[1], tokens))
        same(weights, rows_of(batch.probs, tokens)[range(len(tokens)), experts])


@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "uint8"])
def test_ids_of_any_type_may_repeat(rank, dtype):
    x, probs = torch.ones(2, 8, dtype=BF16, device=rank.device), torch.arange(1.0, 33, device=rank.device).view(2, 16)
    ids = torch.tensor([[5, 0, 5], [15, 4, 9]], dtype=getattr(torch, dtype), device=rank.device)
    rows, weights, *_, handle = rank.hybrid().dispatch_with_permute(
        hidden=x, topk_idx=ids, num_of_experts=16, probs=probs, num_permuted_tokens=32, non_blocking=True
    )
    _, back = rank.hybrid().combine_with_unpermute(hidden=rows, probs=weights, handle=handle)
    same(back, (probs * torch.nn.functional.one_hot(ids.long(), 16).sum(1)).cpu())


@pytest.mark.parametrize("inference", [False, True])
def test_a_map_from_ids_keeps_their_width_until_it_is_edited(rank, inference):
    with torch.inference_mode(inference):
        x, ids = torch.ones(2, 8, dtype=BF16, device=rank.device), torch.tensor([[5, 0], [15, 4]], device=rank.device)
        routing_map, probs = indices_to_map(ids, ids.to(BF16) + 1, 2, 16)
        assert routing_map.nonzero().tolist() == [[0, 0], [0, 5], [1, 4], [1, 15]]
        same(probs, routing_map.cpu() * torch.arange(1.0, 17))
        assert indices_to_map(ids, None, 2, 16)[1] is None
        for width, sums in ((2, [2, 2]), (16, [16, 2])):
            rows, *_, handle = rank.hybrid().dispatch_with_permute(
                hidden=x, routing_map=routing_map, num_permuted_tokens=32, non_blocking=True
            )
            assert handle.ids.shape[1] == width
            assert rank.hybrid().combine_with_unpermute(hidden=rows, handle=handle)[0][:, 0].tolist() == sums
            routing_map[0] = True


MISTAKES = {
    "non_blocking needs num_permuted_tokens": {"non_blocking": True},
    "not a multiple of the experts' alignment": {"num_permuted_tokens": 9, "pad_multiple": 8},
    "needs routing_map, topk_idx or a handle": {"routing_map": None},
    "routing_map must be torch.bool": {"routing_map": "probs"},
    "probs must be torch.float32": {"probs": "routing_map"},
    "4 ranks of 5 do not have 16 experts": {"num_of_experts_per_rank": 5},
    "the handle is not one": {"handle": (1, 2)},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_one_ranks_mistake_is_refused_on_all(rank, message):
    # A token of another rank has many experts, which must not change the number of that rank's rounds.
    buffer, batch = rank.hybrid(), MapBatch(TOKENS, widest=16)
    options = routing(batch, rank, False)
    if rank.number == 2:
        options |= {name: options.get(value, value) for name, value in MISTAKES[message].items()}
    with pytest.raises(RefusedError, match=f"rank 2 .*{message}"):
        buffer.dispatch_with_permute(hidden=batch.part(batch.x, rank.number, rank.device), **options)
    check_layer(rank, buffer, batch)


def test_megatron_finds_that_a_dispatch_takes_ids():
    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")


@pytest.mark.gpu_only
@pytest.mark.parametrize("nodes", [1, full(2)])
def test_one_graph_holds_a_forward_and_a_backward_pass(rank, nodes):
    buffer, me, first = rank.hybrid(nodes), rank.number, MapBatch((32,) * 4)
    x, routing_map, probs = (first.part(whole, me, rank.device) for whole in (first.x, first.map, first.probs))

    def step():
        rows, weights, _, _, handle = buffer.dispatch_with_permute(
            hidden=x, routing_map=routing_map, probs=probs, pad_multiple=8, num_permuted_tokens=96, non_blocking=True
        )
        y, _ = buffer.combine_with_unpermute(hidden=rows, handle=handle)
        back = buffer.dispatch_with_permute(hidden=y, handle=handle, num_permuted_tokens=96)[0]
        return *buffer.combine_with_unpermute(hidden=back, probs=weights, handle=handle), handle[-1]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, spread, overflow = step()
    for seed in range(1, 4):
        batch = MapBatch((32,) * 4, seed=seed)
        for tensor, whole in ((x, batch.x), (routing_map, batch.map), (probs, batch.probs)):
            tensor.copy_(batch.part(whole, me))
        graph.replay()
        kept = batch.kept(8, 96)
        same(y, batch.part((batch.x * kept.sum(1, keepdim=True) ** 2 + 0).to(BF16), me))
        same(spread, batch.part(batch.probs * kept, me))
        assert overflow.item() == batch.layout(me, 8, 96)[2]
