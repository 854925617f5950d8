"""Evaluates the plain arithmetic that most formulas are, a hundred times sooner than math-verify parses it."""

import random
import re
from decimal import Decimal, localcontext
from functools import lru_cache

from hf_bis.answers.numbers import DECIMAL, WORKING, number_key, scaled

# The second point is negative, which tells |x| from x.
SIGNS = (1, -1)

_MAX_CHARS = 120
_PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494459")
_TOKEN = re.compile(rf"{DECIMAL}|\\[a-zA-Z]+|\S")
# A function, or a mixed number among other terms. The letters d, e and i are no variables either.
_NOT_PLAIN = re.compile(r"\\[a-z]+|([a-z] ?\(|\d ?\\frac)")
_VARIABLES = frozenset("abcfghjklmnopqrstuvwxyz")
_FACTORS = _VARIABLES | {"(", "{", r"\pi", r"\frac", r"\sqrt"}


@lru_cache(maxsize=256)
def variable_value(name: str, sign: int) -> float:
    """A number that only the variable's name decides."""
    return sign * random.Random(f"{name}{sign}").uniform(0.5, 1.5)


def arithmetic_key(text: str) -> str | None:
    """What `mathematics.formula_key` would give. None for anything but sums, products, powers and roots."""
    if len(text) > _MAX_CHARS or any(_NOT_PLAIN.findall(text)):
        return None
    try:
        with localcontext(WORKING):
            values = [_Reader(text, sign).whole() for sign in SIGNS]
    except ArithmeticError:
        return None
    return "@".join(dict.fromkeys(map(number_key, values))) if all(each.is_normal(WORKING) for each in values) else None


class _Reader:
    """A recursive descent. It raises `ArithmeticError` wherever the text could be read in two ways."""

    def __init__(self, text: str, sign: int) -> None:
        self._tokens, self._sign = ["", *reversed(_TOKEN.findall(text))], sign

    def whole(self) -> Decimal:
        return self._closed_by("")

    def _take(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in tokens else None

    def _closed_by(self, closing: str) -> Decimal:
        total = self._product()
        while self._tokens[-1] in ("+", "-"):
            term = self._product()
            # Terms that cancel leave too few digits.
            if abs(total := total + term) < scaled(abs(term), -4):
                raise ArithmeticError
        if self._take(closing) is None:
            raise ArithmeticError
        return total

    def _product(self) -> Decimal:
        value = self._signed()
        while True:
            if self._take(r"\times", r"\cdot", "*"):
                value *= self._signed()
            elif self._take("/"):
                value /= self._signed()
                if self._tokens[-1] in _FACTORS:
                    raise ArithmeticError
            elif self._tokens[-1] in _FACTORS:
                value *= self._signed()
            else:
                return value

    def _signed(self) -> Decimal:
        sign, value = self._take("+", "-"), self._atom()
        value = value ** self._atom() if self._take("^") else value
        return -value if sign == "-" else value

    def _atom(self) -> Decimal:
        token = self._tokens[-1] and self._tokens.pop()
        if token in ("(", "{"):
            return self._closed_by(")" if token == "(" else "}")
        if token in (r"\frac", r"\sqrt"):
            return self._group() / self._group() if token == r"\frac" else self._group().sqrt()
        if token in _VARIABLES:
            return Decimal(variable_value(token, self._sign))
        if token != r"\pi" and not re.fullmatch(DECIMAL, token):
            raise ArithmeticError
        return _PI if token == r"\pi" else Decimal(token)

    def _group(self) -> Decimal:
        if not self._take("{"):
            raise ArithmeticError
        return self._closed_by("}")
