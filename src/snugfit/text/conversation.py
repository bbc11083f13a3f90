"""Conversations in one form, whichever dialect they were written in."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from snugfit.text.columns import canonical
from snugfit.text.readers.json_files import Decimal, parse_json
from snugfit.text.readers.records import BadRow

MAX_MESSAGES = 2000

Message = dict[str, Any]
"""`role` and `content`, as chat templates expect; perhaps `tool_calls`, `weight` and so on."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_PADDING = re.compile(r"\A(?:\s*\n)?(?:[ \xa0](?=\S))?")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def question(self) -> str:
        """The last thing that the user said."""
        return next((m["content"] for m in reversed(self.messages) if m["role"] == "user"), "")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def as_text(value: object) -> str:
    """A field as text; what is missing is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.written
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, (bool, dict, list, tuple)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def trimmed(text: str) -> str:
    """Drop the white space around a cell, but keep indentation, which code needs."""
    text = text.rstrip()
    return _PADDING.sub("", text) if text[:1].isspace() else text


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which tables and some data sets store as JSON in a string."""
    if hasattr(value, "tolist"):  # pandas holds lists as arrays.
        value = value.tolist()
    if not isinstance(value, (list, tuple, Mapping)):
        text = as_text(value).strip()
        value = parse_json(text, what) if text else None
    if isinstance(value, Mapping):
        return [value]
    if value is not None and not isinstance(value, (list, tuple)):
        raise BadRow(f"{what} is not a list")
    return list(value or ())


def parse_messages(turns: Sequence[Any]) -> list[Message]:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"it has more than the limit of {MAX_MESSAGES:,} messages")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def parse_history(turns: Sequence[Any]) -> list[Message]:
    """Alpaca's list of [prompt, answer] pairs, or a list of messages."""
    messages = []
    for turn in turns:
        if isinstance(turn, (list, tuple)) and len(turn) == 2:
            messages.append({"role": "user", "content": turn[0]})
            messages.append({"role": "assistant", "content": turn[1]})
        else:
            messages.append(turn)
    return parse_messages(messages)


def parse_tools(value: object) -> list[Any] | None:
    tools = as_list(value, "'tools'")
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRow("'tools' is not a list of objects")
    return [t if "type" in t else {"type": "function", "function": t} for t in tools] or None


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, Mapping):
        raise BadRow(f"message {number} is not an object with a role and content")
    fields = {canonical(key): value for key, value in turn.items() if value is not None}
    written = as_text(fields.get("role", fields.get("from")))
    if (role := _ROLES.get(canonical(written))) is None:
        raise BadRow(
            f"message {number} has the role {written[:40]!r}, not system, user, assistant or tool"
        )
    content = fields.get("content", fields.get("value", fields.get("text")))
    calls = fields.get("tool_calls", fields.get("function_call"))
    if role == "call":
        role, content, calls = "assistant", "", content

    message: Message = {"role": role, "content": _content(content, number)}
    if calls is not None and (calls := as_list(calls, f"the tool call in message {number}")):
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    elif content is None:
        raise BadRow(f"message {number} has no content")
    for key in ("name", "tool_call_id"):
        if key in fields:
            message[key] = as_text(fields[key])
    if reasoning := fields.get(
        "reasoning_content", fields.get("thinking", fields.get("reasoning"))
    ):
        message["reasoning_content"] = message["thinking"] = as_text(reasoning)
    if (weight := fields.get("weight", 1)) in (0, "0"):
        message["weight"] = 0
    elif weight not in (1, "1"):
        raise BadRow(f"message {number} has a weight other than 0 or 1")
    return message


def _content(content: object, number: int) -> str:
    if not isinstance(content, (list, tuple)):
        return as_text(content)
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow(f"message {number} has a part that is not text, such as an image")
    return "\n".join(map(str, texts))


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise BadRow(f"the tool call in message {number} has no name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI stores a string; templates expect an object.
        arguments = parse_json(arguments, f"'arguments' in message {number}")
    identity = {"id": call["id"]} if call.get("id") else {}
    named = {"name": as_text(function["name"]), "arguments": arguments}
    return {**identity, "type": "function", "function": named}
