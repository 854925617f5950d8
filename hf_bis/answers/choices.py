"""The options of a multiple-choice problem, and which of them an answer names."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase as LETTERS
from typing import Any

from hf_bis.answers.keys import meaning_of, text_key
from hf_bis.answers.notation import plain
from hf_bis.errors import InputError

# The options in order, the same by their letters, or text that lists them, such as the question.
Choices = Sequence[Any] | Mapping[str, Any] | str | None
Options = tuple[str, ...]

_LABEL = re.compile(r"(?:^|(?<=[\s:：;,，；。?？)）]))(?:[(（]([A-Z])[)）][.:]?|([A-Z])[.:：．、)])")
_AFTER_OPTIONS = re.compile(r"\n|<image")
# "B", "(B) 12", "B. 12", "B (red)", "B because" and "option B" name an option; "A triangle" and "B + 1" do not.
_LETTER = re.compile(
    r"(?i:(?:the )?(?:option|choice|letter|选项) ?)?(?:[(\[] ?([A-Z]) ?[)\]][.:]?|\(?([a-j])\)(?= |$)|"
    r"([A-Z])(?:$|[.):](?![A-Z]\b)|,(?! ?(?:and )?[A-Z]\b)|(?=\(\d)|"
    r" (?=\(|- \w\w|(?:because|since|as|which|is|with)\b)|(?=[^\0-ϡ])))"
    r"(?! ?(?:,|and|or|, and|, or|&|/|和|或) ?\(?[A-Z](?:\)|$|,)|.* or \([A-Z]\)) ?(.*)"
)


def options_of(choices: Choices) -> Options:
    """Each option's text, without its letter."""
    if isinstance(choices, str):
        listed = list_in(choices)
        return _in_text(choices) if listed is None else options_of(listed)
    if isinstance(choices, Mapping):
        choices = choices.get("text") or [value for _, value in sorted(choices.items()) if value is not None]
    if choices is None:
        return ()
    choices = choices.tolist() if hasattr(choices, "tolist") else choices
    if not isinstance(choices, Sequence):
        raise InputError(f"choices is a list of options, or the text that lists them; got {choices!r:.60}.")
    texts = tuple(map(str, choices))
    labels = [_LABEL.match(text) for text in texts]
    if all(label and (label[1] or label[2]) == letter for label, letter in zip(labels, LETTERS, strict=False)):
        return tuple(text[label.end() :].strip() or text for text, label in zip(texts, labels, strict=True) if label)
    return texts


def as_choices(cell: Any) -> Choices:
    """A column's value, if it can hold options. Some files give such a name to a count, settings or an API's reply."""
    if isinstance(cell, dict):
        return cell if "text" in cell or all(len(str(key).strip("(). ")) == 1 for key in cell) else None
    is_list = isinstance(cell, list) and not any(isinstance(each, dict) for each in cell)
    return cell if is_list or isinstance(cell, str) else None


def with_choices(question: str, options: Sequence[str]) -> str:
    """The question with each option on a line of its own."""
    return "\n".join([question, *(f"({letter}) {text}" for letter, text in zip(LETTERS, options, strict=False))])


def list_in(text: str) -> list[Any] | None:
    """The list that a text is, as Python or JSON write one."""
    if text.startswith("[") and text.endswith("]") and len(text) < 100_000:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return listed if isinstance(listed := ast.literal_eval(text), list) else None
    return None


def lettered(text: str) -> tuple[str, str] | None:
    """The letter that a plain answer starts with, and what it says after that."""
    match = _LETTER.fullmatch(text)
    return ((match[1] or match[2] or match[3]).upper(), match[4]) if match else None


def option_named(answer: str, options: Options) -> str | None:
    """The letter of the option that an answer names by its letter or its value. Equal options share the first's."""
    letters, text = LETTERS[: len(options)], plain(answer)
    named = lettered(text.upper() if len(text) == 1 and text not in options else text)
    # An option may look like a letter, as "(b)" does. A bare capital is the letter, as prompts ask for it.
    if named and named[0] in letters and (text == named[0] or answer not in options):
        return _first_with(options[letters.index(named[0])], options)
    texts = dict(zip(letters, map(plain, options), strict=False))
    for same in (lambda each: each == text, lambda each: text_key(each) == text_key(text)):
        if found := next((letter for letter, each in texts.items() if same(each)), None):
            return found
    meaning = meaning_of(answer)
    equal = {each: meaning_of(each) for each in options[: len(letters)] if meaning.matches(meaning_of(each))}
    closest = [each for each, own in equal.items() if own.key == meaning.key] or list(equal)
    return _first_with(closest[0], options) if len(closest) == 1 else None


def _first_with(option: str, options: Options) -> str:
    return LETTERS[options.index(option)]


def _in_text(question: str) -> Options:
    """The last run of options that is lettered from A."""
    runs: list[list[re.Match[str]]] = []
    for label in _LABEL.finditer(question):
        letter = label[1] or label[2]
        if letter == "A" and not (runs and _is_in_an_option(label, runs[-1])):
            runs.append([label])
        elif runs and LETTERS.index(letter) == len(runs[-1]) and _style(label) == _style(runs[-1][0]):
            runs[-1].append(label)
    # In running text, "from A. Then B." is prose: two options must start their lines, or stand in brackets.
    run = next((each for each in reversed(runs) if len(each) > 2 - (bool(each[0][1]) or _starts_line(each[-1]))), [])
    ends = [*(label.start() for label in run[1:]), None]
    texts = [question[label.end() : end].strip() for label, end in zip(run, ends, strict=False)]
    texts[-1:] = [_AFTER_OPTIONS.split(text, maxsplit=1)[0] or text for text in texts[-1:]]
    return tuple(text.strip(" ,;，；") or letter for text, letter in zip(texts, LETTERS, strict=False))


def _style(label: re.Match[str]) -> tuple[bool, str]:
    return bool(label[1]), label[0][-1] * bool(label[2])


def _starts_line(label: re.Match[str]) -> bool:
    return not label.start() or "\n" in label.string[max(label.start() - 5, 0) : label.start()]


def _is_in_an_option(label: re.Match[str], run: list[re.Match[str]]) -> bool:
    """As the second "A." is in "B. It lies left of A."."""
    return _starts_line(run[-1]) and not _starts_line(label)
