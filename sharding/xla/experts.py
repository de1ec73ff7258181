"""A mixture of experts with static shapes. The stock default groups tokens by expert, which XLA cannot run."""

from typing import Any

import torch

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
