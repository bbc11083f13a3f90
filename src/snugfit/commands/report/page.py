"""`report.html`: one file with no script, which loads nothing."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from snugfit.checkpoints.run import RunRecord
from snugfit.commands.report import charts
from snugfit.hardware import format_duration, format_size
from snugfit.options.method import describe_method


def shareable(name: str) -> str:
    """A report gets passed around, and an absolute path tells of its author's machine."""
    return Path(name).name if Path(name).is_absolute() else name


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("snugfit.commands", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=format_size, duration=format_duration, method=describe_method, shell=shlex.join
    )
    environment.filters.update(shareable=shareable, words=shlex.split)
    return environment.get_template(template).render(frame=charts, **values)


def render_report(
    record: RunRecord,
    results: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
    update_sizes: Mapping[str, float],
) -> str:
    """`update_sizes` is each adapted layer's ‖ΔW‖, and empty for a run without adapters."""

    def column(key: str) -> list[tuple[int, float | None]]:
        return [(row["step"], row[key]) for row in metrics if key in row]

    held_out = [(0, results["eval_loss_before"]), *column("eval_loss")]
    speed = [(row["step"], row["tokens"] / row["seconds"]) for row in metrics]
    memory = [(row["step"], row["memory_bytes"] / 2**20) for row in metrics]
    plotted = [
        charts.line_chart("Loss", {"training": column("loss"), "held-out": held_out}),
        charts.line_chart("Learning rate", {"rate": column("lr")}),
        charts.line_chart("Gradient norm", {"before clipping": column("grad_norm")}),
        charts.line_chart("Tokens per second", {"speed": speed}),
        charts.line_chart("Memory, MiB", {"resident after the step": memory}),
    ]
    return render(
        "page.html",
        record=record,
        data=record.data
        | {"files": list(map(shareable, record.data["files"])), "files_from_run": None},
        results=results,
        charts=plotted,
        heat=charts.heat_map(update_sizes) if update_sizes else None,
    )
