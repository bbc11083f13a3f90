"""The one way in for data: examples for training and evaluation, prompts for generation."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from snugfit.errors import SnugfitError
from snugfit.options import DEFAULT_MAX_LENGTH
from snugfit.progress import log, progress
from snugfit.text import cache
from snugfit.text.codec import Codec
from snugfit.text.columns import Columns, PreferredColumns
from snugfit.text.conversation import Conversation, trimmed
from snugfit.text.encoding import Encoder, Lengths
from snugfit.text.examples import Examples, Summary
from snugfit.text.readers import Opened, Rows, Source, opened
from snugfit.text.readers.characters import SURROGATE, lines
from snugfit.text.readers.records import BadRow, Record
from snugfit.text.shapes import NoSuchColumn, Shape
from snugfit.text.splits import Split, choose_split

_DETECTED = Columns()
_SAMPLE_RECORDS = 32


def load_examples(
    sources: Source | Sequence[Source],
    codec: Codec,
    columns: Columns = _DETECTED,
    max_length: int | None = None,
    skip_bad_rows: bool = False,
    limit: int | None = None,
    *,
    split: Split = "train",
    window: int = DEFAULT_MAX_LENGTH,
) -> Examples:
    """Read and tokenize files, folders or iterables of dicts, and log what was found.

    Without `max_length`, conversations are whole, and raw text is in windows of `window` tokens.
    `split` is what to read of a folder that has several.
    """
    lengths = _lengths(max_length, window, codec.context_length)
    _check_limit(limit)
    expanded = choose_split(sources, split, _warn)
    files = [source for source in expanded if isinstance(source, Path)]
    path = None
    if len(files) == len(expanded):
        path = cache.cache_path(files, (codec.identity, columns, lengths, skip_bad_rows, limit))

    examples = cache.read_cached(path) if path else None
    if examples is not None:
        log.info("Reusing the tokens of an earlier run.")
    else:
        summary = Summary(max_length=max_length)
        with cache.writing(path) as writer:
            encoder = Encoder(codec, writer, summary, lengths, limit)
            _encode(expanded, encoder, columns, summary, skip_bad_rows)
            if summary.too_long and not lengths.cuts and not (skip_bad_rows and writer.count):
                raise SnugfitError(_past_the_context(summary, writer.count, lengths.conversation))
            if not writer.count:
                raise SnugfitError(_why_empty(files, summary, lengths.conversation))
            examples = writer.finish(summary)
    _report(examples)
    return examples


def read_prompts(
    sources: Source | Sequence[Source],
    columns: Columns = _DETECTED,
    skip_bad_rows: bool = False,
    limit: int | None = None,
) -> list[Conversation]:
    """A text file's lines, a table's prompts, or conversations up to their last answer."""
    _check_limit(limit)
    prompts: list[Conversation] = []
    name, summary = "The data", Summary()
    for source in choose_split(sources, "test", _warn):
        with opened(source, columns, _warn) as data:
            name = data.name
            found = _prompts(data, columns, summary, skip_bad_rows)
            prompts += islice(found, limit and limit - len(prompts))
    _warn_of(summary)
    if not prompts:
        raise SnugfitError(f"{name} holds no prompts.")
    return prompts


def _lengths(max_length: int | None, window: int, context: int | None) -> Lengths:
    if max_length is None:
        return Lengths(min(window, context or window), context or sys.maxsize, cuts=False)
    if max_length < 2:
        raise SnugfitError(f"--max-length must be at least 2, not {max_length}.")
    return Lengths(max_length, max_length, cuts=True)


def _encode(
    sources: list[Path | Rows],
    encoder: Encoder,
    columns: Columns,
    summary: Summary,
    skip_bad_rows: bool,
) -> None:
    sizes = [source.stat().st_size if isinstance(source, Path) else 0 for source in sources]
    with progress("Tokenizing", sum(sizes) or None, "B" if any(sizes) else "row") as advance:
        for source in sources:
            if encoder.full:
                break
            with opened(source, columns, summary.note) as data:
                shown = 0
                steps = (
                    _encode_prose(data, encoder, summary)
                    if data.prose is not None
                    else _encode_records(data, encoder, columns, summary, skip_bad_rows)
                )
                for step in steps:
                    done = data.bytes_read() if any(sizes) else step
                    advance(max(done - shown, 0))
                    shown = max(done, shown)
        encoder.flush()


def _encode_prose(data: Opened, encoder: Encoder, summary: Summary) -> Iterator[int]:
    assert data.prose is not None
    _extend(summary.shapes, ["raw text"])
    line = 1
    for chunk in encoder.add_prose(data.prose):
        if not chunk.isascii() and (damaged := SURROGATE.search(chunk)):
            line += chunk.count("\n", 0, damaged.start())
            raise SnugfitError(f"{data.name}, line {line}: a damaged character; save it as UTF-8.")
        line += chunk.count("\n")
        yield line


def _encode_records(
    data: Opened, encoder: Encoder, columns: Columns, summary: Summary, skip_bad_rows: bool
) -> Iterator[int]:
    """Yields the count of records now and then, for the progress bar."""
    shape, records = _detect(data, columns, needs_answers=True)
    for count, (number, fields) in enumerate(records, 1):
        place = f"{data.name}, {data.unit} {number}"
        try:
            encoder.add(_read(shape, fields), place)
        except BadRow as fault:
            _skip_or_stop(f"{place}: {fault}", summary, skip_bad_rows)
        if encoder.full:
            break
        if count % 64 == 0:
            yield count
    if shape is None:
        summary.note(f"{data.name} holds no examples.")
    else:
        _extend(summary.shapes, [shape.name])
        _extend(summary.used, shape.used)
        _extend(summary.unused, shape.unused)


def _skip_or_stop(fault: str, summary: Summary, skip_bad_rows: bool) -> None:
    if not skip_bad_rows:
        raise SnugfitError(f"{fault}; repair it, or pass --skip-bad-rows.") from None
    summary.bad_rows += 1
    summary.first_fault = summary.first_fault or fault
    if summary.bad_rows <= 3:
        summary.note(f"{fault}; skipped.")


def _prompts(
    data: Opened, columns: Columns, summary: Summary, skip_bad_rows: bool
) -> Iterator[Conversation]:
    if data.prose is not None:
        texts = (trimmed(line) for _, line in lines(data.prose, data.name))
        yield from (Conversation([{"role": "user", "content": text}]) for text in texts if text)
        return
    shape, records = _detect(data, columns, needs_answers=False)
    for number, fields in records:
        try:
            item = _read(shape, fields)
            if isinstance(item, str):
                item = Conversation([{"role": "user", "content": trimmed(item)}])
            while item.messages and item.messages[-1]["role"] == "assistant":
                item.messages.pop()
            if not item.messages:
                raise BadRow("it has no prompt")
        except BadRow as fault:
            _skip_or_stop(f"{data.name}, {data.unit} {number}: {fault}", summary, skip_bad_rows)
        else:
            yield item


def _detect(
    data: Opened, columns: Columns, needs_answers: bool
) -> tuple[Shape | None, Iterator[Record]]:
    """The shape, judged by the first sound records, and all the records."""
    assert data.records is not None
    first, sample = [], []
    for record in islice(data.records, 10_000):
        first.append(record)
        if not isinstance(record.fields, BadRow) and record.fields:
            sample.append(record.fields)
        if len(sample) == _SAMPLE_RECORDS:
            break
    try:
        shape = Shape(data.name, sample, columns, needs_answers) if sample else None
    except NoSuchColumn:
        if not isinstance(columns, PreferredColumns):
            raise
        shape = Shape(data.name, sample, _DETECTED, needs_answers)
    return shape, chain(first, data.records)


def _read(shape: Shape | None, fields: Mapping[str, Any] | BadRow) -> Conversation | str:
    if isinstance(fields, BadRow):
        raise fields
    if shape is None:
        raise BadRow("it has no usable fields")
    return shape.read(fields)


def _past_the_context(summary: Summary, kept: int, context: int) -> str:
    skipping = "--skip-bad-rows to leave them out or " if kept else ""
    return (
        f"{summary.too_long:,} of {summary.too_long + kept:,} examples are too long for the "
        f"model's context of {context:,} tokens, the first at {summary.first_too_long}; shorten "
        f"them, or pass {skipping}--max-length {context} to cut them."
    )


def _why_empty(files: list[Path], summary: Summary, max_length: int) -> str:
    name = str(files[0]) if len(files) == 1 else "the data"
    if summary.too_long:
        return (
            f"No example in {name} has room for its answer within the maximum length of "
            f"{max_length:,} tokens; raise --max-length."
        )
    if summary.bad_rows:
        return f"Every row of {name} is broken, as at {summary.first_fault}."
    return f"{name} holds no examples." if len(files) == 1 else "The data holds no examples."


def _report(examples: Examples) -> None:
    summary = examples.summary
    level = logging.WARNING if summary.unused else logging.INFO
    log.log(level, "%s examples: %s.", f"{len(examples):,}", summary.describe())
    _warn_of(summary)


def _warn_of(summary: Summary) -> None:
    for message in (*summary.notes, *summary.left_out()):
        _warn(message)


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise SnugfitError(f"--limit must be at least 1, not {limit}.")


def _extend(names: list[str], more: list[str]) -> None:
    names[:] = dict.fromkeys(names + more)


def _warn(message: str) -> None:
    log.warning("%s", message)
