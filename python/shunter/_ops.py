"""The native API's calls as PyTorch operators, with their shapes for the compiler and their gradients.

An operator names its group by a string. A plan travels as the fields of a Plan and then those of a Style.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, int32, int64, uint8

import shunter
from shunter._calls import Calls, Plan, Style
from shunter._errors import ShunterError

_groups: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()
_ROUTING = "Tensor ids, Tensor weights, Tensor? placer"
_PLAN = "Tensor weights, Tensor row_weights, Tensor home, Tensor away, Tensor counted"
_TERMS = "str group, int experts, int cap, int align, bool late"


def register(calls: Calls) -> str:
    """Returns a group's name. The compiler's caches outlive the process, so it covers all that shapes depend on."""
    group = calls.group
    name = f"{group.number}/{group.rank}/{zlib.crc32(repr((shunter.__version__, group.node_of)).encode()):x}"
    _groups[name] = calls
    return name


def _find(name: str) -> Calls:
    try:
        return _groups[name]
    except KeyError:
        raise ShunterError(
            "the ExpertGroup has been closed or collected; keep it until its last backward pass"
        ) from None


def _unpack(arguments: tuple[Any, ...]) -> tuple[Calls, Plan, Style]:
    return _find(arguments[5]), Plan(*arguments[:5]), Style(*arguments[6:])


def _operator(name: str, schema: str) -> Any:
    return torch.library.custom_op(f"shunter::{name}", mutates_args=(), schema=schema)


def _dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, placer: Tensor | None, group: str, *style: Any
) -> tuple[Tensor, ...]:
    rows, ends, plan, _ = _find(group).dispatch(x, ids, weights, placer, Style(*style))
    return rows, ends, *plan[1:]


def _dispatch_shapes(
    x: Tensor, ids: Tensor, weights: Tensor, placer: Tensor | None, group: str, *terms: Any
) -> tuple[Tensor, ...]:
    calls, style = _find(group), Style(*terms)
    if x.dim() != 2 or ids.dim() != 2:
        raise ShunterError(f"x and ids must be matrices, but have {x.dim()} and {ids.dim()} dimensions")
    if style.cap:
        worst = calls.recipe(int(ids.shape[1]), style).worst
        sizes: list[Any] = [worst.rows, worst.home_bytes, worst.away_bytes]
        counted = x.new_empty(0, dtype=int64)
    else:
        sizes = [torch.library.get_ctx().new_dynamic_size() for _ in range(3)]
        counted = torch.empty(4, dtype=int64, device="cpu")
    rows, home, away = sizes
    plan = x.new_empty(rows, dtype=float32), x.new_empty(home, dtype=uint8), x.new_empty(away, dtype=uint8), counted
    return x.new_empty(rows, x.shape[1]), x.new_empty(calls.group.local_experts(style.experts), dtype=int32), *plan


def _repeat(x: Tensor, *arguments: Any) -> Tensor:
    calls, plan, style = _unpack(arguments)
    return calls.repeat(x, plan, style)


def _combine(rows: Tensor, *arguments: Any) -> Tensor:
    calls, plan, style = _unpack(arguments)
    return calls.combine(rows, plan, style)[0]


def _add(rows: Tensor, values: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    calls, plan, style = _unpack(arguments)
    return calls.add(rows, values, plan, style)


dispatch = _operator("dispatch", f"(Tensor x, {_ROUTING}, {_TERMS}) -> ({', '.join(6 * ['Tensor'])})")(_dispatch)
combine = _operator("combine", f"(Tensor rows, {_PLAN}, {_TERMS}) -> Tensor")(_combine)
repeat = _operator("combine_backward", f"(Tensor x, {_PLAN}, {_TERMS}) -> Tensor")(_repeat)
add = _operator("dispatch_backward", f"(Tensor rows, Tensor values, {_PLAN}, {_TERMS}) -> (Tensor, Tensor)")(_add)

dispatch.register_fake(_dispatch_shapes)
combine.register_fake(lambda rows, weights, *_: rows.new_empty(weights.shape[0], rows.shape[1]))
repeat.register_fake(lambda x, weights, row_weights, *_: x.new_empty(row_weights.shape[0], x.shape[1]))
add.register_fake(
    lambda rows, values, weights, *_: (rows.new_empty(weights.shape[0], rows.shape[1]), values.new_empty(weights.shape))
)


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[2], *output[2:])
    ctx.terms = inputs[4:9]


def _dispatch_gradients(ctx: Any, rows: Tensor, _: Any, row_weights: Tensor, *__: Any) -> tuple[Tensor | None, ...]:
    x, weights = add(rows, row_weights, *ctx.saved_tensors, *ctx.terms)
    return x, None, weights, *(None,) * 6


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # Only the weights' gradient needs the experts' rows, which are by far the largest part.
    ctx.save_for_backward(inputs[0] if inputs[2].requires_grad else None, *inputs[1:6])
    ctx.terms = inputs[6:11]


def _combine_gradients(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
    """Gives the weights' gradient by row, whichever rank applied them. The dispatch's backward pass takes it home."""
    rows, *plan = ctx.saved_tensors
    spread = repeat(y, *plan, *ctx.terms)
    row_weights = None if rows is None else (spread * rows).sum(dim=1, dtype=float32)
    return spread.mul_(plan[1].unsqueeze(1)), None, row_weights, *(None,) * 8


dispatch.register_autograd(_dispatch_gradients, setup_context=_remember_dispatch)
combine.register_autograd(_combine_gradients, setup_context=_remember_combine)


class _Dispatched(torch.autograd.Function):
    """Takes the operator's arguments and then the outputs of an asynchronous call, and gives those its gradient."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = inputs[-1]
        _remember_dispatch(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *_dispatch_gradients(ctx, *gradients), None


class _Combined(torch.autograd.Function):
    """Is like _Dispatched."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y: Tensor = inputs[-1][0]
        _remember_combine(ctx, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *_combine_gradients(ctx, *gradients), None


dispatched: Callable[..., tuple[Tensor, ...]] = _Dispatched.apply
combined: Callable[..., Tensor] = _Combined.apply
