"""Reads benchmarks, Best-of-N candidates and rollouts as problems."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa

from hf_bis.data.formats.cells import as_text
from hf_bis.data.formats.columns import ColumnMap, check_mapped_columns, check_text_only, resolve_names
from hf_bis.data.formats.layout import Solutions, filled
from hf_bis.data.formats.problem_layouts import PROBLEM_LAYOUTS, PROBLEM_NAMES
from hf_bis.data.formats.registry import describe, detect_layout
from hf_bis.data.problems import Problem
from hf_bis.data.rollout_problems import rollouts_as_problems
from hf_bis.data.sources.corpus import Corpus
from hf_bis.data.sources.finding import Found, Inputs, find_inputs
from hf_bis.data.sources.image_roots import default_roots, fetch_private_images, image_location
from hf_bis.data.sources.options import ReadOptions
from hf_bis.data.sources.records import RecordBatch, parse_record, read_records
from hf_bis.data.sources.rollout_file import FileReport
from hf_bis.errors import InputError
from hf_bis.images.columns import IMAGE, Roots, image_entries
from hf_bis.images.references import RootSpec, distinguishing_depth
from hf_bis.io.atomic import StrPath


def load_problems(
    path: Inputs,
    *,
    config_name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
) -> list[Problem]:
    """Load VisualProcessBench, ProcessBench, Best-of-N candidates or rollouts. No image is opened.

    The arguments are those of `load_rollouts`. The default split is `test`, or else `validation`, or else every split
    that is not for training.
    """
    options = ReadOptions(config_name, split, revision, token, images=images, columns=columns, purpose="evaluation")
    return read_problems(find_inputs(path, options), options)


def read_problems(found: list[Found], options: ReadOptions, *, questions_only: bool = False) -> list[Problem]:
    """The problems in these inputs. With `questions_only`, whatever else they hold is not looked at."""
    files, columns = [file for each in found for file in each.files], options.columns
    first = next((batch for file in files for batch in read_records(file)), None)
    if first is None:
        raise InputError(f"{files[0].name} holds no problems.")
    present = first.columns()
    check_mapped_columns(columns, present, files[0].name)
    fetch_private_images(found, options)
    if holds_rollouts(present, columns, questions_only):
        return rollouts_as_problems(_placed_rows(Corpus(found, options)))
    read: dict[Any, list[Problem]] = {file: [] for file in files}
    for file, problems in read.items():
        for batch in read_records(file):
            problems += _read(batch, file.name, file.source, len(problems), columns, questions_only)
    given = None
    if options.images:
        entries: Any = (image for problems in read.values() for each in problems for image in each.images)
        depth = distinguishing_depth({image["path"] for image in entries if image["path"]})
        given = Roots(RootSpec(image_location(options.images), depth), given=True)
    return [each for file, problems in read.items() for each in _rooted(problems, given or default_roots(file))]


def holds_rollouts(present: list[str], columns: ColumnMap | None, questions_only: bool) -> bool:
    """`completions` are the steps of one rollout beside a `prompt`, and whole candidates beside a `problem`."""
    if (layout := detect_layout(present, columns)) is None or "candidates" in (columns or {}):
        return False
    if questions_only:
        return layout.has_question
    shared = detect_layout(present, columns, PROBLEM_LAYOUTS)
    return not (shared and (layout.has_question or ("completions" in present and "prompt" not in present)))


def _placed_rows(corpus: Corpus) -> Iterator[dict[str, Any]]:
    for each in corpus.files:
        rows = (row for table, _ in each.read(FileReport()) for row in table.to_pylist())
        yield from (row | {"place": f"{each.file.name}, record {number}"} for number, row in enumerate(rows, 1))


def _read(
    batch: RecordBatch, name: str, source: str, before: int, columns: ColumnMap | None, questions_only: bool
) -> Iterator[Problem]:
    for index, record in enumerate(batch.as_list()):
        place = f"{name}, {batch.place(index)}"
        try:
            problem = parse_problem(parse_record(record), columns, questions_only)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        own = problem.id or f"{source}-{before + index + 1}"
        yield replace(problem, id=own, source=problem.source or source, place=f"{place} (id {own})")


def parse_problem(record: dict[str, Any], columns: ColumnMap | None, questions_only: bool) -> Problem:
    """One record as a problem. Raises `ValueError` with the cause, for the caller to add the place."""
    if questions_only:
        # As ChartQA and MMMU name them.
        numbered = [record[name] for name in filled(record) if re.fullmatch(r"image_\d+", name)]
        record = {"problem": record.get("query"), "combined_image_path": numbered or None} | record
    present, names = filled(record), resolve_names(PROBLEM_NAMES, columns)

    def typed(column: str | None, kind: Any) -> Any:
        try:
            return column and msgspec.convert(record[column], kind, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"the column {column!r} is malformed: {error}.") from None

    def get(name: str, kind: Any = Any) -> Any:
        return typed(next((column for column in names[name] if column in present), None), kind)

    def text(name: str) -> str | None:
        return None if (value := get(name)) is None else as_text(value)

    layout = detect_layout(present, columns, PROBLEM_LAYOUTS)
    if not (layout or questions_only):
        raise ValueError(
            f"no solutions among the columns {', '.join(record)}. Expected {describe(PROBLEM_LAYOUTS)}. Map another "
            "name with --column candidates=COLUMN."
        )
    if get("question") is None and names["question"]:
        raise ValueError(f"no question among the columns {', '.join(record)}. Pass --column question=COLUMN.")
    images = image_entries(get("images"))
    if not images and names["images"]:
        check_text_only(record, {name for each in names.values() for name in each})
    known = {"id": text("id") or "", "source": text("source") or "", "answer": text("answer")}
    problem = Problem(text("question") or "", [], images, **known)  # type: ignore[arg-type]
    if questions_only or not layout:
        return problem
    solutions: Solutions = layout.parse(*map(typed, layout.find(present, columns) or (), layout.columns.values()))
    scores = get("step_scores", list[list[float | None] | float])
    # One number per candidate is some other tool's verdict, not step scores.
    if scores is not None and all(isinstance(each, list) for each in scores):
        problem = replace(problem, step_scores=[[math.nan if one is None else one for one in each] for each in scores])
    labels = solutions.step_labels or get("step_labels", list[Any])
    correct = get("correct", list[bool | float])
    return replace(problem, candidates=solutions.candidates, step_labels=labels, correct=correct).checked()


def _rooted(problems: list[Problem], roots: Roots) -> Iterator[Problem]:
    if not problems:
        return
    images = pa.array([each.images for each in problems], pa.list_(IMAGE))
    rooted = roots.apply(pa.table({"source": [each.source for each in problems], "images": images}))
    for problem, own in zip(problems, rooted["images"].to_pylist(), strict=True):
        yield replace(problem, images=[each if each["bytes"] else each["path"] for each in own])
