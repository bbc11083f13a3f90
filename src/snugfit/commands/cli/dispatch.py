"""Running a command and printing its result. Only the command that was asked for is imported."""

import dataclasses
import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module

from snugfit.commands.cli.arguments import Request
from snugfit.commands.cli.terminal import printable
from snugfit.errors import SnugfitError
from snugfit.options.evaluate import EvalOptions
from snugfit.options.finetune import FinetuneOptions
from snugfit.options.generate import GenerateOptions
from snugfit.options.profile import ProfileOptions
from snugfit.progress import log
from snugfit.training.distributed.place import place


def run(request: Request) -> int:
    """Returns the exit status, which a result may set by having an `exit_status`."""
    options, here = request.options, place()
    if isinstance(options, FinetuneOptions | EvalOptions) and options.processes is None:
        options = dataclasses.replace(options, processes=here.processes)
    # `options/` and `commands/` each have a module of this name.
    name = type(options).__module__.rpartition(".")[2]
    with uncollected():
        command = import_module(f"snugfit.commands.{name}")
    if isinstance(options, GenerateOptions) and options.prompts is None and not request.json:
        (_chat if options.prompt is None else _stream)(options)
        return 0
    with redirect_stdout(sys.stderr):  # whatever a dependency prints is not part of the result
        result = getattr(command, name)(options)
    if here.rank and (isinstance(options, ProfileOptions) or getattr(options, "processes", 1) > 1):
        return 0  # the first of torchrun's processes speaks for all
    if request.json:
        print(json.dumps(dataclasses.asdict(result), allow_nan=False))
    else:
        print("\n".join(command.summary(result)))
    return getattr(result, "exit_status", 0)


@contextmanager
def uncollected() -> Iterator[None]:
    """PyTorch's objects live to the end: sparing them the collector speeds start and exit."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _stream(options: GenerateOptions) -> None:
    from snugfit.commands.generate import generate

    [output] = generate(options, _write).outputs
    _end_answer(output.stopped, output.tokens)


def _chat(options: GenerateOptions) -> None:
    """Each line of stdin is a turn."""
    from snugfit.commands.generate import Chat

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
