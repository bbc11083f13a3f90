"""`export`: a model in another tool's format, read back and compared with its source."""

import json
from dataclasses import dataclass
from pathlib import Path

from snugfit import hardware, ops
from snugfit.errors import SnugfitError
from snugfit.files.documents import check_version, write_config
from snugfit.files.output import Output
from snugfit.model import choose_device
from snugfit.model.opening import open_model
from snugfit.options.export import ExportOptions
from snugfit.progress import log
from snugfit.verbs.export import bitsandbytes, compressed_tensors, dense, peft
from snugfit.verbs.export.card import write_card
from snugfit.verbs.export.check import Check, check_export
from snugfit.verbs.export.target import Source, Target, TypeShare

_MANIFEST, _VERSION = "snugfit_export.json", 1
_SMALL_FILES_BYTES = 64 << 20  # the largest tokenizers take half of this


@dataclass(frozen=True)
class ExportResult:
    output: str
    format: str
    files: list[str]
    bytes: int
    types: list[TypeShare]
    notes: list[str]  # what a user of the export should know; each is also logged as a warning
    check: Check | None
    peak_memory_bytes: int


@ops.releasing_buffers()
def export(options: ExportOptions) -> ExportResult:
    path, device = Path(options.output).expanduser(), choose_device(options.device)
    output = Output(path, options.overwrite, _is_earlier)
    output.check([str(options.model)])
    source = Source(open_model(options.model), options)
    target = _target(source)
    needed = sum(each.nbytes for each in target.tensors()) + _SMALL_FILES_BYTES
    output.check([source.stored.base.folder], needed)
    for note in target.notes:
        log.warning("%s", note)

    with output.writing() as partial:
        if not options.is_one_file:
            partial.mkdir()
        target.write(partial)
        check = check_export(target, partial, device) if options.verify is not False else None
        if not options.is_one_file:
            write_card(partial, target, check)
            names = sorted(file.name for file in partial.iterdir())
            manifest = {"version": _VERSION, "format": options.format, "files": names}
            write_config(partial / _MANIFEST, manifest)
    files = [path] if options.is_one_file else sorted(path.iterdir())
    return ExportResult(
        output=str(path),
        format=str(options.format),
        files=[file.name for file in files],
        bytes=sum(file.stat().st_size for file in files),
        types=target.types(),
        notes=target.notes,
        check=check,
        peak_memory_bytes=hardware.peak_memory(),
    )


def _target(source: Source) -> Target:
    options, outline = source.options, source.stored.outline
    general = {"hf": dense.HuggingFace, "pytorch": dense.StateDict, "peft": peft.Peft}
    if options.format in general:
        return general[options.format](source)
    if not outline.native:
        raise SnugfitError(
            f"--format {options.format} is not supported for {outline.architecture}, which runs "
            "through Transformers; use --format hf, pytorch or peft."
        )
    if options.format == "bitsandbytes":
        return bitsandbytes.Bitsandbytes(source)
    if options.format == "compressed-tensors":
        return compressed_tensors.CompressedTensors(source)
    from snugfit.verbs.export.gguf import lora, model  # the `gguf` package is slow to import

    return lora.GgufLora(source) if options.adapter_only else model.GgufModel(source)


def _is_earlier(path: Path) -> bool:
    """A GGUF file, or a folder that holds nothing but what an export put there."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
        manifest = json.loads((path / _MANIFEST).read_bytes())
        check_version(manifest, _VERSION, path / _MANIFEST)
        written = {_MANIFEST, ".DS_Store", *manifest["files"]}
        return all(file.name in written for file in path.iterdir())
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False
