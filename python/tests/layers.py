"""A small layer on the native API, and the same layer unsplit in float64."""

import torch
from reference import BF16


def close(got, want, rounds=4):
    """Asserts that the error is no larger than that of a few roundings to BF16, as a share of the whole's size."""
    assert got.shape == want.shape, (got.shape, want.shape)
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    error, size = (got - want).norm(), want.norm()
    assert error <= rounds * 2**-9 * size, f"the error is {error / size * 2**9:.1f} roundings, not {rounds}"


def matrices(batch, width=64):
    """Returns each expert's matrix."""
    random = torch.Generator().manual_seed(1)
    return (torch.randn(batch.experts, batch.hidden, width, generator=random) / batch.hidden**0.5).to(BF16)


def experts(routed, mine):
    if not torch.compiler.is_compiling() and len(routed.rows) == 0:
        return routed.rows @ mine.sum(0)
    return torch.nn.functional.grouped_mm(routed.rows, mine, offs=routed.ends).tanh()


def layer(group, x, ids, weights, mine, **options):
    routed = group.dispatch(x, ids, weights, **options)
    return group.combine(experts(routed, mine), routed)


def started(group, x, ids, weights, mine, **options):
    routed = group.start_dispatch(x, ids, weights, **options).wait()
    return group.start_combine(experts(routed, mine), routed).wait()


def slope(y):
    """Returns the gradient with which a backward pass starts."""
    return torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(BF16)


def unsplit(batch, rank):
    """Returns a rank's output and its inputs' gradients, and the gradient of all the matrices."""
    all_experts, results = matrices(batch).double().requires_grad_(), None
    for source in range(batch.ranks):
        x, weights = (part[source].double().requires_grad_() for part in (batch.x, batch.weights))
        ids = batch.ids[source]
        y = torch.einsum("tk,tkw->tw", weights * (ids >= 0), torch.einsum("th,tkhw->tkw", x, all_experts[ids]).tanh())
        y.backward(slope(y).double())
        results = (y, x.grad, weights.grad) if source == rank else results
    return *results, all_experts.grad


def inputs(batch, group, held=None):
    """Returns a layer's arguments, as leaves."""
    x, ids, weights = (part[group.rank].to(group.device, copy=True) for part in (batch.x, batch.ids, batch.weights))
    mine = matrices(batch)[list(group.local_experts if held is None else held)].to(group.device)
    return x.requires_grad_(), ids, weights.requires_grad_(), mine.requires_grad_()


def train(function, batch, group, held=None):
    """Returns a layer's output, and the gradients of the rows, the weights and the matrices."""
    x, ids, weights, mine = inputs(batch, group, held)
    y = function(x, ids, weights, mine)
    y.backward(slope(y))
    return y.detach(), x.grad, weights.grad, mine.grad


def check(function, batch, group):
    results = train(function, batch, group)
    *wanted, all_experts = unsplit(batch, group.rank)
    for got, want in zip(results, (*wanted, all_experts[list(group.local_experts)]), strict=True):
        close(got, want)
    return results
