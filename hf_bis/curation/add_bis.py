"""`add_bis`: the score as columns, for rows, batches and whole datasets."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash

from hf_bis.curation import formula, scoring
from hf_bis.curation.formula import DEFAULT_ALPHA, Terms, check_alpha
from hf_bis.curation.scoring import lazy_terms, map_terms, score_columns, table_terms
from hf_bis.data import validation
from hf_bis.data.dataset_rows import numbered, stored_positions, visible_rows
from hf_bis.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


class AddBis:
    """Adds `bis`, `bis_p_pos`, `bis_mixture` and `bis_reliability`, all float64 and NaN for an unusable rollout.

    Call it on a `Dataset`, `DatasetDict` or `IterableDataset`, which is fastest and rewrites nothing, or give it to
    `map`, row by row or batched. It reads `mc_scores` or `steps_with_score`. For another alpha, pass `alpha=` in a
    direct call and `fn_kwargs={"alpha": ...}` to `map`.
    """

    def __init__(self) -> None:
        # `map` caches by the pickle of its function, which for a plain function would be just its name.
        sources = (formula.__file__, scoring.__file__, validation.__file__)
        self.code_digest = xxhash.xxh3_64_hexdigest(b"".join(Path(source).read_bytes() for source in sources))

    def __call__(self, rollouts: Any, *, alpha: float = DEFAULT_ALPHA) -> Any:
        # `map` calls this once per row, so that case comes first and does the least.
        if alpha is not DEFAULT_ALPHA:
            check_alpha(alpha)
        if hasattr(rollouts, "pa_table"):
            return lazy_terms(rollouts, alpha)
        if isinstance(rollouts, pa.Table):
            return with_terms(rollouts, table_terms(rollouts, alpha))
        if type(rollouts) is not dict and (datasets := sys.modules.get("datasets")):
            if isinstance(rollouts, datasets.DatasetDict | datasets.IterableDatasetDict):
                return type(rollouts)({name: self(split, alpha=alpha) for name, split in rollouts.items()})
            if isinstance(rollouts, datasets.Dataset):
                return self._add_to_dataset(rollouts, alpha)
            if isinstance(rollouts, datasets.IterableDataset):
                return self._add_to_stream(rollouts, alpha)
        if isinstance(rollouts, Mapping):
            return map_terms(rollouts, alpha)
        if hasattr(rollouts, "assign"):
            terms = table_terms(
                pa.table({name: list(rollouts[name]) for name in score_columns(rollouts.columns)}), alpha
            )
            return rollouts.assign(**terms._asdict())
        raise InputError(f"add_bis takes a dataset, a row or a batch; got {type(rollouts).__name__}.")

    def __repr__(self) -> str:
        return "add_bis"

    def _add_to_dataset(self, dataset: "Dataset", alpha: float) -> "Dataset":
        tables, order = visible_rows(dataset, score_columns(dataset.column_names))
        parts = [table_terms(table, alpha, numbers) for table, numbers in numbered(tables, order)]
        columns = np.concatenate([np.empty((len(Terms._fields), 0)), *map(np.stack, parts)], axis=1)
        return attach_terms(dataset, Terms(*(columns if order is None else columns[:, order])), alpha)

    def _add_to_stream(self, dataset: "IterableDataset", alpha: float) -> "IterableDataset":
        features = dataset.features and _with_term_features(dataset.features)
        arrow = dataset.with_format("arrow").map(self, batched=True, fn_kwargs={"alpha": alpha}, features=features)
        return arrow.with_format(dataset._formatting and dataset._formatting.format_type)


add_bis = AddBis()


def with_terms(table: pa.Table, terms: Terms) -> pa.Table:
    """The table with the four columns at its end, in place of any that it had."""
    table = table.drop_columns([name for name in Terms._fields if name in table.column_names])
    for name, values in terms._asdict().items():
        table = table.append_column(name, pa.array(values, pa.float64()))
    return table


def attach_terms(dataset: "Dataset", terms: Terms, alpha: float) -> "Dataset":
    """The dataset with the four columns. Unlike `add_column`, this does not copy a shuffled or filtered one."""
    from datasets import Dataset
    from datasets.table import InMemoryTable, concat_tables

    positions, columns = stored_positions(dataset), terms._asdict()
    if positions is not None:
        for name, values in columns.items():
            columns[name] = np.full(len(dataset.data), np.nan)
            columns[name][positions] = values
    stale = [name for name in Terms._fields if name in dataset.column_names]
    data = dataset.data.drop(stale) if stale else dataset.data
    info = dataset.info.copy()
    info.features = _with_term_features(dataset.features)
    if len(data):
        data = concat_tables([data, InMemoryTable.from_pydict(columns)], axis=1)
    else:
        data = InMemoryTable(info.features.arrow_schema.empty_table())
    fingerprint = xxhash.xxh3_64_hexdigest(f"{dataset._fingerprint} {add_bis.code_digest} {alpha!r}".encode())
    scored = Dataset(data, info=info, split=dataset.split, indices_table=dataset._indices, fingerprint=fingerprint)
    layout = dataset.format
    if layout["type"] is not None or layout["columns"] != dataset.column_names:
        shown = list(dict.fromkeys([*layout["columns"], *Terms._fields]))
        scored.set_format(layout["type"], shown, layout["output_all_columns"], **layout["format_kwargs"])
    return scored


def _with_term_features(features: Any) -> Any:
    from datasets import Features, Value

    kept = {name: feature for name, feature in features.items() if name not in Terms._fields}
    return Features(kept | {name: Value("float64") for name in Terms._fields})
