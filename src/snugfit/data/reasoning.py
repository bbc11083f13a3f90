"""An answer's reasoning: in a field of its own or between <think> tags, and always closed once."""

import re

from snugfit.data.conversation import Message, with_reasoning
from snugfit.data.readers.records import BadRow

OPEN, CLOSE = "<think>", "</think>"

# A model whose prompt has the opening tag writes only the closing one, and data keeps it so.
_BLOCK = re.compile(rf"(?:\s*{OPEN})?(?P<reasoning>(?:(?!{OPEN}).)*?){CLOSE}\n*", re.DOTALL)
_EMPTY_BLOCK = re.compile(rf"\A\s*(?:{OPEN}\s*)?{CLOSE}\s*")
_OPENING = re.compile(rf"\A\s*{OPEN}\n?")


def has_reasoning(message: Message) -> bool:
    return "reasoning_content" in message or _block(message) is not None


def in_a_field(message: Message) -> Message:
    """Move the reasoning from the tags in its text to the field that templates read."""
    if "reasoning_content" in message or (block := _block(message)) is None:
        return message
    text = message["content"][block.end() :]
    return with_reasoning({**message, "content": text}, block["reasoning"].strip("\n"))


def in_tags(message: Message) -> Message:
    """Move the reasoning of its field, if it has one, to the start of its text."""
    if "reasoning_content" not in message:
        return message
    text = f"{OPEN}\n{message['reasoning_content'].strip()}\n{CLOSE}\n\n{message['content']}"
    return without_reasoning(message) | {"content": text}


def without_reasoning(message: Message) -> Message:
    fields = in_a_field(message).items()
    return {key: value for key, value in fields if key not in ("reasoning_content", "thinking")}


def after_prompt(prompt: str, answer: str) -> str:
    """The answer without its opening tag, if the prompt ends on that tag."""
    return _OPENING.sub("", answer) if _ends_on(prompt, OPEN) else answer


def is_closed_once(prompt: str, answer: str, message: Message) -> bool:
    """Whether the reasoning is closed once. Tags in the message's own text do not count."""
    closings = answer.count(CLOSE) + _ends_on(prompt, CLOSE)
    if _ends_on(prompt, OPEN) and not closings:
        return False
    return closings <= 1 + without_reasoning(message)["content"].count(CLOSE)


def written_out(prompt: str, message: Message, rest: str) -> str:
    """The answer, for a template that drops reasoning. `rest` is what it makes of all else."""
    reasoning = in_a_field(message).get("reasoning_content", "").strip()
    rest = _EMPTY_BLOCK.sub("", rest)
    if _ends_on(prompt, CLOSE):
        if reasoning:
            raise BadRow("it has reasoning, but the chat template turns that off in its prompt")
        return rest
    if block := _block(in_tags(message)):
        return after_prompt(prompt, block[0]) + rest
    if message["content"].lstrip().startswith(OPEN):
        raise BadRow(f"its reasoning has no closing {CLOSE}")
    return f"\n{CLOSE}\n\n{rest}" if _ends_on(prompt, OPEN) else rest


def _block(message: Message) -> re.Match[str] | None:
    is_possible = message["role"] == "assistant" and CLOSE in message["content"]
    return _BLOCK.match(message["content"]) if is_possible else None


def _ends_on(prompt: str, tag: str) -> bool:
    return prompt.rstrip().endswith(tag)
