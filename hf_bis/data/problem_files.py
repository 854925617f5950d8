"""Reads benchmarks, Best-of-N candidates and rollouts as problems."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from hf_bis.answers.steps import Separator, split_steps
from hf_bis.data.formats.columns import ColumnMap, check_mapped_columns
from hf_bis.data.formats.registry import detect_layout
from hf_bis.data.problem_records import Record, holds_rollouts, parse_problem, parse_question, unpacked
from hf_bis.data.problems import Problem
from hf_bis.data.rollout_problems import rollouts_as_problems
from hf_bis.data.sources.corpus import Corpus
from hf_bis.data.sources.files import DataFile
from hf_bis.data.sources.finding import Found, Inputs, find_inputs
from hf_bis.data.sources.image_roots import default_roots, fetch_private_images, image_location
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.data.sources.records import parse_record, read_records
from hf_bis.data.sources.rollout_file import SKIPPING_ADVICE, FileReport, skipped_warning
from hf_bis.errors import InputError
from hf_bis.images.columns import IMAGE, Roots
from hf_bis.images.references import RootSpec, distinguishing_depth
from hf_bis.io.atomic import StrPath

# Where a record is, for messages, and the record, which may still be a line of JSON.
Placed = tuple[str, Any]

_HEAD = 64


def load_problems(
    path: Inputs,
    *,
    config_name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    on_invalid: OnInvalid = "error",
    separator: Separator = None,
    keep_reasoning: bool = False,
) -> list[Problem]:
    """Load VisualProcessBench, ProcessBench, Best-of-N candidates or rollouts. No image is opened.

    Rows that each hold one response to the same question become one problem. The default split is `test`, or else
    `validation`, or else every split that is not for training. `separator` and `keep_reasoning` are those of
    `split_steps`, and the other arguments those of `load_rollouts`.
    """
    options = ReadOptions(config_name, split, revision, token, images=images, columns=columns, on_invalid=on_invalid)
    reader = ProblemReader(replace(options, purpose="evaluation"), separator, keep_reasoning)
    return reader.from_files(find_inputs(path, reader.options))


@dataclass(frozen=True)
class ProblemReader:
    """Turns files or records into problems.

    Attributes:
        for_reranking: Where a layout may hold steps or whole solutions, expect whole solutions.
        for_policy: The same, and a record need hold no solution.
        questions_only: Do not look at whatever else records hold.
    """

    options: ReadOptions
    separator: Separator = None
    keep_reasoning: bool = False
    for_reranking: bool = False
    for_policy: bool = False
    questions_only: bool = False

    def from_files(self, found: list[Found]) -> list[Problem]:
        """The problems in these inputs."""
        files = [file for each in found for file in each.files]
        fetch_private_images(found, self.options)
        if self.are_rollouts((record for file in files for record in _records(file)), files[0].name):
            return rollouts_as_problems(_placed_rows(Corpus(found, self.options)))
        read = [self._parsed(_records(file), file.source) for file in files]
        given = self._given_roots(problem for own in read for problem, _ in own)
        rooted = (
            each for file, own in zip(files, read, strict=True) for each in _rooted(own, given or default_roots(file))
        )
        return _grouped(rooted, files[0].name)

    def from_records(self, records: Iterable[Placed]) -> list[Problem]:
        """The problems in records that are not rollouts. Their image paths are the user's own."""
        read = self._parsed(records, "all")
        given = self._given_roots(problem for problem, _ in read)
        return _grouped(_rooted(read, given) if given else read, "The dataset")

    def are_rollouts(self, records: Iterable[Placed], where: str) -> bool:
        """Whether the records are rollouts, going by the first. Raises if they lack a column that the user named."""
        head: list[Record] = []
        for _, record in islice(records, _HEAD):
            with suppress(ValueError):
                head += islice(unpacked(parse_record(record)), _HEAD)
        present, columns = dict.fromkeys(name for each in head for name in each), self.options.columns
        check_mapped_columns(columns if head else None, present, where)
        if self.questions_only:
            return bool((layout := detect_layout(present, columns)) and layout.has_question)
        return holds_rollouts(head, columns, for_reranking=self.for_reranking or self.for_policy)

    def checked(self, problem: Problem) -> Problem:
        """The problem with its candidates split as the user asked. Raises `ValueError` with the cause."""
        if not (problem.candidates or self.for_policy):
            raise ValueError("the problem has no candidates.")
        if self.separator is not None or self.keep_reasoning:
            steps = [
                split_steps(each, self.separator, keep_reasoning=self.keep_reasoning) for each in problem.candidates
            ]
            problem = replace(problem, candidates=steps, texts=problem.solutions)
        return problem.checked()

    def _parsed(self, records: Iterable[Placed], source: str) -> list[tuple[Problem, bool]]:
        read: list[tuple[Problem, bool]] = []
        skipped: list[str] = []
        for place, record in records:
            try:
                for each in unpacked(parse_record(record)):
                    problem, is_one_of_many = self._problem(each)
                    own = problem.id or f"{source}-{len(read) + len(skipped) + 1}"
                    problem = replace(problem, id=own, source=problem.source or source, place=f"{place} (id {own})")
                    read.append((problem, is_one_of_many))
            except ValueError as error:
                skipped.append(f"{place}: {error}")
                if self.options.on_invalid == "error":
                    raise InputError(skipped[0] + SKIPPING_ADVICE * (bool(read) and not self.questions_only)) from None
        if skipped:
            warnings.warn(skipped_warning(len(skipped), skipped[0]), stacklevel=4)
        return read

    def _problem(self, record: Record) -> tuple[Problem, bool]:
        if self.questions_only:
            return parse_question(record, self.options.columns), False
        problem, is_one_of_many = parse_problem(record, self.options.columns, needs_solutions=not self.for_policy)
        return self.checked(problem), is_one_of_many

    def _given_roots(self, problems: Iterable[Problem]) -> Roots | None:
        if not self.options.images:
            return None
        entries: Any = (image for each in problems for image in each.images)
        depth = distinguishing_depth({image["path"] for image in entries if image["path"]})
        return Roots(RootSpec(image_location(self.options.images), depth), given=True)


