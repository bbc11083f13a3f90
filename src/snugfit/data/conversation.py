"""Conversations in one form, whichever dialect they were written in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snugfit.data.cells import as_flag, as_text, is_set
from snugfit.data.columns import canonical
from snugfit.data.readers.records import BadRow
from snugfit.data.tools import Call, parse_calls, without_nulls

MAX_MESSAGES = 2000

Message = dict[str, Any]
"""`role` and `content`, as chat templates expect; perhaps `tool_calls`, `weight` and so on."""
Fields = Mapping[str, Any]

_CALLS = ("function_call", "tool_call", "tool_use", "functioncall")
_RESULTS = ("tool_response", "tool_result", "function_response", "function_call_output")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", *_RESULTS), "tool"),
    **dict.fromkeys(_CALLS, "call"),
}
_CONTENTS = ("content", "value", "text", "parts", "output", "response")
_REASONING = ("reasoning_content", "thinking", "reasoning")
# What trainers call a turn's share in the loss, each with the value that leaves it out.
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable"), False),
    "masked": True,
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def question(self) -> str:
        """The last thing that the user said."""
        return next((m["content"] for m in reversed(self.messages) if m["role"] == "user"), "")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if is_trained(message) else message for message in messages]


def is_message(value: object) -> bool:
    """It needs a known role and a body: {"from": "Oslo", "to": "Rome"} is no message."""
    if not isinstance(value, Mapping):
        return False
    fields = _fields(value)
    has_body = not fields.keys().isdisjoint((*_CONTENTS, "tool_calls", "function_call"))
    return has_body and canonical(as_text(_first(fields, ("role", "from")))) in _ROLES


def parse_messages(turns: Sequence[Any], is_padded: bool = False) -> list[Message]:
    """The messages of OpenAI, ShareGPT, Anthropic, Gemini or LangChain.

    `is_padded` says that their row has been through Arrow, where they do not show that themselves.
    """
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"it has more than the limit of {MAX_MESSAGES:,} messages")
    if is_padded or any(map(_shows_padding, turns)):
        turns = without_nulls(turns)
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        for message in _messages(turn, f"message {number}"):
            if messages and _continues(messages[-1], message):
                message = joined(messages.pop(), message)
            messages.append(message)
    return messages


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


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Set both of the keys under which templates look for reasoning."""
    return {**message, "reasoning_content": reasoning, "thinking": reasoning}


