"""The native API's calls as PyTorch operators, with their shapes for the compiler and their gradients.

An operator can only take tensors, numbers and strings. So the tensors of a Saved are separate arguments, and each
collective operator ends with its settings: the name of its group, and then the fields of an Options.
"""

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32, int32, int64, uint8

import shunter
from shunter._abi import Kind
from shunter._calls import Calls, Options, Saved, quantized_outputs
from shunter._errors import ShunterError

_groups: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
_ROUTING = "Tensor ids, Tensor weights, Tensor? placer, int layer"
_SAVED = "Tensor weights, Tensor row_weights, Tensor send_table, Tensor recv_table, Tensor counted"
_SETTINGS = "str group, int experts, int cap, int align, bool late, int max_rows"


def register(calls: Calls) -> str:
    """Returns a group's name. The compiler's caches outlive the process, so the name covers all that decides shapes."""
    group = calls.group
    name = f"{group.number}/{group.rank}/{zlib.crc32(repr((shunter.__version__, group.node_of)).encode()):x}"
    _groups[name] = calls
    return name


def find(name: str) -> Calls:
    try:
        return _groups[name]
    except KeyError:
        raise ShunterError(
            "the ExpertGroup has been closed or collected; keep it until its last backward pass"
        ) from None


def _operator(name: str, arguments: str, results: int) -> Any:
    schema = (
        f"({arguments}, {_SETTINGS}) -> {'Tensor' if results == 1 else '(' + ', '.join(results * ['Tensor']) + ')'}"
    )
    return torch.library.custom_op(f"shunter::{name}", mutates_args=(), schema=schema)


def _dispatch_fp8(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    placer: Tensor | None,
    layer: int,
    cast: int,
    *settings: Any,
) -> tuple[Tensor, ...]:
    return find(settings[0]).dispatch(x, scales, ids, weights, placer, layer, cast, Options(*settings[1:]))[0]


def _dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, placer: Tensor | None, layer: int, *settings: Any
) -> tuple[Tensor, ...]:
    return _dispatch_fp8(x, None, ids, weights, placer, layer, 0, *settings)


def _dispatch_shapes(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    placer: Tensor | None,
    layer: int,
    cast: int,
    *settings: Any,
) -> tuple[Tensor, ...]:
    calls, options = find(settings[0]), Options(*settings[1:])
    if x.dim() != 2 or ids.dim() != 2:
        raise ShunterError(f"x and ids must be matrices, but have {x.dim()} and {ids.dim()} dimensions")
    if options.cap:
        _, worst = calls.builder_for(int(ids.shape[1]), options)
        sizes: list[Any] = [worst.size[0], worst.send_table_bytes, worst.recv_table_bytes]
        counted = x.new_empty(0, dtype=int64)
    else:
        sizes = [torch.library.get_ctx().new_dynamic_size() for _ in range(3)]
        counted = torch.empty(4, dtype=int64, device="cpu")
    rows, *table_bytes = sizes
    rest = (
        x.new_empty(len(calls.group.local_experts(int(options.experts))) + int(options.max_rows >= 0), dtype=int32),
        x.new_empty(*ids.shape, int(options.late), dtype=float32),
        x.new_empty(rows, dtype=float32),
        *(x.new_empty(size, dtype=uint8) for size in table_bytes),
        counted,
    )
    if scales is None and not cast:
        return x.new_empty(rows, x.shape[1]), *rest
    placeholder, *quantized = quantized_outputs(x.new_empty, rows, x, scales, cast)
    return placeholder, *rest, *quantized


@torch.library.custom_op("shunter::read_map", mutates_args=())
def read_map(routing_map: Tensor, topk: int, group: str) -> Tensor:
    calls = find(group)
    with calls.collective(Kind.DISPATCH):
        return calls.read_map(routing_map, topk)[0]


def _combine(rows: Tensor, *arguments: Any) -> Tensor:
    *saved, weighted, name = arguments[:7]
    return find(name).combine(rows, Saved(*saved), weighted, Options(*arguments[7:]))[0]


def _repeat(x: Tensor, *arguments: Any) -> Tensor:
    return find(arguments[5]).repeat(x, Saved(*arguments[:5]), Options(*arguments[6:]))[0]


