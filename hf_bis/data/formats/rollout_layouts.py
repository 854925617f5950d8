"""The layouts of training data."""

import re
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa

from hf_bis.data.formats.cells import Cells
from hf_bis.data.formats.layout import Layout, Rollout
from hf_bis.io.arrow import list_lengths, make_lists

MMPRM_QUESTION, MMPRM_PROCESS, MMPRM_MARKER = "Question: ", "\nProcess: ", "<prm>"

_SIGNS = {"+": 1.0, "-": 0.0}
SHEPHERD_MARKER = "ки"
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _ScoredStep(msgspec.Struct, gc=False):
    step: str | None = None
    score: float | None = None
    num_mc_total: _Count | None = None


class _Completion(TypedDict):
    text: str | None
    rating: int | None


class _RatedStep(TypedDict, total=False):
    completions: list[_Completion] | None
    chosen_completion: int | None
    human_completion: Any


class _Ratings(TypedDict):
    steps: list[_RatedStep]


def _build_lists(cells: Cells) -> dict[str, pa.Array]:
    steps = cells.lists("steps", pa.string())
    samples = cells.lists("mc_samples", pa.int32(), repeat=list_lengths(steps))
    return {"steps": steps, "mc_scores": cells.lists("mc_scores", pa.float64()), "mc_samples": samples}


def _parse_raw(steps: list[dict[str, Any]]) -> Rollout:
    return Rollout([each["step"] for each in steps], [each["score"] for each in steps])


def _build_raw(cells: Cells) -> dict[str, pa.Array]:
    (steps, scores, totals), lengths = cells.fields(
        "steps_with_score", step=pa.string(), score=pa.float64(), num_mc_total=pa.int32()
    )
    if totals.null_count:
        per_rollout = pa.array(cells.objects("num_mc_sequences"), pa.int32())
        totals = totals.fill_null(per_rollout.take(np.repeat(np.arange(len(lengths)), lengths)))
    flat = {"steps": steps, "mc_scores": scores, "mc_samples": totals}
    return {name: make_lists(values, lengths) for name, values in flat.items()}


def _parse_conversation(turns: list[dict[str, Any]]) -> Rollout:
    """The mmprm format, or one pair of turns per step as VisualPRM400K and RLHFlow have them."""
    said = [_said(turn) for turn in turns if "system" not in (turn.get("from"), turn.get("role"))]
    prompts, replies = said[::2], said[1::2]
    if not said:
        return Rollout([], [], "")
    if len(prompts) != len(replies) or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError("a conversation must be pairs of a human turn with text and a gpt turn with labels.")
    if len(replies) == 1 and isinstance(replies[0], list):
        return _parse_mmprm(prompts[0], replies[0])
    if match := re.match(r"(?:<image>\s*)*### Question:\n(.*?)\n\n### Solution Process:\n(.*)", prompts[0], re.DOTALL):
        question, first = match.groups()
    elif "role" in turns[0]:
        # RLHFlow joins the question and the first step with a space, so they stay together unless a step is numbered.
        question, first = _at_first_step(prompts[0]) or ("", prompts[0])
    else:
        raise ValueError("the first human turn has no '### Question:' and '### Solution Process:'.")
    return Rollout([first, *prompts[1:]], list(map(_sign, replies)), question)


def _said(turn: dict[str, Any]) -> Any:
    value = turn.get("value") if turn.get("content") is None else turn["content"]
    if not (isinstance(value, list) and value and all(isinstance(part, dict) for part in value)):
        return value
    if any(part.get(key) for part in value for key in ("image", "image_url", "url", "path")):
        raise ValueError("a turn holds an image; put it in the column images.")
    return "".join(str(part.get("text") or "") for part in value)


