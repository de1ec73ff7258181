"""Tools and calls of them, in the form that transformers gives to chat templates."""

import reprlib
from typing import Any

from oneshape.config.roles import ARGUMENTS
from oneshape.core.errors import DataError
from oneshape.readers.values import Struct
from oneshape.records.cells import as_list, as_object, as_structure, is_harmless, our_keys, without_nulls
from oneshape.records.marks import MARKS, weight_of
from oneshape.records.notes import Notes, note_keys

Tool = dict[str, Any]


def read_tools(value: Any) -> list[Tool]:
    """Each tool as `{"type": "function", "function": schema}`."""
    tools: list[Tool] = []
    for item in as_list(value, "tools", "a list of tools"):
        tool = _schema(as_object(item, "tools", "a tool's schema"))
        declared = [tool.pop(key) for key in ("functionDeclarations", "function_declarations") if key in tool]
        tools += [each for listed in declared for each in read_tools(listed)] + ([tool] if tool else [])
    return [_wrapped(tool) for tool in tools]


def read_call(given: Any, what: str, notes: Notes) -> dict[str, Any]:
    """A call, with its arguments as an object."""
    call = our_keys(as_object(given, what, "a tool call"), what)
    inner = our_keys(as_object(call.pop("function", None) or {}, what, "a tool call"), what)
    if weight_of(call) != 1 or weight_of(inner) != 1:
        raise DataError(f"{what}: found a loss mark on one tool call, expected it on the whole message. Move it.")
    found = [(key, each.pop(key)) for each in (inner, call) for key in ARGUMENTS if key in each]
    rest = {key: value for key, value in (call | inner).items() if key != "type" and key not in MARKS}
    name = rest.pop("name", None)
    if not isinstance(name, str) or not (found or all(map(is_harmless, rest))):
        raise DataError(f"{what}: found the tool call {reprlib.repr(given)}, expected one with a name and arguments.")
    filled = [(key, value) for key, value in found if not isinstance(value, dict) or without_nulls(value)]
    arguments: Any = (*filled, *found, ("", {}))[0][1]
    identifier = next(({"id": rest.pop(key)} for key in ("tool_call_id", "id") if key in rest), {})
    rest |= {key: value for key, value in filled[1:] if repr(value) != repr(arguments)}
    note_keys(rest | ({"name": call["name"]} if call.get("name", name) != name else {}), notes)
    while isinstance(arguments, str | bytes):
        # OpenAI gives them as JSON in a string, which most templates would put in quotes a second time.
        arguments = as_structure(arguments, f"{what}: the arguments of {name}", "an object")
    body = {"name": name, "arguments": {} if arguments is None else arguments}
    return {**identifier, "type": "function", "function": body}


def remove_padding(messages: list[dict[str, Any]], tools: list[Tool]) -> None:
    """Takes from the calls, in place, the nulls that a table gave them for the arguments of other calls.

    Any null of Arrow's may be one, so it stays only if the tool requires that argument. In JSON a null is meant, unless
    the record shows that it was written from a table: the tool has no such argument, or different tools have the same.
    """
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    calls = [call for call in calls if isinstance(call["arguments"], dict)]
    nulls = [(call, [key for key, value in call["arguments"].items() if value is None]) for call in calls]
    schemas = {name: schema for name, schema in map(_parameters, tools) if isinstance(schema.get("properties"), dict)}
    alike = len({call["name"] for call in calls}) > 1 and len({tuple(call["arguments"]) for call in calls}) == 1
    exported = (alike and len({tuple(keys) for _, keys in nulls}) > 1) or any(
        key not in schemas[call["name"]]["properties"]
        for call, keys in nulls
        if call["name"] in schemas
        for key in keys
    )
    for call, keys in nulls:
        required = schemas.get(call["name"], {}).get("required")
        required = required if isinstance(required, list) else []
        if exported or isinstance(call["arguments"], Struct):
            kept = without_nulls(call["arguments"])
            call["arguments"] = {key: kept.get(key) for key in call["arguments"] if key in kept or key in required}
        else:
            call["arguments"] = unpadded(call["arguments"])
            if len(keys) > 1 and call["name"] not in schemas:
                raise DataError(
                    f"a call of {call['name']} has the null arguments {', '.join(keys)}, which may be meant or be a "
                    "table's padding. Read the table's Parquet or Arrow file, or give the tool's schema in `tools`."
                )


def unpadded(value: Any) -> Any:
    """A copy without the nulls of Arrow's structs. Those of JSON stay."""
    if isinstance(value, dict):
        padded = isinstance(value, Struct)
        return {key: unpadded(item) for key, item in value.items() if item is not None or not padded}
    return [unpadded(item) for item in value] if isinstance(value, list) else value


def _schema(value: Any) -> Any:
    """A schema as a server has it after parsing a request: with no padding, and with numbers by their value."""
    if isinstance(value, dict):
        meant = () if isinstance(value, Struct) else ("default", "const")
        return {key: _schema(item) for key, item in value.items() if item is not None or key in meant}
    if isinstance(value, list):
        return [_schema(item) for item in value]
    return float(value) if isinstance(value, float) else without_nulls(value)


def _wrapped(tool: Tool) -> Tool:
    if "input_schema" in tool and "parameters" not in tool:
        tool = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    if "name" not in tool or "function" in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _parameters(tool: Tool) -> tuple[str, dict[str, Any]]:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    parameters = function.get("parameters")
    return str(function.get("name")), parameters if isinstance(parameters, dict) else {}
