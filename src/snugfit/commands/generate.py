"""`snugfit generate`: answer a prompt, a file of prompts, or the turns of a chat."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from snugfit import ops
from snugfit.commands.cli.terminal import one_line, printable
from snugfit.data import Conversation, read_prompts
from snugfit.errors import SnugfitError
from snugfit.inference.generation import Answer, Chat, OnText, TextGenerator
from snugfit.options.declared import declared
from snugfit.options.generate import GenerateOptions
from snugfit.options.reading import ReadingOptions
from snugfit.progress import log


@dataclass(frozen=True)
class GenerateResult:
    outputs: list[Answer]
    tokens_per_second: float  # new tokens over all the time spent, the prefill included
    precision: str
    kernels: str


@ops.releasing_buffers()
def generate(options: GenerateOptions, on_text: OnText | None = None) -> GenerateResult:
    """`on_text` receives the answer to `options.prompt` piece by piece."""
    if options.prompt is None and options.prompts is None:
        raise SnugfitError("Give a prompt, or a file of them with --prompts.")
    _warn_of_unused(options)
    generator = TextGenerator(options)
    if options.prompts is None:
        asked = [Conversation([generator.tokenizer.user_turn(options.prompt or "")])]
    else:
        on_text = None
        asked = read_prompts(
            options.prompts, generator.columns, options.skip_bad_rows, options.limit
        )
    prompts = [generator.encode(each) for each in asked]
    model = generator.model

    started = time.perf_counter()
    answers = generator.answer([each.question for each in asked], prompts, on_text)
    tokens = sum(each.tokens + 1 if each.stopped else each.tokens for each in answers)
    speed = tokens / (time.perf_counter() - started)
    return GenerateResult(answers, speed, model.precision, ops.kernels(model.device))


def summary(result: GenerateResult) -> Iterator[str]:
    """One line for each prompt, so that the output lines up with the input."""
    return (one_line(answer.text) for answer in result.outputs)


def stream(options: GenerateOptions) -> None:
    """Print the answer to the prompt as it comes. With no prompt, each line of stdin is a turn."""
    if options.prompt is not None:
        _end_answer(generate(options, _write).outputs[0])
        return
    _warn_of_unused(options)
    chat, interactive = Chat(options), sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
        log.info("Type a message. /new starts afresh, Ctrl-C cuts an answer short, Ctrl-D leaves.")
    while True:
        try:
            text = input("> " if interactive and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise SnugfitError(f"The input is not {sys.stdin.encoding} text.") from None
        if text == "/new":
            chat.history.clear()
        elif text:
            try:
                _end_answer(chat.reply(text, _write))
            except (KeyboardInterrupt, SnugfitError) as problem:
                if not interactive:
                    raise
                print()
                log.warning("%s", str(problem) or "That turn was dropped.")


def _write(text: str) -> None:
    print(printable(text), end="", flush=True)


def _end_answer(answer: Answer) -> None:
    print(flush=True)
    if not answer.stopped:
        log.info("The answer was cut off after %d tokens; see --max-new-tokens.", answer.tokens)


def _warn_of_unused(options: GenerateOptions) -> None:
    if not options.temperature:
        options.warn_of_unused(["top_k", "top_p"], "without a --temperature above 0")
    if options.prompts is None:
        names = [each.name for each in declared(ReadingOptions)]
        unused = [name for name in names if name not in ("config", "special_tokens")]
        options.warn_of_unused(unused, "without --prompts")
