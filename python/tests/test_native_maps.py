"""Routing maps, and outputs of a fixed size, in the native API."""

import pytest
import torch
from ranks import full
from reference import BF16, same
from reference_map import MapBatch, rows_of

from shunter import RefusedError

TOKENS = (19, 0, 32, 7)


def inputs(batch, rank):
    x, routing_map, probs = (batch.part(whole, rank.number, rank.device) for whole in (batch.x, batch.map, batch.probs))
    return x.requires_grad_(), routing_map, probs.requires_grad_()


@pytest.mark.parametrize(("nodes", "way"), [(1, "plain"), (2, "plain"), (1, "started"), full(1, "compiled")])
@pytest.mark.parametrize(("align", "room"), [(1, None), (1, 0), (1, 33), (8, 24), (8, 128)])
def test_dropped_rows_add_nothing_to_a_sum_or_a_gradient(rank, nodes, way, align, room):
    group, batch, me = rank.native(nodes), MapBatch(TOKENS, widest=6, hidden=32), rank.number
    options = {} if room is None else {"max_tokens": 32, "max_rows": room, "shared": True}

    def layer(*arguments):
        if way == "started":
            routed = group.start_dispatch(*arguments, topk=6, align=align, **options).wait()
        else:
            routed = group.dispatch(*arguments, topk=6, align=align, **options)
        return group.combine(routed.rows, routed), routed.rows, routed.ends, routed.overflow

    if way == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, routing_map, probs = inputs(batch, rank)
    y, rows, ends, overflow = layer(x, routing_map, probs)
    y.sum().backward()

    tokens, experts, dropped = batch.layout(me, align, room)
    assert overflow is None if room is None else (overflow.tolist(), len(rows)) == ([dropped], room)
    same(ends, (experts - 4 * me).bincount(minlength=4).cumsum(0).int())
    same(rows[: len(tokens)], rows_of(batch.x, tokens))
    kept = batch.kept(align, room)
    gains = (batch.probs * kept).sum(1, keepdim=True)
    same(y, batch.part((batch.x * gains + 0).to(BF16), me))
    same(x.grad, batch.part(gains.expand_as(batch.x).to(BF16), me))
    same(probs.grad, batch.part(batch.x.float().sum(1, keepdim=True) * kept + 0, me))


MISTAKES = {
    "sends token 1 to 6 experts, but top-k is 5": lambda x, chosen, probs: (x, chosen, probs, {}),
    "a routing map of bool together with topk": lambda x, chosen, probs: (x, chosen, probs, {"topk": None}),
    "routing map must have the shape": lambda x, chosen, probs: (x, chosen[:, :8], probs, {}),
    "weights of a routing map must have the shape": lambda x, chosen, probs: (x, chosen, probs[:, :5], {}),
    "top-k is 2000": lambda x, chosen, probs: (x, chosen, probs, {"topk": 2000}),
    "max_rows needs max_tokens": lambda x, chosen, probs: (x, chosen, probs, {"max_rows": 8}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_one_ranks_mistake_is_refused_on_all(rank, message):
    group, batch = rank.native(), MapBatch(TOKENS, widest=6 if "6 experts" in message else 4)
    *arguments, options = MISTAKES[message](*inputs(batch, rank)) if rank.number == 0 else (*inputs(batch, rank), {})
    with pytest.raises(RefusedError, match=f"rank 0 .*{message}"):
        group.dispatch(*arguments, **{"topk": 5, **options})
