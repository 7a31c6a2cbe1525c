"""Typed access to the rows of a file that a stranger wrote."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from refgen.data.records import Box
from refgen.errors import RefgenError

_WHOLE_NUMBER = re.compile(r"\s*-?[0-9]{1,18}\s*")


class Row:
    """A mapping and the place where it stands, so that every complaint can name that place."""

    def __init__(self, content: Any, place: str) -> None:
        if not isinstance(content, dict):
            raise RefgenError(f"{place} is {reprlib.repr(content)}. It should be an object with named fields.")
        self.content = content
        self.place = place

    def has(self, key: str) -> bool:
        return self.content.get(key) is not None

    def wrong(self, key: str, expected: str) -> RefgenError:
        found = f"is {reprlib.repr(self.content[key])}" if key in self.content else "is missing"
        return RefgenError(f"{self.place}: '{key}' {found}. It should be {expected}.")

    def integer(self, key: str) -> int:
        value = self.content.get(key)
        if (isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value)) or (
            isinstance(value, float) and value.is_integer()
        ):
            value = int(value)
        if type(value) is not int or abs(value) >= 2**63:
            raise self.wrong(key, "a whole number")
        return value

    def text(self, key: str) -> str:
        value = self.content.get(key)
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value

    def box(self, key: str) -> Box:
        value = self.content.get(key)
        if isinstance(value, (list, tuple)) and len(value) == 4 and all(map(_is_coordinate, value)):
            x, y, width, height = map(float, value)
            if width >= 0 and height >= 0:
                return x, y, width, height
        raise self.wrong(key, "[x, y, width, height], four numbers with no negative size")

    def rows(self, key: str) -> Iterator["Row"]:
        value = self.content.get(key)
        if not isinstance(value, (list, tuple)):
            raise self.wrong(key, "a list")
        return (Row(item, f"{self.place}, {key}[{index}]") for index, item in enumerate(value))


def _is_coordinate(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e9  # false for NaN too
