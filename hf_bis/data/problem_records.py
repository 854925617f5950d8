"""One record of a benchmark or of a file of candidates, as a problem."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

import msgspec

from hf_bis.answers.choices import as_choices
from hf_bis.answers.marked import marked_answer
from hf_bis.data.formats.cells import as_text
from hf_bis.data.formats.columns import ColumnMap, check_text_only, resolve_names, some_of
from hf_bis.data.formats.layout import Layout, Solutions, filled
from hf_bis.data.formats.problem_layouts import PROBLEM_LAYOUTS, PROBLEM_NAMES
from hf_bis.data.formats.registry import detect_layout
from hf_bis.data.messages import read_messages
from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import all_scores
from hf_bis.images.columns import image_entries

Record = dict[str, Any]

_KINDS = ("candidates", "steps", "response")
_MAX_DEPTH = 3


def unpacked(record: Record) -> Iterator[Record]:
    """The record with its nested fields named like `doc.image` too, or each record of an object that is keyed by id."""
    if record and all(isinstance(each, dict) for each in record.values()) and not _has_question(record):
        for key, each in record.items():
            yield {"id": key} | _flattened(each)
    else:
        yield _flattened(_with_reply_as_text(record))


def holds_rollouts(head: list[Record], columns: ColumnMap | None, *, for_reranking: bool = False) -> bool:
    """Whether the first records of a file or a dataset are rollouts."""
    present = dict.fromkeys(name for record in head for name in record)
    if (layout := detect_layout(present, columns)) is None or {"candidates", "response"} & {*(columns or {})}:
        return False
    if "completions" not in present or "mc_scores" in present:
        return not (layout.has_question and detect_layout(present, columns, PROBLEM_LAYOUTS))
    # TRL writes the steps of one solution, with true and false, under the names that others give whole solutions.
    early = [each for record in head for each in _as_list(record.get("completions"))[:-1]]
    whole = sum(not isinstance(each, str) or marked_answer(each, ())[0] for each in early)
    are_integers = all(type(each) is int for record in head for each in _as_list(record.get("labels")))
    return "prompt" in present and 2 * whole <= len(early) and not (for_reranking and are_integers)


def parse_question(record: Record, columns: ColumnMap | None = None) -> Problem:
    """A record's question, images and gold answer. Raises `ValueError` with the cause."""
    cells = _Cells(record, columns)
    question, images = cells.get("question"), cells.get("images")
    if question is None and cells.names["question"]:
        if empty := next((name for name in cells.names["question"] if name in record), None):
            raise ValueError(f"no question: the column {empty!r} is empty.")
        raise ValueError(f"no question among the columns {some_of(record)}. Pass --column question=COLUMN.")
    if images is None and cells.names["images"]:
        # As MMMU names them.
        images = [record[name] for name in cells.present if re.fullmatch(r"image_\d+", name)]
    images = image_entries(images)
    if isinstance(question, list):
        question, named = read_messages(question, images)
        # As entries they are paths under the image root, even where they look like URLs.
        images = image_entries(named) if cells.names["images"] else []
    if not images and cells.names["images"]:
        check_text_only(record, {name for each in cells.names.values() for name in each})
    known = {name: "" if (value := cells.get(name)) is None else as_text(value) for name in ("id", "source", "answer")}
    lettered = [record[letter] for letter in ascii_uppercase if letter in cells.present]
    choices = cells.get("choices") or (lettered if {"A", "B"} <= {*cells.present} else None)
    if as_choices(choices) is not choices and "choices" in (columns or {}):
        raise ValueError(f"choices is a list of options; found {choices!r:.60}.")
    question = "" if question is None else as_text(question)
    answer = known["answer"] or None
    return Problem(
        question, [], images, id=known["id"], source=known["source"], answer=answer, choices=as_choices(choices)
    )


