"""Other tools' names for our columns, speakers, keys and parts. Anything rarer is a job for a source's `transform`.

All are in lower case and with `_` between their words. The role of a column is a key of a source's `columns`.
"""

from oneshape.collators.inputs import DOCUMENT_BOUNDS, TOKEN_MASKS

MEDIA_ROLES = ("images", "videos", "audios")
PAIR_IDS = tuple(
    f"{side}_{name}"
    for name in ("input_ids", "labels", "attention_mask", *TOKEN_MASKS)
    for side in ("chosen", "rejected")
)
SPLIT_PAIR_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")


def _ours(**theirs: tuple[str, ...]) -> dict[str, str]:
    return {name: ours for ours, names in theirs.items() for name in (ours, *names)}


COLUMN_ROLES = _ours(
    prompt=("question", "query", "problem"),
    completion=("solution", "response", "output", "answer", "target"),
    input=("context",),
    completions=(),
    choices=("options", "endings"),
    right_answer=("answer_index", "answer_idx", "answerkey", "answer_key", "gold"),
    system=("system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions"),
    messages=("conversations", "conversation", "contents"),
    reasoning=("reasoning_content", "thinking", "thought", "cot", "rationale"),
    tools=("functions", "tool_defs", "tool_definitions", "tool_schemas", "available_tools"),
    chosen=("chosen_response", "response_chosen", "preferred_output", "chosen_messages"),
    rejected=("rejected_response", "response_rejected", "non_preferred_output", "rejected_messages"),
    label=("kto_tag", "desirable", "is_desirable", "is_correct", "correct"),
    loss_mask=("loss_masks", "step_loss_mask", "message_loss_mask", "train_mask"),
    assistant_masks=("assistant_mask",),
    **dict.fromkeys(("text", "instruction", "history", "documents", "chat_template_kwargs", "completion_mask"), ()),
    **dict.fromkeys(("input_ids", "labels", "attention_mask", *DOCUMENT_BOUNDS, *PAIR_IDS, *SPLIT_PAIR_IDS), ()),
    **{role: (role.removesuffix("s"),) for role in MEDIA_ROLES},
)
"""The role of each column name that means something without `columns`. Of two names for a role, the earlier wins."""

KNOWN_COLUMNS = frozenset(COLUMN_ROLES)

KINDS = _ours(
    system=(),
    developer=(),
    user=("human", "prompter"),
    assistant=("gpt", "chatgpt", "model", "bot", "chatbot", "ai"),
    reasoning=("thinking", "reasoning_content", "reasoning_text", "summary_text", "redacted_thinking"),
    function_call=("tool_call", "tool_calls", "tool_use"),
    tool=(
        *("observation", "environment", "function", "ipython"),
        *("tool_response", "tool_result", "function_response", "function_call_output"),
    ),
    pretrain=(),
)
"""What the role of a message, or the type of a message or of a part, stands for."""

KEYS = _ours(
    role=("from",),
    content=("value", "text", "parts"),
    reasoning_content=("thinking", "reasoning"),
    name=("tool_name",),
    tool_call_id=("call_id", "tool_use_id"),
)
"""The keys of messages, parts and calls."""

ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
RESULTS = ("content", "response", "output", "result")

LOSS_MARKS = (
    *("weight", "loss", "train", "training", "trainable", "train_on", "do_train", "learn", "compute_loss"),
    *("has_loss", "with_loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
)
NO_LOSS_MARKS = ("masked", "no_loss", "ignore_loss", "mask_loss", "skip_loss")

SETTINGS = ("stop", "stop_sequences", "safety_settings", "generation_config", "include", "modalities")
"""What a request to an API says beside its messages, which no model sees."""

HARMLESS = frozenset((
    *("id", "uuid", "idx", "index", "time", "timestamp", "date", "created", "created_at", "create_time"),
    *("model", "model_name", "usage", "signature", "thought_signature", "encrypted_content"),
    *("status", "phase", "caller", "is_error", "finish_reason", "stop_reason", "stop_sequence"),
    *("cache_control", "annotations", "citations", "logprobs"),
))  # fmt: skip
"""What an API or a log records about a message, which no model sees. So is any name that ends in `_id`."""