def _records(file: DataFile) -> Iterator[Placed]:
    for batch in read_records(file):
        yield from ((f"{file.name}, {batch.place(index)}", record) for index, record in enumerate(batch.as_list()))


def _placed_rows(corpus: Corpus) -> Iterator[dict[str, Any]]:
    for each in corpus.files:
        report = FileReport()
        rows = (row for table, _ in each.read(report) for row in table.to_pylist())
        yield from (row | {"place": f"{each.file.name}, record {number}"} for number, row in enumerate(rows, 1))
        if report.skipped:
            warnings.warn(skipped_warning(len(report.skipped), report.first_skipped), stacklevel=2)


def _rooted(read: list[tuple[Problem, bool]], roots: Roots) -> Iterator[tuple[Problem, bool]]:
    if not read:
        return
    images = pa.array([each.images for each, _ in read], pa.list_(IMAGE))
    rooted = roots.apply(pa.table({"source": [each.source for each, _ in read], "images": images}))
    for (problem, flag), own in zip(read, rooted["images"].to_pylist(), strict=True):
        yield replace(problem, images=[each if each["bytes"] else each["path"] for each in own]), flag


def _grouped(read: Iterable[tuple[Problem, bool]], where: str) -> list[Problem]:
    """Rows that each hold one response to the same problem become one, wherever in the file they are."""
    groups: dict[Any, list[Problem]] = {}
    for number, (each, is_one_of_many) in enumerate(read):
        images: Any = (image if isinstance(image, str) else tuple(image.values()) for image in each.images)  # type: ignore[union-attr]
        key = (each.source, each.question, each.answer, repr(each.choices), *images) if is_one_of_many else number
        groups.setdefault(key, []).append(each)
    if not groups:
        raise InputError(f"{where} holds no problems.")
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _merged(group: list[Problem]) -> Problem:
    lists: dict[str, Any] = {}
    for name in ("candidates", "texts", "correct", "step_labels", "step_scores"):
        values = [getattr(each, name) for each in group]
        if name == "correct" and any(values):
            # A generation that failed was never graded.
            values = [own or (None if any(each.steps) else [False]) for own, each in zip(values, group, strict=True)]
        is_needed = name == "step_labels" or (name == "correct" and group[0].answer is None)
        if is_needed and None in values and any(values):
            raise InputError(f"{group[values.index(None)].name} has no labels, unlike other rows of its question.")
        lists[name] = None if None in values else [own for (own,) in values]
    return replace(group[0], **lists)
