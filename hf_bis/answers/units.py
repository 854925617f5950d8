"""The unit and the direction after a number, told apart from variables."""

import re
from typing import NamedTuple

MULTIPLES = {"%": -2, "thousand": 3, "万": 4, "million": 6, "亿": 8, "billion": 9, "trillion": 12}


def _by_first(spellings: str) -> dict[str, str]:
    return {word: names.split()[0] for names in spellings.split("|") for word in names.split()}


_UNITS = _by_first(
    "% percent|° degree deg 度|rad radian|mm millimeter millimetre 毫米|cm centimeter centimetre 厘米|dm 分米|"
    "m meter metre 米|km kilometer kilometre 千米|in inch inche|ft foot feet|yd yard|mi mile|mg milligram|g gram 克|"
    "kg kilogram 千克|lb pound|ml milliliter|l liter litre|s sec second 秒|min minute 分钟|h hr hour 小时|day 天|"
    "year 年|dollar usd|cent|am a.m|pm p.m|j joule|kj|n newton|kn|v volt|w watt|kw|hz|pa|kpa|mpa|mol|mph|ev|ma|ohm ω|"
    "a amp ampere|c celsius|f fahrenheit|k kelvin|t tesla|thousand|million|billion|trillion|万|亿"
)
_DIRECTIONS = _by_first(
    "up increase rise more higher above gain profit|down decrease fall less fewer lower below loss|left|right|"
    "clockwise|counterclockwise anticlockwise|north|south|east|west"
)
_COMPASS = {"N": "north", "S": "south", "E": "east", "W": "west"}
_QUANTITY = re.compile(
    r"((?:[-+\d.,/:(){}^ ]|\\(?:frac|sqrt|pi|times|cdot)(?![a-z])|(?<=\d)[eE](?=[-+]?\d))+)"
    r"((?:[^\W\d]|[°%])(?:[^\W\d]|[ ./°%{}'-]|\^ ?\{? ?-?[1-3]|\\cdot)*)"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and|to|plus|minus|times \w+|over|cubed|factorial|hundred|dozen|half|halves|thirds|quarters|[a-z]+ths"
    r"(?<!months)(?<!paths)(?<!lengths)|(?:arc)?(?:sin|cos|tan|cot|csc)|log|exp|abc|xyz)\b|^squared"
)


class Unit(NamedTuple):
    """Each is in its usual spelling, or empty. A noun such as "apples" counts as a unit."""

    name: str = ""
    direction: str = ""


def without_unit(text: str) -> tuple[str, Unit]:
    """A quantity's number and its unit. Anything else is returned whole."""
    text = text.lstrip("€£¥")
    match = _QUANTITY.fullmatch(re.sub(r"(?<=[\d}])\{([a-z]{3,})\}$", r" \1", text.replace(r"\Omega", " ohm")))
    if not (match and re.search(r"\d|\\pi", match[1])) or match[1].rstrip()[-1] in "-+/:({^,":
        return text, Unit()
    number, written = match[1], match[2].replace(r"\cdot", " ")
    if _CHANGES_THE_VALUE.search(written.casefold()) or _is_variable(number, written):
        return text, Unit()
    if compass := re.fullmatch("° ?([NSEW])", written):
        return number.strip(), Unit("°", _COMPASS[compass[1]])
    words = re.findall(r"[ap]\.m|[°%]|[^\W\d]+", written.casefold().replace("counter-", "counter"))
    return number.strip(), Unit(_name(words, written), next(filter(None, map(_DIRECTIONS.get, words)), ""))


def _is_variable(number: str, written: str) -> bool:
    first = re.match(r"[a-zA-Zα-ω]*", written)[0]  # type: ignore[index]
    if len(first) != 1:
        # A short word that is no unit is a product of variables.
        is_word = len(first) > 2 and number.endswith(" ")
        return bool(first) and not (is_word or first.casefold() in _UNITS or first == "sq")
    if first == "m" or not re.fullmatch(r"[-+]?[\d.,]+(?: ?\\times ?10\^\S+)? ?", number):
        return first != "m"
    return "^" in written[:3] or first not in ("gshlVNWJALCFKT" if number.endswith(" ") else "gsVNWJAL")


def _name(words: list[str], written: str) -> str:
    known = []
    for word in words:
        name = _UNITS.get(word) or (word[2:] and _UNITS.get(word.removesuffix("s")))
        # After other words, "in" and "a" are English.
        if name and not (word in ("in", "a") and word != words[0] and words[0] not in ("sq", "square", "cubic")):
            known.append(name)
    if not known:
        is_noun = len(words) == 1 and words[0].isascii() and "unit" not in words[0] and words[0] not in _DIRECTIONS
        return words[0].removesuffix("s") * is_noun
    if known[0] in MULTIPLES:
        return known[0]
    powers = {"2": r"\^\W*2|\bsq|平方", "3": r"\^\W*3|\bcubic|立方"}
    power = "".join(power for power, pattern in powers.items() if re.search(pattern, written))
    return " ".join(known[1:] if known[0] == "°" and known[1:] else known) + power
