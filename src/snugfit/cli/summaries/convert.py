"""What `convert` prints."""

import shlex
from collections.abc import Iterator, Sequence

from snugfit.cli.summaries import table
from snugfit.cli.terminal import printable
from snugfit.hardware import format_size
from snugfit.verbs.convert import ConvertResult
from snugfit.verbs.convert.mapping import MappedTensor

_WIDTH = 96


def summary(result: ConvertResult) -> Iterator[str]:
    if result.mapping:
        titles = ("tensor", "type", "shape", "cut", "stage", "from")
        rows = [titles, *map(_row, result.mapping)]
        yield from table(row if result.layout else (*row[:3], row[-1]) for row in rows)
        yield ""
    action = f"Wrote {printable(result.output)}" if result.output else "Would write"
    yield f"{action}: {result.family}, {result.tensors:,} tensors, {format_size(result.bytes)}."
    if result.layout:
        sizes = {"TP": result.tp, "PP": result.pp, "VPP": result.vpp, "EP": result.ep}
        layout = [f"{name}={size}" for name, size in sizes.items()]
        layout += [f"ETP={result.etp}"] if result.etp != result.tp else []
        layout += [f"layers {','.join(map(str, result.layers))}"] if result.layers[1:] else []
        yield f"Format {result.layout}, {result.names} names, {', '.join(layout)}."
        yield "\nMegatron-LM loads it with:\n"
        yield printable(_wrapped(result.megatron_args))


def _row(tensor: MappedTensor) -> tuple[str, ...]:
    shape, stages = " x ".join(map(str, tensor.shape)), ",".join(map(str, tensor.stages))
    sources = ", ".join(tensor.sources) or "zeros"
    return tensor.name, tensor.dtype, shape, tensor.split or "-", stages or "-", sources


def _wrapped(words: Sequence[str]) -> str:
    """Ready to paste into a shell, with each value beside its flag."""
    options: list[str] = []
    for word in map(shlex.quote, words):
        if word.startswith("--"):
            options.append(word)
        else:
            options[-1] += f" {word}"
    lines = [" "]
    for option in options:
        if len(lines[-1]) + len(option) > _WIDTH:
            lines.append(" ")
        lines[-1] += f" {option}"
    return " \\\n".join(lines)
