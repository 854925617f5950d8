"""`split_steps`: the one splitter, for scoring, annotation and search."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

from hf_bis.answers.reasoning import CLOSING, OPENING, reply_of
from hf_bis.errors import InputError

Candidate = str | Sequence[str]
Separator = str | Callable[[str], Sequence[str]] | None

MAX_STEPS = 10_000
BLANK_LINE = "\n\n"

_BLANK_LINE = re.compile(r"\n\s*\n")
_NAMED_STEP = re.compile(
    r"(?:^[ \t]*(?:[#>*_-]+ ?){0,3}|(?<=[^,] )(?<!\bin )(?<!\bof )(?<!\bto )(?<!from )\**|(?<=[.。]))"
    r"(?:Step|STEP|步骤) ?(\d+)\**[:：.)]",
    re.MULTILINE,
)
_NUMBERED_LINE = re.compile(r"^ ?(?:#+ |\*\*)?\(?(\d+)(?:[.)]\**[ \t]|[、）])", re.MULTILINE)
_BLOCK_START = re.compile(r"```|\$\$|(?<!\\)\\[\[(]|\\begin\{[A-Za-z*]{1,20}\}")
_OPEN_FORMULA = re.compile(r"(?<!\S)\$[^$\s\d](?:[^$\n]*[^$\s])?$")
_TABLE_BREAK = re.compile(r"(?<=\|)[ \t\r]*\n[ \t]*(?=\|)")
_RULE = re.compile(r"[-*_= ]{3,}")
_BARE_OPENING = re.compile(rf"(?:(?:{OPENING}|<answer>|\\\[|<\|begin_of_solution\|>)\s*)+")
_BARE_CLOSING = re.compile(rf"(?:(?:{CLOSING}|</?answer>|\\\]|\$\$|```|<\|end_of_solution\|>)\s*)+")


class TooManySteps(InputError):
    """A policy that loops can write such a solution."""


def split_steps(text: Candidate, separator: Separator = None, *, keep_reasoning: bool = False) -> list[str]:
    """The steps of a solution. A list of steps is returned as it is.

    Text splits at blank lines. Without any, it splits at "Step 2:", or else at numbered lines, or else at each line.
    A formula or a code block is never split.

    Args:
        text: The solution.
        separator: Split at this text instead, or by this function. Two newlines stand for any blank line.
        keep_reasoning: Keep a reasoning block, such as `<think>`, even when a reply follows it.
    """
    if isinstance(text, str):
        text = text if keep_reasoning else reply_of(text) or text
        pieces = _split(text.strip()) if separator is None else _split_by(text, separator)
        steps = [step for piece in pieces if (step := piece.strip())]
    else:
        steps = _checked(text, "A candidate is a string or a list of strings")
    if len(steps) > MAX_STEPS:
        raise TooManySteps(f"A candidate has more than {MAX_STEPS:,} steps, which is the limit.")
    return steps


def split_into(text: Candidate, count: int | None) -> list[str]:
    """The steps that `count` saved scores or labels belong to. The usual ones, if no way of splitting gives as many."""
    steps = split_steps(text)
    if count in (None, len(steps)) or not isinstance(text, str):
        return steps
    # search-and-learn scores empty steps too.
    ways = (split_steps(text, BLANK_LINE, keep_reasoning=True), text.split(BLANK_LINE), text.splitlines())
    return next((each for each in ways if len(each) == count), steps)


def ends_within_a_step(text: str) -> bool:
    """Whether a solution so far stops inside a formula or a code block, or at a tag or a rule that is no step."""
    last = _BLANK_LINE.split(text.strip())[-1]
    is_open = any(match[0] != r"\(" for match in _BLOCK_START.finditer(_masked(text, "x")))
    return is_open or bool(_RULE.fullmatch(last) or _BARE_OPENING.fullmatch(last))


def text_of(solution: Candidate) -> str:
    """A solution as one text."""
    return solution if isinstance(solution, str) else BLANK_LINE.join(split_steps(solution))


def _checked(steps: object, rule: str) -> list[str]:
    steps = steps.tolist() if hasattr(steps, "tolist") else steps
    if isinstance(steps, str) or not (isinstance(steps, Sequence) and all(isinstance(step, str) for step in steps)):
        raise InputError(f"{rule}; got {steps!r:.80}.")
    return list(steps)


def _split_by(text: str, separator: str | Callable[[str], Sequence[str]]) -> list[str]:
    if callable(separator):
        return _checked(separator(text), "A function that splits steps returns a list of strings")
    if not (separator and isinstance(separator, str)):
        raise InputError(f"separator is {separator!r}; give the text between steps, or a function.")
    return _BLANK_LINE.split(text) if separator == BLANK_LINE else text.split(separator)


def _split(text: str) -> list[str]:
    masked = _masked(text)
    cuts = [match.start() for match in _BLANK_LINE.finditer(masked)]
    cuts = cuts or _counting(_NAMED_STEP, masked) or _counting(_NUMBERED_LINE, masked)
    if not cuts:
        masked = _TABLE_BREAK.sub(lambda match: "|" * len(match[0]), masked)
        cuts = [match.start() for match in re.finditer("\n", masked)]
    return list(islice(_with_markers_attached(text, cuts), MAX_STEPS + 1))


def _masked(text: str, strike: str = "$") -> str:
    """The text with each formula and code block struck out. One that is never closed is ordinary text."""
    parts, done, position = [], 0, 0
    unclosed: set[str] = set()
    while start := _BLOCK_START.search(text, position):
        opening, position = start[0], start.end()
        closing = {r"\[": r"\]", r"\(": r"\)"}.get(opening) or opening.replace("begin", "end")
        is_between_formulas = opening == "$$" and _OPEN_FORMULA.search(text, max(start.start() - 80, 0), start.start())
        if opening in unclosed or len(unclosed) > 20 or is_between_formulas:
            continue
        # Where it opens again first, this one was a slip, and must not swallow the steps in between.
        again = text.find(opening, position) if opening in (r"\[", r"\(") else -1
        while again > 0 and text[again - 1] == "\\":
            again = text.find(opening, again + 1)
        if (end := text.find(closing, position, again if again > 0 else None)) >= 0:
            parts += [text[done : start.start()], strike * (end + len(closing) - start.start())]
            done = position = end + len(closing)
        elif again < 0:
            unclosed.add(opening)
    return "".join([*parts, text[done:]])


def _counting(pattern: re.Pattern[str], text: str) -> list[int]:
    """Where the markers start that count upward, if there are two. Others refer back, or number an inner list."""
    cuts, last = [], None
    for match in pattern.finditer(text):
        starts_line = pattern is _NAMED_STEP and text[match.start() - 1 : match.start()] == "\n"
        if len(match[1]) < 6 and (last is None or starts_line or int(match[1]) == last + 1):
            cuts.append(match.start())
            last = int(match[1])
    return cuts if len(cuts) > 1 else []


def _with_markers_attached(text: str, cuts: list[int]) -> Iterator[str]:
    """The pieces between the cuts. A bare tag stays with the text that it opens or closes, and a rule is dropped."""
    start = end = 0
    is_open = True
    for begin, stop in pairwise([0, *cuts, len(text)]):
        piece = text[begin:stop].strip()
        if not piece or _RULE.fullmatch(piece):
            start = start if start < end else stop
            continue
        opens = bool(_BARE_OPENING.fullmatch(piece))
        if not is_open and (opens or not _BARE_CLOSING.fullmatch(piece)):
            yield text[start:end]
            start = begin
        is_open = opens or (is_open and bool(_BARE_CLOSING.fullmatch(piece)))
        end = stop
    yield text[start:end]
