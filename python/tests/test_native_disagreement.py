"""One rank's argument differs from the others'. Every rank then gets the right result, or every rank a refusal."""

import inspect
import random

import layers
import pytest
import torch
import torch.distributed as dist
from ranks import full
from reference import BF16, FP8, Batch, same
from test_native import SIZINGS, TOKENS, sizing

import shunter

BACKWARDS = shunter.Placement(16, [range(12, 16), range(8, 12), range(4, 8), range(4)])
# Each gives an argument another value, from the sound arguments and two seatings.
DISPATCH = {
    "x": [
        *(lambda a, _, t=t: a["x"].to(t) for t in (torch.float16, torch.float32, BF16, torch.int16, FP8)),
        lambda a, _: a["x"][:, :128],
        lambda a, _: a["x"][:, :128].float(),
        lambda a, _: a["x"][1:],
        lambda a, _: None,
    ],
    "ids": [
        lambda a, _: a["ids"].flip(1),
        lambda a, _: a["ids"].to(torch.int8),
        lambda a, _: a["ids"] + 9,
        lambda a, _: a["ids"].float(),
        lambda a, _: a["ids"] > 0,
        lambda a, _: a["ids"][:, :2],
    ],
    "weights": [lambda a, _: a["weights"].double(), lambda a, _: a["weights"].long(), lambda a, _: a["weights"].T],
    "seating": [lambda _, s: None, lambda _, s: s[0], lambda _, s: s[1], lambda _, s: s[1].placement],
    "max_tokens": [lambda *_, n=n: n for n in (None, 32, 33, 8, 0, "32")],
    "align": [lambda *_, n=n: n for n in (1, 4, 0)],
    "shared": [lambda a, _: not a["shared"]],
    "scales": [lambda a, _: a["weights"], lambda *_: 1.0],
    "cast": [lambda *_, c=c: c for c in (None, "fp8", "fp8_pow2", "fp8_ue8m0", "fp4", True)],
    "layer": [lambda *_, n=n: n for n in (3, -1)],
    "topk": [lambda *_: 4],
    "max_rows": [lambda *_, n=n: n for n in (1024, -1)],
}
# Each gives an argument another value, from the sound arguments and the result of a second dispatch like the first.
COMBINE = {
    "rows": [
        *(lambda a, _, t=t: a["rows"].to(t) for t in (torch.float16, torch.float32, BF16, torch.int16)),
        lambda a, _: a["rows"][:, :128],
        lambda a, _: a["rows"][:, :128].float(),
        lambda a, _: a["rows"][1:],
    ],
    "routed": [lambda _, other: other, lambda *_: None],
    "weighted": [lambda a, _: not a["weighted"]],
}


def test_every_argument_is_varied():
    for calls, varied in (("dispatch", "start_dispatch"), DISPATCH), (("combine", "start_combine"), COMBINE):
        for call in calls:
            assert list(inspect.signature(getattr(shunter.ExpertGroup, call)).parameters) == ["self", *varied]


def attempt(rank, call, started, arguments):
    """Returns a call's result, or None if it was refused, which it must be on all ranks or on none."""
    try:
        result = call(**arguments).wait() if started else call(**arguments)
        rank.check()
    except shunter.RefusedError:
        result = None
        rank.settle()
    refusals = torch.tensor(int(result is None))
    dist.all_reduce(refusals)
    assert refusals in (0, rank.size)
    return result


def outputs(group, seating, routed, weighted):
    """Expert e multiplies by e + 1, and applies the weights if the combine does not."""
    held = torch.tensor([*(seating.local_experts if seating else group.local_experts), -1], device=group.device)
    rows = routed.rows if routed.scales is None else routed.dequantize()
    return (rows * ((held[routed.experts] + 1) * (1 if weighted else routed.weights)).unsqueeze(1)).to(rows.dtype)


