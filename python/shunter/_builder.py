"""Builds the engine's calls for every API of this package.

A call is an `Arguments`, whose fields are generated from the engine's Go structures. A `Builder` holds the fields that
follow from a plan's shape. For each call it copies them, and adds the stream, the plan's tables and the rows. The API
then sets the optional fields that it needs, and passes the result to `Group.run`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shunter._abi import FORMATS, Arguments, Element, Operation
from shunter._group import Group, HostArray

# A queue is a raw stream, the caller's limit on SMs or 0, and whether the call overlaps with the caller's compute.
Queue = tuple[int, int, bool]
# A setting is what few calls differ in: the operation, the queue, and the number and type of a row's values.
Setting = tuple[Operation, Queue, int, torch.dtype]
# A count finds the rows, the arriving tokens and the relayed tokens of this rank, and the most tokens on any rank.
Size = tuple[int, int, int, int]
# A plan is its number of tokens, its size, its send table and its receive table. The size is None under capacity
# sizing. The receive table is None if it lies in the send table's tensor; see Builder.join_tables.
Plan = tuple[int, Size | None, Tensor, Tensor | None]

# The engine names a few types. It only compares the numbers of all others between ranks.
_NAMED = {getattr(torch, element.name): int(element) for element in Element}
_OTHERS = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - {*_NAMED}, key=str)
_ELEMENTS = _NAMED | {dtype: number for number, dtype in enumerate(_OTHERS, max(Element) + 1)}
# This function returns the engine's number for a dtype.
element_of: Callable[[torch.dtype], int] = _ELEMENTS.__getitem__

_TABLE_ALIGNMENT = 64
_MOST_SETTINGS = 16
_DISPATCH, _COMBINE = Operation.DISPATCH, Operation.COMBINE
_copy = Arguments.from_buffer_copy


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


class Sizes(NamedTuple):
    """What a plan needs. Under exact sizing, only a count finds the receive table's bytes and the size."""

    send_table_bytes: int
    recv_table_bytes: int
    size: Size
    # The last sum of a token has at most this many terms, apart from its biases.
    addends: int
    # A count also finds the rows of each local expert.
    expert_rows: list[int]


