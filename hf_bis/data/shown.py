"""Makes a dataset store what it shows."""

import copy
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Dataset

from hf_bis.data.cache import cache_folder, keep
from hf_bis.data.datasets_api import open_arrow, require_storage_embed
from hf_bis.errors import refusals_as_input_errors
from hf_bis.io.atomic import staging_folder


def as_shown(dataset: Dataset) -> Dataset:
    """The dataset after its transform, and without the columns that its format hides."""
    layout = dataset.format
    if layout["type"] != "custom":
        hides = not layout["output_all_columns"] and layout["columns"] != dataset.column_names
        return dataset.select_columns(layout["columns"]) if hides else dataset
    # A transform may read anything, so its result is never taken from the cache.
    with (
        staging_folder(cache_folder()) as scratch,
        refusals_as_input_errors("store what the dataset's transform gives"),
    ):
        options = {"batched": True, "batch_size": 256, "cache_file_name": str(scratch / "rows.arrow")}
        mapped = dataset.with_format("arrow").map(
            partial(_transformed, dataset), remove_columns=dataset.column_names, new_fingerprint="shown", **options
        )
        return open_arrow([keep(scratch / "rows.arrow")], lambda _: mapped.info) if len(mapped) else mapped


def _transformed(dataset: Dataset, table: pa.Table) -> dict[str, Any]:
    layout, stored = dataset.format, table.to_pydict()
    batch = dataset.features.decode_batch(copy.deepcopy(stored))
    given = {name: batch.pop(name) for name in layout["columns"]}
    pictures = {
        name: copy.deepcopy(each) for name, each in given.items() if require_storage_embed(dataset.features[name])
    }
    shown = dict(layout["format_kwargs"]["transform"](given)) | (batch if layout["output_all_columns"] else {})
    # Encoding a picture again would lose quality, so those that are unchanged stay as they were stored.
    for name in pictures.keys() & shown.keys():
        shown[name] = [
            old if new == was else new for old, was, new in zip(stored[name], pictures[name], shown[name], strict=False)
        ]
    return shown
