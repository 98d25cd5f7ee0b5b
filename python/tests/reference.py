"""What the calls must return, in plain PyTorch on the CPU. Every rank derives all ranks' inputs from a seed."""

import itertools

import torch

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def same(got, want):
    """Asserts equality to the bit."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape, want.dtype, want.shape)
    if want.numel() > 0:
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[want.element_size()]
        wrong = (got.detach().cpu().view(bits) != want.view(bits)).nonzero()
        assert len(wrong) == 0, f"{len(wrong)} of {want.numel()} values differ, first at {wrong[0].tolist()}"


def cast(x, round_scale):
    """Returns FP8 rows and a scale for each 128 channels."""
    rows, scales = [], []
    for block in x.float().split(128, dim=1):
        peak = block.abs().amax(dim=1, keepdim=True).clamp(min=1e-4)
        scale, factor = peak * torch.tensor(1 / 448), torch.tensor(448.0) / peak
        if round_scale:
            scale = scale.double().log2().ceil().exp2().float()
            factor = 1 / scale
        rows.append((block * factor).clamp(-448, 448).to(FP8).view(torch.uint8))
        scales.append(scale)
    return torch.cat(rows, dim=1).view(FP8), torch.cat(scales, dim=1)


def ue8m0(scales):
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(scales), padded.shape[1] // 4)


class Batch:
    """The tokens of every rank. Some choices are -1, and some tokens have no expert at all."""

    def __init__(self, tokens, hidden=256, topk=4, experts=16, seed=0, repeats=False):
        self.ranks, self.hidden, self.topk, self.experts = len(tokens), hidden, topk, experts
        self.firsts = [rank * experts // self.ranks for rank in range(self.ranks + 1)]
        self.random = torch.Generator().manual_seed(seed)
        self.x = [self.noise(count, hidden).to(BF16) for count in tokens]
        self.weights = [self.noise(count, topk) for count in tokens]
        self.ids = []
        for count in tokens:
            ids = self.noise(count, experts).topk(topk).indices
            if repeats:
                ids[::2, -1] = ids[::2, 0]
            ids[self.noise(count, topk) > 1.2] = -1
            ids[5::11] = -1
            self.ids.append(ids)
        ranks = range(self.ranks)
        self.masks = [torch.stack([self.is_on(ids, rank).any(dim=1) for rank in ranks], dim=1) for ids in self.ids]

    def noise(self, *shape):
        return torch.randn(shape, generator=self.random)

    def inputs(self, rank, device):
        return tuple(part[rank].to(device, copy=True) for part in (self.x, self.ids, self.weights))

    def is_on(self, ids, rank):
        return (ids >= self.firsts[rank]) & (ids < self.firsts[rank + 1])

    def per_expert(self, rank):
        ids = self.ids[rank]
        return torch.bincount(ids[ids >= 0], minlength=self.experts).int()

    def counts(self, rank):
        return sum(map(self.per_expert, range(self.ranks)))[self.firsts[rank] : self.firsts[rank + 1]].int()

    def arriving(self, parts, rank):
        """Returns the rows of each source's tensor that a normal dispatch brings to a rank."""
        if parts[0].dtype == FP8:
            return self.arriving([part.view(torch.uint8) for part in parts], rank).view(FP8)
        return torch.cat([part[mask[:, rank]] for part, mask in zip(parts, self.masks, strict=True)])

    def dispatched(self, rank):
        ids, weights = self.arriving(self.ids, rank), self.arriving(self.weights, rank)
        here = self.is_on(ids, rank)
        local = torch.where(here, ids - self.firsts[rank], -1)
        return self.arriving(self.x, rank), local, torch.where(here, weights, 0)

    def combined(self, rank, returned, biases=(), node=None):
        """Sums returned(r), which has a row per token of this rank, over each token's ranks r."""
        dtype = returned(0).dtype

        def add(total, ranks):
            for other in ranks:
                total = total + torch.where(self.masks[rank][:, other, None], returned(other).float(), 0)
            return total

        total = zero = torch.zeros(returned(0).shape)
        for bias in biases:
            total = total + bias.float()
        if node is None:
            return add(total, range(self.ranks)).to(dtype)
        for first in range(0, self.ranks, node):
            total = total + add(zero, range(first, first + node)).to(dtype).float()
        return total.to(dtype)

    def choosers(self, expert):
        """Returns, for each source, the tokens that chose an expert."""
        return [(ids == expert).nonzero()[:, 0] for ids in self.ids]

    def weighted(self, rank, node=None, later=None):
        """Returns a low-latency combine's result, for experts as in `run_experts` and the combine's ids `later`.

        Each other node of `node` ranks sums its own rows, by rank. That sum takes the place of its first choice.
        """
        ids, weights, node = self.ids[rank], self.weights[rank], node or self.ranks
        kept = (ids if later is None else later.cpu()) >= 0

        def add(total, choice, where):
            row = self.x[rank] * (ids[:, choice] + 1).to(BF16)[:, None]
            # The product is exact in FP64, so this is a fused multiply-add.
            added = (total + weights[:, choice, None].double() * row.double()).float()
            return torch.where((where & kept)[:, choice, None], added, total)

        total = zero = torch.zeros(self.x[rank].shape)
        for choice, first in itertools.product(range(self.topk), range(0, self.ranks, node)):
            members = range(first, first + node)
            there = sum(self.is_on(ids, member) for member in members).bool()
            if rank in members:
                total = add(total, choice, there)
                continue
            part = zero
            for member, inner in itertools.product(members, range(self.topk)):
                part = add(part, inner, self.is_on(ids, member))
            leads = there[:, choice] & ~there[:, :choice].any(dim=1)
            total = torch.where(leads[:, None], total + part.to(BF16).float(), total)
        return total.to(BF16)

    def run_experts(self, rank, rows):
        """Has expert e multiply its rows by e + 1."""
        factors = torch.arange(self.firsts[rank] + 1, self.firsts[rank + 1] + 1, device=rows.device)
        return rows * factors.to(BF16)[:, None, None]


def dispatch(buffer, x, ids, weights, experts, **options):
    """Makes a layout and dispatches by it."""
    per_rank, per_node, per_expert, mask, _ = buffer.get_dispatch_layout(ids, experts)
    return buffer.dispatch(x, None, per_rank, per_node, mask, per_expert, ids, weights, **options)


def round_trip(buffer, batch, device, node=None, **options):
    """Checks a normal dispatch and its combine, in which rank r multiplies by r + 1. Returns the handle."""
    me = buffer.rank
    *received, counts, handle, _ = dispatch(buffer, *batch.inputs(me, device), batch.experts, **options)
    for got, want in zip(received, batch.dispatched(me), strict=True):
        same(got, want)
    assert counts == batch.counts(me).tolist()
    out, weights, _ = buffer.combine(received[0] * (me + 1), handle, received[2], **options)
    same(out, batch.combined(me, lambda other: batch.x[me] * (other + 1), node=node))
    same(weights, torch.where(batch.ids[me] >= 0, batch.weights[me], 0))
    return handle


def low_latency_round_trip(buffer, batch, device, cap, node=None):
    me = buffer.rank
    x, ids, weights = batch.inputs(me, device)
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, cap, batch.experts, use_fp8=False)
    same(counts, batch.counts(me))
    same(buffer.low_latency_combine(batch.run_experts(me, rows), ids, weights, handle)[0], batch.weighted(me, node))
