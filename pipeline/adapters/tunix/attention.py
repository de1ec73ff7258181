"""What Tunix's models need, beyond a mask and positions, to treat each sequence of a row as if it were alone."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from oneshape.adapters.seams import TUNIX
from oneshape.core.errors import ConfigError

_GEMMAS = ("tunix.models.gemma.model", "tunix.models.gemma3.model", "tunix.models.gemma4.attention")
"""The modules whose sliding windows go by the place in the row. The first is wrong even without trees."""


def takes_segments(model: Any) -> bool:
    """Whether the model has a parameter `segment_ids`."""
    return "segment_ids" in inspect.signature(model.__call__).parameters


def require_takes_trees(model: Any) -> None:
    """Refuses a model in which a token's neighbours in the row matter, whatever the mask."""
    if reason := next(filter(None, map(_why_no_trees, _layers(model))), None):
        raise ConfigError(
            f"{type(model).__name__} {reason}, so it cannot take sequences that share their first tokens. "
            "Leave out the collator's share_prefixes."
        )


def _why_no_trees(layer: Any) -> str | None:
    nnx = TUNIX.module("flax.nnx")
    if type(layer).__name__ == "GatedDeltaNet" or isinstance(layer, nnx.RNN | nnx.RNNCellBase):
        return "has recurrent layers, which a mask does not stop"
    if any(getattr(holder, "use_flash_attention", False) for holder in (layer, getattr(layer, "config", None))):
        return "has use_flash_attention, whose kernel ignores the mask"
    is_stock = any(kind.__module__.startswith("tunix.") for kind in type(layer).__mro__)
    if callable(layer) and takes_segments(layer) and not is_stock:
        return "takes segment_ids, which do not describe a tree"
    return None


@contextmanager
def windows_by_position(model: Any, *, trees: bool) -> Iterator[None]:
    """Makes Gemma's sliding windows go by the positions, where they would otherwise be wrong."""
    kinds = {type(layer) for layer in _layers(model) if _slides(layer)}
    with ExitStack() as stack:
        for kind in kinds:
            if kind.__module__ in (_GEMMAS if trees else _GEMMAS[:1]):
                stack.enter_context(TUNIX.replaced(kind, "__call__", _by_position(kind.__call__)))
            elif trees:
                raise ConfigError(
                    f"{type(model).__name__} has sliding windows, which may go by the place in the row and not along "
                    "each sequence of a tree. Leave out the collator's share_prefixes."
                )
        yield


def _by_position(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def attend(layer: Any, x: Any, segment_pos: Any, cache: Any, attn_mask: Any, *more: Any, **named: Any) -> Any:
        if cache is not None or not _slides(layer):
            return call(layer, x, segment_pos, cache, attn_mask, *more, **named)
        near = segment_pos[:, :, None] - segment_pos[:, None, :] < layer.sliding_window_size
        # The layer's own window is made as wide as the row.
        before, wide = dict(vars(layer)), {"sliding_window_size": attn_mask.shape[-1]}
        wide |= {"config": dataclasses.replace(layer.config, **wide)} if "config" in before else {}
        vars(layer).update(wide)
        try:
            return call(layer, x, segment_pos, cache, attn_mask * near, *more, **named)
        finally:
            vars(layer).update({name: before[name] for name in wide})

    return attend


def _slides(layer: Any) -> bool:
    kind = getattr(getattr(layer, "attn_type", None), "name", None)
    return bool(getattr(layer, "sliding_window_size", None)) and kind != "GLOBAL"


def _layers(model: Any) -> list[Any]:
    nnx = TUNIX.module("flax.nnx")
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
