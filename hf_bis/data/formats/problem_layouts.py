"""The layouts of benchmarks and of Best-of-N candidates."""

from typing import Any

from hf_bis.data.formats.columns import SHARED_NAMES
from hf_bis.data.formats.layout import Layout, Solutions

# Columns that any of these layouts may have.
PROBLEM_NAMES = SHARED_NAMES | {
    "source": ("data_source", "source"),
    "images": ("decoded_image", *SHARED_NAMES["images"]),
    "correct": ("correct", "labels"),
    "step_scores": ("step_scores", "scores"),
    "step_labels": ("step_labels",),
}


def _parse_candidates(candidates: list[str | list[str] | None]) -> Solutions:
    return Solutions([each or [] for each in candidates])


def _parse_processbench(steps: list[str], first_wrong: int) -> Solutions:
    """It does not judge the steps after the first wrong one."""
    if not -1 <= first_wrong < len(steps):
        raise ValueError(f"label is {first_wrong}, but it must be -1 or the index of one of {len(steps)} steps.")
    labels = [1] * len(steps) if first_wrong < 0 else [1] * first_wrong + [-1] + [0] * (len(steps) - first_wrong - 1)
    return Solutions([steps], [labels])


def _parse_visualprocessbench(response: Any) -> Solutions:
    if not isinstance(response, dict) or "process_correctness" not in response:
        raise ValueError("response has no process_correctness. Name the solutions with --column candidates=COLUMN.")
    return Solutions([response.get("steps")], [response["process_correctness"]])


# The first that fits is used.
PROBLEM_LAYOUTS = (
    Layout(
        {"candidates": list[str | list[str] | None]},
        _parse_candidates,
        aliases={"candidates": ("solutions_splits", "candidates", "completions")},
    ),
    Layout({"steps": list[str], "label": int}, _parse_processbench),
    Layout({"response": Any}, _parse_visualprocessbench),
)
