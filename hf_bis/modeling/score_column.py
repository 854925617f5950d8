"""Step scores as a `dataset.map` column."""

import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_bis.data.formats.columns import SHARED_NAMES, check_text_only
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError

if TYPE_CHECKING:
    from hf_bis.modeling.model import ProcessRewardModel


class ScoreColumn:
    """A function for `map`, row by row or batched, that adds `step_scores`.

    It reads `question`, the images if there are any, and either `steps` (one solution a row) or `candidates` (several).
    """

    def __init__(self, model: "ProcessRewardModel") -> None:
        self._model = model

    def __call__(self, rows: Mapping[str, Any], **score_kwargs: Any) -> dict[str, Any]:
        column = next((name for name in ("candidates", "steps") if name in rows), None)
        if column is None or "question" not in rows:
            raise InputError(f"add_scores needs the columns question and steps or candidates; got {list(rows)}.")
        batched = not isinstance(rows["question"], str)
        image_column = next((name for name in SHARED_NAMES["images"] if name in rows), None)
        names = [name for name in ("question", column, image_column) if name]
        batch = {name: rows[name] if batched else [rows[name]] for name in (names if image_column else rows)}
        if not image_column:
            check_text_only({name: values[0] for name, values in batch.items()}, names)
        images = batch[image_column] if image_column else [None] * len(batch["question"])
        problems: list[Problem] = []
        for question, solutions, pictures in zip(batch["question"], batch[column], images, strict=True):
            pictures = pictures if isinstance(pictures, list) else [pictures] if pictures else []
            if column == "steps" and problems and (problems[-1].question, problems[-1].images) == (question, pictures):
                problems[-1] = Problem(question, [*problems[-1].candidates, solutions], pictures)
            else:
                problems.append(Problem(question, [solutions] if column == "steps" else solutions, pictures))
        # Arrays keep the column's type when the first rows have no steps.
        scored = [[np.array(each) for each in scores] for scores in self._model.score_many(problems, **score_kwargs)]
        values = [each for scores in scored for each in scores] if column == "steps" else scored
        return {"step_scores": values if batched else values[0]}

    def __getstate__(self) -> str:
        # `map` caches by the pickle of its function. Weights are slow to hash and change in place, so never match.
        return uuid.uuid4().hex

    def __setstate__(self, _: str) -> None:
        raise InputError("add_scores runs in one process; leave out num_proc and pass batched=True.")
