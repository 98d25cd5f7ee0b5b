"""What Shunter knows of a model that it has split."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shunter._errors import RefusedError, ShunterError, reason_of
from shunter._native import ExpertGroup
from shunter._rendezvous import gather_through
from shunter.models._experts import ShunterEP

_T = TypeVar("_T")
USE_FSDP = (
    "load it with from_pretrained(name, distributed_config=DistributedConfig(fsdp_size=RANKS, ep_size=RANKS, "
    'ep_implementation="shunter")), which averages the gradients itself'
)
_living: weakref.WeakSet["Parts"] = weakref.WeakSet()


@dataclass(eq=False)
class Parts:
    model: Any
    # These are by the number of the decoder layer.
    layers: dict[int, ShunterEP]
    # A sum over each of these process groups in turn is a sum over all ranks that train the model.
    ranks: tuple[dist.ProcessGroup, ...]
    # A model from `load` has whole dense layers on each rank. This returns the experts with these ids from its source.
    reread: Callable[[dict[int, list[int]]], dict[int, list[Tensor]]] | None = None
    # This is false if there are ranks outside of `ranks`, and the user has not said whether they train the model.
    complete: bool = True
    joining: bool = False
    # These parameters are known to be the same on all ranks.
    agreed: list[nn.Parameter] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model._shunter = self
        for number, layer in self.layers.items():
            layer.number = number
        self.agreed = [value for value in self.model.parameters() if not isinstance(value, DTensor)]
        self.model.register_forward_pre_hook(self._before_forward, prepend=True)
        _living.add(self)

    @property
    def group(self) -> ExpertGroup:
        return next(iter(self.layers.values())).group

    @property
    def replicated(self) -> bool:
        return self.reread is not None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parts":
        twin = memo[id(self)] = copy.copy(self)
        for name in "model", "layers", "agreed":
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        _living.add(twin)
        return twin

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        for ranks in self.ranks:
            dist.all_reduce(tensor, op, ranks)

    def average(self, tensor: Tensor) -> None:
        for ranks in self.ranks:
            dist.all_reduce(tensor.div_(ranks.size()), group=ranks)

    def together(self, task: str, work: Callable[[], _T]) -> _T:
        """Waits for all ranks to do their work, however long it takes, and raises on all if it fails on any."""
        try:
            result = work()
        except Exception as error:
            confer(self.ranks, task, error)
            raise
        confer(self.ranks, task)
        return result

    @torch.no_grad()
    def share_new_parameters(self, model: nn.Module) -> bool:
        """Gives all ranks the first one's values of added parameters, such as adapters, and says if any changed."""
        known = set(self.agreed)
        new = [value for value in model.parameters() if not isinstance(value, DTensor) and value not in known]
        if not new:
            return False
        changed = torch.zeros((), device=self.group.device)
        for parameter in new:
            mine = parameter.clone()
            for ranks in self.ranks:
                dist.broadcast(parameter.data, group=ranks, group_src=0)
            changed += (mine != parameter).any()
            # FSDP2 averages only what it has sharded. Trainer sets this mark where it does so.
            marked = getattr(parameter, "_replicated_grad_hook_registered", False)
            if not self.replicated and parameter.requires_grad and not marked:
                parameter.register_post_accumulate_grad_hook(lambda value: self.average(value.grad))
                parameter._replicated_grad_hook_registered = True  # type: ignore[attr-defined]
        self.agreed += new
        self.all_reduce(changed)
        return bool(changed)

    def _before_forward(self, model: nn.Module, _: Any) -> None:
        if self.joining:
            model._announce(True)  # type: ignore[operator]
        elif model.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.share_new_parameters(model)


def parts_of(model: Any) -> Parts:
    """Looks through wrappers, such as PEFT's and the compiler's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(parts := vars(module).get("_shunter"), Parts):
            return parts
    raise ShunterError(
        f'this {type(model).__name__} is not from shunter.models.load, nor loaded with ep_implementation="shunter"'
    )


def trained_by(optimizer: torch.optim.Optimizer) -> Iterator[Parts]:
    """Yields the split models of which an optimizer has parameters."""
    if _living:
        given = {value for group in optimizer.param_groups for value in group["params"]}
        yield from (parts for parts in list(_living) if not given.isdisjoint(parts.model.parameters()))


def confer(groups: Iterable[dist.ProcessGroup], task: str, error: Exception | None = None) -> None:
    """Is collective, and raises on all ranks if any gives an error."""
    found = None if error is None else (dist.get_rank(), reason_of(error))
    for ranks in groups:
        found = next(filter(None, gather_through(ranks)(found)), None)
    if found:
        raise RefusedError(f"rank {found[0]} cannot {task}: {found[1]}", found[:1], cause="refused") from error
