"""`plan`: the fastest ways to train a model that fit the hardware. It imports no PyTorch."""

import dataclasses
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from snugfit.errors import SnugfitError
from snugfit.files import atomic
from snugfit.files.documents import is_document
from snugfit.files.output import Output
from snugfit.files.plan import FORMAT, VERSION
from snugfit.options.plan import PlanOptions
from snugfit.planning.search import Planner
from snugfit.planning.strategy import Strategy
from snugfit.report.kinds import is_plan_report
from snugfit.verbs.plan.commands import Launcher
from snugfit.verbs.plan.remedies import cpu_remedy, remedies
from snugfit.verbs.plan.request import read_request


@dataclass(frozen=True)
class PlanResult:
    format: str
    version: int
    model: str
    parameters: int
    method: str
    base_bits: int
    precision: str
    batch_size: int
    max_length: int
    device: str
    devices: int
    memory_bytes: int  # of each device
    usable_memory_bytes: int  # what a stage's peak and reserve may come to
    profiled: bool
    strategies: list[Strategy]  # the fastest that fit, or else the nearest to fitting
    remedies: list[str]  # if none fits: changes, each of which would make one fit
    command: str | None  # these two are for the first strategy
    megatron_arguments: list[str] | None
    notes: list[str]


def plan(options: PlanOptions) -> PlanResult:
    request = read_request(options)
    paths = {kind: Path(path) for kind in ("output", "report") if (path := getattr(options, kind))}
    is_plan = partial(is_document, FORMAT)
    outputs = {
        kind: Output(path, options.overwrite, is_plan if kind == "output" else is_plan_report)
        for kind, path in paths.items()
    }
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise SnugfitError("-o and --report name the same file.")
    for output in outputs.values():
        output.check([*options.inputs, *request.files])

    for bits in (request.job.base_bits, *request.fewer_bits):
        job = dataclasses.replace(request.job, base_bits=bits)
        launcher = Launcher(dataclasses.replace(request, job=job))
        planner = Planner(job, request.pins, launcher.refusal)
        if strategies := planner.fastest(options.top):
            break
    strategies = strategies or planner.closest(options.top)
    best = strategies[0]
    launch = launcher.launch(best)
    changes = [] if best.fits else cpu_remedy(request) + remedies(planner, best, launcher.refusal)
    result = PlanResult(
        format=FORMAT,
        version=VERSION,
        model=str(options.model),
        parameters=job.shape.parameters,
        method=job.method,
        base_bits=int(8 * job.packed_bytes) if job.packed_bytes else job.base_bits,
        precision=job.precision,
        batch_size=job.batch_size,
        max_length=job.length,
        device=job.cluster.device.name,
        devices=job.cluster.devices,
        memory_bytes=job.cluster.device.memory,
        usable_memory_bytes=int(planner.room.capacity),
        profiled=job.profile is not None,
        strategies=strategies,
        remedies=changes,
        command=launch.command,
        megatron_arguments=launch.arguments,
        notes=launch.notes,
    )
    if "output" in outputs:
        with outputs["output"].writing() as path:
            atomic.write_json(path, dataclasses.asdict(_to_share(result)))
    if "report" in outputs:
        from snugfit.report.plan import render_plan

        with outputs["report"].writing() as path:
            atomic.write_text(path, render_plan(_to_share(result), best))
    return result


def _to_share(result: PlanResult) -> PlanResult:
    from snugfit.report.page import shareable

    command = result.command and shlex.join(map(shareable, shlex.split(result.command)))
    return dataclasses.replace(result, model=shareable(result.model), command=command)
