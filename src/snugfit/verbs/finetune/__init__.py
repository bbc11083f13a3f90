"""`finetune`: check everything that can be checked, then load the weights and train."""

from pathlib import Path

from snugfit import ops
from snugfit.files.run_folder import RunFolder
from snugfit.options.finetune import FinetuneOptions
from snugfit.progress import log
from snugfit.report.events import require_tensorboard
from snugfit.verbs.finetune.plan import make_plan
from snugfit.verbs.finetune.preview import preview
from snugfit.verbs.finetune.record import make_record, refuse_differences, warn_of_new_machine
from snugfit.verbs.finetune.results import DryRun, FinetuneResult
from snugfit.verbs.finetune.training import Training


@ops.releasing_buffers()
def finetune(options: FinetuneOptions) -> FinetuneResult | DryRun:
    if options.dry_run:
        return preview(make_plan(options))
    if options.log == "tensorboard":
        require_tensorboard()
    assert options.output is not None
    folder = RunFolder(Path(options.output))
    folder.existing(options.resume, options.overwrite)  # before a lock file is put there
    folder.refuse_to_lie_in(options.files)
    with folder.locked():
        previous = folder.existing(options.resume, options.overwrite)
        if previous and options.overwrite:
            folder.refuse_to_replace([str(options.model), *options.files])
            previous = None
        plan = make_plan(options, previous)
        record = make_record(plan)
        if previous:
            refuse_differences(previous, record, folder.path)
            if previous.results is not None:
                log.info("The run in %s has already finished.", folder.path)
                folder.tidy()
                return FinetuneResult.from_json({**previous.results, "output": str(folder.path)})
            warn_of_new_machine(previous, record)
        elif options.resume:
            log.info("There is no run in %s yet, so it starts from the beginning.", folder.path)
        return Training(plan, record, folder).run(resume=previous is not None)
