"""The content of a record that holds token ids."""

from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, token_fields, token_ids
from oneshape.config.roles import MEDIA_ROLES
from oneshape.records.cells import as_structure
from oneshape.records.content import TokenIds


def read_ids(fields: dict[str, Any], target: bool) -> TokenIds:
    """One sequence or a pair. With `target`, labels need not match the ids' length."""
    lists = {
        role: as_structure(value, role, "a list of whole numbers")
        for role, value in fields.items()
        if role not in MEDIA_ROLES
    }
    padded = dict(lists) if any(role.endswith("attention_mask") for role in lists) else None
    if "input_ids" in lists:
        if target and lists.get("labels") is not None:
            labels = token_ids(lists.pop("labels"), "labels", labels=True)
            if token_ids(lists["input_ids"], "input_ids").shape != labels.shape or IGNORE not in labels[:1]:
                return TokenIds(token_fields(lists) | {"labels": labels}, padded)
            lists["labels"] = labels
        return TokenIds(token_fields(lists), padded)
    columns: dict[str, np.ndarray] = {}
    for side in ("chosen_", "rejected_"):
        if "prompt_ids" in lists:
            prompt, answer = (token_ids(lists[role], role) for role in ("prompt_ids", f"{side}ids"))
            lists[f"{side}input_ids"] = np.concatenate([prompt, answer])
            lists[f"{side}labels"] = np.concatenate([np.full_like(prompt, IGNORE), answer])
        columns |= {side + name: ids for name, ids in token_fields(lists, side).items()}
    return TokenIds(columns, padded)
