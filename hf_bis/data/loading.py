"""`load_rollouts`: any corpus as a `datasets` dataset of rollout rows."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa
import xxhash

from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.recipe import tell_story
from hf_bis.data.rooting import with_roots
from hf_bis.data.schema import SCHEMA, features_of
from hf_bis.data.sources.corpus import Corpus
from hf_bis.data.sources.finding import Inputs
from hf_bis.data.sources.rollout_file import FileReport, OnInvalid, RolloutFile
from hf_bis.images.references import RootSpec
from hf_bis.io.atomic import StrPath, whole_file, write_json
from hf_bis.io.processes import running
from hf_bis.version import __version__

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

Roots = tuple[RootSpec, dict[str, RootSpec]]

# Every later operation pays for each batch of the cached file, so batches are large.
_BATCH_BYTES = 32 << 20


def load_rollouts(
    path: Inputs,
    config_name: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    streaming: bool = False,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    on_invalid: OnInvalid = "error",
    num_proc: int | None = None,
) -> "Dataset | IterableDataset":
    """Load MC-annotated rollouts in any known layout. No image is opened.

    Args:
        path: A Hub id, file, folder, glob, zip file or saved dataset, or a list of them.
        config_name: The config of a Hub dataset.
        split: The split; `train` where the dataset has splits.
        revision: A branch, tag or commit of a Hub dataset.
        token: A Hub token.
        streaming: Return an `IterableDataset` that reads as it goes and stores nothing.
        images: The folder or zip file that holds the images; by default the corpus's own. No path is opened outside.
        columns: Your names for columns, as in `{"images": "picture"}`. None says that there is no such column.
        on_invalid: For a malformed row, raise with its file and line (`error`) or count it (`skip`).
        num_proc: How many files to read at once; by default one per core on Linux.

    Returns:
        Rows of `id`, `source`, `question`, `images`, `steps`, `mc_scores`, `mc_samples` and `answer`.
    """
    from datasets import DatasetInfo, IterableDataset
    from datasets.iterable_dataset import ArrowExamplesIterable

    which = {"config_name": config_name, "split": split, "revision": revision, "token": token, "streaming": streaming}
    corpus = Corpus(path, images=images, columns=columns, on_invalid=on_invalid, num_proc=num_proc, **which)
    shards = [(each, corpus.roots(each.file)) for each in corpus.files]
    if streaming:
        info = tell_story(DatasetInfo(features=features_of(SCHEMA)), corpus.origin(None))
        return IterableDataset(ArrowExamplesIterable(_stream, {"shards": shards}), info=info)
    stamps = corpus.stamps()
    keys = [repr((__version__, file, roots, stamps[file.file.location])) for file, roots in shards]
    paths = [cache_path(key) for key in keys]
    tasks = [partial(_cache, *shard, target) for shard, target in zip(shards, paths, strict=True)]
    fresh = [task for task, target in zip(tasks, paths, strict=True) if not _is_cached(target)]
    with running(fresh, corpus.num_proc, "Reading rollouts") as finished:
        list(finished)
    reports = [msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=FileReport) for path in paths]
    return open_cached(paths, corpus.origin(reports))


def cache_path(key: str) -> Path:
    """Where the Arrow file that `key` describes is kept."""
    from datasets import config

    return Path(config.HF_DATASETS_CACHE, "hf_bis", f"{xxhash.xxh3_128_hexdigest(key.encode())}.arrow")


def write_arrow(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write tables as an Arrow stream that `datasets` can map into memory."""
    with whole_file(path) as partial_path, pa.ipc.new_stream(str(partial_path), schema) as writer:
        for table in regroup(tables, _BATCH_BYTES):
            writer.write_table(table.combine_chunks())


def regroup(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Join consecutive tables until each holds at least `size` bytes."""
    held: list[pa.Table] = []
    held_bytes = 0
    for table in tables:
        held.append(table)
        held_bytes += table.nbytes
        if held_bytes >= size:
            yield pa.concat_tables(held)
            held, held_bytes = [], 0
    if held:
        yield pa.concat_tables(held)


def open_cached(paths: list[Path], story: dict[str, Any]) -> "Dataset":
    """The Arrow files that `write_arrow` wrote, as one dataset."""
    from datasets import Dataset, DatasetInfo
    from datasets.table import MemoryMappedTable, concat_tables

    table = concat_tables([MemoryMappedTable.from_file(str(path)) for path in paths])
    info = tell_story(DatasetInfo(features=features_of(table.schema)), story)
    return Dataset(table, info=info, fingerprint=xxhash.xxh3_64_hexdigest(repr(paths).encode()))


def _is_cached(path: Path) -> bool:
    return path.is_file() and path.with_suffix(".json").is_file()


def _cache(file: RolloutFile, roots: Roots, path: Path) -> None:
    report = FileReport()
    write_arrow(path, SCHEMA, (with_roots(table, *roots) for table, _ in file.read(report)))
    write_json(path.with_suffix(".json"), report)


def _stream(shards: list[tuple[RolloutFile, Roots]]) -> Iterator[tuple[str, pa.Table]]:
    # `datasets` finds the images to embed on a push by the features in each table's own schema.
    metadata = features_of(SCHEMA).arrow_schema.metadata
    for file, roots in shards:
        report = FileReport()
        for table, _ in file.read(report):
            yield f"{file.file.name}:{report.rows}", with_roots(table, *roots).replace_schema_metadata(metadata)
        if report.skipped:
            warnings.warn(report.describe_skipped(len(report.skipped)), stacklevel=2)
