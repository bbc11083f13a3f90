"""Typed access to a JSON config, which notices the keys that nobody asked for."""

import math
from collections.abc import Mapping
from typing import Any

from snugfit.errors import SnugfitError


class Settings:
    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values, self.where = values, where
        self.unread = set(values)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        value = self.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Without a default it is required; a default of 0 means off."""
        value = self.get(key, default)
        if value is None:
            raise SnugfitError(f"{self.where} lacks {key}.")
        valid = type(value) in (int, float) and (0 < value < math.inf or value == default)
        if not valid:
            raise self.refusal(key, "it should be a positive number")
        return value

    def count(self, key: str, default: int | None = None, most: int = 1 << 31) -> int:
        value = self.number(key, default)
        if value % 1 or value > most:
            raise self.refusal(key, f"it should be a whole number up to {most:,}")
        return int(value)

    def refusal(self, key: str, reason: str) -> SnugfitError:
        shown = repr(self.values.get(key))[:80]
        return SnugfitError(f"{self.where}: {key!r} = {shown} is not supported: {reason}.")

    def refuse_unread(self) -> None:
        """A key that is null, false or empty turns nothing on, and passes."""
        for key in sorted(self.unread):
            if self.values[key]:
                raise self.refusal(key, "Snugfit does not know what this setting changes")
