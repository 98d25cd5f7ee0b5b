"""Converts between tables of tokens by experts and those of tokens by choices. Each function is one kernel.

None is collective. Their callers have checked the tensors.
"""

from torch import Tensor, float32, int16, int32, int64

from shunter import _checks
from shunter._abi import Arguments, Operation
from shunter._group import Group

Choices = tuple[Tensor, Tensor | None]


def read_map(group: Group, routing_map: Tensor, topk: int, probs: Tensor | None = None) -> Choices:
    """Turns a routing map [tokens, experts], and weights of that shape, into those of a dispatch."""
    call = _start(group, len(routing_map), routing_map.shape[1], topk)
    call.reading_map = routing_map
    return _read(group, call, probs)


def read_ids(group: Group, ids: Tensor, experts: int, probs: Tensor | None) -> Choices:
    """Returns a copy of the ids as int64, and their weights among `probs`, which is [tokens, experts]."""
    ids = ids if ids.dtype in (int16, int32, int64) else _checks.expert_ids(ids)
    call = _start(group, len(ids), experts, ids.shape[1])
    call.reading_given, call.reading_given_size = ids, ids.itemsize
    return _read(group, call, probs)


def write_map(group: Group, ids: Tensor, experts: int, weights: Tensor) -> Tensor:
    """Returns the weights of int64 ids as [tokens, experts], with zeros elsewhere."""
    call, probs = _start(group, len(ids), experts, ids.shape[1]), group.device.empty((len(ids), experts), float32)
    call.reading_ids, call.reading_weights, call.reading_map_weights = ids, weights, probs
    group.call(Operation.WRITE_MAP, call)
    return probs


def _start(group: Group, tokens: int, experts: int, topk: int) -> Arguments:
    stream = group.device.raw_stream()
    return Arguments(queue_stream=stream, reading_tokens=tokens, reading_experts=experts, reading_top_k=topk)


def _read(group: Group, call: Arguments, probs: Tensor | None) -> Choices:
    shape = call.reading_tokens, call.reading_top_k
    ids, weights = group.device.empty(shape, int64), None if probs is None else group.device.empty(shape, float32)
    call.reading_ids, call.reading_map_weights, call.reading_weights = ids, probs, weights
    group.call(Operation.READ_MAP, call)
    return ids, weights