class Builder:
    """Builds the calls of all plans that have one shape.

    `fixed` has that shape without the number of tokens, and any other field that all those calls share. Handles refer
    to builders, so a builder must not keep its group alive.
    """

    def __init__(self, group: Group, fixed: Arguments) -> None:
        fixed.group = group.number
        self.fixed = fixed
        self.recv_table_offset = 0
        # Assigning five fields takes as long as copying all, so each setting keeps a call that has its own.
        self._by_setting: dict[Setting, Arguments] = {}

    def __deepcopy__(self, memo: object) -> "Builder":
        """Lets a caller copy a handle. A builder does not change once it is in use, so the copy shares it."""
        return self

    def copy(self, group: Group) -> "Builder":
        """Returns a builder of the same plans, to whose fixed fields the caller may add."""
        other = Builder(group, _copy(self.fixed))
        other.recv_table_offset = self.recv_table_offset
        return other

    def measure(self, group: Group, tokens: int) -> Sizes:
        """Returns the sizes of a plan that has yet to be routed. If the shape is unusable, it refuses the dispatch."""
        call = _copy(self.fixed)
        call.shape_tokens, call.queue_stream = tokens, group.device.raw_stream()
        group.call(Operation.MEASURE, call)
        return _sizes(call, [])

    def count(
        self,
        group: Group,
        queue: Queue,
        tokens: int,
        send_table: Tensor,
        ids: Tensor | None,
        *,
        routing_map: Tensor | None = None,
        expert_counts: Tensor | None = None,
        placer: int = 0,
    ) -> Sizes:
        """Routes a plan with exact sizing, and waits for the counts of all ranks."""
        call = _copy(self.fixed)
        call.queue_stream, call.queue_sms, call.queue_overlaps = queue
        call.shape_tokens, call.shape_placer, call.send_table = tokens, placer, send_table
        call.routing_ids, call.routing_map, call.routing_expert_counts = ids, routing_map, expert_counts
        call.expert_rows = rows = HostArray("i", bytes(4 * len(group.local_experts(call.shape_experts))))
        experts = group.call_and_wait(Operation.COUNT, call)
        return _sizes(call, rows[:experts].tolist())

    def join_tables(self, sizes: Sizes) -> int:
        """Puts both tables of each plan in one tensor, which saves an allocation. It returns the bytes they take."""
        self.fixed.send_table_bytes, self.fixed.recv_table_bytes = sizes.send_table_bytes, sizes.recv_table_bytes
        self.recv_table_offset = round_up(sizes.send_table_bytes, _TABLE_ALIGNMENT)
        return self.recv_table_offset + sizes.recv_table_bytes

    def start(self, setting: Setting, plan: Plan) -> Arguments:
        """Returns a call that has the fixed fields, a setting and a plan."""
        call = _copy(self._by_setting.get(setting) or self._keep(setting))
        call.shape_tokens, size, send_table, recv_table = plan
        if size is not None:
            call.size_rows, call.size_arrivals, call.size_relayed, call.size_most_tokens = size
        if recv_table is None:
            call.send_table_addr = address = send_table.data_ptr()
            call.recv_table_addr = address + self.recv_table_offset
        else:
            call.send_table, call.recv_table = send_table, recv_table
        return call

    def _keep(self, setting: Setting) -> Arguments:
        if len(self._by_setting) >= _MOST_SETTINGS:
            self._by_setting.clear()
        call = _copy(self.fixed)
        call.operation, (call.queue_stream, call.queue_sms, call.queue_overlaps), width, dtype = setting
        call.dispatch_row_bytes, call.combine_hidden = width * dtype.itemsize, width
        call.dispatch_element = call.combine_element = _ELEMENTS[dtype]
        self._by_setting[setting] = call
        return call

    def dispatch(self, queue: Queue, plan: Plan, x: Tensor, out: Tensor, width: int) -> Arguments:
        """Returns a dispatch of `x`, whose rows have `width` values, into `out`."""
        call = self.start((_DISPATCH, queue, width, x.dtype), plan)
        call.dispatch_in_addr, call.dispatch_in_bytes = x.data_ptr(), x.nbytes
        call.dispatch_out_addr, call.dispatch_out_bytes = out.data_ptr(), out.nbytes
        return call

    def combine(self, queue: Queue, plan: Plan, rows: Tensor, out: Tensor, width: int) -> Arguments:
        """Returns a combine of `rows`, each of which has `width` values, into `out`."""
        call = self.start((_COMBINE, queue, width, rows.dtype), plan)
        call.combine_in_addr, call.combine_in_bytes = rows.data_ptr(), rows.nbytes
        call.combine_out_addr, call.combine_out_bytes = out.data_ptr(), out.nbytes
        return call


def _sizes(call: Arguments, expert_rows: list[int]) -> Sizes:
    size = call.size_rows, call.size_arrivals, call.size_relayed, call.size_most_tokens
    return Sizes(call.send_table_bytes, call.recv_table_bytes, size, call.addends, expert_rows)


def add_scales(call: Arguments, scales: Tensor, out: Tensor) -> None:
    """Makes a dispatch send `scales` into `out`. Both are matrices with any strides that are not all 0."""
    call.dispatch_scale_words, call.dispatch_scale_element = scales.shape[1], _ELEMENTS[scales.dtype]
    call.dispatch_in_scales_span_addr, call.dispatch_in_scales_span_bytes = scales.data_ptr(), _extent(scales)
    call.dispatch_in_scales_row_stride, call.dispatch_in_scales_column_stride = scales.stride()
    call.dispatch_out_scales_span_addr, call.dispatch_out_scales_span_bytes = out.data_ptr(), _extent(out)
    call.dispatch_out_scales_row_stride, call.dispatch_out_scales_column_stride = out.stride()


def _extent(scales: Tensor) -> int:
    """Returns the bytes from the first scale to the end of the last. PyTorch ensures that the storage has them."""
    (rows, words), (row_stride, column_stride) = scales.shape, scales.stride()
    return 4 * max((rows - 1) * row_stride + (words - 1) * column_stride + 1, 0)


def add_biases(call: Arguments, biases: tuple[Tensor | None, ...]) -> None:
    """Makes a combine start its sums from up to two biases."""
    call.combine_biases_0, call.combine_biases_1 = (*biases, None, None)[:2]


def cast_scales(cast: int, hidden: int) -> tuple[int, torch.dtype]:
    """Returns the number and the type of the scale words that a cast gives a row of `hidden` values."""
    _, block, scale_bytes = FORMATS[cast]
    return -(-hidden * scale_bytes // (4 * block)), torch.float32 if scale_bytes == 4 else torch.int32
