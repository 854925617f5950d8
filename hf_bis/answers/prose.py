"""Answers that a solution gives in a sentence, without marking them."""

import re

from hf_bis.answers.choices import LETTERS, Options, lettered, option_named
from hf_bis.answers.endings import SENTENCE_END, first_sentence, is_cut_off, is_unfinished
from hf_bis.answers.notation import MAX_ANSWER_CHARS, plain
from hf_bis.answers.numbers import NUMBER_WORDS
from hf_bis.answers.units import without_unit

_COURTESY = re.compile(
    r"(?i)\W*(?:I hope|hope (?:this|that)|let me know|tell me|is there anything|feel free|if you (?:have|need|want)|"
    r"(?:do|would) you|please|sure\b|thank|note\b|希望)|.*\?$|[\W_]*$"
)
_REFUSAL = re.compile(
    r"(?i)\b(?:cannot|can't|can not|unable to|(?:not |im)possible to|not able to) (?:be )?(?:\w+ly )?"
    r"(?:determin|answer|see|view|help|provide|tell|say|calculat|find|solv|identif|interpret|process|give)|"
    r"\b(?:not|n't|no|insufficient|without|more) (?:\w+ ){0,3}(?:information|context|details)\b|"
    r"\bsorry\b|\bas an AI\b|\bth(?:e|is) question (?:is|seems|appears|does)\b|\bno idea\b|"
    r"\bI(?: do not| don't| am not|'m not) (?:know|sure)\b|无法"
)
_CLAIM = re.compile(r"\b(?:is|are|was|were|has|have|had|do|does|did|will|would|can)(n't| not| no| never|not)?\b")
_UNDECIDED = re.compile(r"(?i)\b(?:I|we|you|let|to (?:determine|answer|find)|if|whether|first|step)\b")
_ATOM = r"(?:\d+(?:[.,:]\d+)*|\.\d+|[π√∞]|\\[a-zA-Z]+|\b(?:sqrt|pi)\b)"
_VALUE = re.compile(
    r"\$\$[^$]+\$\$|\$(?![\d,.]+ [a-z]{2})[^$]+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]|[(\[] ?[-\d.]+(?:, ?[-\d.]+)+ ?[)\]]|"
    rf"(?<![A-Za-z\d_^∠.])(?:[a-z] ?[<>≤≥]=? ?)?[-−]?\$?\(*{_ATOM}"
    rf"(?:{_ATOM}|[{{}}^²³°%!]|_\d|[eE]-?\d|[a-z]\b|[()](?=[\d√/])|(?<=\d)\)|"
    r" ?[-+*/×·] ?(?=[\d√π(\\a-z](?![a-z]{2})|sqrt)|(?<=\d) (?=\d+/\d)|(?<=[/+*] )[a-z]\b)*"
    r"(?: ?(?:[ckm]?m|k?g|percent|[mb]illion|[ap]\.?m)\b)?"
)
_HEDGE = r"(?:(?:about|approximately|around|roughly|exactly|only|just|also|still|therefore|equal to|a total of|约) ?)*"
_LINK = re.compile(
    rf"(?:\b(?:is|are|was|were|be|equals?|needs?|has|have|had|gets?|gives?|costs?|pays|takes|leaves|leaving)\b|"
    r"[=≈:：为是]|\\approx|等于)"
    rf"[*:\s]*{_HEDGE}[*\s]*"
)
_BOLD = re.compile(r"\*\*([^*\n]{1,80})\*\*(?!:)")
_MENTIONED_LETTER = re.compile(
    r"\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|\*\*([A-Z])[.*]|(?:\bis |选项?|[是为])([A-Z])\W*$"
)
_ASIDE = re.compile(r", which is [^\d$]*$|,? (?:(?:and is |which is )?(?:attained|reached) at|when) \W*[a-z] ?=.*")
_NAMES_A_POINT = re.compile(r"[A-Z](?: (?:is|as|with) (?!(?:the )?(?:correct|right))|[点项、和与])")
_ROOTS = re.compile(r"\b([a-z]) ?= ?[^ ,=]+,? ?(?:or|and|或|和) ?\1 ?= ?[^ ,=]+$", re.ASCII)
_FILLER = re.compile(r"\b(?:the|it|they|will|would|may|most|likely|probably|also) ")
_CONCLUSION = re.compile(r"\W*(?:So|Thus|Therefore|Hence|Finally|In conclusion|Overall)\b|所以|因此|故")
_DISPLAYED = re.compile(r"(?:\\\[|\$\$)(.*?)(?:\\\]|\$\$)", re.DOTALL)
_NUMBER_WORD = re.compile(
    rf"(?:{'|'.join(NUMBER_WORDS)})\b(?! of|-| thirds| quarters| \w+ths)|no (?!(?:real )?(?:solution|root))(?=\w)"
)
_YES_OR_NO = re.compile(
    r"(?i)\W*(?:(?:so|thus|therefore|hence|based on [^,]*), )?"
    r"\**(yes|no|true|false|是的?|不是|否)\**(?:[,.!:;，。]|$| -)"
)


