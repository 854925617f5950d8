"""The layouts of benchmarks and of Best-of-N candidates."""

import re
from typing import Any

from hf_bis.data.formats.columns import SHARED_NAMES
from hf_bis.data.formats.layout import Layout, Solutions
from hf_bis.data.formats.rollout_layouts import SHEPHERD_MARKER

# Columns that any of these layouts may have.
PROBLEM_NAMES = SHARED_NAMES | {
    "id": ("id", "pid", "question_id", "doc_id"),
    "source": ("data_source", "source"),
    "question": (*SHARED_NAMES["question"], "query", "origin_prompt", "messages"),
    "images": ("decoded_image", *SHARED_NAMES["images"]),
    "answer": (
        *SHARED_NAMES["answer"],
        "ground_truth",
        "gt_answer",
        "gt",
        "gold",
        "target",
        "reward_model.ground_truth",
    ),
    "choices": ("choices", "options"),
    "correct": ("correct", "labels", "is_correct", "true_false"),
    "step_scores": ("step_scores", "scores"),
    "step_uncertainties": ("step_uncertainties",),
    "step_labels": ("step_labels",),
}
_TEXTS = list[str | list[str] | None]


def _unmarked(candidate: str | list[str]) -> str | list[str]:
    """RLHFlow's and Math-Shepherd's samples end each step with a marker."""
    if isinstance(candidate, str) and re.search(rf"\s{SHEPHERD_MARKER}(?:\n|\s*$)", candidate):
        return [step for piece in re.split(rf"\s{SHEPHERD_MARKER}(?=\s|$)", candidate) if (step := piece.strip())]
    return candidate


def _parse_candidates(candidates: list[str | list[str] | None]) -> Solutions:
    return Solutions([_unmarked(each or []) for each in candidates])


def _parse_processbench(steps: list[str], first_wrong: int) -> Solutions:
    """It does not judge the steps after the first wrong one."""
    if not -1 <= first_wrong < len(steps):
        raise ValueError(f"label is {first_wrong}, but it must be -1 or the index of one of {len(steps)} steps.")
    labels = [1] * len(steps) if first_wrong < 0 else [1] * first_wrong + [-1] + [0] * (len(steps) - first_wrong - 1)
    return Solutions([steps], [labels])


def _parse_response(response: str | list[str] | dict[str, Any] | None) -> Solutions:
    if isinstance(response, list):
        raise ValueError(
            "the response is a list. If it holds several solutions, pass --column candidates=COLUMN; if it holds the "
            "steps of one, --column steps=COLUMN (columns= in Python)."
        )
    if not isinstance(response, dict):
        return Solutions([_unmarked(response or [])], is_one_of_many=True)
    if "process_correctness" not in response:
        raise ValueError("response has no process_correctness. Name its text with --column response=response.FIELD.")
    return Solutions([response.get("steps")], [response["process_correctness"]])


# The first that fits is used.
PROBLEM_LAYOUTS = (
    Layout(
        {"candidates": _TEXTS},
        _parse_candidates,
        aliases={"candidates": ("solutions_splits", "candidates", "completions", "responses", "generations")},
    ),
    Layout({"steps": list[str], "label": int}, _parse_processbench),
    # Without labels for them, `answers` are gold answers.
    Layout({"answers": _TEXTS, "label": list[Any]}, lambda texts, _: _parse_candidates(texts)),
    Layout({"resps": tuple[_TEXTS]}, lambda requests: _parse_candidates(requests[0])),
    Layout(
        {"steps": list[str]},
        lambda steps: Solutions([steps], is_one_of_many=True),
        aliases={"steps": ("steps", "parsed_steps", "solution_steps", "reasoning_steps")},
    ),
    Layout(
        {"response": str | list[str] | dict[str, Any] | None},
        _parse_response,
        aliases={"response": ("response", "completion", "generation", "model_output", "prediction", "output")},
    ),
)
