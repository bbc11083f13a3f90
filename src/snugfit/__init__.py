"""Fit a language model to the hardware you have.

Each command is a function, with its flags as keywords. PyTorch is imported on first use.

    result = snugfit.finetune("HuggingFaceTB/SmolLM2-135M-Instruct", "tickets.csv", "run")
    snugfit.generate("run", "Where is my parcel?").outputs[0].text
"""

from typing import TYPE_CHECKING, Any

from snugfit import options as _options
from snugfit.declared import taking as _taking
from snugfit.errors import SnugfitError

if TYPE_CHECKING:
    from snugfit.training.trainer import Trainer
    from snugfit.verbs.evaluate import EvalResult
    from snugfit.verbs.finetune.results import DryRun, FinetuneResult
    from snugfit.verbs.generate import GenerateResult
    from snugfit.verbs.info import InfoResult

__version__ = "0.1.0"
__all__ = ["SnugfitError", "Trainer", "__version__", "eval", "finetune", "generate", "info"]


@_taking(_options.FinetuneOptions)
def finetune(options: _options.FinetuneOptions) -> "FinetuneResult | DryRun":
    """Fine-tune `model` on `data` into the folder `output`, or with `dry_run` describe the data."""
    from snugfit.verbs.finetune import finetune

    return finetune(options)


@_taking(_options.EvalOptions)
def eval(options: _options.EvalOptions) -> "EvalResult":
    """Score one or more models on the same data."""
    from snugfit.verbs.evaluate import evaluate

    return evaluate(options)


@_taking(_options.GenerateOptions)
def generate(options: _options.GenerateOptions) -> "GenerateResult":
    """Answer `prompt`, or each prompt of the file `prompts`."""
    from snugfit.verbs.generate import generate

    return generate(options)


@_taking(_options.InfoOptions)
def info(options: _options.InfoOptions) -> "InfoResult":
    """Describe this machine, and a model or run."""
    from snugfit.verbs.info import info

    return info(options)


def __getattr__(name: str) -> Any:
    if name == "Trainer":
        from snugfit.training.trainer import Trainer

        return Trainer
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
