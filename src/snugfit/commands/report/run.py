"""The report of a run, `report.html`."""

from collections.abc import Mapping, Sequence
from typing import Any

from snugfit.checkpoints.adapter import LoraAdapter
from snugfit.checkpoints.run import RunRecord
from snugfit.commands.report import charts
from snugfit.commands.report.page import render, shareable


def render_run(
    record: RunRecord,
    results: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
    adapter: LoraAdapter | None,
) -> str:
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
        heat=charts.heat_map(update_sizes(adapter)) if adapter and adapter.matrices else None,
    )


def update_sizes(adapter: LoraAdapter) -> dict[str, float]:
    """Each layer's ‖ΔW‖. As ‖BA‖² = Σ (BᵀB ∘ AAᵀ), no full-size matrix is needed."""
    return {
        name: adapter.settings.scale_of(name)
        * ((b.T @ b) * (a @ a.T)).sum().clamp(min=0).sqrt().item()
        for name, (a, b) in adapter.matrices.items()
    }
