"""Names with gaps: a word in braces matches a number, and `*` matches any text."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping

from snugfit.errors import SnugfitError

Gaps = Mapping[str, str]

_GAP = re.compile(r"\{([A-Za-z]\w*)\}|\*", re.ASCII)
_STAR = "_rest"


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    words = _GAP.split(pattern)
    text = re.escape(words[0])
    for gap, literal in zip(words[1::2], words[2::2], strict=True):
        text += f"(?P<{gap}>0|[1-9][0-9]{{0,8}})" if gap else f"(?P<{_STAR}>.+?)"
        text += re.escape(literal)
    try:
        return re.compile(text)
    except re.error:
        raise SnugfitError(f"The pattern {pattern!r} has the same gap twice.") from None


def match(pattern: str, name: str) -> Gaps | None:
    found = _compiled(pattern).fullmatch(name)
    return found.groupdict() if found else None


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(match(pattern, name) is not None for pattern in patterns)


def matching(pattern: str, names: Iterable[str]) -> Iterator[tuple[str, Gaps]]:
    for found in filter(None, map(_compiled(pattern).fullmatch, names)):
        yield found[0], found.groupdict()


def refuse_matching(pattern: str, names: Iterable[str]) -> None:
    """`revert` would mistake such a tensor for one that `apply` made."""
    if taken := next(matching(pattern, names), None):
        raise SnugfitError(f"{taken[0]!r} already has a name like {pattern!r}.")


def fill(pattern: str, gaps: Gaps) -> str:
    return _GAP.sub(lambda gap: gaps[gap[1] or _STAR], pattern)


def fill_reversibly(pattern: str, gaps: Gaps) -> str:
    """Gaps that touch can run together: `*{expert}` makes "fc12" of both "fc1", 2 and "fc", 12."""
    name = fill(pattern, gaps)
    if match(pattern, name) != gaps:
        raise SnugfitError(f"{name!r} fits {pattern!r} in two ways; put a dot between its gaps.")
    return name


def gaps_of(pattern: str) -> set[str]:
    return set(_compiled(pattern).groupindex)


def require_same_gaps(first: str, *others: str) -> None:
    for other in others:
        if gaps_of(other) != gaps_of(first):
            raise SnugfitError(f"The patterns {first!r} and {other!r} need the same gaps.")
