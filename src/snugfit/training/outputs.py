"""The files of a finished run: its weights and its report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snugfit.checkpoints.adapter import Adapter, write_adapter
from snugfit.checkpoints.run import RunRecord
from snugfit.checkpoints.run_folder import REPORT
from snugfit.checkpoints.weights import Whole
from snugfit.commands.report.page import render_report
from snugfit.model import LanguageModel, extract_adapter, save_model


def write_outputs(
    folder: Path,
    model: LanguageModel,
    base_folder: Path,
    record: RunRecord,
    results: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
    whole: Whole,
) -> None:
    sizes = {}
    if record.method == "full":
        save_model(model, base_folder, folder, whole)
    else:
        adapter = extract_adapter(model, record.base.name, record.base.revision, whole)
        write_adapter(folder, adapter)
        sizes = update_sizes(adapter)
    page = render_report(record, results, metrics, sizes)
    (folder / REPORT).write_text(page, encoding="utf-8", errors="replace")


def update_sizes(adapter: Adapter) -> dict[str, float]:
    """Each layer's ‖ΔW‖. As ‖BA‖² = Σ (BᵀB ∘ AAᵀ), no full-size matrix is needed."""
    return {
        name: adapter.settings.scale_of(name)
        * ((b.T @ b) * (a @ a.T)).sum().clamp(min=0).sqrt().item()
        for name, (a, b) in adapter.matrices.items()
    }