def _add(rows: Tensor, values: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return find(arguments[5]).add(rows, values, Saved(*arguments[:5]), Options(*arguments[6:]))[0]


dispatch = _operator("dispatch", f"Tensor x, {_ROUTING}", 7)(_dispatch)
dispatch_fp8 = _operator("dispatch_fp8", f"Tensor x, Tensor? scales, {_ROUTING}, int cast", 9)(_dispatch_fp8)
combine = _operator("combine", f"Tensor rows, {_SAVED}, bool weighted", 1)(_combine)
repeat = _operator("combine_backward", f"Tensor x, {_SAVED}", 1)(_repeat)
add = _operator("dispatch_backward", f"Tensor rows, Tensor values, {_SAVED}", 2)(_add)

dispatch.register_fake(
    lambda x, ids, weights, placer, layer, *settings: _dispatch_shapes(
        x, None, ids, weights, placer, layer, 0, *settings
    )
)
read_map.register_fake(lambda routing_map, topk, group: routing_map.new_empty(routing_map.shape[0], topk, dtype=int64))
dispatch_fp8.register_fake(_dispatch_shapes)
combine.register_fake(lambda rows, weights, *_: rows.new_empty(weights.shape[0], rows.shape[1]))
repeat.register_fake(lambda x, weights, row_weights, *_: x.new_empty(row_weights.shape[0], x.shape[1]))
add.register_fake(
    lambda rows, values, weights, *_: (
        rows.new_empty(weights.shape[0], rows.shape[1]),
        values.new_empty(weights.shape[:2]),
    )
)


def remember_outputs(ctx: Any, outputs: Sequence[Tensor]) -> None:
    """Keeps what the backward pass of a dispatch needs. None of it is an argument, so the caller may reuse those."""
    ctx.save_for_backward(*outputs[2:7])
    ctx.set_materialize_grads(False)
    ctx.width, ctx.dtype = outputs[0].shape[1], outputs[0].dtype


def rows_gradients(ctx: Any, saved: Saved, gradients: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    """Returns the gradients of a dispatch's rows and of their weights. A rank that has used neither sends zeros."""
    rows, values = gradients[0], gradients[3]
    if rows is None:
        rows = saved.row_weights.new_zeros(saved.row_weights.shape[0], ctx.width, dtype=ctx.dtype)
    return rows, torch.zeros_like(saved.row_weights) if values is None else values


def weigh_gradient(spread: Tensor, rows: Tensor | None, row_weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Turns the gradient of each row's token into that of the row and, given the rows, that of its weight.

    The weights' gradient is by row, whichever rank applied them. The dispatch's backward pass returns it to the
    token's source rank.
    """
    if row_weights is None:
        return spread, None
    # A product of two FP16 values could overflow, as under a GradScaler.
    wide = spread.float() if rows is not None and spread.dtype == torch.float16 else spread
    values = None if rows is None else (wide * rows).sum(dim=1, dtype=float32)
    return spread.mul_(row_weights.unsqueeze(1)), values


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    remember_outputs(ctx, output)
    ctx.settings = inputs[-6:]


def _dispatch_gradients(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = Saved(*ctx.saved_tensors)
    x, weights = add(*rows_gradients(ctx, saved, gradients), *saved, *ctx.settings)
    return x if ctx.needs_input_grad[0] else None, None, weights, *(None,) * 8


def _dispatch_fp8_gradients(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    x, *others = _dispatch_gradients(ctx, *gradients)
    return x, None, *others, None


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weighted, ctx.settings = inputs[6], inputs[7:]
    # Only the weights' gradient needs the experts' rows, which are by far the largest part.
    ctx.save_for_backward(inputs[0] if ctx.weighted and inputs[2].requires_grad else None, *inputs[1:6])


def _combine_gradients(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
    rows, *saved = ctx.saved_tensors
    rows, row_weights = weigh_gradient(repeat(y, *saved, *ctx.settings), rows, saved[1] if ctx.weighted else None)
    return rows, None, row_weights, *(None,) * 10


dispatch.register_autograd(_dispatch_gradients, setup_context=_remember_dispatch)
dispatch_fp8.register_autograd(_dispatch_fp8_gradients, setup_context=_remember_dispatch)
combine.register_autograd(_combine_gradients, setup_context=_remember_combine)
