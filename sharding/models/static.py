"""Stand-ins for the two parts of a stock model that XLA cannot run.

A mixture of experts groups its tokens by expert, which has no static shape. torch's gradient checkpointing fails for
want of a module `torch.xla`, and torch_xla's is reentrant, so it loses the gradient of the routers' logits, and of
adapters in a frozen encoder.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

_NAME = "oneshape_dense"


def use_static_experts(model: Any) -> None:
    """On XLA, replaces the default implementation of a model's experts. One that the user chose is kept."""
    config = model.config.get_text_config()
    if getattr(config, "_experts_implementation", None) == "auto" and model.device.type == "xla":
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_NAME, dense_experts)
        # The change stays, because gradient checkpointing calls the experts again in the backward pass.
        config._experts_implementation = _NAME


def dense_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Runs every expert on every token, and weighs those that the router did not choose by 0.

    transformers' static `batched_mm` copies the experts' weights for each token, which no real model has room for.
    """
    if experts.has_post_expert_norm or experts._is_expert_parallel:
        from transformers.integrations.moe import batched_mm_experts_forward

        return batched_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)

    def project(values: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(experts, name)
        projected = values @ (weight if experts.is_transposed else weight.mT)
        return projected + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else projected

    inner = project(hidden_states[None], "gate_up_proj" if experts.has_gate else "up_proj")
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    outputs = project(activate(inner.flatten(0, 1)).unflatten(0, inner.shape[:2]), "down_proj")
    chosen = top_k_index == torch.arange(len(outputs), device=outputs.device)[:, None, None]
    return (outputs * (chosen * top_k_weights).sum(-1, keepdim=True)).sum(0).to(hidden_states.dtype)


def use_xla_checkpointing(model: Any) -> None:
    """On XLA, replaces torch's checkpoint function wherever transformers has put it. That of a user is kept."""
    if model.device.type == "xla":
        for module in model.modules():
            function = vars(module).get("_gradient_checkpointing_func")
            if getattr(function, "func", None) is checkpoint:
                module._gradient_checkpointing_func = partial(_checkpoint, function)


def _checkpoint(elsewhere: Callable[..., Any], layer: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not any(_on_xla(value) for value in (*arguments, *getattr(layer, "keywords", {}).values())):
        return elsewhere(layer, *arguments, **options)
    import torch_xla.core.xla_model as xm

    seed, again = xm.get_rng_state(), False
    autocast = torch.autocast("xla", torch.get_autocast_dtype("xla"), enabled=torch.is_autocast_enabled("xla"))

    def run() -> Any:
        nonlocal again
        if not again:
            again = True
            return layer(*arguments, **options)
        # Behind a barrier, the compiler cannot tell that it has computed this before, and keep the first results.
        copies = {place: value.detach().clone() for place, value in enumerate(arguments) if _on_xla(value)}
        xm.optimization_barrier_(list(copies.values()))
        for place, value in copies.items():
            value.requires_grad_(arguments[place].requires_grad)
        with xm.fork_rng(), autocast:
            xm.set_rng_state(seed)
            return layer(*(copies.get(place, value) for place, value in enumerate(arguments)), **options)

    # Given no tensor, torch does not look for the device's module.
    return checkpoint(run, use_reentrant=False)


def _on_xla(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "xla"
