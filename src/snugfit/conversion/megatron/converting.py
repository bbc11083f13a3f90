"""One conversion: work out every output file from headers alone, then copy, then read it back."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import read_json, write_config
from snugfit.checkpoints.hub import CONFIG
from snugfit.checkpoints.plan_file import read_plan
from snugfit.checkpoints.streaming.copying import FilePlan, write_files
from snugfit.checkpoints.streaming.lazy import LazyTensor, same_bits
from snugfit.checkpoints.streaming.safetensors_files import plan_safetensors, plan_shards
from snugfit.conversion.hugging_face import open_hugging_face
from snugfit.conversion.megatron.arguments import Arguments, megatron_arguments
from snugfit.conversion.megatron.folder import find_iteration, plan_checkpoint
from snugfit.conversion.megatron.layout import Layout, check_layout
from snugfit.conversion.megatron.model import towers_of
from snugfit.conversion.megatron.opening import open_megatron
from snugfit.conversion.megatron.record import HF_FOLDER, UNCONVERTED, ConvertRecord, contents
from snugfit.conversion.megatron.tensor_map import Tensors
from snugfit.conversion.opened import OpenedCheckpoint
from snugfit.errors import SnugfitError
from snugfit.families.spec import ModelSpec
from snugfit.operators.patterns import matches
from snugfit.options.convert import ConvertOptions
from snugfit.progress import log

_LAYOUT_OPTIONS = ("tp", "pp", "vpp", "ep", "etp", "layers", "vision_layers", "audio_layers")
_SAMPLED_ROWS = 5


class Conversion:
    def __init__(self, options: ConvertOptions) -> None:
        self.source = source = _open(options)
        assert source.tensor_map
        self._tensor_map, self.model = source.tensor_map, source.tensor_map.model
        self.layout: Layout | None = None  # None if the output is Hugging Face's
        if options.to == "megatron":
            self.layout = _choose_layout(options, self.model, source.layout)
            self.tensors, self._files = self._plan_megatron(self.layout)
        else:
            self.tensors, self._files = self._plan_hugging_face()
        self.size = sum(file.size for file in self._files.values())

    def model_arguments(self, layout: Layout) -> Arguments:
        return megatron_arguments(self.model, layout, _main_dtype(self.tensors))

    def loading_arguments(self, folder: Path) -> Arguments:
        arguments = Arguments()
        if not towers_of(self.model) and any((folder / HF_FOLDER).glob("tokenizer*")):
            arguments.add(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=folder / HF_FOLDER)
        # Without the second, a wrong path would start training from random weights.
        arguments.add(load=folder, exit_on_missing_checkpoint=True)
        return arguments

    def write(self, folder: Path) -> None:
        source, layout = self.source, self.layout
        companions = folder / HF_FOLDER if layout else folder
        companions.mkdir(parents=True)
        source.write_companions(companions)
        if source.layout:
            _update_dtype(companions / CONFIG, _main_dtype(source.tensors))
        write_files({folder / name: file for name, file in self._files.items()}, "Converting")
        rows = layout.padded_vocabulary(self.model) if layout else None
        ConvertRecord(contents(folder), source.spellings, rows).write(folder)
        _read_back(folder, source)

    def _plan_megatron(self, layout: Layout) -> tuple[Tensors, dict[str, FilePlan]]:
        tensors = self.source.as_megatron()
        files = plan_checkpoint(self.model, layout, tensors | self.source.padded)
        if aside := self.source.unconverted:
            files[place := f"{HF_FOLDER}/{UNCONVERTED}"] = plan_safetensors(aside)
            log.info(
                "Megatron has no place for %d tensors, such as %s; %s keeps them for the way back.",
                *(len(aside), min(aside), place),
            )
        return tensors, files

    def _plan_hugging_face(self) -> tuple[Tensors, dict[str, FilePlan]]:
        source, form = self.source, self._tensor_map.form
        lacking = [
            part
            for part in form.unconverted()
            if source.layout and not any(matches(name, [part]) for name in source.unconverted)
        ]
        if lacking and form.needs_unconverted():
            raise SnugfitError(
                f"{source.folders[0]} lacks {' and '.join(lacking)}, which Megatron does not "
                "train; give the original folder, with its weights, as --hf-config."
            )
        if lacking and form.config.get("num_nextn_predict_layers"):
            log.warning(
                "The output has no layers for multi-token prediction; "
                "--hf-config takes them from the original folder."
            )
        tensors = source.as_hugging_face() | source.unconverted
        tensors = self._tensor_map.original_spelling(tensors, source.spellings)
        return tensors, plan_shards(tensors)


def _open(options: ConvertOptions) -> OpenedCheckpoint:
    if iteration := find_iteration(Path(options.source)):
        return open_megatron(iteration, str(options.hf_config) if options.hf_config else None)
    source = open_hugging_face(str(options.source))
    if options.hf_config:
        raise SnugfitError(f"--hf-config is for a Megatron source; {options.source} is not one.")
    return source


def _choose_layout(options: ConvertOptions, model: ModelSpec, source: Layout | None) -> Layout:
    layout, towers = Layout(names="local"), towers_of(model)
    if towers:
        layout = replace(layout, format="legacy", vocab_multiple=1)
    elif source:
        layout = replace(layout, format=source.format, names=source.names)
    given: dict[str, Any] = {name: getattr(options, name) for name in _LAYOUT_OPTIONS}
    given.update(format=options.layout, names=options.names, vocab_multiple=options.vocab_multiple)
    if options.plan:
        plan = read_plan(Path(options.plan))
        given.update(tp=plan.tp, pp=plan.pp, vpp=plan.vpp, ep=plan.ep, layers=plan.layers_per_chunk)
        if not towers:
            layout = replace(layout, names="te")  # as in the arguments that `plan` prints
        if not plan.fits:
            log.warning("%s predicts that this layout does not fit its hardware.", options.plan)
    layout = replace(layout, **{name: value for name, value in given.items() if value is not None})
    check_layout(model, layout)
    if options.names is None and layout.format == "legacy" and not towers:
        log.warning(
            "Writing %s key names. Megatron loads the wrong kind without an error, "
            "so keep the --transformer-impl below, or choose with --names.",
            layout.names,
        )
    return layout


def _main_dtype(tensors: Tensors) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    return sizes.most_common(1)[0][0]


def _update_dtype(path: Path, dtype: str) -> None:
    """Training may have changed the dtype, and Transformers rounds the weights to the config's."""
    config = read_json(path)
    harmless = None, "float32", dtype
    if keys := [key for key in ("dtype", "torch_dtype") if config.get(key) not in harmless]:
        log.info("The weights are %s, so the config now says so.", dtype)
        write_config(path, config | dict.fromkeys(keys, dtype))


def _read_back(folder: Path, source: OpenedCheckpoint) -> None:
    """Compare every name, shape and dtype, and some rows of each tensor. `diff` reads all rows."""
    iteration = find_iteration(folder)
    written = open_megatron(iteration) if iteration else open_hugging_face(str(folder))
    both_megatron = iteration is not None and source.layout is not None
    wanted, found = (
        (each.tensors if both_megatron else each.as_hugging_face()) | each.unconverted
        for each in (source, written)
    )
    for name in wanted | found:
        if name not in wanted or name not in found or not _agree(wanted[name], found[name]):
            raise SnugfitError(
                f"{name!r} did not read back as it was written, so nothing was kept; "
                "check the disk, and that the source is not being changed."
            )


def _agree(wanted: LazyTensor, found: LazyTensor) -> bool:
    if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
        return False
    if wanted.is_computed:  # a row of a merged tensor costs as much as all of it
        return True
    if len(wanted.shape) < 2 or not wanted.nbytes:
        return same_bits(wanted, found)
    rows = {(wanted.shape[0] - 1) * step // (_SAMPLED_ROWS - 1) for step in range(_SAMPLED_ROWS)}
    return all(same_bits(wanted.select(0, row), found.select(0, row)) for row in rows)
