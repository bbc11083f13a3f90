"""Writing a run folder, in an order that leaves it resumable if killed at any moment.

The record comes first and says that the folder is a run. It names the outputs before they appear,
so they can always be cleared, and gains its results last. Other files are never touched.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snugfit.errors import SnugfitError
from snugfit.files import atomic
from snugfit.files.run import RunRecord, is_run, read_record, write_record

METRICS = "metrics.jsonl"
REPORT = "report.html"
EVENTS = "tensorboard"
_CHECKPOINTS = "checkpoints"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def existing(self, resume: bool, overwrite: bool) -> RunRecord | None:
        """The run that is here, if any. Refuses a folder that may not be written to."""
        with atomic.explaining_failure(self.path):
            if is_run(self.path):
                if resume or overwrite:
                    return read_record(self.path)
                raise SnugfitError(
                    f"{self.path} already holds a run; add --resume to continue it or --overwrite "
                    "to replace it, or choose another folder."
                )
            if self.path.exists() and not (self.path.is_dir() and self._is_empty()):
                raise SnugfitError(
                    f"{self.path} exists and is not a run, so it is left alone; choose a new or "
                    "empty folder."
                )
        return None

    def refuse_to_replace(self, inputs: Iterable[str]) -> None:
        for name in inputs:
            if Path(name).exists() and Path(name).resolve().is_relative_to(self.path.resolve()):
                raise SnugfitError(
                    f"--overwrite would replace {self.path}, which holds the input {name}; "
                    "choose another folder."
                )

    def refuse_to_lie_in(self, data: Iterable[str]) -> None:
        for name in data:
            if self.path.resolve().is_relative_to(Path(name).resolve()):
                raise SnugfitError(
                    f"{self.path} lies in the data folder {name}, so its files would later be "
                    "read as data; choose a folder outside it."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock however this one ends."""
        is_new = not os.path.lexists(self.path)
        lock = FileLock(self.path / _LOCK, blocking=False)
        with atomic.explaining_failure(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                hint = " Under torchrun, pass `processes`." * ("WORLD_SIZE" in os.environ)
                message = f"Another process is writing the run in {self.path}.{hint}"
                raise SnugfitError(message) from None
        try:
            yield
        finally:
            lock.release()
            if is_new:
                self.remove_if_empty()

    def remove_if_empty(self) -> None:
        if self.path.is_dir() and self._is_empty():
            atomic.remove(self.path)

    def begin(self, record: RunRecord, resume: bool) -> None:
        """Make the folder hold the unfinished `record`, and its checkpoints only if resuming."""
        outputs = read_record(self.path).files if is_run(self.path) else []
        with atomic.explaining_failure(self.path):
            self._remove_partial_files()
            if not resume:
                self._discard(self.path / _CHECKPOINTS)
            write_record(self.path, dataclasses.replace(record, files=outputs))
            for path in list(self.path.iterdir()):
                if path.name in (*outputs, EVENTS):
                    atomic.remove(path)

    def checkpoint(self, step: int) -> Path:
        return self.path / _CHECKPOINTS / f"step-{step}"

    def saved_steps(self) -> list[int]:
        numbers = (p.name.removeprefix("step-") for p in self.path.glob(f"{_CHECKPOINTS}/step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def keep_checkpoints(self, *steps: int | None) -> None:
        with atomic.explaining_failure(self.path):
            for step in set(self.saved_steps()).difference(steps):
                self._discard(self.checkpoint(step))

    def rewind_metrics(self, step: int) -> list[dict[str, Any]]:
        """Drop the lines after `step`, which will be taken again, and return the others."""
        kept = [row for row in self.metrics() if row["step"] <= step]
        atomic.write_text(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in kept))
        return kept

    def append_metrics(self, row: dict[str, Any], durable: bool) -> None:
        path = self.path / METRICS
        with atomic.explaining_failure(path), path.open("ab") as file:
            file.write(json.dumps(row, allow_nan=False).encode() + b"\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def metrics(self) -> Iterator[dict[str, Any]]:
        if (self.path / METRICS).exists():
            with (self.path / METRICS).open("rb") as file:
                for line in file:
                    try:
                        yield json.loads(line)
                    except ValueError:
                        return  # the line that a kill cut short

    def finish(
        self, record: RunRecord, write_outputs: Callable[[Path], None], results: dict[str, Any]
    ) -> None:
        """Move in what `write_outputs` puts in the folder it is given, then record the results."""
        staging = self.path / f".outputs{atomic.PARTIAL}"
        try:
            with atomic.explaining_failure(self.path):
                staging.mkdir()
                write_outputs(staging)
                outputs = sorted(staging.iterdir())
                record = dataclasses.replace(record, files=[path.name for path in outputs])
                write_record(self.path, record)
                for path in outputs:
                    atomic.move(path, self.path / path.name)
                write_record(self.path, dataclasses.replace(record, results=results))
        finally:
            atomic.remove(staging)
        self.tidy()

    def tidy(self) -> None:
        """Remove what a finished run no longer needs."""
        with atomic.explaining_failure(self.path):
            self._remove_partial_files()
            self._discard(self.path / _CHECKPOINTS)

    def _discard(self, folder: Path) -> None:
        """Rename before deleting, so that half a checkpoint is never taken for a whole one."""
        if folder.exists():
            doomed = folder.with_name(f".{folder.name}{atomic.PARTIAL}")
            folder.rename(doomed)
            atomic.remove(doomed)

    def _remove_partial_files(self) -> None:
        for folder in (self.path, self.path / _CHECKPOINTS):
            for path in list(folder.glob(f".*{atomic.PARTIAL}")):
                atomic.remove(path)

    def _is_empty(self) -> bool:
        return all(p.name == _LOCK or p.match(f".*{atomic.PARTIAL}") for p in self.path.iterdir())
