"""`export`: a model in another tool's format, read back and compared with its source."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snugfit import hardware, ops
from snugfit.checkpoints.base_model import remember_base
from snugfit.checkpoints.export_note import NOTE, AdapterBase, ExportNote, read_export_note
from snugfit.checkpoints.hub import model_identity
from snugfit.checkpoints.output import Output
from snugfit.commands.cli.check import describe_check
from snugfit.commands.cli.tables import table
from snugfit.commands.cli.terminal import one_line
from snugfit.conversion import bitsandbytes, compressed_tensors, dense, peft
from snugfit.conversion.card import write_card
from snugfit.conversion.check import check_export
from snugfit.conversion.target import Source, Target, TypeShare
from snugfit.errors import SnugfitError
from snugfit.hardware import format_size
from snugfit.inference.fidelity import Check
from snugfit.model import choose_device
from snugfit.model.opening import open_model
from snugfit.options.export import ExportOptions
from snugfit.progress import log

_SMALL_FILES_BYTES = 64 << 20  # the largest tokenizers take half of this


@dataclass(frozen=True)
class ExportResult:
    output: str
    format: str
    files: list[str]
    bytes: int
    types: list[TypeShare]
    notes: list[str]  # what a user of the export should know; each is also logged as a warning
    calibration_tokens: int
    check: Check | None
    peak_memory_bytes: int


@ops.releasing_buffers()
def export(options: ExportOptions) -> ExportResult:
    path, device = Path(options.output).expanduser(), choose_device(options.device)
    output = Output(path, options.overwrite, lambda found: _is_earlier(found, options))
    output.check(options.inputs)
    stored = open_model(options.model)
    output.check(stored.folders)
    target = _target(Source(stored, options, device))
    options.warn_of_unused_reading()
    if not target.calibrated:
        unused = (
            ["calibration_tokens", "method"] if options.method == "gptq" else ["calibration_tokens"]
        )
        if options.verify is False or target.source.text.own is not None:
            unused.append("data")  # not even for the check
        options.warn_of_unused(unused, "where nothing is calibrated")
    needed = sum(each.nbytes for each in target.tensors()) + _SMALL_FILES_BYTES
    output.check(needed_bytes=needed)
    for note in target.notes:
        log.warning("%s", note)

    with output.writing() as partial:
        if not options.is_one_file:
            partial.mkdir()
        target.write(partial)
        check = check_export(target, partial) if options.verify is not False else None
        if not options.is_one_file:
            for name, file in stored.licences.items():
                shutil.copyfile(file, partial / name)
            write_card(partial, target, check)
            _note(target.source, partial).write(partial)
    files = [path] if options.is_one_file else sorted(path.iterdir())
    return ExportResult(
        output=str(path),
        format=str(options.format),
        files=[file.name for file in files],
        bytes=sum(file.stat().st_size for file in files),
        types=target.types(),
        notes=target.notes,
        calibration_tokens=target.calibrated.tokens if target.calibrated else 0,
        check=check,
        peak_memory_bytes=hardware.peak_memory(),
    )


def _target(source: Source) -> Target:
    options, info = source.options, source.stored.info
    general = {"hf": dense.HuggingFace, "pytorch": dense.StateDict, "peft": peft.Peft}
    if options.format in general:
        return general[options.format](source)
    if not info.native:
        raise SnugfitError(
            f"--format {options.format} is not supported for {info.architecture}, which runs "
            "through Transformers; use --format hf, pytorch or peft."
        )
    if options.format == "bitsandbytes":
        return bitsandbytes.Bitsandbytes(source)
    if options.format == "compressed-tensors":
        return compressed_tensors.CompressedTensors(source)
    from snugfit.conversion.gguf import (
        lora,  # the `gguf` package is slow to import
        model,  # the `gguf` package is slow to import
    )

    return lora.GgufLora(source) if options.adapter_only else model.GgufModel(source)


def _note(source: Source, folder: Path) -> ExportNote:
    stored, base = source.stored, None
    if source.options.format == "peft":
        base = AdapterBase(model_identity(stored.base.folder), stored.base_bits, stored.precision)
        if not stored.base.revision:
            remember_base(base.identity, stored.base.folder)
    names = sorted(file.name for file in folder.iterdir())
    return ExportNote(str(source.options.format), names, stored.is_fine_tuned, base)


def _is_earlier(path: Path, options: ExportOptions) -> bool:
    """A GGUF model or LoRA, as is to be written, or a folder of nothing but an export."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(1024)
        is_lora = re.search(rb"(?s)general\.type.{12}adapter", head) is not None
        return head.startswith(b"GGUF") and options.is_one_file and is_lora == options.adapter_only
    note = read_export_note(path)
    return note is not None and all(
        file.name in (NOTE, ".DS_Store", *note.files) for file in path.iterdir()
    )


def summary(result: ExportResult) -> Iterator[str]:
    yield one_line(f"Wrote {result.output} ({result.format}, {format_size(result.bytes)}).")
    yield from table(
        [
            ("type", "tensors", "weights", "bits"),
            *(
                (each.type, str(each.tensors), f"{each.weights:,}", f"{each.bits_per_weight:.2f}")
                for each in result.types
            ),
        ]
    )
    if result.calibration_tokens:
        yield f"Calibrated on {result.calibration_tokens:,} tokens."
    yield from describe_check(result.check) if result.check else ["Not read back (--no-verify)."]