def joined(first: Message, second: Message) -> Message:
    """Two messages of the assistant as one turn."""
    message = first | second
    for key in message.keys() & {"content", *_REASONING}:
        message[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    if "tool_calls" in message:
        message["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    return message


def _continues(previous: Message, message: Message) -> bool:
    """Some formats give each call a message of its own, but a model writes them in one turn."""
    is_alike = previous["role"] == "assistant" and is_trained(previous) == is_trained(message)
    return is_alike and "tool_calls" in message


def _shows_padding(turn: Any) -> bool:
    """Only the assistant makes calls, so only padding gives that key to the others."""
    if not isinstance(turn, Mapping) or turn.get("tool_calls", ()) is not None:
        return False
    return _ROLES.get(canonical(as_text(turn.get("role")))) != "assistant"


@dataclass
class _Body:
    """What a message holds, gathered from its typed parts."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def _messages(turn: Any, where: str) -> list[Message]:
    """More than one where a message holds the results of tools, as Anthropic's do."""
    if not isinstance(turn, Mapping):
        raise BadRow(f"{where} is not an object with a role and content")
    fields = _fields(turn)
    written = as_text(_first(fields, ("role", "from", "type")))
    if (role := _ROLES.get(canonical(written))) is None:
        raise BadRow(f"{where} has the role {written[:40]!r}, not system, user, assistant or tool")
    if role == "tool":
        return [_result(fields, where)]

    content = _first(fields, _CONTENTS)
    if role == "call":
        role, body = "assistant", _calling(content if is_set(content) else fields, where)
    else:
        body = _body(content, where)
        listed = (fields.get(key) for key in ("tool_calls", "function_call", "function_calls"))
        body.calls = parse_calls(next(filter(is_set, listed), None), where) or body.calls
        if content is None and not body.calls:
            raise BadRow(f"{where} has no content")

    message: Message = {"role": role, "content": "\n".join(body.texts)}
    if body.calls and role != "assistant":
        raise BadRow(f"{where} has a tool call, but is not the assistant's")
    if body.calls:
        message["tool_calls"] = body.calls
    elif "name" in fields:
        message["name"] = as_text(fields["name"])
    given = (as_text(fields[key]) for key in _REASONING if fields.get(key))
    if reasoning := next(given, "\n".join(body.reasoning)):
        message = with_reasoning(message, reasoning)
    if role == "assistant" and _is_left_out(fields, where):
        message["weight"] = 0
    is_only_results = body.results and not body.texts and not body.calls
    return body.results if is_only_results else [*body.results, message]


def _body(content: object, where: str) -> _Body:
    if not isinstance(content, (list, tuple)):
        return _Body([as_text(content)])
    body = _Body()
    for part in content:
        if not isinstance(part, Mapping):
            body.texts.append(as_text(part))
            continue
        if None in part.values():  # Parts of several types have been padded alike.
            part = without_nulls(part)
        fields = _fields(part)
        kind, text = canonical(as_text(fields.get("type", "text"))), _first(fields, _CONTENTS)
        if kind in _CALLS or not fields.keys().isdisjoint(_CALLS):
            body.calls += parse_calls(text or _first(fields, _CALLS) or fields, where)
        elif result := _first(fields, ("functionresponse", *_RESULTS)):
            body.results.append(_result(_fields(result), where))
        elif kind in _RESULTS:
            body.results.append(_result(fields, where))
        elif kind in _REASONING or fields.get("thought") is True:
            body.reasoning += _body(fields.get(kind, text), where).texts
        elif isinstance(text, str) and (kind.endswith("text") or "text" in fields):
            body.texts.append(text)
        else:
            named = repr(kind[:40]) if kind != "text" else "such as an image"
            raise BadRow(f"{where} has a part that is not text ({named})")
    return body


def _calling(content: object, where: str) -> _Body:
    """The content of a message whose role is that of a call. Reasoning may come first."""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, end, content = content.partition("</think>")
        reasoning = thought.lstrip().removeprefix("<think>").strip()
        body = _Body(reasoning=[reasoning], calls=parse_calls(content if end else None, where))
    else:
        body = _Body(calls=parse_calls(content, where))
    if not body.calls:
        raise BadRow(f"{where} has no tool call")
    return body


def _result(fields: Fields, where: str) -> Message:
    if (content := _first(fields, _CONTENTS)) is None:
        raise BadRow(f"{where} has no content")
    is_parts = isinstance(content, list | tuple) and content and all(map(_is_part, content))
    text = "\n".join(_body(content, where).texts) if is_parts else as_text(content)
    message = {"role": "tool", "content": text}
    if "name" in fields:
        message["name"] = as_text(fields["name"])
    if identity := _first(fields, ("tool_call_id", "tool_use_id", "call_id")):
        message["tool_call_id"] = as_text(identity)
    return message


def _is_part(item: object) -> bool:
    """Whether it is a typed part of a message, and not just an item of a tool's result."""
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image")
    return isinstance(item, Mapping) and item.get("type") in kinds


def _is_left_out(fields: Fields, where: str) -> bool:
    flags = {key: as_flag(fields[key]) for key in _LOSS_FLAGS if key in fields}
    for key, flag in flags.items():
        if flag is None:
            raise BadRow(f"{where} has a {key!r} other than 0, 1, true or false")
    return any(flag == _LOSS_FLAGS[key] for key, flag in flags.items())


def _fields(turn: Any) -> Fields:
    items = turn.items() if isinstance(turn, Mapping) else ()
    return {canonical(key): value for key, value in items if value is not None}


def _first(fields: Fields, keys: Sequence[str]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)
