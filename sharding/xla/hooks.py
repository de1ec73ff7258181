"""Changes what a stock module does for the length of one call.

What is done from here runs inside the model's forward pass, and so under DDP, FSDP, autocast and PEFT. Neither
function may be used within a layer that gradient checkpointing runs again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from oneshape.core.errors import ConfigError

Arguments = dict[str, Any]


@contextmanager
def replaced(module: torch.nn.Module, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Puts a function in the place of one of the module's methods. The module's hooks still run."""
    before = vars(module).get(method)
    vars(module)[method] = function
    try:
        yield
    finally:
        del vars(module)[method]
        if before is not None:
            vars(module)[method] = before


@contextmanager
def amended(module: torch.nn.Module, change: Callable[[Arguments], Arguments]) -> Iterator[None]:
    """Updates the keyword arguments that the module is called with by `change(arguments)`. It must be called."""
    calls = []

    def hook(_: torch.nn.Module, positional: tuple[Any, ...], arguments: Arguments) -> tuple[Any, Arguments]:
        calls.append(True)
        return positional, arguments | change(arguments)

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        yield
    if not calls:
        raise ConfigError(
            f"the model never called its {type(module).__name__}, which was to get the batch's media or masks. "
            "Use the stock class, or describe this one with register_model."
        )
