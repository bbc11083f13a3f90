"""What `-o` names: refused before any work if it cannot be written, then whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from snugfit.checkpoints import atomic
from snugfit.errors import SnugfitError
from snugfit.hardware import format_size


def refuse_to_replace(output: Path, inputs: Iterable[str | Path]) -> None:
    """An input that is a folder also depends on whatever its files are links to."""
    target = os.path.realpath(output)
    for each in map(Path, inputs):
        members = each.iterdir() if each.is_dir() else ()
        for path in (each, *filter(Path.is_symlink, members)):
            if path.exists() and path.resolve().is_relative_to(target):
                raise SnugfitError(
                    f"Writing {output} would replace the input {path}; choose another path."
                )


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    # Whether what is there is an output of this kind. `--overwrite` deletes nothing else.
    is_earlier: Callable[[Path], bool]

    def check(self, inputs: Iterable[str | Path] = (), needed_bytes: int = 0) -> None:
        with atomic.explaining_failure(self.path):
            self._check(inputs, needed_bytes)

    def _check(self, inputs: Iterable[str | Path], needed_bytes: int) -> None:
        try:
            target = self.path.resolve()
        except RuntimeError as loop:  # of links
            raise SnugfitError(f"Cannot write {self.path}: {loop}.") from None
        atomic.clear_abandoned(target)
        refuse_to_replace(self.path, inputs)
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            if not self.is_earlier(target):
                raise SnugfitError(
                    f"{self.path} exists and is not an earlier output of this kind; choose another "
                    "path."
                )
            if not self.overwrite:
                raise SnugfitError(f"{self.path} exists; choose another path, or add --overwrite.")
        # A mount point cannot be renamed, and a shell would be left in the deleted folder.
        if target.is_dir() and (os.path.ismount(target) or target.samefile(".")):
            raise SnugfitError(
                f"{self.path} is the current folder or a mount point, which cannot be replaced; "
                f"name a path inside it, such as {self.path / 'output'}."
            )
        folder = next(parent for parent in target.parents or [target] if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise SnugfitError(f"Cannot write {self.path}: {folder} is not a writable folder.")
        if needed_bytes > (free := shutil.disk_usage(folder).free):
            raise SnugfitError(
                f"{self.path} needs {format_size(needed_bytes)}, "
                f"and its disk has {format_size(free)} free."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a path at which to make a file or folder. What was there stays until it is done."""
        target = self.path.resolve()
        old = atomic.beside(target, atomic.OLD)
        with atomic.explaining_failure(self.path):
            target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with atomic.writing(target) as partial:
                yield partial
                self.check()  # something may have appeared meanwhile
                if target.exists() and (target.is_dir() or partial.is_dir()):
                    target.rename(old)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        atomic.remove(old)
