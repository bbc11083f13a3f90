"""Render conversations and find the answers in them, with no help from the template.

An answer is what the template adds when it is appended to the prompt that generation would see.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from snugfit.text.conversation import Conversation, Message, is_trained
from snugfit.text.fallback import alternating, tools_as_text, uses_tools
from snugfit.text.readers.records import BadRow
from snugfit.text.sandbox import Refused, compile_template

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}\n\n"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)

_USER = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}


class Piece(NamedTuple):
    text: str
    trained: bool


class Rendered(NamedTuple):
    threads: list[list[Piece]]
    """Usually one. Where the template rewrites earlier turns, each rewrite starts another."""
    reasoned: bool
    """Whether a trained answer needed the template's thinking mode."""


class ChatTemplate:
    def __init__(
        self, source: str, tokens: Mapping[str, str], added: Collection[str], stops: Collection[str]
    ) -> None:
        """`tokens` are the template's variables, such as `bos_token`; `stops` has EOS first."""
        self._render = compile_template(source, tokens)
        self.can_think = "enable_thinking" in source
        self.end_of_turn = self._find_end_of_turn(added, stops)
        ends = {*stops, self.end_of_turn} - {""}
        self._stop = re.compile("|".join(map(re.escape, sorted(ends))) or "(?!)")

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        *,
        open_turn: bool = False,
        thinking: bool | None = None,
    ) -> str:
        mode = {} if thinking is None or not self.can_think else {"enable_thinking": thinking}
        return self._render(
            messages=messages, tools=tools, documents=None, add_generation_prompt=open_turn, **mode
        )

    def pieces(
        self,
        conversation: Conversation,
        note: Callable[[str], None],
        *,
        open_turn: bool = False,
        thinking: bool | None = None,
    ) -> Rendered:
        """Split into prompts and answers. `open_turn` ends on the prompt for one more answer."""
        if uses_tools(conversation) and not self._has_tools:
            note("The prompt format has no place for tools, so they are written out as JSON text.")
            conversation = tools_as_text(conversation)
        try:
            return self._pieces(conversation, note, open_turn, thinking, verify=True)
        except Refused:
            note(
                "The chat template refuses or drops some system turns, tool calls or orders of "
                "turns, so those conversations are recast as alternating user and assistant turns."
            )
        try:
            return self._pieces(alternating(conversation), note, open_turn, thinking, verify=False)
        except Refused as refusal:
            raise BadRow(str(refusal)) from refusal

    def _pieces(
        self,
        conversation: Conversation,
        note: Callable[[str], None],
        open_turn: bool,
        thinking: bool | None,
        verify: bool,
    ) -> Rendered:
        messages, tools = conversation
        threads: list[list[Piece]] = []
        so_far, start, reasoned = "", 0, False
        ends = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for end in [*ends, len(messages)] if open_turn else ends:
            if end == len(messages):
                prompt, answer = self.render(messages, tools, open_turn=True, thinking=thinking), ""
            else:
                prompt, answer, thought = self._turn(messages[:end], messages[end], tools)
                reasoned |= thought and is_trained(messages[end])
                if messages[end].get("reasoning_content", "").strip() not in answer:
                    note("The prompt format has no place for reasoning, so it is not trained.")
            if verify and not all(_reached(message, prompt) for message in messages[start:end]):
                raise Refused
            if not threads or not prompt.startswith(so_far):
                threads.append([])
                so_far = ""
            threads[-1].append(Piece(prompt[len(so_far) :], False))
            if answer:
                threads[-1].append(Piece(answer, is_trained(messages[end])))
            so_far, start = prompt + answer, end + 1
        return Rendered(threads, reasoned)

    def _turn(
        self, history: list[Message], message: Message, tools: list[Any] | None
    ) -> tuple[str, str, bool]:
        """The prompt, the answer up to its stop token, and whether that took thinking mode."""
        thinking = self.can_think and (
            "reasoning_content" in message or "</think>" in message["content"]
        )
        prompt = self.render(history, tools, open_turn=True, thinking=thinking)
        whole = self.render([*history, message], tools, thinking=thinking)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        elif "tool_calls" in message:
            other = self.render([*history, _ANSWER], tools, thinking=thinking)
            answer = whole[_shared_length(whole, other) :]
        else:
            # The template opens a new turn otherwise than it shows a finished one, as when it
            # starts the model's thinking for it. The prompt rules, and the answer follows as is.
            opened = prompt[_shared_length(whole, prompt) :]
            answer = message["content"].removeprefix(opened)
        stop = self._stop.search(answer)
        return prompt, answer[: stop.end()] if stop else answer + self.end_of_turn, thinking

    def _find_end_of_turn(self, added: Collection[str], stops: Collection[str]) -> str:
        """The added token after an answer; or a stop token that opens the next turn; or EOS."""
        for following, candidates in (([], {*added, *stops}), ([_USER], set(stops))):
            try:
                text = self.render([_USER, _ANSWER, *following])
            except Refused:
                continue
            tail = text.partition(_ANSWER["content"])[2]
            found = [token for token in candidates if token.strip() and token in tail]
            if found:
                return min(found, key=lambda token: (tail.index(token), -len(token)))
        return next(iter(stops), "")

    @cached_property
    def _has_tools(self) -> bool:
        schema = {"type": "object", "properties": {}, "required": []}
        tool = {"name": "probe_tool", "description": "probe-listed", "parameters": schema}
        function = {"name": "probe_tool", "arguments": {"key": "probe-called"}}
        call = {"id": "probe0001", "type": "function", "function": function}
        messages: list[Message] = [
            _USER,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "probe-returned", "tool_call_id": "probe0001"},
        ]
        try:
            text = self.render(messages, [{"type": "function", "function": tool}], open_turn=True)
        except Refused:
            return False
        return all(f"probe-{what}" in text for what in ("listed", "called", "returned"))


def _shared_length(first: str, second: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _reached(message: Message, prompt: str) -> bool:
    """Templates drop roles that they do not know without a word. (Tool results get re-quoted.)"""
    return message["role"] == "tool" or message["content"].strip() in prompt