def is_value(text: str) -> bool:
    """Whether it is a number, a quantity or a formula, with no words around it."""
    bare = re.sub(
        r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\b(?:and|or|sin|cos|tan|log)\b", "#", without_unit(plain(text))[0]
    )
    return bool(re.search(r"[\d#=+<>^]|\w ?- ?\w\b", bare)) and not re.search(
        r"[a-zA-Z][a-z]{2}|\b(?:is|of|in|to|as|so)\b|[\u4e00-\u9fff]", bare
    )


def leading_value(sentence: str) -> str | None:
    """The number or formula that a sentence starts with, unless it is the subject of more."""
    sentence = re.sub(rf"^{_HEDGE}", "", sentence)
    clause = re.split(
        r",? (?:because|since|(?:in |for )?which|as|so)\b| \((?=[a-z]{2})|, (?!and|or)(?=[a-z]{2})|，", sentence
    )[0]
    if is_value(clause):
        return clause
    if not (value := _VALUE.match(clause)) or _LINK.search(clause, value.end()):
        return None
    return clause if re.match(r" \w+ and \d", clause[value.end() :]) else value[0]


def unmarked_answer(reply: str, options: Options) -> str | None:
    """What a reply opens with, if that is a letter, a yes or a no, and otherwise what it concludes."""
    lines = [line.strip() for line in reply[-4 * MAX_ANSWER_CHARS :].splitlines() if line.strip()]
    if not lines:
        return None
    opening = next(filter(_says_something, reply[:MAX_ANSWER_CHARS].splitlines()), "").strip()
    listed = {named[0] for line in lines[-12:] if (named := lettered(plain(line[:12])))}
    for line in (
        (opening,)
        if is_unfinished(lines[-1]) or (len(lines) > 1 and lines[-1].startswith(("#", "**Option")))
        else (lines[-1], opening)
    ):
        named = None if _NAMES_A_POINT.match(line) else lettered(plain(line))
        if named and (not named[1] or (len(listed) < 2 and (options or len(lines) == 1))):
            return line.replace("**", "").removesuffix(".")
    if options and len(lines) == 1 and not _NAMES_A_POINT.match(opening) and (letter := option_named(opening, options)):
        return letter
    if agreed := _YES_OR_NO.match(opening):
        return agreed[1]
    if is_cut_off(lines):
        return None
    sentences = _last_sentences(lines)
    if not sentences or _REFUSAL.search(sentences[-1]):
        return None
    if {each.casefold() for each in options} in ({"yes", "no"}, {"true", "false"}):
        return _verdict(sentences, is_one_line=len(lines) == 1)
    last = sentences[-1]
    is_phrase = len(last.split()) < 4 and "，" not in last and not _LINK.search(last) and not _VALUE.search(last)
    if len(lines) == len(sentences) == 1 and (is_phrase or is_value(last)):
        return _result_of(last)
    return _concluded(opening, sentences, options, is_one_line=len(lines) == 1)


def _says_something(line: str) -> bool:
    """Unlike "Sure, here is my response:"."""
    return bool(line.strip()) and not (len(line) < 50 and re.match(r"(?:Sure|Okay|Certainly)\b\D*$", line))


def _last_sentences(lines: list[str]) -> list[str]:
    """Without courtesies. A displayed formula that ends the text is one sentence."""
    if lines[-1] in (r"\]", "$$") and (displayed := _DISPLAYED.findall("\n".join(lines[-12:]))):
        return [f"$${' '.join(displayed[-1].split())}$$"]
    sentences = (each.strip() for line in lines[-6:] for each in SENTENCE_END.split(line))
    return [each[-MAX_ANSWER_CHARS:] for each in sentences if not _COURTESY.match(each)]


