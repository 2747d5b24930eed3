"""Checked access to the keys of a Hugging Face config."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Settings:
    """Each method returns one key's value, or raises a ValueError that names the key.

    A null counts as absent, and a key with no default is required.
    """

    def __init__(self, values: Mapping[str, Any], name: str = "the config") -> None:
        self._name = name
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def spelling(self, *keys: str) -> str:
        """The first of these synonyms that the config uses."""
        return next((key for key in keys if key in self), keys[0])

    def read(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool]) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise ValueError(f"{self._name} has no {key}")
        if not valid(value):
            raise ValueError(f"{key} in {self._name} must be {expected}, got {value!r}")
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: float = math.inf) -> int:
        expected = f"an integer from {least} " + ("up" if most == math.inf else f"to {most}")
        return self.read(key, default, expected, lambda x: type(x) is int and least <= x <= most)

    def number(self, key: str, default: float | None = None, or_zero: bool = False) -> float:
        def valid(x: Any) -> bool:
            return type(x) in (int, float) and (0 < x < math.inf or (or_zero and x == 0))

        return float(self.read(key, default, "a positive number", valid))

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
        return Settings(self.read(key, {}, "an object", lambda x: isinstance(x, Mapping)), key)

    def supported(self, key: str, *choices: Any) -> Any:
        """A value that must be one of `choices`, of which the first is the default."""
        value = self._values.get(key, choices[0])
        if value not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"{key} {value!r} in {self._name} is not supported, only {listed}")
        return value