def parse_problem(record: Record, columns: ColumnMap | None, *, needs_solutions: bool = True) -> tuple[Problem, bool]:
    """A record as a problem, and whether other records may hold more of its candidates. Raises `ValueError`."""
    cells = _Cells(record, columns)
    if not (needs_solutions or detect_layout(cells.present, columns, PROBLEM_LAYOUTS)):
        return parse_question(record, columns), False
    layout, found = _layout_of(record, cells.present, columns)
    solutions: Solutions = layout.parse(*map(cells.typed, found, layout.columns.values()))
    if (
        "candidates" in (columns or {})
        and "step" in found[0]
        and all(isinstance(each, str) for each in record[found[0]])
    ):
        raise ValueError(f"{found[0]!r} seems to hold the steps of one solution. Pass --column steps={found[0]}.")

    def each(name: str, kind: Any) -> Any:
        value = cells.get(name, kind if solutions.is_one_of_many else list[kind])
        return [value] if solutions.is_one_of_many and value is not None else value

    # RLHFlow's `label` is a list with a flag for each candidate. Elsewhere that name means other things.
    flags = record.get("label")
    if isinstance(flags, list) and all(flag in (0, 1) for flag in flags) and "correct" not in (columns or {}):
        cells.names["correct"] += ("label",)
    try:
        scores = each("step_scores", list[float | None])
        scores = scores and all_scores(scores, each("step_uncertainties", list[float | None] | None))
    except ValueError:
        # Such as one number per candidate, which is some other tool's verdict.
        scores = None
    problem = parse_question(record, columns)
    return replace(
        problem,
        answer=record.get("answer_as_given", problem.answer),
        texts=record.get("candidate_texts"),
        candidates=solutions.candidates,
        correct=each("correct", bool | float),
        step_labels=solutions.step_labels or each("step_labels", list[Any]),
        step_scores=scores,
    ), solutions.is_one_of_many


class _Cells:
    """A record's values, by our names for their columns."""

    def __init__(self, record: Record, columns: ColumnMap | None) -> None:
        self._record, self.present, self.names = record, filled(record), dict(resolve_names(PROBLEM_NAMES, columns))

    def get(self, name: str, kind: Any = Any) -> Any:
        column = next((each for each in self.names[name] if each in self.present), None)
        return column and self.typed(column, kind)

    def typed(self, column: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self._record[column], kind, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"the column {column!r} is malformed: {error}.") from None


def _layout_of(record: Record, present: Collection[str], columns: ColumnMap | None) -> tuple[Layout, list[str]]:
    """The user's own name for the solutions decides. A response may be empty, as when generating it failed."""
    named = {*_KINDS} & {name for name, column in (columns or {}).items() if column}
    layouts = tuple(each for each in PROBLEM_LAYOUTS if not named or named & each.columns.keys())
    for names in (present, record):
        if layout := detect_layout(names, columns, layouts):
            return layout, layout.find(names, columns) or []
    raise ValueError(
        f"no solutions among the columns {some_of(record)}. Name a list of whole solutions with --column "
        "candidates=COLUMN, one solution's text with --column response=COLUMN, or one solution's steps with --column "
        "steps=COLUMN (columns= in Python)."
    )


def _with_reply_as_text(record: Record) -> Record:
    """A response may be the last of the question's messages, or messages of its own, as in TRL."""
    for name in ("completion", "response", "messages"):
        *asked, last = _as_list(record.get(name)) or [None]
        if not (isinstance(last, dict) and last.get("role") == "assistant") or (name == "messages") != bool(asked):
            continue
        text = read_messages([last | {"role": "user"}], [])[0]
        if name != "messages":
            return record | {name: text}
        # One character is a step's label.
        if len(text.strip()) > 1 or text.isalnum():
            return {"response": text} | record | {name: asked}
    return record


def _flattened(record: Record, depth: int = _MAX_DEPTH) -> Record:
    # pandas writes NaN for a missing value.
    flat = {name: value if value == value else None for name, value in record.items()}
    for name, value in record.items():
        if depth and isinstance(value, dict) and name not in PROBLEM_NAMES["images"]:
            inner = _flattened(value, depth - 1)
            # lm-evaluation-harness keeps the benchmark's own row there.
            flat = inner | flat if name == "doc" else flat | {f"{name}.{key}": each for key, each in inner.items()}
    return flat


def _has_question(record: Record) -> bool:
    return not record.keys().isdisjoint((*PROBLEM_NAMES["question"], "doc"))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
