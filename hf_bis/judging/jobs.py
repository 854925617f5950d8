"""Gets scores for some data: from a scorer, from its earlier run, or from the data itself."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import xxhash
from tqdm import tqdm

from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.problem_inputs import read_problems
from hf_bis.data.problems import Problem
from hf_bis.data.sources.overwriting import refuse_overwriting
from hf_bis.errors import InputError, check_choice
from hf_bis.images.pictures import load_image, paste_into_grid
from hf_bis.io.atomic import StrPath, output_folder, output_path
from hf_bis.io.run_folder import mark_as_results
from hf_bis.judging.pictures import PICTURES_FILE, Seen, as_scored, input_digest, pictures_of, saved_pictures
from hf_bis.judging.runs import ScoringRun, finished_run, run_folder, saved_scores
from hf_bis.ranking.scorers import Scores, checked_scores, name_of, scores_of, threshold_of
from hf_bis.serving.opening import as_scorer

EvalProtocol = Literal["standard", "authors"]


@dataclass(frozen=True)
class Scored:
    """Problems with step scores.

    Attributes:
        record: What is known of the run that made the scores.
        pictures: What the run saw of each problem, if that has to be checked.
    """

    problems: list[Problem]
    record: dict[str, Any]
    pictures: list[list[Seen]] = field(default_factory=list)

    def images_of(self, index: int) -> list[Any]:
        """A problem's pictures, for a report."""
        images = list(self.problems[index].images)
        return list(map(as_scored, images, self.pictures[index])) if index < len(self.pictures) else images


@dataclass
class Job:
    """The arguments that `evaluate` and `rerank` share.

    Attributes:
        scorer: What `as_scorer` takes, or None for saved scores.
        score_options: Further arguments of its `score`.
        loading: The options of loading it, if it is a name.
        default_name: Without `output`, scores go to a folder with this name and a hash of the run.
    """

    scorer: Any
    data: Any
    reader: ProblemReader
    output: StrPath | None = None
    protocol: EvalProtocol = "standard"
    score_options: dict[str, Any] = field(default_factory=dict)
    loading: dict[str, Any] = field(default_factory=dict)
    default_name: str | None = None

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, ("standard", "authors"))
        self.scorer = None if self.scorer is None else as_scorer(self.scorer, **self.loading)
        self._earlier = finished_run(self.data) if isinstance(self.data, str | os.PathLike) else None
        self._folder = None if self.output is None else output_folder(self.output)
        self._inputs: list[str] = []
        self.problems = self._read()
        if self.scorer is None:
            self._check_saved_scores()

    @property
    def folder(self) -> Path | None:
        """Where results go, if anywhere."""
        return self._run.folder.path if self.scorer is not None and self._run else self._folder

    def check_outputs(self, names: Sequence[str], report: StrPath | None) -> None:
        """Raise if files of these names in the output folder, or the report, would replace an input or each other."""
        results = [self._folder / name for name in names] if self._folder else []
        for path in [*results, *filter(None, [report])]:
            refuse_overwriting(path, self._inputs)
        if report and output_path(report).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"The report {report} must end in .html.")

    def score_share(self, process: int, processes: int) -> dict[int, Scores]:
        """Score this process's share of what is left. Returns all the scores that it knows."""
        run = self._run
        done = run.done() if run else {}
        if 0 < len(done) < len(self.problems) and not process:
            tqdm.write(f"Resuming: {len(done):,} of {len(self.problems):,} problems are scored already.", sys.stderr)
        todo = [index for index in range(process, len(self.problems), processes) if index not in done]
        results: Any = zip(todo, self._score_at(todo), strict=True) if todo else ()
        results = run.recording(results) if run else results
        return done | dict(tqdm(results, "Scoring", len(todo), unit="problem", delay=2, disable=process > 0))

    def scored(self) -> Scored:
        """All problems with their scores, after scoring those that have none."""
        if self.scorer is None:
            if self._folder:
                mark_as_results(self._folder)
            earlier = self._earlier
            return Scored(self.problems, earlier.record() if earlier else {}, self._saved_pictures)
        scores = self.score_share(0, 1)
        problems = [replace(problem, step_scores=scores[index]) for index, problem in enumerate(self.problems)]
        if self._run:
            self._run.finish(
                problems, {PICTURES_FILE: msgspec.json.encode(self._pictures)} if any(self._pictures) else {}
            )
        return Scored(problems, self._facts | {"protocol": self.protocol})

    def _read(self) -> list[Problem]:
        problems, self._inputs = read_problems(self._earlier.results if self._earlier else self.data, self.reader)
        if self.scorer is None or not self._saved_pictures:
            return problems
        pairs = zip(problems, self._saved_pictures, strict=True)
        return [replace(each, images=list(map(as_scored, each.images, own))) for each, own in pairs]

    def _check_saved_scores(self) -> None:
        if lacking := next((each for each in self.problems if not each.has_probabilities), None):
            cause = (
                "no saved step scores"
                if lacking.step_scores is None
                else "saved scores that are not a list of probabilities between 0 and 1 for each candidate"
            )
            raise InputError(f"{lacking.name} has {cause}. Give a model before the data.")
        own = self._earlier.path if self._earlier else None
        if self._folder is None:
            self._folder = own if own and os.access(own, os.W_OK) else None
        elif run_folder(self._folder).record() and not (own and own.samefile(self._folder)):
            raise InputError(f"{self._folder} holds a run with other scores. Choose another output (--output).")

    @cached_property
    def _saved_pictures(self) -> list[list[Seen]]:
        return saved_pictures(self._earlier.path) if self._earlier else []

    @cached_property
    def _pictures(self) -> list[list[Seen]]:
        return pictures_of(self.problems)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        return {} if (threshold := threshold_of(self.scorer)) is None else {"threshold": threshold}

    @cached_property
    def _run(self) -> ScoringRun | None:
        if not (self._folder or self.default_name):
            return None
        options = {name: self.loading.get(name) for name in ("dtype", "max_length", "preset")}
        others = {"on_overflow": "error"} | self.score_options
        options["on_overflow"] = others.pop("on_overflow")
        options["scoring_option"] = {
            name: repr(each) for name, each in others.items() if name != "token_budget"
        } or None
        identity = {"input": input_digest(self.problems, self._pictures), "protocol": self.protocol, **options}
        folder = run_folder(self._folder) if self._folder else None
        recorded = folder.record().get("model", "") if folder and folder.holds(identity) else ""
        identity = {"model": name_of(self.scorer, recorded, lambda: saved_scores(folder), self._score_at)} | identity  # type: ignore[arg-type]
        name = f"{self.default_name}-{xxhash.xxh3_64_hexdigest(json.dumps(identity).encode())[:8]}"
        return ScoringRun(folder or run_folder(Path(name)), identity, self._facts)

    def _score_at(self, positions: list[int]) -> Iterator[Scores]:
        problems = [self.problems[index] for index in positions]
        shown = map(_as_the_authors_do, problems) if self.protocol == "authors" else problems
        for problem, scores in zip(problems, scores_of(self.scorer, shown, self.score_options), strict=True):
            yield checked_scores(problem, scores)


def _as_the_authors_do(problem: Problem) -> Problem:
    """The paper's evaluation script removes <imageN> tags from the question and pastes the images into one."""
    with problem.named_errors():
        images = [paste_into_grid(list(map(load_image, problem.images)))] if problem.images else []
    return replace(problem, question=re.sub(r"<image\d+>", "", problem.question), images=images)
