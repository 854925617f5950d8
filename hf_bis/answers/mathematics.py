"""Gives equal formulas equal keys. math-verify parses them, and they are evaluated at fixed points.

Neither can be interrupted from another thread, so this runs as a program of its own. It reads a formula on each line,
writes its key, and ends if one takes too long.
"""

import faulthandler
import json
import logging
import os
import re
import sys
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse
from sympy.core.function import AppliedUndef

from hf_bis.answers.arithmetic import SIGNS, variable_value
from hf_bis.answers.numbers import DIGITS, number_key

_MAX_EXPONENT = 100_000
_MAX_BYTES = 1 << 30
# The parser takes 3(7), (3)7 and (3)(7) for mixed numbers.
_IMPLIED_PRODUCT = re.compile(r"(?<![_^])\d(?= ?\()|\)(?= ?[\d(])")


def formula_key(latex: str) -> str | None:
    """A number's `number_key`, the brackets and ends of an inequality's ranges, or other text. None if unreadable."""
    # Units are gone already, and math-verify's list of them would take variables such as t and h too.
    config = LatexExtractionConfig()
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    latex = _IMPLIED_PRODUCT.sub(r"\g<0> \\cdot ", latex).replace("°", r"^\circ")
    parsed = parse(f"\\boxed{{{latex}}}", [config], "no_fallback", "first_match", parsing_timeout=None)
    return _key(parsed[0]) if parsed else None


def _key(parsed: Any) -> str:
    if isinstance(parsed, sympy.MatrixBase):
        rows = [",".join(map(_key, row)) for row in parsed.tolist()]
        return f"({(',' if parsed.cols == 1 else ';').join(rows)})"
    if isinstance(parsed, sympy.Interval):
        return f"{'[('[bool(parsed.left_open)]}{_key(parsed.start)},{_key(parsed.end)}{'])'[bool(parsed.right_open)]}"
    if isinstance(parsed, sympy.Union | sympy.FiniteSet):
        return "|".join(sorted(map(_key, parsed.args)))
    if isinstance(parsed, sympy.Basic) and parsed.has(AppliedUndef):
        return str(parsed)
    if isinstance(parsed, sympy.Rel | sympy.And):
        return _relation_key(parsed)
    if not isinstance(parsed, sympy.Expr) or parsed in (sympy.oo, -sympy.oo):
        return str(parsed)
    return "@".join(dict.fromkeys(_written(_at(parsed, sign)) for sign in SIGNS))


def _relation_key(relation: Any) -> str:
    if len(relation.free_symbols) == 1 and not relation.has(sympy.Eq):
        return _key(_exact(relation).doit().as_set())
    if isinstance(relation, sympy.And):
        return "&".join(sorted(map(_key, relation.args)))
    relation = relation.reversed if relation.rel_op.startswith(">") else relation
    first, second = (_at(relation.lhs - relation.rhs, sign) for sign in SIGNS)
    if relation.rel_op == "==" and _written(first) == _written(second) == "0":
        return _key(relation.rhs)
    # Their ratio is the same for every multiple of the relation.
    side = f"{sympy.sign(sympy.re(first))}" * relation.rel_op.startswith("<")
    return f"{_written((first / second).evalf(DIGITS))}{relation.rel_op}{side}"


def _exact(expression: Any) -> Any:
    return expression.xreplace({each: sympy.Rational(str(each)) for each in expression.atoms(sympy.Float)})


def _at(expression: Any, sign: int) -> Any:
    point = {
        each: sympy.I if str(each) == "i" else sympy.Rational(variable_value(str(each), sign))
        for each in expression.free_symbols
    }
    for power in sympy.postorder_traversal(expression):
        if power.is_Pow and power.exp.is_number and abs(power.exp.evalf()) > _MAX_EXPONENT:
            raise OverflowError
    return _exact(expression).doit().evalf(DIGITS, subs=point)


def _written(value: Any) -> str:
    # A part that cancelled out is left as noise, with no digit that counts.
    real, imaginary = (
        number_key(Decimal(str(0 if part.is_Float and not part.is_comparable else part)))
        for part in value.as_real_imag()
    )
    return real if imaginary == "0" else f"{real}+{imaginary}i"


def main(seconds: float) -> None:
    """Answer each line of standard input, after a first line that says that it is ready."""
    logging.disable()
    formula_key("x+1")
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    print(flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            # Its watchdog needs no interpreter lock, so it also ends one huge multiplication.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                reply = {"key": formula_key(json.loads(line))}
            except (OverflowError, MemoryError, RecursionError):
                reply = {}
            except Exception:
                reply = {"key": None}
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
