"""Rewrite a conversation for a template that has no place for part of it."""

import json
from typing import Any

from snugfit.text.conversation import Conversation, Message


def uses_tools(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any(
        "tool_calls" in message or message["role"] == "tool" for message in conversation.messages
    )


def tools_as_text(conversation: Conversation) -> Conversation:
    """Tools go into the system turn, calls into the assistant's and results into the user's."""
    messages: list[Message] = []
    for message in conversation.messages:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            lines = [message["content"], *(_json(call["function"]) for call in calls)]
            message["content"] = "\n".join(filter(None, lines))
        if message["role"] == "tool":
            message = {"role": "user", "content": "Tool result:\n" + message["content"]}
        messages.append(message)
    if conversation.tools:
        listing = "\n".join(_json(tool.get("function", tool)) for tool in conversation.tools)
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        content = "\n\n".join([*system, "Tools:\n" + listing])
        messages.insert(0, {"role": "system", "content": content})
    return Conversation(messages)


def alternating(conversation: Conversation) -> Conversation:
    """Only user and assistant, in turn, the user first: what every template accepts."""
    messages: list[Message] = [{"role": "user", "content": ""}]
    for message in tools_as_text(conversation).messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if role == messages[-1]["role"]:
            content = "\n\n".join(filter(None, (messages[-1]["content"], message["content"])))
            messages[-1] = {**messages[-1], **message, "role": role, "content": content}
        else:
            messages.append({**message, "role": role})
    return Conversation(messages)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
