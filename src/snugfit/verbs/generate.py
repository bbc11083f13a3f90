"""`snugfit generate`: answer a prompt, a file of prompts, or the turns of a chat."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.model import LanguageModel, Sampling, complete
from snugfit.model.opening import StoredModel, open_model
from snugfit.options import GenerateOptions
from snugfit.progress import log, progress
from snugfit.text import Codec, Columns, read_prompts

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


def generate(options: GenerateOptions, on_text: OnText | None = None) -> GenerateResult:
    """`on_text` receives the answer to `options.prompt` piece by piece."""
    if options.prompt is None and options.prompts is None:
        raise SnugfitError("give a prompt, or a file of them with --prompts")
    stored = open_model(options.model)
    codec = stored.codec()
    if options.prompt is not None:
        questions = [options.prompt]
        prompts = [codec.encode_prompt([*_system(options), _turn("user", options.prompt)])]
    else:
        questions, prompts = _read_file(options, stored, codec)
        on_text = None
    model = stored.load(options.precision, options.device)

    started = time.perf_counter()
    outputs = _answer(model, codec, options, questions, prompts, on_text)
    speed = sum(each.tokens + each.stopped for each in outputs) / (time.perf_counter() - started)
    return GenerateResult(outputs, speed, model.precision, ops.kernels(model.device))


class Chat:
    """A loaded model and the conversation so far."""

    def __init__(self, options: GenerateOptions) -> None:
        stored = open_model(options.model)
        self._options, self._codec = options, stored.codec()
        self._model = stored.load(options.precision, options.device)
        self.history: list[dict[str, str]] = []

    def reply(self, text: str, on_text: OnText | None = None) -> Output:
        """Answer the next turn. If that fails or is interrupted, the history stays as it was."""
        options, context = self._options, self._model.outline.context_length
        # A model with no prompt format continues each text by itself.
        earlier = [] if self._codec.format.kind == "raw" else self.history
        room = context and context - min(options.max_new_tokens, context // 2)
        for first in range(0, len(earlier) + 1, 2):
            turns = [*earlier[first:], _turn("user", text)]
            prompt = self._codec.encode_prompt([*_system(options), *turns])
            if not room or len(prompt) <= room:
                break
        [output] = _answer(self._model, self._codec, options, [text], [prompt], on_text)
        if first:
            log.warning("The chat outgrew the model's context: its oldest turns are forgotten")
        self.history = [*turns, _turn("assistant", output.text)]
        return output


def _answer(
    model: LanguageModel,
    codec: Codec,
    options: GenerateOptions,
    questions: Sequence[str],
    prompts: Sequence[Sequence[int]],
    on_text: OnText | None,
) -> list[Output]:
    sampling = Sampling(
        options.max_new_tokens, options.temperature, options.top_k, options.top_p, options.seed
    )
    if on_text:
        stream = codec.stream()
        completions = complete(
            model, prompts, codec.stop_ids, sampling, on_token=lambda _, t: on_text(stream.push(t))
        )
        on_text(stream.flush())
    else:
        with progress("Answering", len(prompts), "prompt") as advance:
            completions = complete(
                model,
                prompts,
                codec.stop_ids,
                sampling,
                batch_size=options.batch_size,
                on_finish=lambda _: advance(),
            )
    return [
        Output(question, codec.decode(each.ids), len(each.ids), each.stopped)
        for question, each in zip(questions, completions, strict=True)
    ]


def _read_file(
    options: GenerateOptions, stored: StoredModel, codec: Codec
) -> tuple[list[str], list[list[int]]]:
    assert options.prompts is not None
    columns = Columns(prompt=options.prompt_column, header=options.header)
    conversations = read_prompts(options.prompts, columns, options.limit)
    return (
        [each.question for each in conversations],
        [codec.encode_prompt(each) for each in conversations],
    )


def _system(options: GenerateOptions) -> list[dict[str, str]]:
    return [_turn("system", options.system)] if options.system else []


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
