"""`finetune`: check everything that can be checked, then load the weights and train."""

from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch

from snugfit import ops
from snugfit.files.output import refuse_to_replace
from snugfit.files.run import RunRecord, is_run, read_record
from snugfit.files.run_folder import RunFolder
from snugfit.model import choose_device
from snugfit.options.finetune import FinetuneOptions
from snugfit.parallel.launch import launch, needs_launching
from snugfit.parallel.team import Team, expected_team, joined
from snugfit.progress import log
from snugfit.report.events import require_tensorboard
from snugfit.verbs.finetune.plan import agreed, make_plan
from snugfit.verbs.finetune.preview import preview
from snugfit.verbs.finetune.record import (
    make_record,
    refuse_differences,
    refuse_other_jobs,
    warn_of_new_machine,
)
from snugfit.verbs.finetune.results import DryRun, FinetuneResult
from snugfit.verbs.finetune.start import with_harmless_base
from snugfit.verbs.finetune.training import Training

_REMEDY = "repeat the command with --resume to go on from the last checkpoint"


@ops.releasing_buffers()
def finetune(options: FinetuneOptions) -> FinetuneResult | DryRun:
    device = choose_device(options.device)
    team = expected_team(options.processes, device)
    if options.dry_run:
        # torchrun's processes all come here, and each must time its own GPU.
        with nullcontext() if needs_launching(team) else joined(team, device, "try again"):
            return preview(make_plan(options, team))
    if options.log == "tensorboard":
        require_tensorboard()
    if needs_launching(team):
        return launch(team, finetune, options.with_listed_rows(), _REMEDY)
    with joined(team, device, _REMEDY), ExitStack() as lock:
        return _run(options, team, lock)


def _run(options: FinetuneOptions, team: Team, lock: ExitStack) -> FinetuneResult:
    assert options.output is not None
    folder = RunFolder(Path(options.output))
    previous, replaces = team.ask_leader(lambda: _claim(folder, options, lock))
    # NCCL takes its buffers at first use: the plan must count them, and a pass may leave no room.
    team.add_up([torch.zeros(1, device=choose_device(options.device))])
    plan = agreed(make_plan(options, team, previous))
    if replaces:
        refuse_to_replace(folder.path, [*options.inputs, *plan.start.folders])
    record, own_folder = make_record(plan), folder.replacement if replaces else folder
    refuse_other_jobs(team.gather(record))
    if previous:
        refuse_differences(previous, record, own_folder.path)
    elif options.resume:
        log.info("There is no run in %s yet, so it starts from the beginning.", folder.path)

    if previous and previous.results is not None:
        log.info("The run in %s has already finished.", folder.path)
        result = FinetuneResult.from_json({**previous.results, "output": str(folder.path)})
    else:
        if previous:
            warn_of_new_machine(previous, record)
        else:
            plan = with_harmless_base(plan)
        result = Training(plan, record, own_folder).run(resume=previous is not None)
    team.ask_leader(folder.take_replacement if replaces else folder.tidy)
    return result


def _claim(
    folder: RunFolder, options: FinetuneOptions, lock: ExitStack
) -> tuple[RunRecord | None, bool]:
    """Lock the folder. Returns the run to resume, and whether it is to replace another."""
    folder.existing(options.resume, options.overwrite)  # before a lock file is put there
    folder.refuse_to_lie_in(options.files)
    lock.enter_context(folder.locked())
    previous = folder.existing(options.resume, options.overwrite)
    if previous and options.overwrite:
        refuse_to_replace(folder.path, options.inputs)
        return None, True
    if is_run(folder.replacement.path):
        return read_record(folder.replacement.path), True
    return previous, False
