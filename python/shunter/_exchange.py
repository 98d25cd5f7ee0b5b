"""Moves whole tensors between ranks, as dispatches by mask. Unlike a process group, that outlasts a rank."""

import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, uint8

from shunter._calls import Calls
from shunter._errors import RefusedError
from shunter._group import Kind

# The smallest heap holds a row of this size.
_ROW_BYTES = 8192
# A call takes about this much from all ranks together, however large their tensors are.
_CALL_BYTES = 512 << 20


def exchange(calls: Calls, tensor: Tensor, targets: Sequence[Iterable[int]], to: torch.device | None = None) -> Tensor:
    """Is collective, and sends tensor[i] to the ranks targets[i]. All ranks' tensors have one shape and type.

    Returns what came, by source rank and then by index, on `to` or else on the tensor's device.
    """
    group, to = calls.group, to or tensor.device
    mask = torch.zeros(len(tensor), group.size, dtype=torch.bool, device="cpu")
    for index, ranks in enumerate(targets):
        mask[index, list(ranks)] = True
    chosen = mask.any(dim=1).nonzero()[:, 0]
    mask, chosen = mask[chosen].to(group.where), chosen.to(tensor.device)
    pieces = tensor.detach().contiguous().view(-1).view(uint8).view(len(tensor), -1)
    size = pieces.shape[1]
    row = min(size, _ROW_BYTES)
    step = max(_CALL_BYTES // (group.size * len(tensor) * row), 1) * row
    arrived = None
    with group.turn:
        for start in range(0, size, step):
            width = min(step, size - start)
            rows = -(-width // row)
            with calls.turn(Kind.DISPATCH):
                part = pieces[:, start : start + width].index_select(0, chosen).to(group.where)
                part = torch.nn.functional.pad(part, (0, rows * row - width)).view(-1, row)
                came = _dispatch(calls, part, mask.repeat_interleave(rows, dim=0)).view(-1, rows * row)
            if arrived is None:
                arrived = torch.empty(len(came), size, dtype=uint8, device=to)
            arrived[:, start : start + width] = came[:, :width]
        group.wait()
    assert arrived is not None
    return arrived.view(-1).view(tensor.dtype).view(len(arrived), *tensor.shape[1:])


def _dispatch(calls: Calls, rows: Tensor, mask: Tensor) -> Tensor:
    group = calls.group
    shape, queue = {"Tokens": len(rows), "Experts": 0, "Masked": True}, {"Stream": group.device.raw_stream()}
    home = rows.new_empty(group.measure(shape, queue).home_bytes)
    size = group.count(shape, home, {"Mask": mask}, queue)
    away, out = rows.new_empty(size.away_bytes), rows.new_empty(size.rows, rows.shape[1])
    found = {"Rows": size.rows, "Arrivals": size.arrivals, "Relayed": size.relayed, "MostTokens": size.most_tokens}
    plan = {"Shape": shape, "Size": found, "SendTable": home, "RecvTable": away}
    group.call("dispatch", {**plan, "Queue": queue, "Dispatch": {"In": rows, "Out": out, "RowBytes": rows.shape[1]}})
    return out


def gather(calls: Calls, mine: Tensor) -> Tensor:
    """Is collective, and stacks the tensors of all ranks that are not lost."""
    return exchange(calls, mine[None], [range(calls.group.size)])


def agree(calls: Calls, what: str, description: object, notes: Sequence[int] = ()) -> dict[int, list[int]]:
    """Is collective, and refuses on all ranks unless they give the same description.

    Returns the notes of each rank that is not lost. All give equally many, and they may differ.
    """
    mine = torch.tensor([calls.group.rank, zlib.crc32(repr(description).encode()), *notes], device="cpu")
    (first, usual, *_), *others = everyone = gather(calls, mine).tolist()
    if odd := [rank for rank, digest, *_ in others if digest != usual]:
        raise RefusedError(
            f"rank {odd[0]} and rank {first} differ in {what}; nothing has changed", odd, cause="mismatch"
        )
    return {rank: theirs for rank, _, *theirs in everyone}
