"""Gets the steps and scores out of a table, a batch or a row, and into the formula."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.curation.formula import Terms, bis_terms, tally
from hf_bis.data.dataset_rows import raise_malformed
from hf_bis.data.schema import list_lengths, make_lists
from hf_bis.data.steps import MAX_STEPS
from hf_bis.data.validation import check_scores
from hf_bis.errors import InputError

_RAW = "steps_with_score"


def score_columns(columns: Any) -> list[str]:
    """Those of `columns` that the score depends on."""
    if "mc_scores" in columns:
        return ["steps", "mc_scores"] if "steps" in columns else ["mc_scores"]
    if _RAW in columns:
        return [_RAW]
    raise InputError(
        f"add_bis needs the column mc_scores or {_RAW}; found {', '.join(columns)}. Other layouts load with "
        "load_rollouts."
    )


def table_terms(table: pa.Table, alpha: float, numbers: np.ndarray | None = None) -> Terms:
    """The terms of each row of a table. `numbers` are the rows' positions in their dataset, for messages."""
    names = score_columns(table.column_names)
    lists = {
        name: table[name].cast(pa.list_(pa.null())) if table[name].type == "null" else table[name] for name in names
    }
    try:
        if _RAW in lists:
            lists = _unzip_raw(lists[_RAW])
        checked = check_scores(lists.get("steps"), lists["mc_scores"])
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{' and '.join(names)} must hold a list per rollout, with numeric scores: {error}") from error
    raise_malformed(checked.malformed, numbers, table["id"] if "id" in table.column_names else None)
    return bis_terms(*tally(checked), alpha)


def _unzip_raw(column: pa.ChunkedArray) -> dict[str, pa.Array]:
    entries, lengths = pc.list_flatten(column), list_lengths(column)
    if isinstance(entries.type, pa.JsonType):
        # `datasets` keeps steps whose keys vary as JSON text.
        steps = [json.loads(entry) for entry in entries.to_pylist()]
        entries = pa.array([{"step": step.get("step"), "score": step.get("score")} for step in steps])
    if entries.type == "null":
        return {"mc_scores": make_lists(entries, lengths)}
    fields = {"steps": "step", "mc_scores": "score"} if "step" in entries.type.names else {"mc_scores": "score"}
    return {name: make_lists(pc.struct_field(entries, field), lengths) for name, field in fields.items()}


def lazy_terms(rows: Any, alpha: float) -> dict[str, Any]:
    """The new columns for a lazy row or batch of `Dataset.map`, read from the Arrow table that it holds."""
    names, table = score_columns(rows.data), rows.pa_table
    # The table is right only for keys that the caller has not read or set.
    if not rows.keys_to_format.issuperset(names):
        return map_terms(rows, alpha)
    if type(rows).__name__ == "LazyBatch":
        return table_terms(table, alpha)._asdict()
    values = {}
    for name in names:
        values[name] = table.column(name).to_pylist()[0]
    terms = _clean_row_terms(values, alpha)
    if terms is None:
        return {name: float(column[0]) for name, column in table_terms(table, alpha)._asdict().items()}
    if "mc_scores" in values:
        # The same numbers, which `map` writes faster as a list than as a one-row Arrow array.
        rows["mc_scores"] = values["mc_scores"]
    return terms


def map_terms(rows: Mapping[str, Any], alpha: float) -> dict[str, Any]:
    """The new columns for a row or a batch of Python values."""
    names = score_columns(rows)
    values = {name: _plain(rows[name]) for name in names}
    if terms := _clean_row_terms(values, alpha):
        return terms
    batched = _is_batch(rows, values[names[-1]])
    try:
        table = pa.table(values if batched else {name: [value] for name, value in values.items()})
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(f"{' and '.join(names)} must hold a list per rollout, with numeric scores: {error}") from error
    columns = table_terms(table, alpha)._asdict()
    return {name: column.tolist() if batched else float(column[0]) for name, column in columns.items()}


def _clean_row_terms(values: dict[str, Any], alpha: float) -> dict[str, float] | None:
    """The terms of a single usable rollout, for which building arrays would cost more than the rest of `map`."""
    try:
        if _RAW in values:
            steps, scores = [each["step"] for each in values[_RAW]], [each["score"] for each in values[_RAW]]
        else:
            steps, scores = values["steps"], values["mc_scores"]
        total = 0.0
        for score in scores:
            if not 0.0 <= score <= 1.0:
                return None
            total += score
        if 0 < len(scores) == len(steps) <= MAX_STEPS and all(map(str.strip, steps)):
            bis, share, mixture, reliability = bis_terms(len(scores), len(scores) - scores.count(0.0), total, alpha)
            return {"bis": bis, "bis_p_pos": share, "bis_mixture": mixture, "bis_reliability": reliability}
    except (TypeError, KeyError):
        pass
    return None


def _is_batch(rows: Mapping[str, Any], scores: Any) -> bool:
    if any(isinstance(each, list) for each in scores or ()):
        return True
    # Nothing but missing values: one row's, or those of several rows.
    only_missing = bool(scores) and all(each is None for each in scores)
    return only_missing and any(isinstance(rows[name], list) for name in ("question", "source", "id") if name in rows)


def _plain(value: Any) -> Any:
    """A value of a numpy- or torch-formatted dataset as Python lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return {key: _plain(each) for key, each in value.items()} if isinstance(value, dict) else value
