"""Numbers that keep their spelling, so that an answer of 1.10 is not trained on as 1.1."""

import json
from typing import Any, Self


class TypedFloat(float):
    """A float whose `str` and `repr` are as it was typed. To arithmetic, NumPy and serialisers it is any float."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str, value: float | None = None) -> Self:
        number = super().__new__(cls, text if value is None else value)
        number._text = text
        return number

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return TypedFloat, (self._text, float(self))


def typed_float(text: str) -> float:
    """The number, as a plain float if Python spells that the same way."""
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


loads = json.JSONDecoder(parse_float=typed_float, parse_constant=typed_float).decode
"""`json.loads` of a string, with every number as typed."""
