"""The table of models that need more than a causal mask and positions, and the hooks that their functions use.

What a hook does runs inside the model's forward pass, and so under DDP, FSDP, autocast and PEFT. None may be used
within a layer that gradient checkpointing runs again.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from oneshape.core.errors import ConfigError
from oneshape.sharding.packed.on_torch import Tensors

Arguments = dict[str, Any]
Inputs = Arguments | AbstractContextManager[Arguments]
Function = TypeVar("Function", bound=Callable[[Any, Tensors], Inputs])


class Entry(NamedTuple):
    """The arguments of `register_model`, and the function that it decorates."""

    inputs: Callable[[Any, Tensors], Inputs]
    reads: frozenset[str] = frozenset()
    alone: Callable[[Any, Tensors], Arguments] | None = None


MODELS: dict[str, Entry] = {}


def register_model(
    *model_types: str, reads: Iterable[str] = (), alone: Callable[[Any, Tensors], Arguments] | None = None
) -> Callable[[Function], Function]:
    """A decorator that teaches `packed_forward` and `model_inputs` a kind of model, or replaces what they know of it.

    The function gets the transformers model, without its wrappers, and the batch. It returns the keyword arguments
    of the model's forward pass. If that pass needs hooks, it returns a context manager that gives those arguments.

    Args:
        model_types: The `model_type` of each configuration that the function serves.
        reads: The batch's arrays of media that the function uses, such as `pixel_values`. Any other is refused.
        alone: For `assert_packing_is_invisible`. From the model and one example, as a batch of one row without
            padding, to any more arguments that the stock forward pass needs for it.
    """
    if not model_types or not all(isinstance(name, str) for name in model_types):
        raise ConfigError(f"found {model_types!r}, expected model types. Write @register_model(config.model_type).")
    keys = frozenset([reads] if isinstance(reads, str) else reads)

    def register(function: Function) -> Function:
        MODELS.update(dict.fromkeys(model_types, Entry(function, keys, alone)))
        return function

    return register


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


@contextmanager
def under(hook: AbstractContextManager[None], arguments: Arguments) -> Iterator[Arguments]:
    """The arguments of a forward pass that needs this hook."""
    with hook:
        yield arguments


def stock_model(model: torch.nn.Module) -> Any:
    """The transformers model inside any DDP, FSDP, PEFT or compiled wrapper."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    # Wrappers forward attributes, so it is the class that is asked.
    stock = next((module for module in modules if hasattr(type(module), "config_class")), None)
    if stock is None:
        raise ConfigError(
            f"model: found a {type(model).__name__}, expected a transformers model. For others, use attention_mask."
        )
    return stock
