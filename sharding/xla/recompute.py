"""Gradient checkpointing on XLA, where torch's own fails for want of a module `torch.xla`.

torch_xla's own is reentrant, so it loses the gradient of the routers' logits, and of adapters in a frozen encoder.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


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
