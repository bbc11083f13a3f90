"""Running a command and printing its result. Only the command that was asked for is imported."""

import dataclasses
import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module

from snugfit.commands.cli.arguments import Invocation
from snugfit.options.evaluate import EvalOptions
from snugfit.options.finetune import FinetuneOptions
from snugfit.options.generate import GenerateOptions
from snugfit.options.profile import ProfileOptions
from snugfit.training.distributed.place import place


def run(request: Invocation) -> int:
    """Returns the exit status, which a result may set by having an `exit_status`."""
    options, here = request.options, place()
    if isinstance(options, FinetuneOptions | EvalOptions) and options.processes is None:
        options = dataclasses.replace(options, processes=here.processes)
    # `options/` and `commands/` each have a module of this name.
    name = type(options).__module__.rpartition(".")[2]
    with uncollected():
        command = import_module(f"snugfit.commands.{name}")
    if isinstance(options, GenerateOptions) and options.prompts is None and not request.json:
        command.stream(options)
        return 0
    with redirect_stdout(sys.stderr):  # whatever a dependency prints is not part of the result
        result = getattr(command, name)(options)
    if here.rank and (isinstance(options, ProfileOptions) or getattr(options, "processes", 1) > 1):
        return 0  # under torchrun, only rank 0 prints the result
    if request.json:
        print(json.dumps(dataclasses.asdict(result), allow_nan=False))
    else:
        print("\n".join(command.summary(result)))
    return getattr(result, "exit_status", 0)


@contextmanager
def uncollected() -> Iterator[None]:
    """Import PyTorch without garbage collection. Its objects are never freed anyway."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
