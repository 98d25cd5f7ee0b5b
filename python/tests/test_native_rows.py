"""The types of the native API's rows and ids, and what a dispatch's result offers beside its rows."""

import functools

import layers
import pytest
import torch
from ranks import full
from reference import BF16, FP8, Batch, cast, same, ue8m0
from test_native import SIZINGS, TOKENS, all_same, nodes, sizing

import shunter

started = pytest.mark.parametrize("started", [False, True], ids=["whole", "started"])


def dispatch(group, started, *arguments, **options):
    return group.start_dispatch(*arguments, **options).wait() if started else group.dispatch(*arguments, **options)


def combine(group, started, *arguments, **options):
    return group.start_combine(*arguments, **options).wait() if started else group.combine(*arguments, **options)


def arrivals(group, batch, parts):
    """Returns, for each row that comes to this rank, its token's entry among the parts of all ranks."""
    ids = torch.cat(batch.ids)
    tokens = torch.cat([(ids == expert).nonzero()[:, 0] for expert in group.local_experts])
    whole = torch.cat([part.view(torch.uint8) if part.dtype == FP8 else part for part in parts])
    return whole[tokens].view(parts[0].dtype)


def factors(group, routed, dtype):
    """Expert e multiplies by e + 1. Rows beyond the last expert's are dropped."""
    return (routed.experts + group.local_experts.start + 1).to(dtype).unsqueeze(1)


@nodes
@sizing
@started
@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 2**-9), (torch.float32, 2**-21)], ids=["FP16", "FP32"])
def test_rows_and_gradients_travel_in_their_own_type(rank, nodes, sizing, started, dtype, error):
    group, batch = rank.native(nodes), Batch(TOKENS, hidden=100, repeats=True)
    batch.x = [batch.noise(*x.shape).to(dtype) for x in batch.x]
    x, ids, weights = batch.inputs(rank.number, rank.device)
    routed = dispatch(group, started, x.requires_grad_(), ids, weights.requires_grad_(), **SIZINGS[sizing])
    same(routed.rows[: routed.ends[-1]], arrivals(group, batch, batch.x))
    y = combine(group, started, routed.rows * factors(group, routed, dtype), routed)
    slope = layers.slope(y).to(dtype)
    y.backward(slope)

    exact = [value.detach().double().requires_grad_() for value in (x, weights)]
    want = exact[0] * (exact[1] * (ids + 1)).sum(dim=1, keepdim=True)
    want.backward(slope.double())
    assert y.dtype == x.grad.dtype == dtype
    for got, wanted in (y, want), (x.grad, exact[0].grad), (weights.grad, exact[1].grad):
        layers.close(got, wanted, rounds=error * 2**9)


def test_a_scaled_fp16_gradient_does_not_overflow_in_the_weights(rank):
    group = rank.native()
    x = torch.full((2, 8), 300.0, dtype=torch.float16, device=rank.device)
    weights = torch.full((2, 1), 0.5, device=rank.device, requires_grad=True)
    routed = group.dispatch(x, torch.tensor([[0], [15]], device=rank.device), weights)
    group.combine(routed.rows, routed).backward(torch.full_like(x, 1024))
    same(weights.grad, torch.full((2, 1), 8 * 300 * 1024.0))


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_ids_may_have_any_integer_type(rank, name):
    group, batch = rank.native(), Batch(TOKENS)
    batch.ids = [ids.abs() for ids in batch.ids]
    x, ids, weights = batch.inputs(rank.number, rank.device)
    same(group.dispatch(x, ids.to(getattr(torch, name)), weights).rows, arrivals(group, batch, batch.x))


def test_the_largest_unsigned_id_is_not_taken_for_no_expert(rank):
    x, ids, weights = Batch(TOKENS).inputs(rank.number, rank.device)
    with pytest.raises(shunter.RefusedError, match=f"has the id {2**63 - 1}"):
        rank.native().dispatch(x, torch.full_like(ids, -1).view(torch.uint64), weights)


