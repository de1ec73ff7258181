"""The table of models that need more than a causal mask and positions."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from oneshape.core.errors import ConfigError
from oneshape.sharding.xla.hooks import Arguments
from oneshape.sharding.xla.model import Tensors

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
