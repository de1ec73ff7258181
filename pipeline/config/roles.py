"""The roles that a column can play, which are the keys of a source's `columns`."""

from oneshape.collators.inputs import DOCUMENT_BOUNDS, TOKEN_MASKS

MEDIA_ROLES = ("images", "videos", "audios")
PAIR_IDS = tuple(
    f"{side}_{name}"
    for name in ("input_ids", "labels", "attention_mask", *TOKEN_MASKS)
    for side in ("chosen", "rejected")
)
SPLIT_PAIR_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")

# Each role, and the other names that its column goes by. The role's own name wins over these.
ALIASES: dict[str, tuple[str, ...]] = {
    "text": (),
    "prompt": ("question", "query", "problem"),
    "completion": ("response", "answer", "output", "solution", "target"),
    "instruction": (),
    "input": ("context",),
    "system": ("system_prompt", "system_instruction", "systeminstruction"),
    "history": (),
    "messages": ("conversations", "conversation", "contents"),
    "tools": ("functions", "tool_defs", "tool_definitions", "tool_schemas", "available_tools"),
    "chat_template_kwargs": (),
    "chosen": ("chosen_response", "response_chosen", "preferred_output"),
    "rejected": ("rejected_response", "response_rejected", "non_preferred_output", "rejected_messages"),
    "label": ("kto_tag", "desirable", "is_desirable"),
    "loss_mask": ("loss_masks", "step_loss_mask", "message_loss_mask", "train_mask"),
    "completion_mask": (),
    "assistant_masks": ("assistant_mask",),
    **dict.fromkeys(DOCUMENT_BOUNDS, ()),
    **dict.fromkeys(("input_ids", "labels", "attention_mask", *PAIR_IDS, *SPLIT_PAIR_IDS), ()),
    **{role: (role.removesuffix("s"),) for role in MEDIA_ROLES},
}

KNOWN_COLUMNS = frozenset(name for role, aliases in ALIASES.items() for name in (role, *aliases))
"""Column names that mean something without `columns`, in lower case and with `_` for spaces."""
