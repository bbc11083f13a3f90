"""From a Hugging Face folder to a model, one tensor at a time, and back."""

import dataclasses
import math
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import torch
from torch import nn

from snugfit.checkpoints.bitsandbytes import is_bitsandbytes
from snugfit.checkpoints.checkpoint import Checkpoint
from snugfit.checkpoints.documents import read_json, write_config
from snugfit.checkpoints.hub import CONFIG, SMALL_FILES, TOKENIZER_FILES, licence_files
from snugfit.checkpoints.quantization_config import KEY, read_quantization
from snugfit.checkpoints.weights import Weights, Whole, refuse_mismatch
from snugfit.errors import SnugfitError, install_line
from snugfit.families import find_family, read_spec
from snugfit.families.spec import ModelSpec
from snugfit.model.base import LanguageModel, ModelInfo
from snugfit.model.decoder import Decoder
from snugfit.model.layers import Linear, Matrix, frozen
from snugfit.model.saved_modules import EMBEDDING, HEAD
from snugfit.ops.specs import Packed, Precision
from snugfit.options.method import BASE_BITS, Method
from snugfit.progress import log, progress


def read_model_info(folder: Path) -> ModelInfo:
    """Describe a model from its config alone, refusing one that could not be loaded."""
    if spec := decoder_spec(folder):
        info = Decoder(spec).info
    else:
        from snugfit.model import fallback

        info = fallback.read_model_info(folder)
    if not (quantization := read_quantization(folder)):
        return info
    packed = quantization.tensors.values()
    rest = info.parameters - sum(math.prod(each.shape) for each in packed)
    size = sum(each.scheme.nbytes(each.matrix) for each in packed)
    return dataclasses.replace(info, packed_bytes=size + rest * info.stored_dtype.itemsize)


def load_model(
    folder: Path,
    method: Method = "lora",
    precision: Precision = "fp32",
    device: torch.device | str = "cpu",
    each_block: Callable[[str, nn.Module], None] | None = None,
    base_bits: int | None = None,
) -> LanguageModel:
    """Load a model in eval mode, ready to be trained by `method`.

    `qlora` and `lora` freeze everything, with the blocks' linear layers in `base_bits` or else in
    the method's own. `full` makes every weight a trainable fp32 one. A model that is quantized
    already stays as it is stored. Our own decoder calls `each_block` with each block's name and
    module, as soon as that is loaded.
    """
    spec, checkpoint = decoder_spec(folder), Checkpoint(folder)
    bits = base_bits or BASE_BITS[method]
    if checkpoint.quantized:
        if method == "full":
            raise SnugfitError(f"{folder} is quantized, so its weights cannot be trained.")
        bits = 16
    model: LanguageModel
    if spec:
        model = _load_decoder(spec, checkpoint, bits, torch.device(device), folder, each_block)
    else:
        from snugfit.model import fallback

        model = fallback.load(folder, bits, checkpoint).to(device)
        log.warning(
            "%s runs through Transformers, which is slower and takes more memory than Snugfit's "
            "own decoder.",
            model.info.architecture,
        )
    model.precision = precision
    return model.eval()


def save_model(
    model: LanguageModel, base_folder: Path, folder: Path, whole: Whole = torch.Tensor.detach
) -> None:
    """Write a fully trained model into `folder`, which the caller then moves into place."""
    model.save_weights(folder, whole)
    for name in {*SMALL_FILES, *TOKENIZER_FILES, *(x.name for x in licence_files(base_folder))}:
        if (base_folder / name).is_file():
            shutil.copyfile(base_folder / name, folder / name)
    config = read_json(base_folder / CONFIG) | {"tie_word_embeddings": model.info.tied}
    config |= dict.fromkeys(config.keys() & {"torch_dtype"} | {"dtype"}, "float32")
    write_config(folder / CONFIG, dict(sorted(config.items())))


