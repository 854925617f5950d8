"""Rollout rows as datasets on disk, and the provenance that a dataset carries."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import xxhash
from datasets import Dataset, DatasetInfo, config

from hf_bis.data.datasets_api import features_of, open_arrow
from hf_bis.data.provenance import Provenance, public
from hf_bis.data.sources.files import stream_digest
from hf_bis.images.columns import has_pictures
from hf_bis.io.arrow import regroup, write_stream
from hf_bis.io.atomic import staging_folder, write_json

# Every later operation pays for each batch of the cached file, so batches are large.
_BATCH_BYTES = 32 << 20
_LINE = re.compile(r"^hf_bis provenance ([0-9a-f]{32}): (.*)\n*", re.MULTILINE)


def cache_folder() -> Path:
    """Our part of the `datasets` cache."""
    return Path(config.HF_DATASETS_CACHE, "hf_bis")


def store(tables: Iterable[pa.Table]) -> Path | None:
    """Write tables into the cache, named for their content, so that the same rows are there once. None for no rows."""
    with staging_folder(cache_folder()) as scratch:
        write_stream(path := scratch / "rows", (table.combine_chunks() for table in regroup(tables, _BATCH_BYTES)))
        return keep(path) if path.stat().st_size else None


def keep(path: Path) -> Path:
    """Move an Arrow stream from a staging folder into the cache."""
    with path.open("rb") as file:
        target = cache_folder() / f"{stream_digest(file)}.arrow"
    return target if target.is_file() else path.replace(target)


def open_stored(paths: Iterable[Path | None], provenance: Provenance, known: dict[str, Any] | None = None) -> Dataset:
    """What `store` wrote, as one dataset. `known` has features of the dataset that its further columns came from."""

    def make_info(table: pa.Table) -> DatasetInfo:
        return described(
            DatasetInfo(features=features_of(table.schema, known, has_pictures=has_pictures(table))), provenance
        )

    return open_arrow(list(filter(None, paths)), make_info)


def described(info: DatasetInfo, provenance: Provenance) -> DatasetInfo:
    """Put the provenance in a dataset's description, which `map`, `filter`, saving and concatenating all keep.

    That text travels, so it has no local path. It names the whole record, which stays in the cache.
    """
    key, shown = xxhash.xxh3_128_hexdigest(msgspec.json.encode(provenance)), public(provenance)
    if provenance != shown:
        # Without it, a recipe needs its corpus named again, so a read-only cache is no reason to fail.
        with suppress(OSError):
            write_json(cache_folder() / f"{key}.provenance.json", provenance)
    line = f"hf_bis provenance {key}: {msgspec.json.encode(shown).decode()}"
    info.description = f"{_LINE.sub('', info.description).strip()}\n\n{line}".strip()
    return info


def provenance_of(dataset: Any) -> Provenance:
    """What a dataset's description says. Only `Provenance.as_of` makes it hold for the present rows."""
    records = []
    for key, text in dict(_LINE.findall(dataset.info.description or "")).items():
        whole = cache_folder() / f"{key}.provenance.json"
        with suppress(msgspec.DecodeError):
            records.append(msgspec.json.decode(whole.read_bytes() if whole.is_file() else text, type=Provenance))
    return reduce(add, records) if records else Provenance()
