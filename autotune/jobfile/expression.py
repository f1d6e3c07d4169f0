"""Numbers and names, multiplied and divided. They are parsed here and never run as code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

MAX_LENGTH = 200

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NUMBER = re.compile(r"[0-9](?:_?[0-9]){0,14}(?:\.[0-9]{1,15})?(?:[eE][+-]?[0-9]{1,2})?")
_TOKEN = re.compile(rf"{NAME.pattern}|{_NUMBER.pattern}|\S")


def number(text: str) -> Fraction | None:
    return Fraction(text) if _NUMBER.fullmatch(text) else None


@dataclass(frozen=True)
class Expression:
    text: str
    factors: tuple[tuple[str, int], ...]  # A number or a name, and 1 to multiply or -1 to divide.

    @classmethod
    def parse(cls, text: str) -> Expression:
        hint = (
            "Names take no braces." if "{" in text else "Values to try go in a list, as in [4, 8]."
        )
        wrong = ValueError(
            f"`{text[:60]}` is not numbers and names with * and /, as in `32 / batch`. {hint}"
        )
        if len(text) > MAX_LENGTH:
            raise ValueError(f"an expression may have at most {MAX_LENGTH} characters.")
        factors, brackets = [], [1]
        power = 1  # Of the factor that must come next. 0 where an operator must come.
        for token in _TOKEN.findall(text):
            if power and (NAME.fullmatch(token) or number(token) is not None):
                factors.append((token, power))
                power = 0
            elif power and token == "(":
                brackets.append(power)
            elif not power and token == ")" and len(brackets) > 1:
                brackets.pop()
            elif not power and token in "*/":
                power = brackets[-1] * (1 if token == "*" else -1)
            else:
                raise wrong
        if power or len(brackets) > 1:
            raise wrong
        return cls(text.strip(), tuple(factors))

    @property
    def names(self) -> list[str]:
        return [token for token, _ in self.factors if NAME.fullmatch(token)]

    def value(self, known: Mapping[str, str]) -> Fraction | None:
        """None where it divides by zero. Every name must stand for a number."""
        result = Fraction(1)
        for token, power in self.factors:
            factor = Fraction(known.get(token, token))
            if not factor and power < 0:
                return None
            result *= factor**power
        return result
