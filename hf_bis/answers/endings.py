"""Where sentences end, and whether a text stops before it has."""

import re

SENTENCE_END = re.compile(r"(?<=[^\s.])(?<![ap]\.m)(?<!\b[Ff]ig)(?<!\bsq)[.!?](?:\**\s+|$|(?=[A-Z][a-z]+ ))|[。！]")

_DANGLING = re.compile(
    r"(?:[-+*/=,:;(\[{^\\，：、为于和与或]|(?<!不)是|\\(?:times|cdot|frac|sqrt)|\b(?:an?|the|and|or|but|so|then|thus|"
    r"therefore|of|to|for|with|by|at|on|from|than|that|which|is|are|was|be|has|have|we|it|if|as|get|gives|equals|"
    r"because|since))$"
)
_HEADING = re.compile(r"#.*|\W*(?:(?:Step|Option|Case) \w+|\d\d?\.)\W*")
_PUNCTUATED = re.compile(r"[.!?。！？][\"')*\s$]*$")
# What a last sentence says something is, with at most a unit or a short name after that.
_SAYS_WHAT = re.compile(
    r"(?:\b(?:is|are|be|equals?|gets?|gives?|costs?|leaves|about|approximately)\b|[=≈:：为是有选]|等于)"
    r"\s*(?:\S{1,12}|[^a-zA-Z,]*[\d$)\]}°][^a-zA-Z,]*(?: ?[a-zA-Z^²³/]+){0,2}|\$[^$]*\$|\\\(.*\\\))\**$"
)


def first_sentence(text: str) -> str:
    """Without its full stop."""
    return SENTENCE_END.split(text, maxsplit=1)[0].strip()


def is_unfinished(text: str) -> bool:
    """Whether it stops in a formula, or on a word or sign that needs more."""
    text = text.rstrip("* ")
    if any(text.count(start) > text.count(end) for start, end in (("{", "}"), (r"\(", r"\)"), (r"\[", r"\]"))):
        return True
    signs = text.replace(r"\$", "").count("$")
    is_money = re.search(r"\$\d|\d ?\$", text) and not re.search(r"\$[a-zA-Z\\]", text)
    if signs % 2 and not is_money and not (signs == 1 and text.endswith("}$")):
        return True
    return bool(_DANGLING.search(text[-12:])) and (len(text) > 2 or text.endswith("\\"))


def is_cut_off(lines: list[str]) -> bool:
    """Whether a reply that marks no answer stops in the middle, going by its last lines."""
    tail, last = "\n".join(lines[-6:]), lines[-1]
    if last in (r"\]", "$$") or last.endswith(("$$", r"\]")):
        return tail.endswith("$$") and "\n".join(lines).count("$$") % 2 == 1
    if any(tail.rfind(start) > tail.rfind(end) for start, end in ((r"\[", r"\]"), (r"\begin", r"\end"))):
        return True
    if lines[-2:-1] == ["$$"] and "\n".join(lines).count("$$") % 2:
        return True
    if is_unfinished(last) or (len(lines) > 1 and _HEADING.fullmatch(last)):
        return True
    *before, sentence = SENTENCE_END.split(last[-300:])
    sentence = sentence.rpartition("，")[2] if (has_clauses := "，" in sentence) else sentence
    if _PUNCTUATED.search(last) or _SAYS_WHAT.search(sentence) or last.endswith("**"):
        return False
    # A bare value or a few words may be the whole answer, but not after a sentence on the same line.
    words = len(re.findall(r"[a-zA-Z]{2,}|[\u4e00-\u9fff]{1,2}", re.sub(r"\\[a-z]+", "", sentence)))
    return bool(before) or has_clauses or words > (2 if len(lines) > 1 else 12)
