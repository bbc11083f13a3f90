"""Opening a Megatron checkpoint, with the config that it carries or is given."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import read_json, write_config
from snugfit.checkpoints.hub import CONFIG, TOKENIZER_FILES, find_model, weight_files
from snugfit.checkpoints.quantization_config import KEY as QUANTIZATION
from snugfit.checkpoints.streaming.safetensors_files import read_safetensors
from snugfit.conversion.companions import check_companions, copy_companions
from snugfit.conversion.megatron import keys
from snugfit.conversion.megatron.behaviour import differences_from_args, differences_from_config
from snugfit.conversion.megatron.folder import read_args, read_iteration
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.model import read_megatron_spec, towers_of
from snugfit.conversion.megatron.record import HF_FOLDER, UNCONVERTED, read_record
from snugfit.conversion.megatron.stored_args import check_args, config_from_args
from snugfit.conversion.megatron.tensor_map import TensorMap, Tensors
from snugfit.conversion.opened import OpenedCheckpoint, check_tensors
from snugfit.errors import SnugfitError
from snugfit.families.multimodal import IMAGE, PROJECTOR
from snugfit.families.spec import ModelSpec
from snugfit.progress import log

# Parts that training may freeze and leave out of its checkpoints.
_TOWERS = (IMAGE, PROJECTOR, "audio_encoder.", "text_decoder.")


def own_folder(iteration: Path) -> Path | None:
    """Where `convert` left the config, if it wrote this checkpoint or the one it grew from."""
    root = iteration.resolve().parent
    return root / HF_FOLDER if read_record(root) and (root / HF_FOLDER / CONFIG).is_file() else None


def open_megatron(
    iteration: Path,
    hf_config: str | None = None,
    fallback: ModelSpec | None = None,
    *,
    complete: bool = True,
) -> OpenedCheckpoint:
    """The config is the first of: `hf_config`, the checkpoint's own, `fallback`, its `args`.

    With `complete` the result must be a usable model: a missing tower comes from `hf_config`, and
    the config must compute what was trained. Without, only the tensors that it holds matter.
    """
    own, args = own_folder(iteration), read_args(iteration)
    given = find_model(hf_config, weights=False).folder if hf_config else None
    companions, derived = [], None
    if folder := given or own:
        model = _described_in(folder)
        has_tokenizer = any((folder / name).is_file() for name in TOKENIZER_FILES)
        companions = [own, folder] if own and not has_tokenizer else [folder]
    elif fallback:
        model = fallback
    else:
        derived = _derived_config(args, iteration)
        model = read_megatron_spec(derived, f"{iteration}, args")
    check_args(args, model, iteration)
    if given and own and not args:
        _check_heads(model, _described_in(own), iteration)
    tensor_map = TensorMap(model)
    shapes = tensor_map.megatron_shapes()
    stored, layout = read_iteration(iteration, model, shapes)
    if layout.format == "torch_dist" and (spec := args.get("transformer_impl")):
        # A dense model's keys are the same under either spec.
        layout = replace(layout, names="local" if spec == "local" else "te")
    tensors = keys.unpadded(model, stored)

    record = read_record(own.parent) if own else None
    original, spellings = tensor_map.usual_spelling(_weights_in(given) if complete else {})
    original, unconverted = tensor_map.set_aside(original)
    if own and (own / UNCONVERTED).is_file():
        unconverted = read_safetensors([own / UNCONVERTED])
    for tower in _TOWERS:
        names = [name for name in shapes if name.startswith(tower)]
        if names and not any(name.startswith(tower) for name in tensors):
            if complete:
                converted = tensor_map.to_megatron.apply(original)
                tensors |= _borrowed(tower, names, converted, iteration, given)
            else:
                shapes = {name: shapes[name] for name in shapes if not name.startswith(tower)}
    check_tensors(iteration, tensors, shapes)
    if embedding := stored.get(keys.embedding_name(model)):
        rows = embedding.shape[0]
        tokens = rows - _most_padding(args, layout)  # at least
        if own and record and rows == record.padded_vocabulary:
            written = _described_in(own).vocab_size
            # A config that was derived from `args` counts the padding too, and has no tokenizer.
            tokens = written if any(own.glob("tokenizer*")) else min(tokens, written)
        if model.vocab_size < tokens:
            raise SnugfitError(
                f"{iteration} has {rows:,} embedding rows and the config {model.vocab_size:,}, "
                "which is more than padding explains; give --hf-config a folder whose config.json "
                "has the right vocab_size."
            )
    if complete:
        _check_behaviour(iteration, args, model, own)
        for each in companions:
            check_companions(each)
    vocabularies = {keys.embedding_name(model), keys.head_name(model)}
    return OpenedCheckpoint(
        folders=[iteration, *filter(None, [own, given])],
        stored=tensors,
        tensors=tensors,
        write_companions=functools.partial(_write_companions, companions, derived),
        tensor_map=tensor_map,
        unconverted=unconverted,
        spellings=record.spellings if record else spellings,
        layout=layout,
        padded={name: stored[name] for name in vocabularies & stored.keys() & tensors.keys()},
    )


def _described_in(folder: Path) -> ModelSpec:
    return read_megatron_spec(read_json(folder / CONFIG), str(folder / CONFIG))


def _check_heads(given: ModelSpec, own: ModelSpec, where: Path) -> None:
    """A wrong head count can give the right shapes, but would misread the interleaved QKV."""
    wanted, found = (
        [model.family.num_heads, *(tower.num_heads for tower in towers_of(model).values())]
        for model in (own, given)
    )
    if wanted != found:
        raise SnugfitError(
            f"{where} was written with the attention heads {wanted}, but --hf-config has {found}; "
            "give this model's config, or none."
        )


def _check_behaviour(where: Path, args: dict[str, Any], model: ModelSpec, own: Path | None) -> None:
    differences = differences_from_args(args, model)
    if own and not args:  # no trainer saved it, so it is still the model that was converted
        differences = differences_from_config(_described_in(own), model)
    if differences:
        raise SnugfitError(
            f"{where} was made with {'; '.join(differences)}. That changes the logits: give "
            "--hf-config a folder whose config.json agrees, and edit the output's if you mean to."
        )


def _write_companions(folders: list[Path], derived: dict[str, Any] | None, target: Path) -> None:
    if derived:
        write_config(target / CONFIG, derived)
    for folder in folders:
        copy_companions(folder, target)
    config = read_json(target / CONFIG)
    if config.pop(QUANTIZATION, None):  # Megatron's weights are dense
        write_config(target / CONFIG, config)


def _derived_config(args: dict[str, Any], iteration: Path) -> dict[str, Any]:
    if (config := config_from_args(args)) is None:
        raise SnugfitError(
            f"{iteration} carries no config; give the Hugging Face model's folder as --hf-config."
        )
    log.warning(
        "%s is read as %s, going by its args, and has no tokenizer; --hf-config supplies both.",
        *(iteration, config["model_type"]),
    )
    return config


def _weights_in(folder: Path | None) -> Tensors:
    try:
        is_dense = folder and not read_json(folder / CONFIG).get(QUANTIZATION)
        return read_safetensors(weight_files(folder)) if folder and is_dense else {}
    except SnugfitError:
        return {}  # they may be absent, or Git LFS pointers: usually nothing needs them


def _borrowed(
    tower: str, names: list[str], converted: Tensors, where: Path, given: Path | None
) -> Tensors:
    if absent := [name for name in names if name not in converted]:
        raise SnugfitError(
            f"{where} lacks all of {tower}*, such as {absent[0]!r}; "
            "give the original folder, with its weights, as --hf-config."
        )
    log.warning("%s lacks %s*, which is taken from %s.", where, tower, given)
    return {name: converted[name] for name in names}


def _most_padding(args: dict[str, Any], layout: Layout) -> int:
    multiple, tp = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    multiple = multiple if isinstance(multiple, int) else layout.vocab_multiple
    return multiple * (tp if isinstance(tp, int) else layout.tp) - 1
