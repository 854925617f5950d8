"""Reads benchmarks and Best-of-N candidate files as problems."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hf_bis.data.formats.cells import as_text, image_entries
from hf_bis.data.formats.columns import (
    SHARED_NAMES,
    ColumnMap,
    check_mapped_columns,
    check_text_only,
    resolve_names,
)
from hf_bis.data.formats.decoding import columns_in
from hf_bis.data.formats.rollout_layouts import ROLLOUT_NAMES, detect_layout
from hf_bis.data.problems import Problem
from hf_bis.data.rollout_problems import rollouts_as_problems
from hf_bis.data.rooting import with_roots
from hf_bis.data.sources.corpus import Corpus, image_location
from hf_bis.data.sources.finding import DataFile, Inputs, Which, find_inputs
from hf_bis.data.sources.records import parse_record, read_records
from hf_bis.data.sources.rollout_file import FileReport
from hf_bis.data.steps import split_steps
from hf_bis.errors import InputError
from hf_bis.images.references import RootSpec, distinguishing_depth, split_reference
from hf_bis.io.atomic import StrPath

_NAMES = SHARED_NAMES | {
    "source": ("data_source", "source"),
    "candidates": ("candidates", "solutions_splits", "completions"),
    "correct": ("correct", "labels"),
    "step_scores": ("step_scores", "scores"),
    "step_labels": ("step_labels",),
    "response": ("response",),
    "steps": ("steps",),
    "label": ("label",),
}


def load_problems(
    path: Inputs, *, images: StrPath | None = None, columns: ColumnMap | None = None, **which: Any
) -> list[Problem]:
    """Load VisualProcessBench, ProcessBench, Best-of-N candidates or rollouts. No image is opened.

    Args:
        path: As for `load_rollouts`.
        images: As for `load_rollouts`.
        columns: Your names for columns, as in `{"candidates": "samples"}`.
        **which: `config_name`, `split`, `revision` and `token`.
    """
    files = [file for each in find_inputs(path, Which(**which)) for file in each.files]
    first = next((batch for file in files for batch in read_records(file)), None)
    if first is None:
        raise InputError(f"{files[0].name} holds no problems.")
    present = columns_in(first, sample=256)
    check_mapped_columns(columns, present, files[0].name)
    if _holds_rollouts(present, columns):
        corpus = Corpus(path, images=images, columns=columns, **which)
        tables = (
            with_roots(table, *corpus.roots(each.file)) for each in corpus.files for table, _ in each.read(FileReport())
        )
        return rollouts_as_problems(tables)
    names = resolve_names(_NAMES, columns)
    read = [(file, problem) for file in files for problem in _read(file, names)]
    paths = {image["path"] for _, problem in read for image in problem.images if image["path"]}  # type: ignore[index]
    given = RootSpec(image_location(images), distinguishing_depth(paths)) if images else None
    return [_rooted(problem, given or RootSpec(file.image_root)) for file, problem in read]


def _holds_rollouts(present: list[str], columns: ColumnMap | None) -> bool:
    """`completions` are the steps of one rollout beside a `prompt`, and whole candidates beside a `problem`."""
    own = {name: column for name, column in (columns or {}).items() if name in ROLLOUT_NAMES}
    if "candidates" in (columns or {}) or ("completions" in present and "prompt" not in present):
        return False
    return detect_layout(present, resolve_names(ROLLOUT_NAMES, own)) is not None


def _read(file: DataFile, names: dict[str, tuple[str, ...]]) -> list[Problem]:
    problems: list[Problem] = []
    for batch in read_records(file):
        for index, record in enumerate(batch.as_list()):
            place = f"{file.name}, {batch.place(index)}"
            try:
                problem = _problem(parse_record(record), names, f"{file.stem}-{len(problems) + 1}", file.stem)
            except ValueError as error:
                raise InputError(f"{place}: {error}") from None
            problems.append(replace(problem, place=f"{place} (id {problem.id})"))
    return problems


def _problem(record: dict[str, Any], names: dict[str, tuple[str, ...]], default_id: str, stem: str) -> Problem:
    def get(column: str, kind: Any = Any) -> Any:
        name = next((name for name in names[column] if record.get(name) not in (None, "")), None)
        try:
            return None if name is None else msgspec.convert(record[name], kind, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"the column {name!r} is malformed: {error}.") from None

    labels = None
    if (candidates := get("candidates", list[str | list[str] | None])) is not None:
        candidates, labels = [each or [] for each in candidates], get("step_labels", list[Any])
    elif isinstance(response := get("response"), dict) and "process_correctness" in response:
        candidates, labels = [response.get("steps")], [response["process_correctness"]]
    elif (steps := get("steps", list[str])) is not None:
        if (first_wrong := get("label", int)) is None or not -1 <= first_wrong < len(steps):
            raise ValueError(f"label is {first_wrong}, but it must be -1 or the index of one of {len(steps)} steps.")
        # ProcessBench does not judge the steps after the first wrong one.
        after = len(steps) - first_wrong - 1
        candidates, labels = [steps], [[1] * len(steps) if first_wrong < 0 else [1] * first_wrong + [-1] + [0] * after]
    else:
        raise ValueError(
            f"no solutions among the columns {', '.join(record)}. Expected solutions_splits, completions, "
            "response.process_correctness, or steps and label. Map another name with --column candidates=COLUMN."
        )
    if get("question") is None and names["question"]:
        raise ValueError(f"no question among the columns {', '.join(record)}. Pass --column question=COLUMN.")
    images = image_entries(get("images"))
    if not images and names["images"]:
        check_text_only(record, {name for each in names.values() for name in each})
    counts = [len(split_steps(each)) for each in candidates]
    for count, each in zip(counts, labels or (), strict=False):
        if (
            not isinstance(each, list)
            or len(each) != count
            or any(label is False or label not in (1, 0, -1) for label in each)
        ):
            raise ValueError(f"{count} steps need as many labels of 1, 0 or -1; found {each!r:.60}.")
    if not candidates:
        raise ValueError("the problem has no candidates.")
    correct, scores = get("correct", list[bool | float]), get("step_scores", list[list[float | None] | float])
    if any(flag not in (0, 1) for flag in correct or ()):
        raise ValueError(f"candidates' labels are 1 or 0; found {correct!r:.60}.")
    # One number per candidate is some other tool's verdict, not step scores.
    scores = scores if all(isinstance(each, list) for each in scores or ()) else None
    try:
        msgspec.json.encode([get("question"), candidates])
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a surrogate pair, which is not Unicode.") from None
    for name, values in (("labels", correct), ("lists of step labels", labels), ("lists of scores", scores)):
        if values is not None and len(values) != len(candidates):
            raise ValueError(f"{len(candidates)} candidates but {len(values)} {name}.")
    if any(score is not None and not 0 <= score <= 1 for each in scores or [] for score in each):
        raise ValueError("a saved step score is not between 0 and 1.")
    answer = get("answer")
    return Problem(
        as_text(get("question") or ""),
        candidates,
        images,
        id=default_id if get("id") is None else as_text(get("id")),
        source=as_text(get("source") or Path(stem).name),
        answer=None if answer is None else as_text(answer),
        correct=correct and [bool(flag) for flag in correct],
        step_labels=labels,
        step_scores=scores and [[math.nan if score is None else score for score in each] for each in scores],
    )


def _rooted(problem: Problem, root: RootSpec) -> Problem:
    entries: Any = problem.images
    images = [each if each["bytes"] else root.reference(split_reference(each["path"])[1]) for each in entries]
    return replace(problem, images=images)
