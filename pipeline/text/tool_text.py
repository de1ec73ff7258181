"""Writes tools, calls and replies into the text of messages, for templates that have no place for them.

The tags are those that Hermes and Qwen models use, which inference servers can parse.
"""

from typing import Any

from oneshape.records.cells import to_json
from oneshape.records.conversation import Message, texts_of


def list_tools(messages: list[Message], tools: list[dict[str, Any]], *, system: bool) -> list[Message]:
    """The chat with the tools in its system message or, if there can be none, before its first message's text."""
    schemas = "\n".join(to_json(tool, ensure_ascii=False, default=str) for tool in tools)
    listing = (
        f"You can call these tools:\n<tools>\n{schemas}\n</tools>\n"
        'To call one, write {"name": ..., "arguments": ...} between <tool_call> and </tool_call>.'
    )
    first = messages[0]
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], listing, "\n\n")}, *messages[1:]]
    if system or first["role"] == "assistant":
        return [{"role": "system", "content": listing}, *messages]
    return [first | {"content": _joined(listing, first["content"], "\n\n")}, *messages[1:]]


def spell_out_calls(messages: list[Message]) -> tuple[list[Message], list[int]]:
    """The chat with calls as the assistant's text and replies as the user's, and where each message came from."""
    result: list[Message] = []
    origins = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            reply = _joined(_joined("<tool_response>", message["content"], "\n"), "</tool_response>", "\n")
            if index and messages[index - 1]["role"] == "tool":
                result[-1]["content"] = _joined(result[-1]["content"], reply, "\n")
                continue
            message = {"role": "user", "content": reply}
        elif "tool_calls" in message:
            message = dict(message)
            for call in message.pop("tool_calls"):
                body = to_json(call["function"], ensure_ascii=False, default=str)
                message["content"] = _joined(message["content"], f"<tool_call>\n{body}\n</tool_call>", "\n")
        result.append(message)
        origins.append(index)
    return result, origins


def _joined(first: Any, second: Any, separator: str) -> Any:
    """Two contents as one."""
    if not first or not second:
        return first or second
    parts = [
        part
        for content in (first, separator, second)
        for part in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]
    return "".join(texts_of({"content": parts})) if all(part["type"] == "text" for part in parts) else parts
