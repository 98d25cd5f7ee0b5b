"""Native calls that other work overlaps with, in the forward pass and in the backward pass.

Such a call leaves two nodes in the autograd graph, one at its start and one at its wait. Autograd runs nodes in the
reverse order of their making, so the wait's node starts the backward call, the work in between is differentiated
while that call runs, and the start's node waits for it.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shunter import _ops
from shunter._calls import Calls, Launch, Options, Saved

T = TypeVar("T")


class Pending(Generic[T]):
    """A call that `start_dispatch` or `start_combine` has started."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        """Returns the call's result. On a GPU it is the current stream that waits, not the host.

        Waiting again gives the same result, or the same error.
        """
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class _Backward:
    """The backward call, which the wait's node hands to the start's node."""

    def __init__(self, name: str, options: Options) -> None:
        # Like an operator, a node does not keep its group alive.
        self.name, self.options = name, options
        self._started: tuple[Any, Launch] | None = None

    def started(self, outputs: Any, launch: Launch) -> None:
        self._started = outputs, launch

    def finish(self) -> Any:
        assert self._started is not None
        (outputs, launch), self._started = self._started, None
        launch.finish()
        return outputs


class _StartDispatch(torch.autograd.Function):
    """Returns an empty tensor, whose only use is to put the wait's node after this one."""

    @staticmethod
    def forward(ctx: Any, call: _Backward, x: Tensor, weights: Tensor) -> Tensor:
        ctx.call = call
        return weights.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.call.finish()
        return None, x if ctx.needs_input_grad[1] else None, weights


class _WaitDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Backward, _: Tensor, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ctx.call = call
        _ops.remember_outputs(ctx, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, Saved(*ctx.saved_tensors)
        rows, values = _ops.rows_gradients(ctx, saved, gradients)
        call.started(*_ops.find(call.name).add(rows, values, saved, call.options, asynchronous=True))
        return None, values.new_empty(0), None


class _StartCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Backward, rows: Tensor, row_weights: Tensor | None) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, row_weights)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_ops.weigh_gradient(ctx.call.finish(), *ctx.saved_tensors)


class _WaitCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Backward, _: Tensor, saved: Saved, outputs: tuple[Tensor]) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*(part.detach() for part in saved))
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        call.started(*_ops.find(call.name).repeat(y, Saved(*ctx.saved_tensors), call.options, asynchronous=True))
        return None, y.new_empty(0), None, None


def _after(launch: Launch, link: Tensor, node: Callable[[], T], result: T) -> T:
    """Waits for a call, and gives it the wait's node if the start's node has a gradient to compute."""
    launch.finish()
    if not link.requires_grad:
        return result
    with torch.enable_grad():
        return node()


def start_dispatch(
    calls: Calls,
    name: str,
    options: Options,
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    placer: Tensor | None,
    layer: int,
    cast: int,
) -> Callable[[], tuple[Tensor, ...]]:
    """Starts a dispatch, and returns a function that waits for it and returns the operator's outputs."""
    with torch.no_grad():
        outputs, launch = calls.dispatch(x, scales, ids, weights, placer, layer, cast, options, asynchronous=True)
    call = _Backward(name, options)
    link = _StartDispatch.apply(call, x, weights)  # type: ignore[no-untyped-call]
    return lambda: _after(launch, link, lambda: _WaitDispatch.apply(call, link, outputs), outputs)  # type: ignore[no-untyped-call]


def start_combine(
    calls: Calls, name: str, options: Options, rows: Tensor, saved: Saved, weighted: bool
) -> Callable[[], Tensor]:
    """Starts a combine, and returns a function that waits for it and returns its sums."""
    with torch.no_grad():
        y, launch = calls.combine(rows, saved, weighted, options, asynchronous=True)
    call = _Backward(name, options)
    link = _StartCombine.apply(call, rows, saved.row_weights if weighted else None)  # type: ignore[no-untyped-call]
    return lambda: _after(launch, link, lambda: _WaitCombine.apply(call, link, saved, (y,)), y)  # type: ignore[no-untyped-call]
