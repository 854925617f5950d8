"""Annotated rollouts as rollout rows, and as the files of a run's folder."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import msgspec
import pyarrow as pa

from hf_bis.annotation.methods import AnnotatedRollout
from hf_bis.curation.profile import Profile, join_profiles, profile_of
from hf_bis.data.schema import SCHEMA
from hf_bis.data.validation import check_scores
from hf_bis.io.atomic import whole_file

_ROWS_AT_ONCE = 4096


def profile(annotated: Iterable[AnnotatedRollout]) -> Profile:
    """What `select` would make of these rows, of which there is at least one."""
    return join_profiles(
        [profile_of(each, check_scores(each["steps"], each["mc_scores"])) for each in _tables(annotated)]
    )


def write_rows(annotated: Sequence[AnnotatedRollout], path: Path) -> None:
    """Write JSON Lines, and each picture once beside it, so that the folder works anywhere."""
    for case in dict.fromkeys(each.rollout.case for each in annotated):
        case.copy_pictures(path.parent)
    with whole_file(path) as partial, partial.open("wb") as file:
        file.writelines(msgspec.json.encode(_row(each)) + b"\n" for each in annotated)


def _row(annotated: AnnotatedRollout) -> dict[str, object]:
    rollout, case = annotated.rollout, annotated.rollout.case
    return {
        "id": f"{case.problem.id}-{rollout.number}",
        "source": case.problem.source,
        "question": case.problem.whole_question,
        "images": case.pictures,
        "steps": rollout.steps,
        "mc_scores": annotated.scores,
        "mc_samples": annotated.samples,
        "answer": str(case.problem.answer),
    }


def _tables(annotated: Iterable[AnnotatedRollout]) -> Iterator[pa.Table]:
    rows = (_row(each) | {"images": [{"path": name} for name in each.rollout.case.pictures]} for each in annotated)
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        yield pa.Table.from_pylist(some, SCHEMA)
