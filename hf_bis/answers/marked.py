"""Answers that a solution marks as such: in a box, in tags, or after words like "the answer is"."""

import re
from collections import deque
from typing import NamedTuple

from hf_bis.answers.choices import Options, lettered, option_named
from hf_bis.answers.endings import SENTENCE_END, first_sentence, is_unfinished
from hf_bis.answers.notation import MAX_ANSWER_CHARS, plain
from hf_bis.answers.prose import answer_in_sentence, is_value, leading_value

_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox)(?: ?\{| (?=\w)))|(?P<tag><(?:answer|correct_answer)>|<\|begin_of_box\|>)|"
    r"(?i:(?<!find the )answer(?:\(s\))?|"
    r"\b(?:correct|right|best|closest|final|likely|appropriate) (?:option|choice)(?: letter)?)"
    r"(?:[*_\"']*(?: ?[:：=]|(?=[ \t]*\n))|(?: (?:to|for|of|from|among|here|that|based|in)\b[^\n.]{0,200}?)?"
    r"[*_]*,? (?:is|are|would be|should be|must be|will be)\b(?: therefore| thus| indeed)?[*_]* ?:?)|"
    r"答案(?:应该|应)?(?:[是为选】]|(?![\u4e00-\u9fff，。]))\**[:：]?|正确的?选项[是为][:：]?|"
    r"(?:故|应|所以|因此|本题)选择?[:：]?(?=[ *]*[(（]?[A-Z])|选项(?=[A-Z]是?正确)|"
    r"\n#### (?=[-$\d][\d,.]*\s*$)|"
    r"(?=(?i:option|choice) \(?[A-Z]\)?\** is (?:the )?(?:correct|right|best)\b)"
)
_HINT = re.compile(r"box|answer|option|choice|答案|选|####", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:correct_)?answer>|<\|end_of_box\|>")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_DISPLAYED = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,{}和或]|\\(?:[()]|q?quad|text)|and|or)*(?:[a-z](?:_\d)? ?= ?)?")
_ASIDE = re.compile(r"(?i)\b(?:if|otherwise|wrong|incorrect)\b")
_NEW_QUESTION = re.compile(r"\n(?:#+ |\*\*)?(?:Question|Problem|Q|Human|User)\**:")
_DENIAL = re.compile(r"(?i)(?:not|n't|neither|never|unknown|unclear|impossible|in?correct|wrong|as follows)\b|\[?<|$")
_MOST_MARKS = 40


class _Found(NamedTuple):
    """An answer. One that is not `sure` is words after a mark, which may as well begin a comment."""

    text: str | None
    sure: bool = True


def marked_answer(reply: str, options: Options) -> tuple[bool, str | None]:
    """Whether the reply marks an answer, and the last that it marks. An empty or unfinished box holds none."""
    first = _HINT.search(reply) and _MARK.search(reply)
    if not first:
        return False, None
    # A model that is not stopped goes on to make up the next question.
    opens_with_letter = options and lettered(plain(reply[:12].partition("\n")[0]))
    runaway = _NEW_QUESTION.search(reply, 0 if opens_with_letter else first.end())
    if runaway and (before := marked_answer(reply[: runaway.start()], options)[1] or (opens_with_letter or [None])[0]):
        return True, before
    marks = list(deque(_MARK.finditer(reply, first.start()), _MOST_MARKS))
    unsure = None
    while marks:
        mark = marks.pop()
        rest = reply[mark.end() : mark.end() + MAX_ANSWER_CHARS]
        if mark["box"]:
            return True, _boxes(mark, marks, options)
        found = _tagged(rest, options) if mark["tag"] else _stated(rest, options, len(reply) - mark.end())
        if found and found.sure and not (marks and _is_aside(mark)):
            return True, found.text
        unsure = unsure or found
    return bool(unsure), unsure and unsure.text


def _is_aside(mark: re.Match[str]) -> bool:
    """As in "If it were doubled, the answer would be 48"."""
    before = SENTENCE_END.split(mark.string[max(mark.start() - 200, 0) : mark.start()].rpartition("\n")[2])[-1]
    return bool(_ASIDE.search(before) or re.match(r"[^\n.]{0,40} only if\b", mark.string[mark.end() : mark.end() + 50]))


