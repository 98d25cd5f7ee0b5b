"""What the second API must return for a Batch, in plain PyTorch."""

import torch
from reference import BF16, same


class Arrivals:
    """The tokens that reach one rank, and the row of the output for each of their choices."""

    def __init__(self, batch, rank, cap, expand=False, align=1):
        self.batch, self.rank, self.expand = batch, rank, expand
        _, self.ids, _ = batch.dispatched(rank)
        self.names = batch.arriving([cap * r + torch.arange(len(x)).int() for r, x in enumerate(batch.x)], rank)
        self.counts = batch.counts(rank)
        self.aligned = -(-self.counts // align) * align
        self.ends = self.aligned.cumsum(0).int()
        self.rows = torch.arange(len(self.ids))[:, None].where(self.ids >= 0, -1)
        if expand:
            starts = self.ends - self.aligned
            self.ends = starts + self.counts
            for expert, (start, end) in enumerate(zip(starts.tolist(), self.ends.tolist(), strict=True)):
                self.rows[self.ids == expert] = torch.arange(start, end)
        self.tokens, self.choices = (self.ids >= 0).nonzero().T
        self.used = self.rows[self.tokens, self.choices]

    def check_rows(self, got, parts):
        """Checks an output that has a copy of its token's row of parts wherever that token went."""
        want = self.batch.arriving(parts, self.rank)
        if want.element_size() == 1:
            got, want = got.view(torch.uint8), want.view(torch.uint8)
        same(got.cpu()[self.used], want[self.tokens])

    def check_choices(self, ids, weights):
        want = self.batch.arriving(self.batch.weights, self.rank)
        if self.expand:
            assert ids is None
            same(weights.cpu()[self.used], want[self.tokens, self.choices])
        else:
            same(ids[: len(want)], self.ids)
            same(weights[: len(want)], want)

    def check_handle(self, handle, domain):
        same(handle.recv_src_metadata[: len(self.names), 0], self.names)
        same(handle.recv_src_metadata[: len(self.names), 2:], self.rows.int())
        same(handle.psum_num_recv_tokens_per_expert, self.ends)
        same(handle.num_unaligned_recv_tokens_per_expert, self.counts)
        by_source = torch.stack([mask[:, self.rank].sum() for mask in self.batch.masks])
        same(handle.psum_num_recv_tokens_per_scaleup_rank, by_source.view(-1, domain).sum(0).cumsum(0).int())
        same(handle.topk_idx, self.batch.ids[self.rank])

    def run_experts(self, rows):
        """Multiplies each row by a factor of its expert, or of its rank if it is not expanded."""
        if not self.expand:
            return rows * factor(self.rank)
        factors = torch.zeros(len(rows), 1, dtype=BF16)
        factors[self.used, 0] = factor(self.ids[self.tokens, self.choices] + self.batch.firsts[self.rank])
        return rows * factors.to(rows.device)

    def combined(self, biases=(), by_rank=True, node=None):
        """Returns this rank's sums of those results. Partial sums are rounded, and stand at their last choice."""
        batch = self.batch
        x, ids = batch.x[self.rank], batch.ids[self.rank]
        owners = torch.bucketize(ids, torch.tensor(batch.firsts[1:]), right=True).where(ids >= 0, -1)
        terms = (x[:, None] * factor(ids if self.expand else owners)[:, :, None]).float() * (ids >= 0)[:, :, None]
        if not self.expand:
            terms = terms * _is_last(owners)[:, :, None]
        elif by_rank:
            terms = _partial_sums(terms, owners)
        if node is not None:
            terms = _partial_sums(terms, owners // node)
        return sum([*(bias.float() for bias in biases), *terms.unbind(1)], torch.zeros(x.shape)).to(BF16)

    def returned_weights(self):
        return self.batch.weights[self.rank].where(self.batch.ids[self.rank] >= 0, 0)


def factor(number):
    """Has magnitudes so far apart that another order of a sum gives other bits."""
    number = torch.as_tensor(number)
    return ((number + 1.3) * torch.tensor([1, 4096, -4096, 1 / 64])[number % 4]).to(BF16)


def _is_last(groups):
    return (groups[:, :, None] == groups[:, None]).triu(1).sum(2) == 0


def _partial_sums(terms, groups):
    sums = torch.zeros_like(terms)
    for choice in range(groups.shape[1]):
        sums += terms[:, choice, None] * (groups == groups[:, choice, None])[:, :, None]
    return sums.to(BF16).float() * _is_last(groups)[:, :, None]


def round_trip(buffer, batch, device, cap=32, expand=False, align=1, sync=True, **options):
    """Checks a dispatch and its combine. Returns what was expected, the rows and the handle."""
    me, domain = buffer.rank_idx, buffer.num_scaleup_ranks
    want = Arrivals(batch, me, cap, expand, align)
    rows, ids, weights, handle, event = buffer.dispatch(
        *batch.inputs(me, device), None, batch.experts, cap, align, do_expand=expand, do_cpu_sync=sync, **options
    )
    if event.event is not None:
        event.current_stream_wait()
    want.check_rows(rows, batch.x)
    want.check_choices(ids, weights)
    want.check_handle(handle, domain)
    assert handle.num_recv_tokens_per_expert_list == (want.aligned.tolist() if sync else [])

    biases = [batch.x[me].roll(1, 1), batch.x[me] * 77]
    bias = tuple(term.to(device) for term in biases)
    out, weights, event = buffer.combine(want.run_experts(rows), handle, weights, bias, **options)
    if event.event is not None:
        event.current_stream_wait()
    several = buffer.allow_multiple_reduction
    same(out, want.combined(biases, several, domain if several and domain < buffer.num_ranks else None))
    same(weights, want.returned_weights())
    return want, rows, handle
