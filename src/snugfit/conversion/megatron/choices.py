"""The layout that the options ask for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.checkpoints.plan_file import read_plan
from snugfit.conversion.megatron.architecture import Architecture
from snugfit.conversion.megatron.layout import Layout, check_layout
from snugfit.options.convert import ConvertOptions
from snugfit.progress import log

_SAME_NAME = ("tp", "pp", "vpp", "ep", "etp", "layers", "vision_layers", "audio_layers")


def choose_layout(options: ConvertOptions, model: Architecture, source: Layout | None) -> Layout:
    layout = Layout(names="local")
    if model.towers:
        layout = replace(layout, format="legacy", vocab_multiple=1)
    elif source:
        layout = replace(layout, format=source.format, names=source.names)
    given: dict[str, Any] = {"format": options.layout}
    given |= {name: getattr(options, name) for name in (*_SAME_NAME, "names", "vocab_multiple")}
    if options.plan:
        plan = read_plan(Path(options.plan))
        given |= {"tp": plan.tp, "pp": plan.pp, "vpp": plan.vpp, "ep": plan.ep}
        given["layers"] = plan.layers_per_chunk
        if not model.towers:
            layout = replace(layout, names="te")  # as in the arguments that `plan` prints
        if not plan.fits:
            log.warning("%s predicts that this layout does not fit its hardware.", options.plan)
    layout = replace(layout, **{name: value for name, value in given.items() if value is not None})
    check_layout(model, layout)
    if options.names is None and layout.format == "legacy" and not model.towers:
        log.warning(
            "Writing %s key names. Megatron loads the wrong kind without an error, "
            "so keep the --transformer-impl below, or choose with --names.",
            layout.names,
        )
    return layout