def _boxed(mark: re.Match[str]) -> tuple[str | None, int]:
    """A box's content and where it ends."""
    text, start, depth = mark.string, mark.end(), 1
    if not mark[0].endswith("{"):
        return re.split(r"[$\s]", text[start : start + MAX_ANSWER_CHARS])[0].rstrip("."), start
    for brace in _BRACE.finditer(text, start, start + 100 * MAX_ANSWER_CHARS):
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return text[start : brace.start()].strip() or None, brace.end()
    return None, len(text)


def _boxes(mark: re.Match[str], earlier: list[re.Match[str]], options: Options) -> str | None:
    """The last box, and those that are listed with it, as two roots are."""
    contents = [_boxed(mark)[0]]
    while contents[0] and earlier and earlier[-1]["box"]:
        content, end = _boxed(earlier[-1])
        between = mark.string[end : mark.start()]
        if not (
            content and len(between) < 30 and re.search("[,a-z和或]", between) and _BETWEEN_BOXES.fullmatch(between)
        ):
            break
        contents.insert(0, content)
        mark = earlier.pop()
    answer = ", ".join(dict.fromkeys(filter(None, contents)))
    return (marked_answer(answer, options)[1] if len(answer) < 100 and "box" not in answer else None) or answer or None


def _tagged(rest: str, options: Options) -> _Found | None:
    content, *ended = _END_TAG.split(rest, maxsplit=1)
    if not (content := content.strip()) or (not ended and is_unfinished(content)):
        return _Found(None) if len(rest) < MAX_ANSWER_CHARS else None
    if is_value(content) or (options and option_named(content, options)) or len(content.split()) < 4:
        return _Found(content)
    return _Found(answer_in_sentence(content.splitlines()[-1], options) or content) if ended else None


def _stated(rest: str, options: Options, remaining: int) -> _Found | None:
    starts_below = "\n" in rest[:4]
    rest = _END_TAG.split(rest, maxsplit=1)[0].lstrip("*_:}\"' \t\r\n" if starts_below else '*_:}" \t')
    rest = re.sub(r"^[-•] +", "", rest) if starts_below else rest
    displayed = _DISPLAYED.match(rest)
    if displayed and _MARK.search(displayed[0]):
        return None
    line = displayed[0] if displayed else rest.partition("\n")[0].strip()
    is_last = remaining < MAX_ANSWER_CHARS and not rest[len(line) :].strip()
    line = line.removesuffix("\\]").strip() if not displayed else line
    line = line.removesuffix("}") if line.count("}") > line.count("{") else line
    if starts_below and not is_last and _begins_the_work(line, rest):
        return None
    if (named := lettered(plain(line))) and (options or named[0] < "K"):
        return _Found(line.replace("**", "") if options else _with_value(*named))
    sentence = first_sentence(line).replace("**", "").rstrip('"')
    if is_last and (not sentence or sentence == "$" or is_unfinished(sentence)):
        return _Found(None)
    if _DENIAL.match(sentence) and not (options and option_named(sentence, options)):
        return None
    if value := leading_value(re.sub(r".*, so (?:there are|it is) (?=\d)", "", sentence)):
        return _Found(value)
    if options and (letter := option_named(sentence, options) or answer_in_sentence(sentence, options)):
        return _Found(letter, sure=is_last or len(sentence.split()) < 8)
    is_short = len(sentence.split()) < 4
    if not (is_last or is_short):
        return None
    return _Found(sentence if is_short else answer_in_sentence(sentence, options) or sentence, sure=False)


def _begins_the_work(line: str, rest: str) -> bool:
    """Whether the lines under "Answer:" are numbered steps, or go through the options."""
    return bool(
        re.match(r"1[.)] |Step 1\b", line) or (re.match(r"\(?A[.)] ", line) and re.search(r"\n\(?B[.)] ", rest))
    )


def _with_value(letter: str, rest: str) -> str:
    rest = re.sub(r"^\((.*)\)$", r"\1", first_sentence(rest))
    is_comment = re.match(r"(?:because|since|as|which|is|with)\b", rest) or len(rest.split()) > 6
    return f"({letter}) {rest}" if rest and not is_comment else letter
