"""Chat templates come with models, so they run in jinja2's sandbox, in Transformers' dialect."""

import datetime
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from snugfit.errors import SnugfitError

# Some templates print today's date. A fixed one keeps a run's tokens the same from day to day;
# this is the one that Llama 3's templates fall back on.
_TODAY = datetime.datetime(2024, 7, 26)
_DATE = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


class Refused(SnugfitError):
    """The template would not render this conversation."""


def compile_template(source: str, constants: Mapping[str, str]) -> Callable[..., str]:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SnugfitError(
            f"The model's chat template has a fault on line {error.lineno}: {error.message}"
        ) from error
    # One flat dict: jinja2's chain of globals takes longer to copy than most templates to run.
    template.globals = {
        **environment.globals,
        **constants,
        "raise_exception": _raise,
        "strftime_now": _TODAY.strftime,
    }

    def render(**variables: Any) -> str:
        try:
            return template.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = " ".join(str(error).split())[:200].rstrip(".!")
            raise Refused(f"the model's chat template refuses it: {reason}") from error

    return render


def with_fixed_date(source: str) -> str:
    """The template as other tools must run it to print the date that it prints here."""
    return _DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2]), ensure_ascii=False), source)


class _GenerationMarks(jinja2.ext.Extension):
    """Accepts `{% generation %}`; answers are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """jinja2's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
