"""Reads an answer into a key that equal answers share, so that nothing has to compare pairs of formulas."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

from hf_bis.answers.arithmetic import arithmetic_key
from hf_bis.answers.calculator import calculate
from hf_bis.answers.notation import MAX_ANSWER_CHARS, plain, split_outside_brackets
from hf_bis.answers.numbers import is_rounded, number_key, scaled, simple_value
from hf_bis.answers.units import MULTIPLES, Unit, without_unit

_MAX_PARTS, _MAX_DEPTH, _NO_UNIT = 32, 3, Unit()
_LIST = re.compile(r"[,;] ?(?:and |or )?| and | or |\\cup\b|或|和")
_EQUALS, _ABOUT = re.compile(r"(?<![<>!])=|\\in\b"), re.compile(r"\\approx")
_NAME = re.compile(r"(?:m? ?\\[a-zA-Z]+ ?)?(?:[^\W\d]|[ {}']|(?<=[_{A-Za-z])\d|\\triangle)*(?:\([a-z]\))?")
# Left of an equals sign: a calculation, or the names of a point's coordinates.
_NO_EQUATION = re.compile(r"(?:\\[a-z]+|[^a-zA-Z\\])+|\(\w+(?:, ?\w+)+\)")
_WORDS = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)|log|exp|[a-z]{3}(?! ?[a-z]))[a-zA-Z]{3,}|[^\0-ϡ]"
)
# 10-20 is not 20-30, and a key keeps too few digits for the second.
_RANGE_OR_LONG = re.compile(r"[\d.]+%? ?- ?[\d.]+%?|-?[\d.]{50,}[1-9]")
# An answer that leaves these open has not given their value, and finding it may never end.
_LEFT_OPEN = re.compile(r"\\(?:sum|prod|int|lim)(?![a-z])")
_SYNONYMS = {"true": "yes", "false": "no", "grey": "gray", r"\infty": "oo", r"+\infty": "oo"}
_SYNONYMS |= {"是": "yes", "是的": "yes", "否": "no", "不是": "no"}
_SYNONYMS |= {r"-\infty": "-oo", r"\mathbb{r}": "(-oo,oo)", r"\emptyset": "EmptySet", r"\varnothing": "EmptySet"}


@dataclass(frozen=True)
class Meaning:
    """What an answer says.

    Attributes:
        key: Equal for equal answers.
        also: The keys of what it may mean too: 50% may be 0.5. It matches those, but not another's `also`.
        unit: Its unit, if it states one.
        name: The variable that it is the value of, if it states one.
        value: Its value, if it is a real number.
        text: That number as it is written.
        gave_up: Whether it passed a limit, so that its key is only its text.
    """

    key: str
    also: frozenset[str] = frozenset()
    unit: Unit = _NO_UNIT
    name: str = ""
    value: Decimal | None = None
    text: str = ""
    gave_up: bool = False

    def matches(self, other: "Meaning") -> bool:
        """Whether both are the same answer. Their order does not matter."""
        # One length is x to the model and AB to the book.
        may_differ = self.value is not None and not re.fullmatch("[a-z]{2}", self.name + other.name)
        if self.name and other.name and self.name != other.name and not may_differ:
            return bool(self.also & other.also)
        return self._reads_as(other) or other._reads_as(self)

    def _reads_as(self, other: "Meaning") -> bool:
        if any(own and others and own != others for own, others in zip(self.unit, other.unit, strict=True)):
            return False
        if self.key == other.key or (other.key in self.also and not (self.unit.name in MULTIPLES and other.unit.name)):
            return True
        return self.value is not None and other.value is not None and is_rounded(self.text, self.value, other.value)


def meaning_of(answer: str) -> Meaning:
    """The meaning of any text."""
    if len(answer) > MAX_ANSWER_CHARS:
        return Meaning(" ".join(answer.split()), gave_up=True)
    return _cached(answer)


def vote_keys(meanings: Sequence[Meaning | None]) -> list[Hashable]:
    """What each votes for. Equal values vote apart only where they state different units or variables."""
    stated: list[tuple[str, ...]] = [
        (each.key, *each.unit, each.name * each.name.islower()) if each else () for each in meanings
    ]
    kinds = {(own[0], at, text) for own in stated for at, text in enumerate(own) if text}
    counts = Counter((key, at) for key, at, _ in kinds)
    return [tuple(text for at, text in enumerate(own) if not at or counts[own[0], at] > 1) or None for own in stated]


def text_key(text: str) -> str:
    """The key of plain text, which ignores case, spacing and articles."""
    words = re.sub(r"\b(?:an?|the) (?=[a-z]{2})|[\s{}]|(?<=[a-z]{2})-(?=[a-z]{2})|!$", "", text.casefold())
    return _SYNONYMS.get(text.casefold().replace(" ", ""), words)


@lru_cache(maxsize=16384)
def _cached(answer: str) -> Meaning:
    return _read(plain(answer), _MAX_DEPTH)


def _read(text: str, depth: int) -> Meaning:
    number, unit = without_unit(text)
    if _RANGE_OR_LONG.fullmatch(number):
        return Meaning(text_key(number.replace("%", "")), unit=unit)
    if (value := simple_value(number)) is not None:
        return _quantity(value, number, unit)
    if ratio := re.fullmatch(r"[\d.]+(?: ?: ?[\d.]+)+", number):
        # 3:45 may be a time, and then it is not 2:30.
        value = simple_value(number.replace(":", "/"))
        return Meaning(ratio[0].replace(" ", "").lstrip("0"), frozenset([number_key(value)] if value else []), unit)
    if depth and (compound := _compound(number, depth - 1)):
        return replace(compound, unit=unit) if any(unit) else compound
    if text_key(number) in _SYNONYMS.values() or _is_text(number):
        return Meaning(text_key(text))
    return _formula(number, unit)


def _is_text(text: str) -> bool:
    """The parser would take words for products of letters, drop the base of 52_8, and subtract a date."""
    has_no_operator = re.fullmatch(r"(?:[A-Za-z' ]|(?<=[a-z]{2})-)*|[A-Z][A-Z\d]+|\(\w\)|\d{4}-\d\d-\d\d", text)
    return bool(
        has_no_operator
        or re.search(r"\d\)?_|(?<!_)\d \d|\\dots|\.\.\.", text)
        or _WORDS.search(re.sub(r"\\\w+\{\w+\}", "", text))
    )


def _quantity(value: Decimal, text: str, unit: Unit) -> Meaning:
    also = [number_key(scaled(value, MULTIPLES[unit.name]))] if unit.name in MULTIPLES else []
    return Meaning(number_key(value), frozenset(also), unit, value=value, text=text)


def _formula(text: str, unit: Unit = _NO_UNIT) -> Meaning:
    key, gave_up = arithmetic_key(text), False
    if not (key or _LEFT_OPEN.search(text) or text.count("{") != text.count("}")):
        key, gave_up = calculate(text)
    if key and re.fullmatch(r"-?[\d.]+(?:E[-+]\d+)?", key):
        return _quantity(Decimal(key), text, unit)
    return Meaning(key or text_key(text), unit=unit, gave_up=gave_up)


def _compound(text: str, depth: int) -> Meaning | None:
    """A list, a set, a point, an interval, or the value of something that is named."""
    is_set = text.startswith(r"\{") and text.endswith(r"\}")
    parts = split_outside_brackets(text[2:-2] if is_set else text, _LIST)
    if len(parts) == 1 and text.count(r"\pm") == 1:
        parts = [parts[0].replace(r"\pm", sign) for sign in "+-"]
    if " and " in text and re.search(r"[<>]|\\[lgn]e", text):
        return Meaning(text_key(text))
    if 1 < len(parts) + is_set <= _MAX_PARTS and all(parts):
        return _listed([_read(part, depth) for part in parts])
    if bracketed := re.fullmatch(r"([(\[])(.*)([)\]])", text):
        parts = split_outside_brackets(bracketed[2], _LIST)
        if 1 < len(parts) <= _MAX_PARTS and all(parts):
            read = [_read(part, depth) for part in parts]
            key = f"{bracketed[1]}{','.join(each.key for each in read)}{bracketed[3]}"
            return Meaning(key, gave_up=any(each.gave_up for each in read))
    *lefts, right = split_outside_brackets(text, _EQUALS)
    if lefts and right and (_NAME.fullmatch(lefts[0]) or _NO_EQUATION.fullmatch(lefts[0])):
        return _named(lefts[0], right, depth)
    *exact, about = split_outside_brackets(text, _ABOUT)
    if exact and _NAME.fullmatch(exact[0]) and exact[0] != r"\pi":
        return _read(about, depth)
    if exact:
        meaning = _read(exact[0], depth)
        return replace(meaning, also=meaning.also | {_read(about, depth).key})
    return None


def _named(left: str, text: str, depth: int) -> Meaning:
    meaning, name = _read(text, depth), re.sub(r"[ {}_]|^m(?= ?\\angle)", "", left)
    if not re.fullmatch(r"(?:\\[a-z]+)?(?:[a-z]|[A-Z]{0,4})\d?'?", name):
        return meaning
    if meaning.value is not None or not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", text):
        return replace(meaning, name=name, also=meaning.also if any(meaning.unit) else frozenset())
    return replace(meaning, name=name, also=frozenset([_formula(f"{left}={text}").key]))


def _listed(parts: list[Meaning]) -> Meaning:
    """Values in any order, unless each is of another variable."""
    gave_up, names = any(each.gave_up for each in parts), {each.name for each in parts} - {""}
    if len(names) == len(parts) > 1:
        return Meaning(f"({','.join(each.key for each in sorted(parts, key=lambda each: each.name))})", gave_up=gave_up)
    keys = [each.key for each in parts]
    in_order = frozenset(brackets.format(",".join(keys)) for brackets in ("({})", "[{}]"))
    return Meaning("|".join(sorted(keys)), in_order, gave_up=gave_up)
