"""The peers of `snugfit quantize`. Each writes its weights, dequantized, as a plain model folder.

    python benchmarks/quantizers.py NAME MODEL_FOLDER WORK_FOLDER OUTPUT [SETTING...]

It prints the bits of a weight and the seconds that quantizing took. This file does not import
Snugfit, since llm-compressor pins its own Transformers and so needs a venv of its own.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def linears(model):
    modules = model.model.layers.named_modules(prefix="model.layers")
    return {name: each for name, each in modules if isinstance(each, torch.nn.Linear)}


def bitsandbytes(model, _work):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def rounded(weight):
        packed = quantize_4bit(weight.float(), quant_type="nf4", compress_statistics=True)
        return dequantize_4bit(*packed)

    return {name: rounded(each.weight) for name, each in linears(model).items()}, 4.127


def torchao(model, _work):
    """Its best setting without data: HQQ's search for the scale."""
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    config = IntxWeightOnlyConfig(
        torch.int4, PerGroup(32), intx_choose_qparams_algorithm="hqq_scale_only"
    )
    quantize_(model.model.layers, config)
    return {name: each.weight.dequantize() for name, each in linears(model).items()}, 4.5


def llm_compressor(model, work, group, symmetry, observer="mse", dtype=None, batch="4"):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoTokenizer

    # Emulated, bf16 takes several times as long.
    dtype = dtype or ("bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32")
    symmetric = symmetry == "symmetric"
    weights = QuantizationArgs(
        num_bits=4, group_size=int(group), symmetric=symmetric, observer=observer
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    windows = torch.tensor(json.loads((work / "calibration.json").read_text()))
    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows]
    oneshot(
        model=model.to(getattr(torch, dtype)),
        processor=AutoTokenizer.from_pretrained(model.name_or_path),
        dataset=torch.utils.data.DataLoader(rows, batch_size=int(batch)),
        recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
    )
    bits = 4 + (16 if symmetric else 20) / int(group)
    return {name: each.weight.data for name, each in linears(model).items()}, bits


def llama_cpp(model, work, kind):
    """`original.gguf` is in the work folder. `--pure` keeps every layer in the one type."""
    import gguf

    def run(*words):
        subprocess.run(list(map(str, words)), check=True, capture_output=True)

    source, matrix, target = (work / f"{name}.gguf" for name in ("original", "imatrix", kind))
    threads = torch.get_num_threads()
    if not matrix.exists():
        text = work / "calibration.txt"
        run(
            "llama-imatrix",
            "-m",
            source,
            "-f",
            text,
            "-o",
            matrix,
            "-c",
            512,
            "-t",
            threads,
            "--no-ppl",
        )
    run(
        "llama-quantize",
        "--pure",
        "--imatrix",
        matrix,
        "--token-embedding-type",
        "f16",
        source,
        target,
        kind,
        threads,
    )
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(target).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    weights, size = {}, 0
    for name in linears(model):
        tensor = stored[f"{names.get_name(name)}.weight"]
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj", "k_proj")):  # llama.cpp pairs neighbouring channels for RoPE
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2)
        weights[name], size = values.flatten(0, -2), size + int(tensor.n_bytes)
    return weights, 8 * size / sum(each.numel() for each in weights.values())


def main():
    name, source, work, output, *settings = sys.argv[1:]
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers log to stdout
    if name == "llm_compressor":
        import llmcompressor  # noqa: F401 (so that importing it is not timed)
    started = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    weights, bits = globals()[name](model, Path(work), *settings)
    seconds = time.perf_counter() - started
    plain = AutoModelForCausalLM.from_pretrained(source)
    for key, weight in weights.items():
        plain.get_submodule(key).weight.data = weight.float()
    plain.save_pretrained(output)
    for path in Path(source).glob("*token*"):
        shutil.copyfile(path, Path(output, path.name))
    print(json.dumps({"bits_per_weight": bits, "seconds": seconds}), file=answer, flush=True)


if __name__ == "__main__":
    main()
