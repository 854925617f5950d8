"""Finds a solution's final answer and compares answers."""

import math
import re
import threading
from functools import lru_cache
from typing import Any

from hf_bis.data.steps import Candidate, split_steps

_TAGGED = re.compile(r"<(answer|correct_answer)>(.*?)</\1>", re.DOTALL)
_STATED = re.compile(
    r"\b(?:answer|correct (?:option|choice))\**(?:\s+is\b\**\s*:?|\s*:|(?=[ \t]*\n))\**\s*"
    r"(?=(\\\[.*?\\\]|\$\$.*?\$\$|\S[^\n]*))",
    re.IGNORECASE | re.DOTALL,
)
_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
# "B", "(B)", "B. 12" and "option B" name a choice; "A triangle", "B + 1" and "(A), (C)" do not.
_LETTER = re.compile(
    r"(?i:option |choice )?(?:\(([A-J])\)(?:\W(?!.*\([A-J]\)).*)?|([A-J])(?:[.):](?:\s.*)?)?|\(?([a-e])\))", re.DOTALL
)
_NUMBER = re.compile(r"-?\d{1,15}(?:\.\d{1,5})?")
_WORDS = re.compile(r"[A-Za-z][A-Za-z ]+")
_WITH_UNIT = re.compile(r"-?[\d.,/]+\\? +([A-Za-z][A-Za-z ]*)")
_MAX_ANSWER_CHARS = 500


def final_answer(candidate: Candidate) -> str | None:
    """The last boxed, tagged or stated answer, or else the last expression of the last step."""
    steps = split_steps(candidate)
    text = "\n".join(steps)
    if (boxed := _last_boxed(text)) is not None:
        return boxed.strip() or None
    if tagged := _TAGGED.findall(text):
        return tagged[-1][1].strip() or None
    if stated := _STATED.findall(text):
        return _bare(stated[-1]) or None
    if not steps:
        return None
    last = steps[-1].strip()[-_MAX_ANSWER_CHARS:]
    if _letter(last):
        return last
    parsed = _parse(last)
    return str(parsed[-1]) if parsed else None


def same_answer(reference: str, answer: str) -> bool:
    """Whether two answers are the same choice letter, the same text, or equal according to math-verify."""
    letters = _letter(reference), _letter(answer)
    if any(letters):
        return _bare(reference).upper() == letters[1] or letters[0] in (letters[1], _bare(answer).upper())
    first, second = _bare(reference), _bare(answer)
    if first.casefold() == second.casefold():
        return True
    if _NUMBER.fullmatch(first) and _NUMBER.fullmatch(second):
        return float(first) == float(second)
    # math-verify reads a word as a product of letters, and drops units.
    units = [match[1].casefold().rstrip("s") for each in (first, second) if (match := _WITH_UNIT.fullmatch(each))]
    if (_WORDS.fullmatch(first) and _WORDS.fullmatch(second)) or len(set(units)) > 1:
        return False
    return _equal_as_math(reference, answer)


def _last_boxed(text: str) -> str | None:
    starts = [match.end() for match in re.finditer(r"\\(?:boxed|fbox)\s*\{", text)]
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text[starts[-1] :]) if starts else ():
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[starts[-1] : starts[-1] + brace.start()]
    return None


def _bare(answer: str) -> str:
    text = _WRAPPER.sub(r"\1", answer[:_MAX_ANSWER_CHARS]).replace("**", "").strip().removesuffix(".").strip()
    enclosed = re.fullmatch(r"\\\[(.*)\\\]|\\\(((?:(?!\\\)).)*)\\\)|\$+([^$]*)\$+", text, re.DOTALL)
    return "".join(filter(None, enclosed.groups())).strip() if enclosed else text


def _letter(answer: str) -> str | None:
    match = _LETTER.fullmatch(_bare(answer))
    return next(filter(None, match.groups())).upper() if match else None


def _timeout() -> Any:
    # math-verify's time limit is a signal, which only the main thread can use.
    return 5 if threading.current_thread() is threading.main_thread() else None


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_timeout())


@lru_cache(maxsize=65536)
def _equal_as_math(reference: str, answer: str) -> bool:
    from math_verify import verify

    def parsed(text: str) -> list[Any]:
        text = text[:_MAX_ANSWER_CHARS]
        prose = "$" in text.replace("\\$", "") or "\\(" in text or re.search(r"(?<![\\{\w])[A-Za-z]{3,} ", text)
        return _parse(text if prose else f"\\boxed{{{text}}}")

    first, second = parsed(reference), parsed(answer)
    # Most pairs are plainly different numbers, which would cost a symbolic simplification each.
    if not re.search("%|percent", reference + answer) and abs(_value(first) - _value(second)) > 1e-3:
        return False
    return bool(verify(first, second, timeout_seconds=_timeout()))


def _value(parsed: list[Any]) -> float:
    """The number that a parsed answer is, or NaN."""
    return float(parsed[0]) if parsed and getattr(parsed[0], "is_Number", False) is True else math.nan
