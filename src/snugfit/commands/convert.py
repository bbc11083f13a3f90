"""`convert`: work out every output file from headers alone, then copy, then read it back."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.checkpoints.documents import read_json, write_config
from snugfit.checkpoints.hub import CONFIG
from snugfit.checkpoints.output import Output
from snugfit.checkpoints.streaming.copying import FilePlan, write_files
from snugfit.checkpoints.streaming.safetensors_files import plan_safetensors, plan_shards
from snugfit.commands.cli.tables import table
from snugfit.commands.cli.terminal import printable
from snugfit.conversion.checkpoint import Checkpoint, Tensors
from snugfit.conversion.hugging_face import open_hugging_face, original_spelling
from snugfit.conversion.megatron.architecture import Architecture
from snugfit.conversion.megatron.arguments import Arguments, megatron_arguments
from snugfit.conversion.megatron.choices import choose_layout
from snugfit.conversion.megatron.folder import find_iteration, plan_checkpoint
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.mapping import MappedTensor, list_mapping
from snugfit.conversion.megatron.opening import check_unconverted, open_megatron
from snugfit.conversion.megatron.read_back import read_back
from snugfit.conversion.megatron.record import (
    HF_FOLDER,
    UNCONVERTED,
    Record,
    contents,
    is_untouched_output,
)
from snugfit.conversion.megatron.tensors.family import Family
from snugfit.errors import SnugfitError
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
    source = _open(options)
    model, family = source.model, source.family
    assert model and family
    layout = choose_layout(options, model, source.layout) if options.to == "megatron" else None
    tensors, files = _plan(source, model, family, layout)
    size = sum(file.size for file in files.values())
    result = ConvertResult(None, options.to, model.family, len(tensors), size)
    if layout:
        result = _with_layout(result, model, layout, tensors)
    if output:
        output.check(source.folders, size)
    if output is None or options.dry_run:
        return replace(result, mapping=list_mapping(source, tensors, model, layout))
    with output.writing() as partial:
        _write(partial, source, model, layout, files)
    words = result.megatron_args + _loading(output.path.resolve(), model) if layout else ()
    return replace(result, output=str(output.path), megatron_args=words)


def _open(options: ConvertOptions) -> Checkpoint:
    if iteration := find_iteration(Path(options.source)):
        return open_megatron(iteration, str(options.hf_config) if options.hf_config else None)
    source = open_hugging_face(str(options.source))
    if options.hf_config:
        raise SnugfitError(f"--hf-config is for a Megatron source; {options.source} is not one.")
    return source


def _plan(
    source: Checkpoint, model: Architecture, family: Family, layout: Layout | None
) -> tuple[Tensors, dict[str, FilePlan]]:
    if layout is None:
        if source.layout:
            check_unconverted(source, model, family)
        tensors = source.as_hugging_face() | source.unconverted
        tensors = original_spelling(family, tensors, source.spellings)
        return tensors, plan_shards(tensors)
    tensors = source.as_megatron()
    files = plan_checkpoint(model, layout, tensors | source.padded)
    if aside := source.unconverted:
        files[place := f"{HF_FOLDER}/{UNCONVERTED}"] = plan_safetensors(aside)
        log.info(
            "Megatron has no place for %d tensors, such as %s; %s keeps them for the way back.",
            *(len(aside), min(aside), place),
        )
    return tensors, files


def _write(
    folder: Path,
    source: Checkpoint,
    model: Architecture,
    layout: Layout | None,
    files: dict[str, FilePlan],
) -> None:
    companions = folder / HF_FOLDER if layout else folder
    companions.mkdir(parents=True)
    source.write_companions(companions)
    if source.layout:
        _state_dtype(companions / CONFIG, _main_dtype(source.tensors))
    write_files({folder / name: file for name, file in files.items()}, "Converting")
    rows = layout.padded_vocabulary(model) if layout else None
    Record(contents(folder), source.spellings, rows).write(folder)
    read_back(folder, source)


def _main_dtype(tensors: Tensors) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    return sizes.most_common(1)[0][0]


def _state_dtype(path: Path, dtype: str) -> None:
    """Training may have changed it, and Transformers rounds the weights to the config's."""
    config = read_json(path)
    harmless = None, "float32", dtype
    if keys := [key for key in ("dtype", "torch_dtype") if config.get(key) not in harmless]:
        log.info("The weights are %s, so the config now says so.", dtype)
        write_config(path, config | dict.fromkeys(keys, dtype))


def _with_layout(
    result: ConvertResult, model: Architecture, layout: Layout, tensors: Tensors
) -> ConvertResult:
    arguments = megatron_arguments(model, layout, _main_dtype(tensors))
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
        layers=layout.layers_per_chunk(model),
        megatron_args=tuple(arguments.words),
        caveats=tuple(arguments.caveats),
    )


def _loading(folder: Path, model: Architecture) -> tuple[str, ...]:
    arguments = Arguments()
    if not model.towers and any((folder / HF_FOLDER).glob("tokenizer*")):
        arguments.add(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=folder / HF_FOLDER)
    # Without the second, a wrong path would start training from random weights.
    arguments.add(load=folder, exit_on_missing_checkpoint=True)
    return tuple(arguments.words)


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
