"""The numbers that most answers are, and their keys."""

import re
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext

# Values are computed with more digits than their keys keep, so that equal values round alike.
DIGITS = 60
WORKING, _KEPT = (Context(digits, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[]) for digits in (DIGITS, DIGITS - 10))

DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_PLAIN = re.compile(rf"{DECIMAL}|[1-9]\d{{0,2}}(?:[, ]\d{{3}})+(?:\.\d+)?")
_SCIENTIFIC = re.compile(
    rf"({DECIMAL})(?:[eE]([-+]?\d{{1,4}})| ?(?:\\times|\\cdot|x|\*) ?10\^\{{?([-+]?\d{{1,4}})\}}?)"
)
_FRACTION = re.compile(r"(?:(\d+) ?)?\\frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}")
_SLASHED = re.compile(rf"(?:(\d+) )?({DECIMAL}) ?/ ?({DECIMAL})")
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
NUMBER_WORDS = f"{_SMALL} seventeen eighteen nineteen twenty".split()


def number_key(value: Decimal) -> str:
    """Text that equal numbers share."""
    return str(_KEPT.normalize(value)) if value else "0"


def scaled(value: Decimal, exponent: int) -> Decimal:
    """The value times a power of ten."""
    return WORKING.scaleb(value, exponent)


def is_rounded(text: str, value: Decimal, exact: Decimal) -> bool:
    """Whether `text`, a decimal of at least four places and five digits, is `exact` rounded."""
    written = re.fullmatch(r"[-+]?\d*\.(\d{4,})", text)
    if not written or len(value.as_tuple().digits) < 5:
        return False
    return WORKING.subtract(value, exact).copy_abs() < scaled(Decimal(5), -len(written[1]) - 1)


def simple_value(text: str) -> Decimal | None:
    """The value of one number, in any of the ways that people write them. None for anything else."""
    if text.casefold() in NUMBER_WORDS:
        return Decimal(NUMBER_WORDS.index(text.casefold()))
    digits = text[text.startswith(("+", "-")) :].strip()
    with localcontext(WORKING):
        if _PLAIN.fullmatch(digits):
            value = Decimal(re.sub("[, ]", "", digits))
        elif match := _SCIENTIFIC.fullmatch(digits):
            value = scaled(Decimal(match[1]), int(match[2] or match[3]))
        elif match := _FRACTION.fullmatch(digits) or _SLASHED.fullmatch(digits):
            value = Decimal(match[1] or 0) + Decimal(match[2]) / Decimal(match[3])
        else:
            return None
        return (-value if text.startswith("-") else value) if value.is_finite() else None
