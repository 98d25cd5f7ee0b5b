"""The native API against a layer that is not split."""

import functools
import gc
import importlib
import itertools
import runpy
from pathlib import Path
from unittest import mock

import layers
import pytest
import torch
import torch.distributed as dist
from ranks import full, variables
from reference import BF16, Batch, same
from torch.utils import checkpoint

import shunter
from shunter import _calls

TOKENS = (19, 0, 32, 7)
SIZINGS = {"exact": {}, "capacity": {"max_tokens": 32}}
nodes = pytest.mark.parametrize("nodes", [1, 2])
sizing = pytest.mark.parametrize("sizing", SIZINGS)


def all_same(got, want):
    for one, other in zip(got, want, strict=True):
        same(one, other.cpu())


@nodes
@sizing
@pytest.mark.parametrize("align", [1, 8])
def test_rows_arrive_grouped_by_expert(rank, nodes, sizing, align):
    group, batch = rank.native(nodes, 14), Batch(TOKENS, experts=14, repeats=True)
    routed = group.dispatch(*batch.inputs(rank.number, rank.device), align=align, **SIZINGS[sizing])
    x, ids = torch.cat(batch.x), torch.cat(batch.ids)
    wanted = [x[(ids == expert).nonzero()[:, 0]] for expert in group.local_experts]
    wanted = [torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % align)) for rows in wanted]
    ends = list(itertools.accumulate(map(len, wanted)))
    same(routed.ends, torch.tensor(ends, dtype=torch.int32))
    same(routed.rows if sizing == "exact" else routed.rows[: ends[-1]], torch.cat(wanted))


@nodes
@sizing
@pytest.mark.parametrize("options", [{}, {"align": 8}, {"shared": True}], ids=str)
def test_outputs_and_gradients_match_the_unsplit_layer(rank, nodes, sizing, options):
    group = rank.native(nodes)
    layer = functools.partial(layers.layer, group, **options, **SIZINGS[sizing])
    layers.check(layer, Batch(TOKENS, repeats=True), group)


def test_ranks_that_get_no_rows_still_take_part_in_the_backward_pass(rank):
    group, batch = rank.native(), Batch(TOKENS)
    batch.ids = [ids.clamp(max=3) for ids in batch.ids]
    layers.check(functools.partial(layers.layer, group), batch, group)


def test_other_types_and_strides_are_converted(rank):
    group, batch = rank.native(), Batch(TOKENS)
    batch.weights = [weights.to(BF16).float() for weights in batch.weights]
    plain = layers.train(functools.partial(layers.layer, group), batch, group)

    def layer(x, ids, weights, mine):
        return layers.layer(group, x.T.contiguous().T, ids.int(), weights.double().T.contiguous().T, mine)

    all_same(layers.train(layer, batch, group), plain)


def test_a_frozen_router_keeps_no_rows_for_the_backward_pass(rank):
    group, batch, widths = rank.native(), Batch(TOKENS), []
    x, ids, weights, _ = layers.inputs(batch, group)
    routed = group.dispatch(x.detach(), ids, weights.detach())
    rows = routed.rows.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: widths.append(saved.shape[-1]) or saved, lambda s: s):
        y = group.combine(rows, routed)
    y.sum().backward()
    assert widths and batch.hidden not in widths
    same(
        rows.grad[:, 0],
        torch.cat([torch.cat(batch.weights)[torch.cat(batch.ids) == e] for e in group.local_experts]).to(BF16),
    )


@sizing
@pytest.mark.parametrize("way", ["reentrant", "plain", "started", "selective", "offloaded"])
def test_checkpointing_changes_no_bit(rank, sizing, way):
    group, batch = rank.native(2), Batch(TOKENS)
    layer = functools.partial(layers.started if way == "started" else layers.layer, group, **SIZINGS[sizing])
    options = {"use_reentrant": way == "reentrant"}
    if way == "selective":
        kept = [torch.ops.shunter.dispatch.default]
        options["context_fn"] = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def saving(*arguments):
        if way != "offloaded":
            return checkpoint.checkpoint(layer, *arguments, **options)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return layer(*arguments)

    all_same(layers.train(saving, batch, group), layers.train(layer, batch, group))


def check_compiled(group, sizing, recompute, backend):
    def layer(*arguments):
        return layers.started(group, *arguments, **SIZINGS[sizing])

    whole = functools.partial(checkpoint.checkpoint, layer, use_reentrant=False) if recompute else layer
    torch.compiler.reset()
    compiled = torch.compile(whole, fullgraph=True, backend=backend)
    layers.check(compiled, Batch((19,) * group.size), group)
    with torch.compiler.set_stance("fail_on_recompile"):
        layers.check(compiled, Batch((19,) * group.size, seed=1), group)


