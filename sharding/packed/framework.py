"""What the masks and losses need of JAX or torch, beyond the operators and methods that their arrays share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A `jax.Array` or a `torch.Tensor`."""
Arrays: TypeAlias = Mapping[str, Array]


class Framework(ABC):
    """Each operation runs on the device, with static shapes.

    Attributes:
        xp: `jax.numpy` or `torch`, for the names that mean the same in both.
    """

    xp: Any

    @abstractmethod
    def array(self, values: Any, dtype: Any = None) -> Array:
        """The values as an array of this framework."""

    @abstractmethod
    def arange(self, count: int, like: Array) -> Array:
        """The numbers below `count`, on the device of `like`."""

    @abstractmethod
    def following(self, values: Array, pad: float) -> Array:
        """The values moved one place to the left, with `pad` in the last place."""

    @abstractmethod
    def sort(self, first: Array, second: Array, *others: Array) -> tuple[Array, ...]:
        """All of them, with each row in the order of `first`, and where that is equal, of `second`."""

    @abstractmethod
    def is_at_hand(self, array: Array) -> bool:
        """Whether the host can read its values in the middle of a step."""

    @abstractmethod
    def take(self, features: Array, index: Array) -> Array:
        """The features `[..., F, D]` that an index `[..., L]` picks."""

    @abstractmethod
    def sum_chosen(self, chosen: Array, values: Array) -> Array:
        """`[..., S, H]` in float32, from bools `[..., S, L]` and values `[..., H, L]`."""

    @abstractmethod
    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        """That of each place in float32, and 0 where the target is IGNORE."""

    def keep(self, values: Array, condition: Array, otherwise: float = 0) -> Array:
        """The values where the condition holds."""
        return self.xp.where(condition, values, otherwise)

    def preceding(self, values: Array, pad: float) -> Array:
        """The values moved one place to the right, with `pad` in the first place."""
        return self.xp.flip(self.following(self.xp.flip(self.whole_rows(values), (-1,)), pad), (-1,))

    def is_cut(self, batch: Arrays, tokens: Array) -> bool:
        """Whether the framework shows for certain that other devices hold the rest of these rows."""
        return False

    def whole_rows(self, array: Array) -> Array:
        """The array with its last axis not split among devices."""
        return array
