"""Moves whole tensors between ranks by dispatches. Unlike a process group, this still works after a rank is lost."""

import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, uint8

from shunter._abi import Arguments, Kind
from shunter._builder import Builder
from shunter._calls import Calls
from shunter._errors import RefusedError

# The smallest heap holds a row of this size.
_ROW_BYTES = 8192
# A call takes about this much from all ranks together, however large their tensors are.
_CALL_BYTES = 512 << 20


def exchange(calls: Calls, tensor: Tensor, targets: Sequence[Iterable[int]], to: torch.device | None = None) -> Tensor:
    """Sends tensor[i] to the ranks targets[i]. It is collective, and all ranks' tensors have one shape and type.

    It returns what has arrived, ordered by source rank and then by index, on `to` or else on the tensor's device.
    """
    group, to = calls.group, to or tensor.device
    routing_map = torch.zeros(len(tensor), group.size, dtype=torch.bool, device="cpu")
    for index, ranks in enumerate(targets):
        routing_map[index, list(ranks)] = True
    chosen = routing_map.any(dim=1).nonzero()[:, 0]
    routing_map, chosen = routing_map[chosen].to(group.where), chosen.to(tensor.device)
    pieces = tensor.detach().contiguous().view(-1).view(uint8).view(len(tensor), -1)
    size = pieces.shape[1]
    row = min(size, _ROW_BYTES)
    chunk = max(_CALL_BYTES // (group.size * len(tensor) * row), 1) * row
    arrived = None
    with group.lock:
        for start in range(0, size, chunk):
            width = min(chunk, size - start)
            rows = -(-width // row)
            with calls.collective(Kind.DISPATCH):
                part = pieces[:, start : start + width].index_select(0, chosen).to(group.where)
                part = torch.nn.functional.pad(part, (0, rows * row - width)).view(-1, row)
                came = _dispatch(calls, part, routing_map.repeat_interleave(rows, dim=0)).view(-1, rows * row)
            if arrived is None:
                arrived = torch.empty(len(came), size, dtype=uint8, device=to)
            arrived[:, start : start + width] = came[:, :width]
        group.wait()
    assert arrived is not None
    return arrived.view(-1).view(tensor.dtype).view(len(arrived), *tensor.shape[1:])


def _dispatch(calls: Calls, rows: Tensor, routing_map: Tensor) -> Tensor:
    group = calls.group
    builder, queue = Builder(group, Arguments(shape_by_routing_map=True)), (group.device.raw_stream(), 0, False)
    tokens, width = rows.shape
    send_table = rows.new_empty(builder.measure(group, tokens).send_table_bytes)
    sizes = builder.count(group, queue, tokens, send_table, None, routing_map=routing_map)
    recv_table, out = rows.new_empty(sizes.recv_table_bytes), rows.new_empty(sizes.size[0], width)
    group.run(builder.dispatch(queue, (tokens, sizes.size, send_table, recv_table), rows, out, width))
    return out


def gather(calls: Calls, mine: Tensor) -> Tensor:
    """Stacks the tensors of all ranks that are not lost. It is collective."""
    return exchange(calls, mine[None], [range(calls.group.size)])


def agree(calls: Calls, what: str, description: object, notes: Sequence[int] = ()) -> dict[int, list[int]]:
    """Raises RefusedError on all ranks unless they give the same description. It is collective.

    It returns the notes of each rank that is not lost. All ranks must give equally many notes, whose values may differ.
    """
    mine = torch.tensor([calls.group.rank, zlib.crc32(repr(description).encode()), *notes], device="cpu")
    (first, usual, *_), *others = everyone = gather(calls, mine).tolist()
    if odd := [rank for rank, digest, *_ in others if digest != usual]:
        raise RefusedError(
            f"rank {odd[0]} and rank {first} differ in {what}; nothing has changed", odd, cause="mismatch"
        )
    return {rank: theirs for rank, _, *theirs in everyone}
