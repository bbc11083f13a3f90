"""`convert`: rewrite a checkpoint for Megatron or for Hugging Face."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.checkpoints.output import Output
from snugfit.commands.cli.tables import table
from snugfit.commands.cli.terminal import printable
from snugfit.conversion.megatron.converting import Conversion
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.mapping import MappedTensor, list_mapping
from snugfit.conversion.megatron.record import is_untouched_output
from snugfit.hardware import format_size
from snugfit.options.convert import ConvertOptions
from snugfit.progress import log


@dataclass(frozen=True)
class ConvertResult:
    output: str | None  # None for a dry run
    to: str
    family: str
    tensors: int
    bytes: int  # of the files that hold tensors
    # The rest of these are None, or empty, unless the output is Megatron's.
    layout: str | None = None
    names: str | None = None
    tp: int | None = None
    pp: int | None = None
    vpp: int | None = None
    ep: int | None = None
    etp: int | None = None
    layers: tuple[int, ...] = ()
    megatron_args: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    mapping: tuple[MappedTensor, ...] = ()  # only for a dry run


def convert(options: ConvertOptions) -> ConvertResult:
    output = None
    if options.output is not None:
        output = Output(Path(options.output), options.overwrite, is_untouched_output)
        output.check(options.inputs)
    conversion = Conversion(options)
    source, model, layout = conversion.source, conversion.model, conversion.layout
    tensors, size = conversion.tensors, conversion.size
    result = ConvertResult(None, options.to, model.family.model_type, len(tensors), size)
    if layout:
        result = _with_layout(result, conversion, layout)
    if output:
        output.check(source.folders, size)
    if output is None or options.dry_run:
        return replace(result, mapping=list_mapping(source, tensors, model, layout))
    with output.writing() as partial:
        conversion.write(partial)
    loading = conversion.loading_arguments(output.path.resolve()).words if layout else []
    return replace(result, output=str(output.path), megatron_args=(*result.megatron_args, *loading))


def _with_layout(result: ConvertResult, conversion: Conversion, layout: Layout) -> ConvertResult:
    arguments = conversion.model_arguments(layout)
    for caveat in arguments.caveats:
        log.warning("%s", caveat)
    return replace(
        result,
        layout=layout.format,
        names=layout.names,
        tp=layout.tp,
        pp=layout.pp,
        vpp=layout.vpp,
        ep=layout.ep,
        etp=layout.expert_tp,
        layers=layout.layers_per_chunk(conversion.model),
        megatron_args=tuple(arguments.words),
        caveats=tuple(arguments.caveats),
    )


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
