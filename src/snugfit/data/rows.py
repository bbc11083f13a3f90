"""One source's records as conversations or raw texts, with each fault traced to its line."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice

from snugfit.data.answers import Ambiguous, Rejected
from snugfit.data.columns import DataColumns, PreferredColumns
from snugfit.data.conversation import Conversation
from snugfit.data.examples import Summary
from snugfit.data.readers import Opened
from snugfit.data.readers.records import BadRow, SourceRecord
from snugfit.data.shapes import NoSuchColumn, RecordShape
from snugfit.errors import SnugfitError

_SAMPLE_RECORDS = 32


class RowReader:
    """Judges a source's shape by its first sound records."""

    def __init__(self, data: Opened, columns: DataColumns, needs_answers: bool) -> None:
        assert data.records is not None
        self.name, self._unit = data.name, data.unit
        self._first, sample = [], []
        for record in islice(data.records, 10_000):
            self._first.append(record)
            if not isinstance(record.fields, BadRow) and record.fields:
                sample.append(record.fields)
            if len(sample) == _SAMPLE_RECORDS:
                break
        self.records = chain(self._first, data.records)
        try:
            self.shape = RecordShape(data.name, sample, columns, needs_answers) if sample else None
        except NoSuchColumn:
            if not isinstance(columns, PreferredColumns):
                raise
            self.shape = RecordShape(data.name, sample, DataColumns(), needs_answers)

    def sample(self) -> Iterator[Conversation | str]:
        for record in self._first:
            with suppress(BadRow, Rejected, Ambiguous):
                yield self.read(record)

    def read(self, record: SourceRecord) -> Conversation | str:
        if isinstance(record.fields, BadRow):
            raise record.fields
        if self.shape is None:
            raise BadRow("it has no usable fields")
        return self.shape.read(record.fields)

    def place(self, record: SourceRecord) -> str:
        return f"{self.name}, {self._unit} {record.number}"


@contextmanager
def counting_faults(place: str, summary: Summary, skip_bad_rows: bool) -> Iterator[None]:
    """A fault in the row at `place` stops the command, or is counted where it may be skipped."""
    try:
        yield
    except Rejected:
        summary.rejected += 1
    except Ambiguous as doubt:
        raise SnugfitError(f"{place}: {doubt}.") from None
    except BadRow as fault:
        if not skip_bad_rows:
            raise SnugfitError(f"{place}: {fault}; repair it, or pass --skip-bad-rows.") from None
        summary.bad_rows += 1
        summary.first_fault = summary.first_fault or f"{place}: {fault}"
        if summary.bad_rows <= 3:
            summary.note(f"{place}: {fault}; skipped.")
