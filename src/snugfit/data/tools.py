"""Tools and their calls in the form that chat templates expect, whichever API wrote them."""

import re
from collections.abc import Mapping
from typing import Any

from snugfit.data.cells import as_list, as_text, is_set, parse_cell
from snugfit.data.columns import canonical
from snugfit.data.readers.records import BadRow

Call = dict[str, Any]
"""`function`, with its `name` and `arguments`; perhaps an `id`."""

_ARGUMENTS = ("arguments", "args", "parameters", "params", "input")
_LABELS = {"name", "id", "call_id", "type", "index", "status", "role", "from"}
_MAY_BE_NULL = {"default", "const", "example"}  # in a JSON schema
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def parse_tools(tools: list[Any]) -> list[Any] | None:
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRow("'tools' is not a list of objects")
    return [_tool(tool) for tool in (without_nulls(tools) if is_padded(tools) else tools)] or None


def parse_calls(value: object, where: str) -> list[Call]:
    """`where` names the message."""
    what = f"the tool call in {where}"
    if isinstance(value, str) and value.lstrip().startswith("<tool_call>"):
        if _TAGGED_CALL.sub("", value).strip():
            raise BadRow(f"{what} has text outside its <tool_call> tags")
        return [call for text in _TAGGED_CALL.findall(value) for call in parse_calls(text, where)]
    return [_call(call, what) for call in as_list(value, what)]


def is_padded(schema: Any) -> bool:
    """Arrow gives each object the keys of all the others in its column, with nulls for values."""
    if isinstance(schema, Mapping):
        values = (value for key, value in schema.items() if key not in _MAY_BE_NULL)
        return any(value is None or is_padded(value) for value in values)
    return isinstance(schema, list | tuple) and any(map(is_padded, schema))


def without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list | tuple) else value


def _tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if "function" in tool:
        return tool if "type" in tool else {"type": "function", **tool}
    if tool.get("type", "function") != "function":  # one that is built into a model
        return tool
    names = {"input_schema": "parameters"}  # Anthropic's word
    function = {names.get(key, key): value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _call(call: Any, what: str) -> Call:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise BadRow(f"{what} has no name")
    fields = {canonical(key): value for key, value in function.items() if value is not None}
    known = [fields[key] for key in _ARGUMENTS if key in fields]
    if not known and (others := [key for key in fields.keys() - _LABELS if is_set(fields[key])]):
        raise BadRow(f"{what} has {min(others)!r} but no 'arguments'")
    arguments: Any = next(filter(is_set, known), {})
    if isinstance(arguments, str):  # OpenAI stores a string; templates expect an object.
        arguments = parse_cell(arguments, f"'arguments' of {what}")
    identity = call.get("call_id") or call.get("id")
    named = {"name": as_text(function["name"]), "arguments": arguments}
    return {**({"id": identity} if identity else {}), "type": "function", "function": named}