@sizing
@pytest.mark.tier("full")
def test_a_checkpointed_layer_compiles_to_one_graph(rank, sizing):
    check_compiled(rank.native(2), sizing, True, "aot_eager")


@sizing
@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_a_layer_compiles_on_one_rank(device, sizing, backend):
    """Inductor runs a C++ compiler for the CPU, which on one rank and without vectors is quick enough."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with variables(SHUNTER_DEVICE=device, SHUNTER_HEAP="32MB"):
            group = shunter.ExpertGroup(16)
    finally:
        dist.destroy_process_group()
    with importlib.import_module("torch._inductor.config").patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        check_compiled(group, sizing, sizing == "exact", backend)


@pytest.mark.tier("full")
def test_a_compiled_layer_takes_any_number_of_tokens(rank):
    group = rank.native()
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(layers.layer, group), fullgraph=True, dynamic=True, backend="aot_eager")
    layers.check(compiled, Batch((19, 5, 32, 7)), group)
    with torch.compiler.set_stance("fail_on_recompile"):
        layers.check(compiled, Batch((3, 300, 9, 12)), group)


@nodes
@sizing
def test_micro_batches_overlap(rank, nodes, sizing):
    group, batches = rank.native(nodes), [Batch(TOKENS, seed=seed) for seed in range(3)]
    leaves = [layers.inputs(batch, group) for batch in batches]
    sent = [group.start_dispatch(*arguments[:3], **SIZINGS[sizing]) for arguments in leaves]
    back = [
        group.start_combine(layers.experts(one.wait(), mine), one.wait())
        for one, (*_, mine) in zip(sent, leaves, strict=True)
    ]
    outputs = [one.wait() for one in reversed(back)][::-1]
    torch.autograd.backward(outputs, [layers.slope(y) for y in outputs])
    for batch, y, (x, _, weights, mine) in zip(batches, outputs, leaves, strict=True):
        all_same(
            (y, x.grad, weights.grad, mine.grad), layers.train(functools.partial(layers.layer, group), batch, group)
        )


@sizing
def test_the_backward_pass_of_the_work_in_between_overlaps_too(rank, sizing):
    group, batch, events = rank.native(), Batch(TOKENS), []
    run, finish = _calls.Launch.run, _calls.Launch.finish

    def layer(x, ids, weights, mine):
        pending = group.start_dispatch(x, ids, weights, **SIZINGS[sizing])
        first = x * 0
        routed = pending.wait()
        pending = group.start_combine(layers.experts(routed, mine), routed)
        second = x * 0
        y = pending.wait()
        for work in first, second:
            work.grad_fn.register_hook(lambda *_: events.append("work"))
        events.clear()
        return y + (first + second)[:, :1]

    with (
        mock.patch.object(_calls.Launch, "run", lambda *arguments: events.append("start") or run(*arguments)),
        mock.patch.object(_calls.Launch, "finish", lambda launch: events.append("wait") or finish(launch)),
    ):
        layers.check(layer, batch, group)
    assert events == 2 * ["start", "work", "wait"]


def test_a_changing_cap_keeps_a_bounded_number_of_builders(rank):
    group, arguments = rank.native(), Batch((1,) * 4, hidden=8).inputs(rank.number, rank.device)
    for cap in range(1, 80):
        group.dispatch(*arguments, max_tokens=cap)
    assert group._calls.builder_for.cache_info().currsize == 64


def test_starting_waits_for_no_other_rank(rank):
    group, arguments = rank.native(), Batch(TOKENS).inputs(rank.number, rank.device)
    plain = group.dispatch(*arguments, max_tokens=32)
    if rank.number != 0:
        dist.barrier()
    pending = group.start_dispatch(*arguments, max_tokens=32)
    if rank.number == 0:
        dist.barrier()
    used = plain.ends[-1]
    same(pending.wait().rows[:used], plain.rows[:used].cpu())


@nodes
@sizing
def test_experts_write_into_a_shared_buffer(rank, nodes, sizing):
    group, batch = rank.native(nodes), Batch(TOKENS)
    buffer = group.shared_buffer(600 + rank.number, 64)
    with torch.no_grad():
        x, ids, weights, mine = layers.inputs(batch, group)
        routed = group.dispatch(x, ids, weights, shared=True, **SIZINGS[sizing])
        rows = layers.experts(routed, mine)
        y = group.combine(buffer[: len(rows)].copy_(rows), routed)
        same(y, group.combine(rows, routed).cpu())
        same(y, group.start_combine(buffer[: len(rows)], routed).wait().cpu())
    layers.close(y, layers.unsplit(batch, rank.number)[0])
    if nodes == 1:
        # That the rows are read in place shows in the refusal of a rank whose rows lie elsewhere.
        with pytest.raises(shunter.RefusedError, match="shared"):
            group.combine(rows if rank.number == 2 else buffer[: len(rows)], routed)
            rank.check()


def test_a_shared_buffer_is_never_freed_under_its_tensor(rank):
    with rank.settings(4):
        group = shunter.ExpertGroup(16)
    with pytest.raises(shunter.ShunterError, match="rows is 0" if rank.number == 1 else "rank 1"):
        group.shared_buffer(0 if rank.number == 1 else 8, 8)
    view = group.shared_buffer(1024, 1024)[5]
    with pytest.raises(shunter.ShunterError, match="still lies in a shared buffer"):
        group.close()
    del group
    gc.collect()
    assert view.fill_(2).sum() == 2048
    dist.barrier()


@pytest.mark.gpu_only
@nodes
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_graph_replays_with_new_routing(rank, nodes, asynchronous):
    group = rank.native(nodes)
    x, ids, weights = Batch(TOKENS).inputs(rank.number, rank.device)

    def layer():
        if asynchronous:
            routed = group.start_dispatch(x, ids, weights, max_tokens=32).wait()
            return group.start_combine(routed.rows.tanh(), routed).wait()
        routed = group.dispatch(x, ids, weights, max_tokens=32)
        return group.combine(routed.rows.tanh(), routed)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer()
    for seed in range(1, 4):
        for tensor, fresh in zip(
            (x, ids, weights), Batch(TOKENS, seed=seed).inputs(rank.number, rank.device), strict=True
        ):
            tensor.copy_(fresh)
        graph.replay()
        same(y, layer().cpu())


MISTAKES = {
    "must be tensors, not list": lambda x, ids, weights: ([1], ids, weights, {}),
    "x must be torch.bfloat16 or": lambda x, ids, weights: (x.double(), ids, weights, {}),
    "x must have the shape": lambda x, ids, weights: (x[None], ids, weights, {}),
    "ids must be a tensor of integers": lambda x, ids, weights: (x, weights, ids, {}),
    "ids must have the shape": lambda x, ids, weights: (x, ids[1:], weights, {}),
    "weights must have the shape": lambda x, ids, weights: (x, ids, weights[:, 1:], {}),
    "but max_tokens is 4": lambda x, ids, weights: (x, ids, weights, {"max_tokens": 4}),
    "align must be an integer": lambda x, ids, weights: (x, ids, weights, {"align": 1.5}),
    "top-k is 0": lambda x, ids, weights: (x, ids[:, :0], weights[:, :0], {}),
    "16": lambda x, ids, weights: (x, torch.full_like(ids, 16), weights, {}),
}


@sizing
def test_one_ranks_mistake_is_refused_on_all(rank, sizing):
    group, batch = rank.native(2), Batch(TOKENS)
    good = batch.inputs(rank.number, rank.device)
    for reason, spoil in MISTAKES.items():
        *arguments, options = spoil(*good) if rank.number == 2 else (*good, {})
        with pytest.raises(shunter.RefusedError, match=reason) as refusal:
            group.dispatch(*arguments, **{**SIZINGS[sizing], **options})
            rank.check()
        assert refusal.value.ranks == (2,)
    routed, foreign = group.dispatch(*good, **SIZINGS[sizing]), rank.native(1).dispatch(*good)
    for reason, arguments in {
        "rows must have the shape": (routed.rows[1:], routed),
        "not Routed and Tensor": (routed, routed.rows),
        "another group": (foreign.rows, foreign),
    }.items():
        with pytest.raises(shunter.RefusedError, match=reason):
            group.combine(*(arguments if rank.number == 2 else (routed.rows, routed)))
            rank.check()
    layers.check(functools.partial(layers.layer, group), batch, group)


def test_ranks_must_agree_on_the_experts(rank):
    for odd, reason in (8, "rank 3 has 8 experts, but rank 0 has 16"), ("8", "rank 3 .* must be an integer"):
        with pytest.raises(shunter.RefusedError, match=reason):
            shunter.ExpertGroup(odd if rank.number == 3 else 16)


def test_a_closed_group_says_so(rank):
    with rank.settings(4):
        group = shunter.ExpertGroup(16)
    dist.barrier()
    group.close()
    with pytest.raises(shunter.ShunterError, match="closed"):
        group.dispatch(*Batch(TOKENS).inputs(rank.number, rank.device))


def test_the_short_example_runs(rank):
    with rank.settings(4), variables(LOCAL_RANK="0"), mock.patch.object(dist, "init_process_group"):
        names = runpy.run_path(Path(__file__).parents[2] / "examples/python/layer.py")
    assert names["y"].shape == names["x"].shape and names["mine"].grad.any()
    dist.barrier()


def test_a_group_needs_a_process_group():
    with variables(SHUNTER_DEVICE="cpu"), pytest.raises(shunter.ShunterError, match="init_process_group"):
        shunter.ExpertGroup(8)
