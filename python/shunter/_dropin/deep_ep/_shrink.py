"""The mask of a Buffer that was made with enable_shrink. The engine keeps the mask, and these functions call it."""

import torch

from deep_ep._low_latency import LowLatency
from shunter import _checks
from shunter._abi import Arguments, Operation
from shunter._group import Group


def update(group: Group, rank: int, masked: bool) -> None:
    call = Arguments(membership_rank=_checks.count("rank_to_mask", rank, 0), membership_masked=bool(masked))
    call.queue_stream = group.device.raw_stream()
    with group.lock:
        group.call_and_wait(Operation.MASK, call)


def query(group: Group, status: torch.Tensor) -> None:
    """Copies the mask in the order of the current stream, so a graph can capture it and the host does not wait."""
    _checks.tensor("mask_status", status, getattr(status, "device", group.where), torch.int32, group.size)
    if status.device != group.where:
        group.device.synchronize()
    status.copy_(group.host_mask(), non_blocking=True)


def clean(group: Group) -> None:
    with group.lock:
        group.device.synchronize()
        group.call_and_wait(Operation.CLEAN_MASK, Arguments(queue_stream=group.device.raw_stream()))


def probe(calls: LowLatency) -> None:
    """Makes a dispatch and a combine without tokens, which mask any rank that does not take part."""
    where, experts = calls.group.where, calls.group.size
    x = torch.empty((0, 8), dtype=torch.bfloat16, device=where)
    ids = torch.empty((0, 1), dtype=torch.int64, device=where)
    rows, _, handle, _, _ = calls.dispatch(x, ids, 1, experts, None, None, False, False, False, False, False, {}, False)
    calls.combine(rows, ids, ids.float(), handle, False, False, False, False, None, None, {}, False)
