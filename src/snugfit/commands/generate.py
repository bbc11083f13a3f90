"""`snugfit generate`: answer a prompt, a file of prompts, or the turns of a chat."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from snugfit import ops
from snugfit.commands.cli.terminal import one_line
from snugfit.data import Columns, Conversation, Tokenizer, read_prompts
from snugfit.data.cells import trimmed
from snugfit.data.conversation import Message
from snugfit.errors import SnugfitError
from snugfit.inference.engine import Sampling, complete, complete_with_progress
from snugfit.model import LanguageModel
from snugfit.model.opening import StoredModel, open_model
from snugfit.options.declared import declared
from snugfit.options.generate import GenerateOptions
from snugfit.options.reading import ReadingOptions
from snugfit.progress import log

OnText = Callable[[str], None]


@dataclass(frozen=True)
class Output:
    prompt: str
    text: str
    tokens: int  # in `text`: the stop token is not counted
    stopped: bool  # the model ended its answer, rather than a limit


@dataclass(frozen=True)
class GenerateResult:
    outputs: list[Output]
    tokens_per_second: float  # new tokens over all the time spent, reading the prompts included
    precision: str
    kernels: str


@ops.releasing_buffers()
def generate(options: GenerateOptions, on_text: OnText | None = None) -> GenerateResult:
    """`on_text` receives the answer to `options.prompt` piece by piece."""
    if options.prompt is None and options.prompts is None:
        raise SnugfitError("Give a prompt, or a file of them with --prompts.")
    _warn_of_unused(options)
    stored = open_model(options.model)
    tokenizer = stored.tokenizer()
    columns = _columns(options, stored)
    if options.prompts is not None:
        conversations = read_prompts(options.prompts, columns, options.skip_bad_rows, options.limit)
        on_text = None
    else:
        conversations = [Conversation([_user_turn(tokenizer, options.prompt or "")])]
    questions = [each.question for each in conversations]
    prompts = [_encode(tokenizer, options, columns, each) for each in conversations]
    model = stored.load(options.precision, options.device)

    started = time.perf_counter()
    outputs = _answer(model, tokenizer, options, questions, prompts, on_text)
    speed = sum(each.tokens + each.stopped for each in outputs) / (time.perf_counter() - started)
    return GenerateResult(outputs, speed, model.precision, ops.kernels(model.device))


class Chat:
    """A loaded model and the conversation so far."""

    def __init__(self, options: GenerateOptions) -> None:
        _warn_of_unused(options)
        stored = open_model(options.model)
        self._options, self._tokenizer = options, stored.tokenizer()
        self._columns = _columns(options, stored)
        self._model = stored.load(options.precision, options.device)
        self.history: list[Message] = []

    def reply(self, text: str, on_text: OnText | None = None) -> Output:
        """Answer the next turn. If that fails or is interrupted, the history stays as it was."""
        options, context = self._options, self._model.info.context_length
        # A model with no prompt format continues each text by itself.
        earlier = [] if self._tokenizer.format.kind == "raw" else self.history
        room = context and context - min(options.max_new_tokens, context // 2)
        for first in range(0, len(earlier) + 1, 2):
            turns = [*earlier[first:], _user_turn(self._tokenizer, text)]
            prompt = _encode(self._tokenizer, options, self._columns, Conversation(turns))
            if not room or len(prompt) <= room:
                break
        [output] = _answer(self._model, self._tokenizer, options, [text], [prompt], on_text)
        if first:
            log.warning("The chat outgrew the model's context: its oldest turns are forgotten.")
        self.history = [*turns, {"role": "assistant", "content": output.text}]
        return output


def _columns(options: GenerateOptions, stored: StoredModel) -> Columns:
    """A file of prompts need not be laid out like the run's data, which has answers too."""
    recorded = (stored.usage and stored.usage.columns) or {}
    kept: dict[str, Any] = {
        key: recorded[key] for key in ("prompt", "special_tokens") if key in recorded
    }
    return Columns.from_options(options, kept)


def _warn_of_unused(options: GenerateOptions) -> None:
    if not options.temperature:
        options.warn_of_unused(["top_k", "top_p"], "without a --temperature above 0")
    if options.prompts is None:
        names = [
            each.name
            for each in declared(ReadingOptions)
            if each.name not in ("config", "special_tokens")
        ]
        options.warn_of_unused(names, "without --prompts")


def _answer(
    model: LanguageModel,
    tokenizer: Tokenizer,
    options: GenerateOptions,
    questions: Sequence[str],
    prompts: Sequence[Sequence[int]],
    on_text: OnText | None,
) -> list[Output]:
    sampling = Sampling(
        options.max_new_tokens, options.temperature, options.top_k, options.top_p, options.seed
    )
    if on_text:
        stream = tokenizer.stream()
        completions = complete(
            model,
            prompts,
            tokenizer.stop_ids,
            sampling,
            on_token=lambda _, t: on_text(stream.push(t)),
        )
        on_text(stream.flush())
    else:
        completions = complete_with_progress(
            model, prompts, tokenizer.stop_ids, sampling, options.batch_size
        )
    return [
        Output(question, tokenizer.decode(each.ids), len(each.ids), each.stopped)
        for question, each in zip(questions, completions, strict=True)
    ]


def _user_turn(tokenizer: Tokenizer, text: str) -> Message:
    """Trimmed as the prompts of training data are, unless it is text to be continued."""
    return {"role": "user", "content": text if tokenizer.format.kind == "raw" else trimmed(text)}


def _encode(
    tokenizer: Tokenizer, options: GenerateOptions, columns: Columns, conversation: Conversation
) -> list[int]:
    messages = conversation.messages
    if options.system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": trimmed(options.system)}, *messages]
    return tokenizer.encode_prompt(conversation._replace(messages=messages), columns.special_tokens)


def summary(result: GenerateResult) -> Iterator[str]:
    """One line for each prompt, so that the output lines up with the input."""
    return (one_line(output.text) for output in result.outputs)
