"""All that follows from the shape of a dispatch in the second API. It is worked out once, to spare the host's time."""

import itertools
from typing import NamedTuple

from deep_ep._config import round_up
from deep_ep._ep_handle import Views
from shunter._group import Fields, Group

_PLAN_FIELDS = (
    *("Queue.Stream", "Queue.SMs", "Shape.Tokens", "SendTable.Addr", "RecvTable.Addr"),
    *("Size.Rows", "Size.Arrivals", "Size.Relayed", "Size.MostTokens"),
)


def _spans(call: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{call}.{name}.{part}" for name in names for part in ("Addr", "Bytes"))


_DISPATCH_FIELDS = (
    *_PLAN_FIELDS,
    *_spans("Dispatch", "In", "Out"),
    *("Dispatch.RowBytes", "Dispatch.Element", "Dispatch.ZeroPadding", "Dispatch.Split"),
    *_spans("Dispatch", "OutIDs"),
    *("Dispatch.Weighted", *_spans("Dispatch", "Weights", "OutWeights")),
    *("Dispatch.ScaleWords", "Dispatch.ScaleElement"),
    *(
        f"Dispatch.{side}Scales.{part}"
        for side in ("In", "Out")
        for part in ("Span.Addr", "Span.Bytes", "RowStride", "ColumnStride")
    ),
)
_COMBINE_FIELDS = (
    *_PLAN_FIELDS,
    *_spans("Combine", "In", "Out"),
    *("Combine.Hidden", "Combine.Split", "Combine.Addends"),
    *("Combine.SumsWeights", *_spans("Combine", "WeightsIn", "WeightsOut")),
    *_spans("Combine", "Biases.0", "Biases.1"),
)
_TALLIES = ("Counts", "ExpertEnds", "SourceEnds")


class Style(NamedTuple):
    """What a buffer has chosen for all its calls."""

    sum_ranks: bool
    sum_nodes: bool
    # A handle counts its arrivals by the source's position in a domain of this many ranks.
    domain: int


class Recipe:
    """A plan's shape, the places in its tables, and the functions that pack its calls.

    The tables are one tensor of int32: the home's part, the arrivals' part, and then the tallies. They have room for
    the worst case, also where a count makes the outputs exact.
    """

    def __init__(
        self, group: Group, style: Style, topk: int, experts: int, cap: int, align: int, expand: bool, exact: bool
    ) -> None:
        self.key = topk, experts, cap, align, int(expand), int(exact)
        self.topk, self.experts, self.cap, self.align, self.expand, self.exact = (
            topk,
            experts,
            cap,
            align,
            expand,
            exact,
        )
        # The last sum of a token has at most this many terms, beside its biases.
        self.addends = min(
            topk, group.nodes if style.sum_nodes else group.size if style.sum_ranks or not expand else topk
        )
        self.local = local = group.local_experts(experts)
        # This is DeepEP's worst case, by which callers size their own tensors.
        self.most_expanded = round_up(group.size * cap * min(topk, local) + (align - 1) * local, align)
        tree = {"Ranks": style.sum_ranks, "Nodes": style.sum_nodes, "ByLastChoice": True}
        terms = {"TopK": topk, "Experts": experts, "ByExpert": self.expand, "Align": align, "Cap": cap, "Tree": tree}
        worst = {**terms, "Capacity": True, "MaxRows": self.most_expanded if expand and not exact else 0}
        self.shape: Fields = terms if exact else worst
        most = group.measure({**worst, "Tokens": cap}, {"Stream": group.device.raw_stream()})
        self.worst = most.rows, most.arrivals, most.relayed, cap

        tallies = 4 * local, 4 * local, 4 * group.size
        parts = most.home_bytes, most.away_bytes, *tallies, 4 * style.domain
        ends = itertools.accumulate(round_up(size, 64) for size in parts)
        self.away_at, self.counts_at, self.expert_ends_at, self.source_ends_at, self.folded_at, end = ends
        self.words = (end // 4,)
        self.folds = style.domain < group.size
        sums_at = self.folded_at if self.folds else self.source_ends_at
        self._tallies: Views = {
            "num_unaligned_recv_tokens_per_expert": ((local,), (1,), self.counts_at // 4),
            "psum_num_recv_tokens_per_expert": ((local,), (1,), self.expert_ends_at // 4),
            "psum_num_recv_tokens_per_scaleup_rank": ((style.domain,), (1,), sums_at // 4),
        }
        self.worst_views = self.views(most.arrivals)

        room = {"SendTable": {"Bytes": most.home_bytes}, "RecvTable": {"Bytes": most.away_bytes}}
        plan = {"Shape": self.shape, "Dense": self.exact, **room}
        first = {
            "KeepWeights": True,
            "Route": not exact,
            "Routing": {"IDs": {"Bytes": 8 * cap * topk}},
            **{name: {"Bytes": size} for name, size in zip(_TALLIES, tallies, strict=True)},
        }
        self.pack_first = group.prepare(
            "dispatch",
            {**plan, "Dispatch": first},
            *_DISPATCH_FIELDS,
            *(f"Dispatch.{name}.Addr" for name in ("Routing.IDs", *_TALLIES)),
            *_spans("Dispatch", "RunningCounts"),
        )
        self.pack_again = group.prepare("dispatch", {**plan, "Dispatch": {"KeepWeights": True}}, *_DISPATCH_FIELDS)
        self.pack_combine = group.prepare("combine", {**plan, "Combine": {"OwnWeights": True}}, *_COMBINE_FIELDS)

    def views(self, arrivals: int) -> Views:
        """Returns the parts of the tables that a handle shows. The engine's arrivals have DeepEP's format."""
        columns = self.topk + 2
        return {**self._tallies, "recv_src_metadata": ((arrivals, columns), (columns, 1), self.away_at // 4)}
