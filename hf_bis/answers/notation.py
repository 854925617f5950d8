"""One spelling for an answer, whether it came as LaTeX, Markdown, Unicode or plain text."""

import re
import unicodedata

MAX_ANSWER_CHARS = 1000

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "÷": "/", "∶": ":", "。": ".", "、": ",", "’": "'", "“": '"', "”": '"', "˚": "°"}
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∪": r"\cup ", "∈": r"\in ", "∠": r"\angle "}
)
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname|underline) ?\{([^{}]*)\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:\{,\}|,\\!|\\,) ?(?=\d{3}\b)", ""),
        (r"\*\*(?!(?<=[\w)]\*\*)[\d(])|`|\\?\$|(?<!\\)\\[()\[\]!]|\\(?:left|right|displaystyle|[bB]igg?[lr]?)\b", ""),
        (r"(?<!\\)\\[,;: ]|~|\\q?quad\b", " "),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\}|o\b)|\\(?:text)?degree\b|\\circ$", "°"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),
        (r"\\%", "%"),
        (r"(?<![\\a-z])(sqrt|pi)\b", r"\\\1"),
        (r"\\sqrt ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?))", r"\\sqrt{\1\2}"),
        (r"\s+", " "),
        (r"(?<=\d) out of (?=\d)", "/"),
        (r"^\\\{ ?[a-z] ?(?:\||\\mid|:) ?(.*)\\\}$", r"\1"),
        (r"^([a-z]) ?> ?([^ ,]+),? and \1 ?< ?([^ ,]+)$", r"\2<\1<\3"),
    )
]
_WHOLE_BOX = re.compile(r"\\(?:boxed|fbox) ?\{(.*)\}")


def plain(answer: str) -> str:
    """The answer without styling, delimiters, quotes and its full stop, and with symbols as LaTeX."""
    text = answer[:MAX_ANSWER_CHARS].strip()
    if text.isascii() and text.isalnum():
        return text
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
        text = re.sub("(?=[¼-¾⅐-⅞])", " ", text).replace("º", "°")
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    # Styles nest, as in \textbf{\text{B}}.
    text = _STYLED.sub(r" \1", _STYLED.sub(r" \1", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip(' "*_').rstrip('.,; "')
    if boxed := _WHOLE_BOX.fullmatch(text):
        text = boxed[1].strip()
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == "'" else text


def split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    """The parts between those matches of `separator` that no bracket of any kind encloses."""
    parts, start = [], 0
    for match in separator.finditer(text):
        before = text[: match.start()]
        if sum(map(before.count, "([{")) == sum(map(before.count, ")]}")):
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]