@sizing
@pytest.mark.parametrize("align", [1, 8])
def test_each_row_has_its_weight_and_its_expert(rank, sizing, align):
    group, batch = rank.native(2), Batch(TOKENS, repeats=True)
    routed = group.dispatch(*batch.inputs(rank.number, rank.device), align=align, **SIZINGS[sizing])
    weights = [torch.cat(batch.weights)[torch.cat(batch.ids) == expert] for expert in group.local_experts]
    weights = [torch.nn.functional.pad(part, (0, -len(part) % align)) for part in weights]
    used = sum(map(len, weights))
    same(routed.weights[:used], torch.cat(weights))
    counts = torch.tensor([*map(len, weights), len(routed.rows) - used])
    same(routed.experts, torch.arange(len(counts)).repeat_interleave(counts).int())


@started
@pytest.mark.parametrize("shared", [False, True])
def test_experts_may_apply_the_weights_themselves(rank, started, shared):
    group = rank.native()

    def layer(x, ids, weights, mine):
        routed = dispatch(group, started, x, ids, weights, shared=shared)
        rows = (layers.experts(routed, mine) * routed.weights.unsqueeze(1)).to(BF16)
        return combine(group, started, rows, routed, weighted=False)

    layers.check(layer, Batch(TOKENS), group)


@nodes
@sizing
@started
@pytest.mark.parametrize("way", ["fp8", "fp8_pow2", "fp8_ue8m0"])
def test_a_cast_gives_the_reference_bytes(rank, nodes, sizing, started, way):
    group, batch = rank.native(nodes), Batch(TOKENS, hidden=300)
    routed = dispatch(group, started, *batch.inputs(rank.number, rank.device), cast=way, **SIZINGS[sizing])
    rows, scales = cast(arrivals(group, batch, batch.x), way != "fp8")
    same(routed.rows[: len(rows)], rows)
    same(routed.scales[: len(rows)], ue8m0(scales) if way == "fp8_ue8m0" else scales)
    same(routed.dequantize()[: len(rows)], (rows.float() * scales.repeat_interleave(128, dim=1)[:, :300]).to(BF16) + 0)


@sizing
@pytest.mark.parametrize("way", ["whole", "started", full("compiled")])
def test_the_gradient_passes_straight_through_a_cast(rank, sizing, way):
    group, batch = rank.native(2), Batch((19,) * 4)

    def layer(x, ids, weights, _, **options):
        routed = dispatch(group, way == "started", x, ids, weights, **options, **SIZINGS[sizing])
        rows = routed.dequantize() if options else routed.rows
        return group.combine(rows * (routed.experts + 1).to(BF16).unsqueeze(1), routed)

    through = functools.partial(layer, cast="fp8")
    if way == "compiled":
        torch.compiler.reset()
        through = torch.compile(through, fullgraph=True, backend="aot_eager")
    (y, x, weights, _), (plain_y, plain_x, plain_weights, _) = (layers.train(f, batch, group) for f in (through, layer))
    same(x, plain_x.cpu())
    # FP8 has five bits fewer than BF16.
    layers.close(y, plain_y, rounds=32)
    layers.close(weights, plain_weights, rounds=64)


@nodes
@started
@pytest.mark.parametrize("block", [128, 32])
def test_fp8_rows_travel_with_their_scales(rank, nodes, started, block):
    group, batch = rank.native(nodes), Batch(TOKENS)
    parts = [x.to(FP8) for x in batch.x], [batch.noise(len(x), 256 // block).abs() for x in batch.x]
    _, ids, weights = batch.inputs(rank.number, rank.device)
    x, scales = (part[rank.number].to(rank.device) for part in parts)
    routed = dispatch(group, started, x, ids, weights.requires_grad_(), scales=scales.T.contiguous().T)
    all_same((routed.rows, routed.scales), (arrivals(group, batch, part) for part in parts))
    group.combine(routed.dequantize(), routed).sum().backward()
    values = x.double() * scales.double().repeat_interleave(block, dim=1)
    layers.close(weights.grad, values.sum(dim=1, keepdim=True) * (ids >= 0))


def test_a_group_closes_at_the_end_of_its_block(rank):
    arguments = Batch(TOKENS).inputs(rank.number, rank.device)
    with rank.settings(4), shunter.ExpertGroup(16) as group:
        group.dispatch(*arguments)
    with pytest.raises(shunter.ShunterError, match="closed"):
        group.dispatch(*arguments)
