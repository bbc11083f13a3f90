"""Running a verb and printing its result. Only the verb that was asked for is imported."""

import dataclasses
import gc
import json
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

from snugfit.cli import summaries
from snugfit.cli.arguments import Request
from snugfit.cli.terminal import printable
from snugfit.declared import Options
from snugfit.errors import SnugfitError
from snugfit.options import EvalOptions, FinetuneOptions, GenerateOptions, InfoOptions
from snugfit.progress import log


def run(request: Request) -> None:
    options = request.options
    _import_torch()
    if isinstance(options, GenerateOptions) and options.prompts is None and not request.json:
        return _chat(options) if options.prompt is None else _stream(options)
    with redirect_stdout(sys.stderr):  # whatever a dependency prints is not part of the result
        result, summarize = _call(options)
    if request.json:
        print(json.dumps(dataclasses.asdict(result), allow_nan=False))
    else:
        print("\n".join(summarize(result)))


def _import_torch() -> None:
    """Its objects live to the end: sparing them the collector speeds the start and the exit."""
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def _call(options: Options) -> tuple[Any, summaries.Summary]:
    match options:
        case FinetuneOptions():
            from snugfit.verbs.finetune import finetune

            return finetune(options), summaries.dry_run if options.dry_run else summaries.finetune
        case EvalOptions():
            from snugfit.verbs.evaluate import evaluate

            return evaluate(options), summaries.evaluation
        case GenerateOptions():
            from snugfit.verbs.generate import generate

            return generate(options), summaries.answers
        case InfoOptions():
            from snugfit.verbs.info import info

            return info(options), summaries.info
    raise TypeError(options)


def _stream(options: GenerateOptions) -> None:
    from snugfit.verbs.generate import generate

    [output] = generate(options, _write).outputs
    _end_answer(output.stopped, output.tokens)


def _chat(options: GenerateOptions) -> None:
    """Each line of stdin is a turn."""
    from snugfit.verbs.generate import Chat

    chat = Chat(options)
    interactive = sys.stdin.isatty()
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
                output = chat.reply(text, _write)
                _end_answer(output.stopped, output.tokens)
            except (KeyboardInterrupt, SnugfitError) as problem:
                if not interactive:
                    raise
                print()
                log.warning("%s", str(problem) or "That turn was dropped.")


def _write(text: str) -> None:
    print(printable(text), end="", flush=True)


def _end_answer(stopped: bool, tokens: int) -> None:
    print(flush=True)
    if not stopped:
        log.info("The answer was cut off after %d tokens; see --max-new-tokens.", tokens)