def trial(rank, group, seatings, draw, name, change):
    batch, odd = Batch(TOKENS, seed=draw.randrange(100)), rank.number == draw.choice([0, 2, 3])
    x, ids, weights = batch.inputs(rank.number, rank.device)
    cast, started, weighted = draw.choice([None, None, "fp8"]), draw.random() < 0.5, draw.random() < 0.7
    first = {"x": x if cast else x.to(draw.choice([BF16, torch.float16])), "ids": ids, "weights": weights, "cast": cast}
    first |= {"seating": draw.choice([None, *seatings]), "max_tokens": draw.choice([None, 32])}
    first |= {"align": draw.choice([1, 4]), "shared": draw.random() < 0.5}
    other = group.dispatch(**first)
    if odd and name in DISPATCH:
        first[name] = change(first, seatings)
    routed = attempt(rank, group.start_dispatch if started else group.dispatch, started, first)
    if routed is None:
        return False
    second = {"rows": None, "routed": routed, "weighted": weighted}
    if odd and name in ("routed", "weighted"):
        second[name] = change(second, other)
    second["rows"] = outputs(group, first["seating"], routed, second["weighted"])
    if odd and name == "rows":
        second[name] = change(second, other)
    y = attempt(rank, group.start_combine if started else group.combine, started, second)
    if y is not None:
        want = first["x"].double() * (first["weights"] * (first["ids"] + 1)).sum(dim=1, keepdim=True)
        layers.close(y, want, rounds=32 if cast else 4)
    return y is not None


@pytest.mark.parametrize("nodes", [full(1), 2])
def test_a_different_argument_is_right_or_refused(rank, nodes):
    group, draw = rank.native(nodes), random.Random(nodes)
    seatings = group.seat(shunter.Placement.default(16, 4)), group.seat(BACKWARDS)
    changes = [(name, change) for name, values in (DISPATCH | COMBINE).items() for change in values]
    results = [trial(rank, group, seatings, draw, *change) for change in changes for _ in range(2)]
    assert any(results) and not all(results)


@sizing
def test_the_error_says_how_the_ranks_differ(rank, sizing):
    group = rank.native()
    x, ids, weights = Batch(TOKENS).inputs(rank.number, rank.device)
    for odd, reason in (
        ({"x": x.half()}, "rows of BF16, but rank 2 .* rows of FP16"),
        ({"seating": group.seat(BACKWARDS)}, "no placement table, but rank 2 .* placement table number"),
    ):
        with pytest.raises(shunter.RefusedError, match=reason) as refusal:
            group.dispatch(
                **{"x": x, "ids": ids, "weights": weights, **SIZINGS[sizing]} | (odd if rank.number == 2 else {})
            )
            rank.check()
        assert (refusal.value.cause, refusal.value.ranks) == ("mismatch", (2,))


@pytest.mark.parametrize("shared", [False, True])
def test_the_arguments_may_be_reused_once_a_call_has_returned(rank, shared):
    group = rank.native()

    def layer(x, ids, weights, mine):
        copies = x.clone(), ids.clone(), weights.clone()
        routed = group.dispatch(*copies, shared=shared)
        for copy in copies:
            copy.detach().fill_(3)
        return group.combine(layers.experts(routed, mine), routed)

    layers.check(layer, Batch(TOKENS), group)


def test_on_the_cpu_a_refusal_goes_to_its_own_call_alone(pool):
    assert pool.run(refusal_among_sound_calls, "cpu", {}) is None


def refusal_among_sound_calls(rank):
    group, (x, ids, weights) = rank.native(), Batch(TOKENS).inputs(rank.number, rank.device)
    plain, bad = group.dispatch(x, ids, weights), [ids + 99 * (rank.number == culprit) for culprit in (0, 2)]
    started = [group.start_dispatch(x, given, weights, max_tokens=32) for given in (*bad, ids, ids, ids)]
    group.check()
    for _ in range(2):
        for pending in started[2:]:
            same(pending.wait().rows[: len(plain.rows)], plain.rows)
        for culprit, pending in zip((0, 2), started, strict=False):
            with pytest.raises(shunter.RefusedError, match=f"rank {culprit} .* has the id"):
                pending.wait()
