"""Everything that follows from the shape of a dispatch in the second API. It is computed once, to save host time."""

import itertools
from typing import NamedTuple

from deep_ep._ep_handle import Views
from shunter._abi import Arguments
from shunter._builder import Builder, round_up
from shunter._group import Group


class BufferOptions(NamedTuple):
    """The options that a buffer applies to all its calls."""

    sum_ranks: bool
    sum_nodes: bool
    # A handle counts its arrivals by the source's position in a domain of this many ranks.
    domain: int
    prefer_overlap: bool


class Shape:
    """A plan's shape, its builder, and the offsets within its tables.

    The tables are one tensor of int32, which holds the send table, the receive table and then the counts. It has room
    for the worst case, even if the outputs are sized exactly.
    """

    def __init__(
        self,
        group: Group,
        options: BufferOptions,
        topk: int,
        experts: int,
        cap: int,
        align: int,
        expand: bool,
        exact: bool,
    ) -> None:
        self.key = topk, experts, cap, align, int(expand), int(exact)
        self.topk, self.experts, self.cap, self.align = topk, experts, cap, align
        self.expand, self.exact = expand, exact
        self.local = local = len(group.local_experts(experts))
        # This is DeepEP's worst case, by which callers size their own tensors.
        self.most_expanded = round_up(group.size * cap * min(topk, local) + (align - 1) * local, align)
        max_rows = self.most_expanded if expand and not exact else 0
        fixed = Arguments(
            shape_top_k=topk,
            shape_experts=experts,
            shape_by_expert=expand,
            shape_align=align,
            shape_tree_ranks=options.sum_ranks,
            shape_tree_nodes=options.sum_nodes,
            shape_tree_by_last_choice=True,
            shape_capacity=True,
            shape_cap=cap,
            shape_max_rows=max_rows,
            dense=exact,
            dispatch_keep_weights=True,
            combine_own_weights=True,
        )
        self.builder = Builder(group, fixed)
        worst = self.builder.measure(group, cap)
        fixed.shape_capacity = not exact
        self.worst, self.addends = worst.size, worst.addends

        parts = self.builder.join_tables(worst), 4 * local, 4 * local, 4 * group.size, 4 * options.domain
        ends = itertools.accumulate(round_up(size, 64) for size in parts)
        self._counts_at, self._expert_ends_at, self.source_ends_at, self.domain_ends_at, end = ends
        self.words = (end // 4,)
        self.has_domains = options.domain < group.size
        sums_at = self.domain_ends_at if self.has_domains else self.source_ends_at
        self._count_views: Views = {
            "num_unaligned_recv_tokens_per_expert": ((local,), (1,), self._counts_at // 4),
            "psum_num_recv_tokens_per_expert": ((local,), (1,), self._expert_ends_at // 4),
            "psum_num_recv_tokens_per_scaleup_rank": ((options.domain,), (1,), sums_at // 4),
        }
        self.worst_views = self.views(worst.size[1])

        # This builder makes a plan's first dispatch, which also writes the counts.
        self.first = self.builder.copy(group)
        fixed = self.first.fixed
        fixed.dispatch_route, fixed.dispatch_routing_ids_bytes = not exact, 8 * cap * topk
        fixed.dispatch_counts_bytes = fixed.dispatch_expert_ends_bytes = 4 * local
        fixed.dispatch_source_ends_bytes = 4 * group.size

    def views(self, arrivals: int) -> Views:
        """Returns the parts of the tables that a handle shows. The receive table begins in DeepEP's format."""
        columns, offset = self.topk + 2, self.builder.recv_table_offset // 4
        return {**self._count_views, "recv_src_metadata": ((arrivals, columns), (columns, 1), offset)}

    def add_counts(self, call: Arguments) -> None:
        """Makes a plan's first dispatch write its counts into the tables."""
        tables = call.send_table_addr
        call.dispatch_counts_addr = tables + self._counts_at
        call.dispatch_expert_ends_addr = tables + self._expert_ends_at
        call.dispatch_source_ends_addr = tables + self.source_ends_at
