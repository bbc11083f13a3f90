"""What `generate` prints."""

from collections.abc import Iterator

from snugfit.cli.terminal import one_line
from snugfit.verbs.generate import GenerateResult


def summary(result: GenerateResult) -> Iterator[str]:
    """One line for each prompt, so that the output lines up with the input."""
    return (one_line(output.text) for output in result.outputs)
