"""Finds a model's experts, and gives Llama 4's the interface that the other families have."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard
from transformers.integrations.moe import grouped_mm_experts_forward, use_experts_implementation

from shunter._errors import ShunterError


@functools.cache
def _derived(mixin: type, base: type) -> type:
    # Transformers picks a class's loss, attention and conversions by its name and its module.
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


def extend(instance: Any, mixin: type) -> None:
    """Puts a class's methods before an object's own."""
    if not isinstance(instance, mixin):
        instance.__class__ = _derived(mixin, instance.__class__)


def complete_plan(model: Any) -> None:
    """Gives a model an `ep_plan` for its experts alone, and refuses one that has no experts that can be split."""
    for module in list(model.modules()):
        if type(module).__name__ == "Llama4TextMoe":
            module.experts = _Llama4Experts(model.config.get_text_config(), module.experts)
            extend(module, _Llama4Block)
    plan = model._expand_parallel_plan(model.ep_plan)
    if any(plan.get(name) == "grouped_gemm" for name in model.all_tied_weights_keys):
        raise ShunterError(f"{type(model).__name__} shares experts between its layers, which sharding would undo")
    if "ep_dispatch_experts" in plan.values():
        # Gemma 4's plan also splits dense layers over the expert group, as if all its ranks had the same batch.
        experts = tuple(f"{rule}." for rule, style in model.ep_plan.items() if style == "ep_dispatch_experts")
        model.ep_plan = {rule: style for rule, style in model.ep_plan.items() if f"{rule}.".startswith(experts)}
        return
    found = {name: module for name, module in model.named_modules() if hasattr(module, "_is_expert_parallel")}
    for name, module in found.items():
        rule = replace_layer_number_by_wildcard(name)
        model.ep_plan.update({f"{rule}.{key}": "grouped_gemm" for key, _ in module.named_parameters(recurse=False)})
        model.ep_plan[rule] = "ep_dispatch_experts"
    if found:
        return
    kinds = (type(module).__name__ for module in model.modules())
    if kind := next(filter(re.compile(r"(Experts|SparseMLP|CDMoE)$").search, kinds), None):
        raise ShunterError(f"{type(model).__name__}'s {kind} does not use Transformers' interface for experts")
    raise ShunterError(f"{type(model).__name__} has no experts")


@use_experts_implementation(is_transposed=True)
class _Llama4Experts(nn.Module):
    """Has the parameters of Llama 4's own module, which runs every expert on every token."""

    def __init__(self, config: Any, original: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = original.num_experts, original.act_fn
        self.gate_up_proj, self.down_proj = original.gate_up_proj, original.down_proj
        # Transformers knows no kernels for this family's experts.
        config._experts_implementation_internal = "grouped_mm"

    forward = grouped_mm_experts_forward


class _Llama4Block:
    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Sends a row for each choice, since Llama 4 weights an expert's input and not its output."""
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = torch.topk(logits, self.top_k, dim=1).indices
        rows = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1)
        y = self.experts(rows, ids.reshape(-1, 1), rows.new_ones(len(rows), 1))
        return self.shared_expert(x) + y.view(*ids.shape, x.shape[1]).sum(dim=1), logits