def decoder_spec(folder: Path) -> ModelSpec | None:
    """None for an architecture that is left to Transformers."""
    path = folder / CONFIG
    values = read_json(path)
    architecture = values.get("model_type")
    if not isinstance(architecture, str):
        raise SnugfitError(f"{path} names no model_type.")
    native = find_family(values).native
    if read_quantization(folder) or (native and is_bitsandbytes(values, path)):
        del values[KEY]
    if foreign := values.get(KEY) or values.get("quantization"):
        method = foreign.get("quant_method") if isinstance(foreign, dict) else None
        raise SnugfitError(
            f"{folder} is already quantized, by {method or 'another tool'}, which Snugfit cannot "
            f"read for {architecture}; use the 16-bit model that it was made from."
        )
    if native:
        return read_spec(values, str(path))
    if find_spec("transformers") is None:
        raise SnugfitError(
            f"Snugfit's own decoder does not run the architecture {architecture!r}; "
            f"to use Transformers for it, run: {install_line('transformers')}"
        )
    return None


def checked_skeleton(spec: ModelSpec, checkpoint: Checkpoint, folder: Path) -> Decoder:
    """A decoder with no weights yet, whose tensors are exactly the checkpoint's."""
    weights = checkpoint.weights
    if spec.tied and HEAD in weights.entries and not _drop_tied_copy(weights):
        log.warning("The config ties the head to the embedding, but they differ: keeping both.")
        spec = dataclasses.replace(spec, tied=False)
    model = Decoder(spec)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    _check_tensors(shapes, checkpoint, folder)
    return model


def _load_decoder(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    bits: int,
    device: torch.device,
    folder: Path,
    each_block: Callable[[str, nn.Module], None] | None,
) -> Decoder:
    model = checked_skeleton(spec, checkpoint, folder)
    names = [name for name, _ in model.named_parameters()]
    with progress("Loading", len(names), "tensor") as advance:
        for prefix, own in groupby(names, lambda name: ".".join(name.split(".")[:3])):
            for name in own:
                _load_tensor(model, name, checkpoint, bits, device)
                advance()
            if each_block and prefix.startswith("model.layers."):
                each_block(prefix, model.get_submodule(prefix))
    return model


def _load_tensor(
    model: Decoder, name: str, checkpoint: Checkpoint, bits: int, device: torch.device
) -> None:
    owner, _, attribute = name.rpartition(".")
    module, weights = model.get_submodule(owner), checkpoint.weights
    is_trained = bits == 32
    if checkpoint.is_packed(name):
        packed = checkpoint.read(name)
        assert isinstance(module, Matrix) and isinstance(packed, Packed)
        module.hold(packed, device)
    elif bits < 16 and isinstance(module, Linear) and attribute == "weight":
        module.quantize(weights.map(name).to(device), bits, name)
    elif name == EMBEDDING and not model.info.tied and not is_trained:
        weights.check(name)  # it stays in its file, whatever the device: a batch needs few rows
        tensor, model.model.embed_tokens.release = weights.map_releasably(name)
        module.weight = frozen(tensor)
    else:
        tensor = weights.read(name).to(device)
        if is_trained or tensor.ndim == 1:
            tensor = tensor.float()
        setattr(module, attribute, nn.Parameter(tensor, is_trained))


def _drop_tied_copy(weights: Weights) -> bool:
    """Some checkpoints store a tied matrix twice, or only as the head."""
    entries = weights.entries
    if EMBEDDING in entries and not torch.equal(weights.map(HEAD), weights.map(EMBEDDING)):
        return False
    entries.setdefault(EMBEDDING, entries.pop(HEAD))
    return True


def _check_tensors(
    shapes: dict[str, tuple[int, ...]], checkpoint: Checkpoint, folder: Path
) -> None:
    # Older checkpoints carry RoPE's `inv_freq`, which follow from the config.
    found_shapes = checkpoint.shapes
    stored = {name for name in found_shapes if not name.endswith("rotary_emb.inv_freq")}
    refuse_mismatch(folder, shapes.keys() - stored, stored - shapes.keys())
    for name, shape in shapes.items():
        if not checkpoint.is_packed(name):
            checkpoint.weights.dtype(name)
        if (found := found_shapes[name]) != shape:
            raise SnugfitError(
                f"{folder}: tensor {name!r} has shape {list(found)}, "
                f"but {CONFIG} implies {list(shape)}."
            )
