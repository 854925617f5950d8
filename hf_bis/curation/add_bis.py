"""`add_bis`: the score as columns, for rows, batches and whole datasets."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict, Value
from pandas import DataFrame

from hf_bis.curation.formula import DEFAULT_ALPHA, Terms, check_alpha, rollout_terms
from hf_bis.curation.scoring import scored_columns, table_terms, with_terms
from hf_bis.data.dataset_rows import visible_rows
from hf_bis.data.datasets_api import format_of, unread_steps, unread_table, with_columns
from hf_bis.data.formats.rows import as_python, is_batch
from hf_bis.errors import InputError
from hf_bis.version import __version__


@dataclass(frozen=True, repr=False)
class AddBis:
    """Adds `bis`, `bis_p_pos`, `bis_mixture` and `bis_reliability`, all float64 and NaN for an unusable rollout.

    Call it on a `Dataset`, `DatasetDict` or `IterableDataset`, which is fastest and rewrites nothing, or give it to
    `map`, row by row or batched. It reads every layout that `load_rollouts` does. For another alpha, pass `alpha=` in
    a direct call and `fn_kwargs={"alpha": ...}` to `map`.

    Attributes:
        version: `map` caches by the pickle of its function, which for a plain function would be just its name.
    """

    version: str = __version__

    def __call__(self, rollouts: Any, *, alpha: float = DEFAULT_ALPHA) -> Any:
        if alpha is not DEFAULT_ALPHA:
            check_alpha(alpha)
        # `map` calls this once for each row, so that case comes first and does the least.
        if (row := unread_steps(rollouts)) and (terms := rollout_terms(row[0], row[1], alpha)):
            return terms
        match rollouts:
            case DatasetDict() | IterableDatasetDict():
                return type(rollouts)({name: self(split, alpha=alpha) for name, split in rollouts.items()})
            case Mapping():
                return _columns_for(rollouts, alpha)
            case pa.Table():
                return with_terms(rollouts, table_terms(rollouts, alpha))
            case DataFrame():
                return rollouts.assign(**_columns_for({name: list(rollouts[name]) for name in rollouts}, alpha))
            case Dataset():
                return _add_to_dataset(rollouts, alpha)
            case IterableDataset():
                return _add_to_stream(rollouts, alpha)
        raise InputError(f"add_bis takes a dataset, a row or a batch; got {type(rollouts).__name__}.")

    def __repr__(self) -> str:
        return "add_bis"


add_bis = AddBis()


def attach_terms(dataset: Dataset, terms: Terms, alpha: float) -> Dataset:
    """The dataset with the four columns."""
    return with_columns(dataset, terms._asdict(), (add_bis.version, alpha))


def _columns_for(rows: Mapping[str, Any], alpha: float) -> dict[str, Any]:
    """The new columns for a row or a batch."""
    layout, names = scored_columns(tuple(rows))
    if (table := unread_table(rows, names)) is not None:
        return table_terms(table.select(names), alpha)._asdict()
    values = [rows[name] for name in names]
    # For a usable row, building arrays would cost more than the rest of `map`. All else takes the way that checks it.
    with suppress(TypeError, LookupError, ValueError, AttributeError):
        if type(values[-1]) in (list, str, dict):
            rollout = layout.parse(*values)
            if terms := rollout_terms(rollout.steps, rollout.mc_scores, alpha):
                return terms
    values = as_python(values)
    batched = is_batch(rows, layout, values[-1])
    records = [dict(zip(names, row, strict=True)) for row in (zip(*values, strict=True) if batched else [values])]
    columns = table_terms(records, alpha)._asdict()
    return {name: column.tolist() if batched else float(column[0]) for name, column in columns.items()}


def _add_to_dataset(dataset: Dataset, alpha: float) -> Dataset:
    _, names = scored_columns(tuple(dataset.column_names))
    tables, order = visible_rows(dataset, names)
    parts = [np.stack(table_terms(table, alpha, rows)) for table, rows in tables]
    columns = np.concatenate([np.empty((len(Terms._fields), 0)), *parts], axis=1)
    return attach_terms(dataset, Terms(*(columns if order is None else columns[:, order])), alpha)


def _add_to_stream(stream: IterableDataset, alpha: float) -> IterableDataset:
    kept = {name: feature for name, feature in (stream.features or {}).items() if name not in Terms._fields}
    features = Features(kept | {name: Value("float64") for name in Terms._fields}) if kept else None
    scored = stream.with_format("arrow").map(add_bis, batched=True, fn_kwargs={"alpha": alpha}, features=features)
    return scored.with_format(format_of(stream))
