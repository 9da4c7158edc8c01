"""Keeps each distinct value of a JSON document once. Runs and checks mostly repeat what the one before said."""

import json
from collections.abc import Hashable
from typing import Any


class Pool:
    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def number_of(self, value: Any) -> int:
        key = json.dumps(value).encode() if isinstance(value, dict | list) else value
        number = self._numbers.setdefault(key, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def shared(self, value: Any) -> Any:
        return self.values[self.number_of(value)]
