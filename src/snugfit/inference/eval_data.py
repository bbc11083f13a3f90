"""The data of `eval`, as each model's tokens."""

import itertools
from collections.abc import Iterator

from snugfit.data import DataColumns, Examples, Tokenizer, load_examples
from snugfit.errors import SnugfitError
from snugfit.model.opening import StoredModel
from snugfit.options.evaluate import EvalOptions


def read_data(options: EvalOptions, stored: list[StoredModel]) -> list[tuple[Tokenizer, Examples]]:
    """The first run supplies the defaults for all models, so that all see the same examples."""
    usages = (each.usage for each in stored if each.usage)
    usage = next((each for each in usages if each.columns is not None), None)
    columns = DataColumns.from_options(options, usage.columns if usage else None)
    context = _shortest_context(options, stored)
    length = options.max_length or (usage.max_length if usage else None)
    if length and context:
        length = min(length, context)
    sources = [options.data] * len(stored)
    if isinstance(options.data, Iterator):  # it can be read only once
        sources = list(itertools.tee(options.data, len(stored)))
    data: list[tuple[Tokenizer, Examples]] = []
    read: dict[str, Examples] = {}  # so that the notes on the data are not repeated for each model
    for each, source in zip(stored, sources, strict=True):
        tokenizer = each.tokenizer()
        tokenizer.context_length = context
        if (key := repr(tokenizer.identity)) not in read:
            read[key] = load_examples(
                source,
                tokenizer,
                columns,
                length,
                options.skip_bad_rows,
                options.limit,
                split="test",
            )
        examples = read[key]
        if options.generate and examples.kind == "text":
            raise SnugfitError("--generate needs prompts with answers, and this data is raw text.")
        data.append((tokenizer.suited_to(examples), examples))
    return data


def _shortest_context(options: EvalOptions, stored: list[StoredModel]) -> int | None:
    contexts = {each.name: n for each in stored if (n := each.info.context_length)}
    for name, context in contexts.items():
        if options.max_length and options.max_length > context:
            raise SnugfitError(
                f"--max-length {options.max_length:,} is past the context length of {name}, "
                f"{context:,}."
            )
    return min(contexts.values(), default=None)