def _concluded(opening: str, sentences: list[str], options: Options, *, is_one_line: bool) -> str | None:
    """A conclusion may have a remark after it, and a reply that draws none may answer first and then explain."""
    last = answer_in_sentence(sentences[-1], options)
    if _CONCLUSION.match(sentences[-1]) and last:
        return last
    if len(sentences) > 1 and _CONCLUSION.match(sentences[-2]) and not re.search(r"\d", sentences[-1]):
        return answer_in_sentence(sentences[-2], options) or last
    if bold := next((each for each in SENTENCE_END.split(opening) if _BOLD.search(each, 1)), None):
        is_corrected = any(_CONCLUSION.match(each) or "=" in each for each in sentences[1:]) or "**" in sentences[-1]
        return (
            (None if is_corrected else answer_in_sentence(bold, options)) or last or answer_in_sentence(bold, options)
        )
    claim = re.sub(r"^(?:If|When|Based on) [^,]*, ", "", first_sentence(opening))
    return (is_one_line and not _UNDECIDED.search(claim) and _option_in_words(claim, options)) or last


def answer_in_sentence(sentence: str, options: Options) -> str | None:
    """The option that a sentence names, or the value or the words that it says something is."""
    if agreed := _YES_OR_NO.match(sentence):
        return agreed[1]
    sentence = _ASIDE.sub("", sentence)
    letters = {"".join(each) for each in _MENTIONED_LETTER.findall(sentence)} & {*LETTERS[: len(options) or 8]}
    if len(letters) == 1 and not re.search(r"\w\([A-Z]\)|\b(?:not|incorrect|wrong)\b", sentence):
        return letters.pop()
    if len(letters) > 1 and re.search(r"\bor\b", sentence):
        return None
    if roots := _ROOTS.search(sentence):
        return roots[0]
    if options and (worded := _option_in_words(sentence, options)):
        return worded
    bold = [each for each in _BOLD.findall(sentence) if not each.endswith(":")]
    if bold and (value := _VALUE.search(bold[-1])):
        return _result_of(bold[-1] if is_value(bold[-1]) else value[0])
    links = list(_LINK.finditer(sentence))
    values = {value.start(): value[0] for value in _VALUE.finditer(sentence)}
    inside = [range(start + 1, start + len(value)) for start, value in values.items()]
    inside += [range(*each.span()) for each in re.finditer(r"\{[^{}]*\}", sentence)]
    links = [link for link in links if not any(link.start() in each for each in inside)]
    for link in reversed(links):
        rest = sentence[link.end() :]
        if re.match(r"not\b|n't", rest):
            return None
        if link.end() in values:
            return _result_of(leading_value(rest) or values[link.end()])
        if word := _NUMBER_WORD.match(rest):
            return word[0].replace("no ", "0")
    if bold:
        return bold[-1]
    if re.search(r"\b(?:is|are|be) (?:(?:less|more|greater|smaller|larger) than|below|above)\b", sentence):
        return None
    words = sentence[links[-1].end() :].strip(" .*") if links else ""
    if words and len(words.split()) < 4 and not _VALUE.search(words):
        return words
    numbers = [value for value in values.values() if re.search(r"\d|pi|π", value)]
    return _result_of(numbers[-1]) if numbers and not re.search(r"\bnot\b|n't|^\W*Step \d", sentence) else None


def _verdict(sentences: list[str], *, is_one_line: bool) -> str | None:
    """Yes or no. A short reply may say neither, and repeat the question as a claim or its denial."""
    if said := _YES_OR_NO.match(sentences[-1]) or re.search(
        r"(?i)\b(?:is|be):? \W*(yes|no|true|false)\W*$", sentences[-1]
    ):
        return said[1]
    if letter := re.search(r"\(([AB])\)|\b[Oo]ption ([AB])\b", sentences[-1]):
        return letter[1] or letter[2]
    if not is_one_line or _UNDECIDED.search(sentences[0]) or _REFUSAL.search(sentences[0]):
        return None
    claim = _CLAIM.search(sentences[0])
    return ("no" if claim[1] else "yes") if claim else None


def _result_of(value: str) -> str:
    value = value.replace("**", "").strip()
    return value.removesuffix(")") if value.count(")") > value.count("(") + value.count("[") else value


def _option_in_words(sentence: str, options: Options) -> str | None:
    """The one option whose words a sentence holds. A longer one hides those that are part of it."""
    said, found = _FILLER.sub("", plain(sentence).casefold()), []
    worded = [(_FILLER.sub("", plain(each).casefold()), letter) for each, letter in zip(options, LETTERS, strict=False)]
    for words, letter in sorted(worded, key=lambda each: -len(each[0])):
        if words in said and words not in ("yes", "no") and re.search(r"[^\W\d]{3}", words) and not is_value(words):
            said, count = re.subn(rf"(?<!not )(?<!n't )(?<![a-z]){re.escape(words)}[sd]?(?![a-z])", "\0", said)
            found += [letter] * bool(count)
    return found[0] if len(found) == 1 else None
