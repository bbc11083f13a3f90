"""Opening a Hugging Face model, a run or a quantized folder."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import read_json, write_config
from snugfit.checkpoints.hub import ADAPTER_CONFIG, CONFIG, find_model, licence_files, weight_files
from snugfit.checkpoints.quantization_config import KEY as QUANTIZATION
from snugfit.checkpoints.quantization_config import read_quantization
from snugfit.checkpoints.run import is_run
from snugfit.checkpoints.streaming.lazy import computed, same_bits
from snugfit.checkpoints.streaming.safetensors_files import read_safetensors
from snugfit.conversion.checkpoint import Checkpoint, Tensors, check_tensors
from snugfit.conversion.companions import check_companions, copy_companions
from snugfit.conversion.megatron.architecture import Architecture, read_architecture
from snugfit.conversion.megatron.tensors import describe
from snugfit.conversion.megatron.tensors.family import Family, matches
from snugfit.errors import SnugfitError
from snugfit.operators import Rename, Tie

_HEAD_TOO, _HEAD_ONLY = "head_too", "head_only"  # how a tied model may be stored
_REMEMBERED = 3  # merged tensors: those of one QKV


def open_hugging_face(name: str, *, strict: bool = True) -> Checkpoint:
    """Without `strict`, any tensors of any family will do."""
    folder = Path(name) if is_run(Path(name)) else find_model(name).folder
    is_plain = not is_run(folder) and not (folder / ADAPTER_CONFIG).is_file()
    if is_plain and read_quantization(folder) is None:
        config, stored = read_json(folder / CONFIG), read_safetensors(weight_files(folder))
        checkpoint = Checkpoint(
            [folder], stored, stored, functools.partial(copy_companions, folder)
        )
    else:
        config, checkpoint = _merged(name, folder)
    for each in checkpoint.folders if strict else ():
        check_companions(each)
    if strict and config.get(QUANTIZATION):
        raise SnugfitError(f"{name} is quantized by another tool; dequantize it first.")
    try:
        model = read_architecture(config, str(folder / CONFIG))
        family = describe(model)
        tensors, spellings = usual_spelling(model, family, checkpoint.stored)
    except SnugfitError:
        if strict:
            raise
        return checkpoint
    if strict and model.tied and family.head in tensors:
        raise SnugfitError(
            f"{name}: {family.head!r} differs from {family.embedding!r}, though the config ties "
            "them; set tie_word_embeddings to false."
        )
    tensors, unconverted = set_aside(family, tensors)
    if strict:
        check_tensors(name, tensors, family.shapes)
    return replace(
        checkpoint,
        tensors=tensors,
        model=model,
        family=family,
        unconverted=unconverted,
        spellings=spellings,
    )


def usual_spelling(
    model: Architecture, family: Family, stored: Tensors
) -> tuple[Tensors, list[str]]:
    spellings = family.spellings_of(stored)
    tensors = family.from_spelling(spellings).apply(stored)
    if model.tied and family.head in tensors:
        if family.embedding not in tensors:
            spellings.append(_HEAD_ONLY)
            tensors[family.embedding] = tensors.pop(family.head)
        elif same_bits(tensors[family.head], tensors[family.embedding]):
            spellings.append(_HEAD_TOO)
            del tensors[family.head]
    return tensors, spellings


def original_spelling(family: Family, tensors: Tensors, spellings: list[str]) -> Tensors:
    if family.head not in tensors and _HEAD_TOO in spellings:
        tensors = Tie(family.embedding, family.head).apply(tensors)
    if family.head not in tensors and _HEAD_ONLY in spellings:
        tensors = Rename(family.embedding, family.head).apply(tensors)
    return family.from_spelling(spellings).revert(tensors)


def set_aside(family: Family, tensors: Tensors) -> tuple[Tensors, Tensors]:
    """What Megatron has a place for, and what it has not."""
    patterns = family.derived + family.unconverted
    aside = {name: tensor for name, tensor in tensors.items() if matches(name, patterns)}
    return {name: tensor for name, tensor in tensors.items() if name not in aside}, aside


def _merged(name: str, folder: Path) -> tuple[dict[str, Any], Checkpoint]:
    from snugfit.data.portable import save_tokenizer
    from snugfit.model.merging import Merged
    from snugfit.model.opening import open_model

    opened = open_model(name)
    merged = Merged(opened)
    stored = computed(merged.layout, merged.read, _REMEMBERED)

    def write_companions(target: Path) -> None:
        save_tokenizer(opened.tokenizer(), opened.base.folder, target)
        write_config(target / CONFIG, merged.config)
        for path in licence_files(opened.base.folder):
            shutil.copyfile(path, target / path.name)

    return merged.config, Checkpoint([folder, opened.base.folder], stored, stored, write_companions)
