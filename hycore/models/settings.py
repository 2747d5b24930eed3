"""Checked access to the keys of a Hugging Face config."""

import math
from collections.abc import Callable, Mapping
from typing import Any


class Settings:
    """Each method returns one key's value, or raises a ValueError that names the key.

    A null counts as absent, and a key with no default is required.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def spelling(self, *keys: str) -> str:
        """The first of these synonyms that the config uses."""
        return next((key for key in keys if key in self), keys[0])

    def read(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool]) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise ValueError(f"the config has no {key}")
        if not valid(value):
            raise ValueError(f"{key} in the config must be {expected}, got {value!r}")
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self.read(key, default, f"an integer from {least} up", lambda x: type(x) is int and x >= least)

    def number(self, key: str, default: float | None = None) -> float:
        return float(
            self.read(
                key, default, "a positive number", lambda x: type(x) in (int, float) and 0 < x < math.inf
            )
        )

    def flag(self, key: str, default: bool) -> bool:
        return self.read(key, default, "true or false", lambda x: type(x) is bool)

    def token_ids(self, key: str) -> frozenset[int]:
        def listed(value: Any) -> list[Any]:
            return value if isinstance(value, list) else [value]

        ids = self.read(
            key, [], "a token id or a list of them", lambda x: all(type(i) is int for i in listed(x))
        )
        return frozenset(listed(ids))

    def section(self, key: str) -> "Settings":
        return Settings(self.read(key, {}, "an object", lambda x: isinstance(x, Mapping)))

    def supported(self, key: str, *choices: Any) -> Any:
        """A value that must be one of `choices`, of which the first is the default."""
        value = self._values.get(key, choices[0])
        if value not in choices:
            raise ValueError(f"{key} {value!r} is not supported, only {', '.join(map(repr, choices))}")
        return value
