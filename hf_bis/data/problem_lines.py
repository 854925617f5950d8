"""A problem as a line of JSON, in a layout that `load_problems` reads."""

from typing import Any

import msgspec

from hf_bis.answers.steps import text_of
from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import all_uncertainties
from hf_bis.images.pictures import image_key


def problem_line(problem: Problem, **more: Any) -> bytes:
    """The line, with `more` columns at its end."""
    row: dict[str, Any] = {name: getattr(problem, name) for name in ("id", "source", "question")}
    row |= {"images": list(map(image_key, problem.images)), "candidates": problem.steps}
    row |= {"choices": problem.options} if problem.choices is not None else {}
    # A user's grader gets the same arguments from saved scores.
    texts = list(map(text_of, problem.solutions))
    row |= {"candidate_texts": texts} if texts != list(map(text_of, problem.steps)) else {}
    row |= {} if isinstance(problem.answer, str | None) else {"answer_as_given": problem.answer}
    row |= {name: getattr(problem, name) for name in ("answer", "correct", "step_labels", "step_scores")}
    row |= {"step_uncertainties": found} if (found := all_uncertainties(problem.step_scores or ())) else {}
    return msgspec.json.encode(row | more, enc_hook=_plain) + b"\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
