"""`final_answer` and `is_correct`."""

import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hf_bis.answers.calculator import SECONDS
from hf_bis.answers.choices import LETTERS, Choices, Options, lettered, list_in, option_named, options_of
from hf_bis.answers.keys import Meaning, meaning_of
from hf_bis.answers.marked import marked_answer
from hf_bis.answers.notation import MAX_ANSWER_CHARS, plain
from hf_bis.answers.prose import unmarked_answer
from hf_bis.answers.reasoning import reply_of
from hf_bis.answers.steps import Candidate, text_of
from hf_bis.errors import InputError

# From a solution's text and the gold answer to whether it is right. One that has a parameter `choices` gets those too.
Grader = Callable[..., Any]

_END_TOKEN = re.compile(r"(?:\s*(?:</s>|<eos>|<end_of_\w+>|<\|(?:im_end|eot_id|endoftext|end)\|>))+$")


def final_answer(solution: Candidate, choices: Choices = None) -> str | None:
    """The answer that a solution ends on, as it is written, or the letter of the option that it names.

    It is None if the solution stops before its answer, or declines to give one. A reasoning block is not looked at.

    Args:
        solution: Its text, or its steps.
        choices: The options of a multiple-choice problem, or the question's text if that lists them.
    """
    return find_answer(solution, options_of(choices))


def find_answer(solution: Candidate, options: Options, *, cut_off: bool = False) -> str | None:
    """`final_answer`, for options that are read already. Text that was `cut_off` may end on any number."""
    reply = reply_of(text_of(solution))
    reply = reply[:-40] + _END_TOKEN.sub("", reply[-40:])
    is_marked, answer = marked_answer(reply, options)
    answer = answer if is_marked or cut_off else unmarked_answer(reply, options)
    return (answer and options and option_named(answer, options)) or answer or None


def is_correct(solution: Candidate, answer: Any, choices: Choices = None) -> bool:
    """Whether a solution's final answer is the gold one. It ends in bounded time, on any thread.

    Args:
        solution: Its text, or its steps.
        answer: The gold answer: a value, an option's letter, or a list of texts any of which is right.
        choices: As for `final_answer`. With them, a letter equals its option's value.
    """
    options = options_of(choices)
    given, gold = read_answer(find_answer(solution, options), options), read_gold(answer, options)
    warn_of_giving_up(sum(each.gave_up for each in (given, *gold) if each))
    return agrees(given, gold)


def read_answer(answer: str | None, options: Options) -> Meaning | None:
    """The meaning of a final answer. That of an option is its letter."""
    if answer is None:
        return None
    if options and (letter := option_named(answer, options)):
        return Meaning(f"option {letter}")
    if len(letters := plain(answer)) > 1 and {*letters} <= {*LETTERS[: len(options)]}:
        return meaning_of(", ".join(letters))
    if not (named := lettered(plain(answer))) or named[1].startswith(tuple("+-*/^=")):
        return meaning_of(answer)
    # Without the options, "(C) 40" is still the letter or the value.
    value = meaning_of(named[1])
    return replace(meaning_of(named[0]), also=frozenset([value.key] if named[1] else []), gave_up=value.gave_up)


def read_gold(answer: Any, options: Options) -> list[Meaning]:
    """The meanings of which a right answer has one. Several letters or numbers are one answer together."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if answer is None or answer != answer:
        raise InputError("The gold answer is missing.")
    texts = list_in(answer) if isinstance(answer, str) else list(answer) if isinstance(answer, list | tuple) else None
    if not texts or (len(texts) > 1 and not all(isinstance(each, str) for each in texts)):
        texts = [answer]
    elif len(texts) > 1 and all(len(each) == 1 and each.isupper() for each in texts):
        texts = [", ".join(texts)]
    return list(filter(None, (read_answer(_stated(str(each), options), options) for each in texts)))


def _stated(gold: str, options: Options) -> str:
    """GSM8K's and MATH's gold answers are worked solutions."""
    is_worked = gold not in options and re.search(r"\\boxed|\n#### |<answer>", gold)
    return (is_worked and marked_answer(gold, options)[1]) or gold


def check_gold(answer: Any, options: Options) -> None:
    """Raise for a gold answer that is an option's position, which some datasets count from 0 and others from 1."""
    is_position = str(answer) in map(str, range(len(options) + 1))
    if options and is_position and not option_named(str(answer), options):
        raise InputError(f"the answer {answer} is none of the choices. Give its letter or its value, not its position.")


def agrees(given: Meaning | None, gold: list[Meaning]) -> bool:
    """Whether an answer is a right one."""
    return given is not None and any(map(given.matches, gold))


def asking(grader: Grader) -> Callable[[Candidate, Any, Options], bool]:
    """A user's own function, as one of a solution, the gold answer and the options."""
    takes_choices = "choices" in inspect.signature(grader).parameters

    def ask(solution: Candidate, answer: Any, options: Options) -> bool:
        verdict = grader(text_of(solution), answer, **{"choices": list(options) or None} if takes_choices else {})
        if verdict not in (True, False):
            raise InputError(f"The grader returned {verdict!r:.60}; it must return True or False.")
        return bool(verdict)

    return ask


def giving_up_note(count: int) -> str:
    """Says how many answers were past the limits."""
    return (
        f"Gave up on {count:,} answer{'s' * (count != 1)} past {MAX_ANSWER_CHARS:,} characters or too large to "
        f"evaluate in {SECONDS} s. Such an answer equals only the same text."
    )


def warn_of_giving_up(count: int) -> None:
    """Warn the caller of a public function, if there were any."""
    if count:
        warnings.warn(giving_up_note(count), stacklevel=3)
