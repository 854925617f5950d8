"""The numbers that most answers are, read without a parser, and the units after them."""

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

MULTIPLES = {"%": -2, "thousand": 3, "万": 4, "million": 6, "亿": 8, "billion": 9, "trillion": 12}
_SPELLINGS = (
    "% percent|° degree deg 度|rad radian|mm millimeter millimetre 毫米|cm centimeter centimetre 厘米|dm 分米|"
    "m meter metre 米|km kilometer kilometre 千米|in inch inche|ft foot feet|yd yard|mi mile|mg milligram|g gram 克|"
    "kg kilogram 千克|lb pound|ml milliliter|l liter litre|s sec second 秒|min minute 分钟|h hr hour 小时|day 天|"
    "year 年|dollar usd|cent|am a.m|pm p.m|j joule|kj|n newton|kn|v volt|w watt|kw|hz|pa|kpa|mpa|mol|mph|"
    "thousand|million|billion|trillion|万|亿"
)
_UNITS = {word: names.split()[0] for names in _SPELLINGS.split("|") for word in names.split()}
_QUANTITY = re.compile(
    r"((?:[-+\d.,/:(){}^ ]|\\(?:frac|sqrt|pi|times|cdot)(?![a-z])|(?<=\d)[eE](?=[-+]?\d))+)"
    r"((?:[^\W\d]|[°%])(?:[^\W\d]|[ ./°%{}'-]|\^ ?\{? ?-?[1-3])*)"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and|to|plus|minus|times \w+|over|cubed|factorial|hundred|dozen|half|halves|thirds|quarters|[a-z]+ths"
    r"(?<!months)(?<!paths)(?<!lengths)|(?:arc)?(?:sin|cos|tan|cot|csc)|log|exp|abc|xyz)\b|^squared"
)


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


def without_unit(text: str) -> tuple[str, str]:
    """A quantity's number and the usual name of its unit. Anything else is returned whole, with no unit."""
    text = text.lstrip("€£¥")
    match = _QUANTITY.fullmatch(re.sub(r"(?<=[\d}])\{([a-z]{3,})\}$", r" \1", text))
    if not (match and re.search(r"\d|\\pi", match[1])) or match[1].rstrip()[-1] in "-+/:({^,":
        return text, ""
    unit = match[2].casefold()
    words = re.findall(r"[ap]\.m|[°%]|[^\W\d]+", unit)
    known = [name for word in words if (name := _UNITS.get(word) or (word[2:] and _UNITS.get(word.removesuffix("s"))))]
    if _CHANGES_THE_VALUE.search(unit):
        return text, ""
    # A short word that is no unit is a product of variables.
    is_word = not unit.isascii() or (len(words[0]) > 2 and match[1].endswith(" "))
    is_spaced_capital = match[1].endswith(" ") and re.fullmatch("[ACFKT]", match[2])
    if re.match("[α-ω]", unit) or not (is_word or is_spaced_capital or words[0] in _UNITS or words[0] == "sq"):
        return text, ""
    is_noun = len(words) == 1 and words[0].isascii() and "unit" not in words[0]
    return match[1].strip(), known[0] if known else words[0].removesuffix("s") * is_noun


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
