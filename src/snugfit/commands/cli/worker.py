"""One of the processes that `--processes` starts. Its job and its outcome are files in a folder."""

import logging
import os
import pickle
import sys
import threading
import traceback
from contextlib import redirect_stdout
from pathlib import Path

from snugfit.commands.cli.dispatch import uncollected
from snugfit.commands.cli.terminal import command_output
from snugfit.errors import SnugfitError
from snugfit.progress import log
from snugfit.signals import interrupted_by_sigterm


def _end_with_the_launcher() -> None:
    os.read(0, 1)
    os._exit(1)


def main(folder: Path) -> int:
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    try:
        with command_output(), interrupted_by_sigterm(), redirect_stdout(sys.stderr):
            with uncollected():
                command, options, is_verbose = pickle.loads((folder / "job").read_bytes())
            log.setLevel(logging.INFO if is_verbose else logging.WARNING)
            outcome = command(options)
    except BaseException as error:
        if not isinstance(error, SnugfitError | KeyboardInterrupt):
            error.add_note(f"In process {os.environ['RANK']}:\n{traceback.format_exc()}")
        outcome = error
    partial = folder / f"{os.environ['RANK']}.partial"
    partial.write_bytes(pickle.dumps(outcome))
    partial.rename(partial.with_suffix(""))
    return isinstance(outcome, BaseException)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
