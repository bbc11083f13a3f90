"""What `info` prints."""

from collections.abc import Iterator

from snugfit.cli.summaries import number, table
from snugfit.hardware import format_size
from snugfit.verbs.info import InfoResult


def summary(result: InfoResult) -> Iterator[str]:
    rows = [
        ("snugfit", f"{result.version} (Python {result.python}, PyTorch {result.torch})"),
        ("cpu", result.cpu),
        ("free memory", format_size(result.free_memory_bytes)),
        *(
            (f"cuda:{index}", f"{gpu.name}, {format_size(gpu.memory_bytes)}")
            for index, gpu in enumerate(result.gpus)
        ),
        ("device", result.device),
        ("kernels", result.kernels_detail),
        ("precision", f"{result.precision} for a 4- or 8-bit base"),
    ]
    if model := result.model:
        sizes = (f"{format_size(size)} with {name}" for name, size in model.weight_bytes.items())
        rows += [
            ("model", model.name + (f" at {model.revision[:12]}" if model.revision else "")),
            ("architecture", f"{model.architecture}, run by {model.runs_on}"),
            ("parameters", f"{model.parameters:,} in {model.dtype}"),
            ("shape", f"{model.layers} layers, width {model.width}, {model.vocabulary:,} tokens"),
            ("context", number(model.context_length, ",")),
            ("targets", ", ".join(model.targets)),
            ("weights", ", ".join(sizes)),
        ]
        if model.quantization:
            schemes = (f"{count} in {scheme}" for scheme, count in model.quantization.items())
            rows.append(("quantized", ", ".join(schemes)))
        elif model.bitsandbytes:
            rows.append(("quantized", "bitsandbytes' NF4"))
    if adapter := result.adapter:
        size = f"{adapter.parameters:,} parameters in {adapter.layers} layers"
        rows.append(("adapter", f"rank {adapter.rank}, alpha {adapter.alpha:g}, {size}"))
    if run := result.run:
        state = f"{run.results['steps']:,} steps" if run.results else "unfinished (see --resume)"
        rows.append(("run", f"{run.method} on {run.base} in {run.precision}, {state}"))
        rows.append(("base bits", str(run.base_bits)))
        if run.results and run.results["eval_loss_after"] is not None:
            losses = (number(run.results[f"eval_loss_{when}"]) for when in ("before", "after"))
            rows.append(("held-out loss", " -> ".join(losses)))
    yield from table(rows)
