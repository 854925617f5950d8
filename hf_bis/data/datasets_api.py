"""All that we use of `datasets` beyond its documented interface. setup.cfg bounds its version for that."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, DatasetInfo, Features, Image, IterableDataset, List
from datasets.data_files import sanitize_patterns as sanitize_patterns
from datasets.features.features import require_storage_embed as require_storage_embed
from datasets.formatting.formatting import LazyBatch, LazyRow
from datasets.iterable_dataset import ArrowExamplesIterable
from datasets.table import InMemoryTable, MemoryMappedTable, concat_tables
from datasets.utils.py_utils import convert_file_size_to_int as convert_file_size_to_int

from hf_bis.images.columns import IMAGE


class UnopenedImage(Image):
    """An `Image` that reading a row leaves as its `bytes` and `path`, so that `filter` does not open every picture.

    `Image(decode=False)` would do that too, but `push_to_hub` does not embed a list of those, and uploads their paths.
    Wherever `datasets` stores this feature, it comes back as a plain `Image`.
    """

    def decode_example(self, value: dict[str, Any], token_per_repo_id: Any = None) -> dict[str, Any]:
        return value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and vars(self) == vars(other)


def features_of(schema: pa.Schema, known: dict[str, Any] | None = None, *, has_pictures: bool = True) -> Features:
    """The features of a table, with those `known` ones that fit it. Pictures that are absent must not be opened."""
    features = Features.from_arrow_schema(schema)
    for name, feature in (known or {}).items():
        if name in features and Features({name: feature}).arrow_schema.field(name).type == schema.field(name).type:
            features[name] = feature
    if "images" in features and schema.field("images").type == pa.list_(IMAGE):
        features["images"] = List(UnopenedImage() if has_pictures else Image(decode=False))
    return features


def stored_positions(dataset: Dataset) -> np.ndarray | None:
    """Where each row lies in `dataset.data`, which ignores shuffling and filtering; None if they are in order."""
    # Every public way to read such a dataset gathers row by row.
    return None if dataset._indices is None else np.asarray(dataset._indices.column(0)).astype(np.int64)


def open_arrow(paths: list[Path], make_info: Callable[[pa.Table], DatasetInfo]) -> Dataset:
    """Arrow streams that are named for their content, as one dataset."""
    table = concat_tables([MemoryMappedTable.from_file(str(path)) for path in paths])
    return Dataset(table, info=make_info(table.table), fingerprint=_fingerprint([path.name for path in paths]))


def with_columns(dataset: Dataset, columns: dict[str, np.ndarray], key: object) -> Dataset:
    """The dataset with these float columns, which `key` decides. Unlike `add_column`, it copies no shuffled dataset."""
    if (positions := stored_positions(dataset)) is not None:
        for name, values in columns.items():
            columns[name] = np.full(len(dataset.data), np.nan)
            columns[name][positions] = values
    added, info = InMemoryTable.from_pydict(columns), dataset.info.copy()
    stale = [name for name in columns if name in dataset.column_names]
    kept = {name: feature for name, feature in dataset.features.items() if name not in stale}
    info.features = Features(kept | Features.from_arrow_schema(added.schema))
    if len(dataset.data):
        data = concat_tables([dataset.data.drop(stale) if stale else dataset.data, added], axis=1)
    else:
        data = InMemoryTable(info.features.arrow_schema.empty_table())
    extended = Dataset(data, info, dataset.split, dataset._indices, _fingerprint((dataset._fingerprint, key)))
    layout = dataset.format
    if layout["type"] is not None or layout["columns"] != dataset.column_names:
        shown = list(dict.fromkeys([*layout["columns"], *columns]))
        extended.set_format(layout["type"], shown, layout["output_all_columns"], **layout["format_kwargs"])
    return extended


def unread_table(rows: Any, names: list[str]) -> pa.Table | None:
    """The Arrow table behind a batch of `map`, unless the caller may have changed one of these columns."""
    return rows.pa_table if type(rows) is LazyBatch and rows.keys_to_format.issuperset(names) else None


def unread_steps(row: Any) -> tuple[Any, Any] | None:
    """The steps and scores of a rollout row that `map` passes, read so that it need not encode them again."""
    if type(row) is not LazyRow or "steps" not in row.keys_to_format or "mc_scores" not in row.keys_to_format:
        return None
    return row.pa_table.column("steps").to_pylist()[0], row.pa_table.column("mc_scores").to_pylist()[0]


def stream_of(read: Callable[[Any], Iterator[pa.Table]], shards: list[Any], info: DatasetInfo) -> IterableDataset:
    """A stream of the tables that `read` gives for each shard."""
    # `datasets` finds the images to embed on a push by the features in each table's own schema.
    tables = partial(_keyed_tables, read, info.features.arrow_schema.metadata)
    return IterableDataset(ArrowExamplesIterable(tables, {"shards": shards}), info=info)


def is_untouched(stream: IterableDataset) -> bool:
    """Whether a stream is still as `stream_of` made it."""
    return getattr(getattr(stream._ex_iterable, "generate_tables_fn", None), "func", None) is _keyed_tables


def format_of(stream: IterableDataset) -> str | None:
    """What `with_format` was given."""
    return stream._formatting and stream._formatting.format_type


def _keyed_tables(read: Any, metadata: dict[bytes, bytes], shards: list[Any]) -> Iterator[tuple[int, pa.Table]]:
    return enumerate(table.replace_schema_metadata(metadata) for shard in shards for table in read(shard))


def _fingerprint(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