def _parse_mmprm(text: str, scores: list[Any]) -> Rollout:
    match = re.match(rf"(?:<image>\s*)*{MMPRM_QUESTION}(.*?){MMPRM_PROCESS}(.*)", text, re.DOTALL)
    if not match:
        raise ValueError("the human turn has no 'Question: ' and 'Process: '.")
    *steps, rest = match[2].split(MMPRM_MARKER)
    if rest.strip():
        raise ValueError(f"the last step does not end in {MMPRM_MARKER}.")
    labels = msgspec.convert(scores, list[float | bool | None], strict=False)
    return Rollout([step.removeprefix("\n\n") for step in steps], labels, match[1])


def _parse_math_shepherd(text: str, labelled: str) -> Rollout:
    """`text` ends each step with a marker, and `labelled` has + or - in the marker's place."""
    steps, scores, position, pending = [], [], 0, ""
    for piece in text.split(SHEPHERD_MARKER)[:-1] if labelled else ():
        if not labelled.startswith(piece, position):
            raise ValueError("input and label differ in more than their step markers.")
        position += len(piece)
        if labelled.startswith(SHEPHERD_MARKER, position):
            pending += piece + SHEPHERD_MARKER
            position += len(SHEPHERD_MARKER)
            continue
        steps.append(pending + piece)
        scores.append(_sign(labelled[position : position + 1]))
        position, pending = position + 1, ""
    if not steps:
        return Rollout([], [], text)
    if not (parts := _at_first_step(steps[0])):
        raise ValueError("input has no 'Step 1:', so the question cannot be told from the first step.")
    return Rollout([step.strip() for step in (parts[1], *steps[1:])], scores, parts[0])


def _parse_prm800k(question: dict[str, Any], label: _Ratings) -> Rollout:
    """The path that the labeller took, as far as it is rated. A neutral step is right, as in that paper."""
    steps, scores = [], []
    for step in label["steps"]:
        completions, chosen, written = (
            step.get("completions"),
            step.get("chosen_completion"),
            step.get("human_completion"),
        )
        if chosen is None and written:
            taken: Any = {"text": written.get("text") if isinstance(written, dict) else written, "rating": 1}
        else:
            # Where the labeller stopped, none is chosen, and the first is the solution's own step.
            taken = dict(enumerate(completions or ())).get(chosen or 0)
        if not taken or taken["rating"] is None:
            break
        steps.append(str(taken["text"] or ""))
        scores.append(float(taken["rating"] >= 0))
    if not isinstance(question.get("problem"), str):
        raise ValueError("the question has no problem.")
    answer = question.get("ground_truth_answer")
    return Rollout(steps, scores, question["problem"], None if answer is None else str(answer))


def _at_first_step(text: str) -> tuple[str, str] | None:
    question, found, first = text.partition("Step 1:")
    return (question.strip(), found + first) if found else None


def _sign(label: Any) -> float:
    if not isinstance(label, str) or label.strip() not in _SIGNS:
        raise ValueError(f"a step's label is {label!r:.40}, not + or -.")
    return _SIGNS[label.strip()]


_LISTS = {"steps": list[str | None], "mc_scores": list[float | bool | None]}
_SAMPLES = {"mc_samples": list[_Count | None] | _Count}

# The first that fits is used.
ROLLOUT_LAYOUTS = (
    Layout(_LISTS, Rollout, _SAMPLES, build=_build_lists),
    Layout({"steps_with_score": list[_ScoredStep]}, _parse_raw, {"num_mc_sequences": _Count}, build=_build_raw),
    Layout(
        _LISTS,
        Rollout,
        _SAMPLES,
        aliases={"steps": ("completions", "steps"), "mc_scores": ("labels", "mc_scores")},
        build=_build_lists,
    ),
    Layout(
        {"conversations": list[dict[str, Any]]},
        _parse_conversation,
        aliases={"conversations": ("conversations", "messages")},
        has_question=True,
    ),
    Layout({"input": str, "label": str}, _parse_math_shepherd, has_question=True),
    Layout({"question": dict[str, Any], "label": _Ratings}, _parse_prm800k, unless=("steps",), has_question=True),
)
