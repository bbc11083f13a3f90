"""Check that a chat template has left no part of an answer out of the trained text."""

import json
import re
from collections.abc import Iterator

from snugfit.data.conversation import Message
from snugfit.data.readers.records import leaves
from snugfit.data.reasoning import in_a_field


def missing_part(message: Message, answer: str) -> str | None:
    """What the answer lacks, in words for a message."""
    return next((name for name, text in parts(message) if not _is_in(text, answer)), None)


def parts(message: Message) -> Iterator[tuple[str, str]]:
    """Each part of the message as (its name in an error, its text)."""
    message, calls = in_a_field(message), message.get("tool_calls", ())
    yield "its reasoning", message.get("reasoning_content", "")
    yield "its text beside a tool call" if calls else "some of its text", message["content"]
    for call in calls:
        name = call["function"]["name"]
        yield f"its call of {name[:60]!r}", name
        # Templates spell true, false and null in their own ways, so only their keys are sought.
        for text in leaves(call["function"]["arguments"]):
            yield f"{text[:60]!r} from the arguments of {name[:60]!r}", text


def _is_in(text: str, answer: str) -> bool:
    """Templates trim, quote and escape, so it is enough that the words are there in order."""
    if text.strip() in answer:
        return True
    words = re.findall(r"\w+", text)
    escaped = [json.dumps(word)[1:-1] for word in words]
    if not words:
        return any(json.dumps(text, ensure_ascii=each)[1:-1] in answer for each in (False, True))
    return _in_order(words, answer) or _in_order(escaped, answer)


def _in_order(words: list[str], text: str) -> bool:
    position = 0
    for word in words:
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return True
