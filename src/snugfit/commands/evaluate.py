"""`snugfit eval`: score models on the same data, one in memory at a time."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from snugfit import ops
from snugfit.checkpoints.output import Output
from snugfit.commands.cli.tables import number, table
from snugfit.commands.report.comparison import render_comparison
from snugfit.commands.report.kinds import is_comparison
from snugfit.commands.report.page import shareable
from snugfit.hardware import format_size
from snugfit.inference.evaluation import Score, score_models
from snugfit.model import choose_device
from snugfit.model.opening import open_model
from snugfit.options.evaluate import EvalOptions
from snugfit.training.distributed.launch import launch, needs_launching
from snugfit.training.distributed.process_group import ProcessGroup, expected_group, joined

_REMEDY = "try again, with fewer processes if memory was short"


@dataclass(frozen=True)
class EvalResult:
    models: list[Score]


@ops.releasing_buffers()
def evaluate(options: EvalOptions) -> EvalResult:
    device = choose_device(options.device)
    group = expected_group(options.processes, device)
    if needs_launching(group):
        return launch(group, evaluate, options.with_listed_rows(), _REMEDY)
    with joined(group, device, _REMEDY):
        return group.broadcast(_evaluate(options, group))


def _evaluate(options: EvalOptions, group: ProcessGroup) -> EvalResult:
    report = None
    if options.report and group.is_rank_0:
        report = Output(Path(options.report), options.overwrite, is_comparison)
        report.check(options.inputs)
    if not options.generate:
        options.warn_of_unused(["max_new_tokens", "batch_size"], "without --generate")
    stored = [open_model(name) for name in options.paths("models")]
    scores = score_models(options, stored, group)
    if report:
        data = ", ".join(map(shareable, options.paths("data"))) or "the given rows"
        quantizations = [each.quantization for each in stored]
        page = render_comparison([asdict(each) for each in scores], quantizations, data)
        with report.writing() as path:
            path.write_text(page, encoding="utf-8", errors="replace")
    return EvalResult(scores)


def summary(result: EvalResult) -> Iterator[str]:
    quality = []
    for scored in result.models:
        row = {"model": scored.model, "loss": _with_error(scored.loss, ".4f", scored.loss_error)}
        row["perplexity"] = number(scored.perplexity, ".5g")
        if len(result.models) > 1:
            row |= {
                "loss change": _with_error(scored.loss_change, "+.4f", scored.loss_change_error),
                "perplexity change": number(scored.perplexity_change, "+.2%"),
                "KL": number(scored.kl, ".4f"),
                "top-1": number(scored.top1_agreement, ".1%"),
            }
        if any(each.kl is None for each in result.models):
            row["bits/byte"] = number(scored.bits_per_byte, ".4f")
        if scored.accuracy is not None:
            row |= {"accuracy": f"{scored.accuracy:.1%}", "stopped": number(scored.stopped, ".1%")}
        if any(each.left_out for each in result.models):
            row["examples"] = f"{scored.examples:,} ({scored.truncated:,} cut)"
            row["left out"] = f"{scored.skipped:,}"
        row |= {
            "tokens": f"{scored.tokens:,}",
            "size": format_size(scored.bytes),
            "bits": number(scored.bits_per_weight, ".2f"),
            "memory": format_size(scored.peak_memory_bytes),
            "prompt tokens/s": f"{scored.tokens_per_second:,.0f}",
            "new tokens/s": number(scored.generated_tokens_per_second, ",.1f"),
        }
        quality.append(row)
    # A column for each model: there are more figures than a terminal has room for side by side.
    yield from table([key, *(row[key] for row in quality)] for key in quality[0])


def _with_error(value: float | None, style: str, error: float | None) -> str:
    return number(value, style) + (f" +/- {error:.4f}" if error else "")
