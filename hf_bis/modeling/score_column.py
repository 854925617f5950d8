"""Step scores as a `dataset.map` column."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_bis.answers.choices import as_choices
from hf_bis.data.formats.columns import SHARED_NAMES, check_text_only
from hf_bis.data.formats.problem_layouts import PROBLEM_NAMES
from hf_bis.data.formats.rows import as_python
from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import uncertainties_of
from hf_bis.errors import InputError
from hf_bis.images.inputs import held_content, public_url

if TYPE_CHECKING:
    from hf_bis.modeling.model import ProcessRewardModel


class ScoreColumn:
    """A function for `map`, row by row or batched, that adds `step_scores`.

    It reads `question`, any images and choices, and either `steps` (one solution a row) or `candidates` (several).
    """

    def __init__(self, model: "ProcessRewardModel") -> None:
        self._model = model

    def __call__(self, rows: Mapping[str, Any], **score_kwargs: Any) -> dict[str, Any]:
        column = next((name for name in ("candidates", "steps") if name in rows), None)
        if column is None or "question" not in rows:
            raise InputError(f"add_scores needs the columns question and steps or candidates; got {list(rows)}.")
        # One question may be a list too, of messages.
        batched = not (isinstance(rows["question"], str) or any(isinstance(each, dict) for each in rows["question"]))
        image_column = next((name for name in SHARED_NAMES["images"] if name in rows), None)
        choices_column = next((name for name in PROBLEM_NAMES["choices"] if name in rows), None)
        names = [name for name in ("question", column, image_column, choices_column) if name]
        batch = {name: rows[name] if batched else [rows[name]] for name in (names if image_column else rows)}
        if not image_column:
            check_text_only({name: values[0] for name, values in batch.items()}, names)
        images = batch[image_column] if image_column else [None] * len(batch["question"])
        choices = batch[choices_column] if choices_column else [None] * len(images)
        problems: list[Problem] = []
        for question, solutions, pictures, options in zip(
            batch["question"], batch[column], images, choices, strict=True
        ):
            pictures = None if isinstance(pictures, str) and not pictures else pictures
            problem = Problem.of(question, [solutions] if column == "steps" else solutions, pictures)
            # A dataset's text may come from anyone's file, so it is never fetched as a URL.
            paths = [{"path": each} if public_url(each) else each for each in problem.images]
            problem = replace(problem, images=paths, choices=as_choices(as_python(options)))
            if column == "steps" and problems and _prompt(problems[-1]) == _prompt(problem):
                problem = replace(problem, candidates=[*problems.pop().candidates, solutions])
            problems.append(problem)
        # Arrays keep the column's type when the first rows have no steps.
        scored = list(self._model.score_many(problems, **score_kwargs))
        parts: dict[str, Any] = {"step_scores": list}
        parts |= {"step_uncertainties": uncertainties_of} if self._model.has_uncertainty else {}
        # Another model's must not stay beside these scores.
        added: dict[str, Any] = (
            {"step_uncertainties": [None] * len(images) if batched else None} if "step_uncertainties" in rows else {}
        )
        for name, part in parts.items():
            arrays = [[np.array(part(each)) for each in scores] for scores in scored]
            values = [each for own in arrays for each in own] if column == "steps" else arrays
            added[name] = values if batched else values[0]
        return added

    def __getstate__(self) -> str:
        # `map` caches by the pickle of its function. Weights are slow to hash and change in place, so never match.
        return uuid.uuid4().hex

    def __setstate__(self, _: str) -> None:
        raise InputError("add_scores runs in one process; leave out num_proc and pass batched=True.")


def _prompt(problem: Problem) -> list[Any]:
    return [problem.whole_question, *(held_content(each) or each for each in problem.images)]
