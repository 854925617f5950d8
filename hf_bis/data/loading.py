"""`load_rollouts`: any corpus as a `datasets` dataset of rollout rows."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import msgspec
import pyarrow as pa
import xxhash
from datasets import Dataset, DatasetInfo, IterableDataset

from hf_bis.data.cache import cache_folder, described, open_stored, provenance_of, store
from hf_bis.data.dataset_rows import as_rollouts, check_has_question, tables_at
from hf_bis.data.datasets_api import features_of, stream_of
from hf_bis.data.formats.columns import ColumnMap, check_mapped_columns
from hf_bis.data.formats.decoding import RolloutDecoder
from hf_bis.data.formats.other_columns import KeepColumns, common_types, types_in, with_others
from hf_bis.data.hashes import Checksum, checksum_of
from hf_bis.data.schema import SCHEMA
from hf_bis.data.shown import as_shown
from hf_bis.data.sources.corpus import Corpus, FileFacts
from hf_bis.data.sources.finding import Inputs, find_inputs, is_inputs
from hf_bis.data.sources.image_roots import fetch_private_images, image_location
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.data.sources.records import RecordBatch
from hf_bis.data.sources.rollout_file import FileReport, RolloutFile, skipped_warning
from hf_bis.errors import InputError
from hf_bis.images.columns import Roots, has_pictures, image_parts, written_paths
from hf_bis.images.references import NOWHERE, RootSpec, distinguishing_depth
from hf_bis.io.atomic import StrPath, write_json
from hf_bis.version import __version__


@dataclass(frozen=True)
class _Converted:
    """A file's rows in the cache, and the stamp that the file had then."""

    stamp: tuple[int, ...]
    facts: FileFacts
    stored: list[str]
    checksum: Checksum
    sources: list[str]


def load_rollouts(
    path: Inputs | Dataset,
    config_name: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    streaming: bool = False,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    keep_columns: KeepColumns = False,
    on_invalid: OnInvalid = "error",
    num_proc: int | None = None,
) -> Dataset | IterableDataset:
    """Load MC-annotated rollouts in any known layout. No image is opened.

    Args:
        path: A Hub id, file, folder, glob, zip file or saved dataset, or a list of them; or a `Dataset`.
        config_name: The config of a Hub dataset.
        split: The split; `train` where there are several. `all` is every split, and `a+b` two.
        revision: A branch, tag or commit of a Hub dataset.
        token: A Hub token.
        streaming: Return an `IterableDataset` that reads as it goes and stores nothing.
        images: The folder or zip file that holds the images; by default the corpus's own. No path is opened outside.
        columns: Your names for columns, as in `{"images": "picture"}`. None says that there is no such column.
        keep_columns: Further columns to keep, or True for all that are not read anyway.
        on_invalid: For a malformed row, raise with its file and line (`error`) or count it (`skip`).
        num_proc: How many processes read; by default one per core on Linux.

    Returns:
        Rows of `id`, `source`, `question`, `images`, `steps`, `mc_scores`, `mc_samples` and `answer`.
    """
    which = (config_name, split, revision, token, streaming)
    return open_rollouts(path, ReadOptions(*which, images, columns, keep_columns, on_invalid, num_proc))


def open_rollouts(path: Inputs | Dataset, options: ReadOptions) -> Dataset | IterableDataset:
    """`load_rollouts`, with its options in one object."""
    if isinstance(path, Dataset):
        return _from_dataset(as_shown(path), options)
    if not is_inputs(path):
        advice = ' Pick one split, as in rollouts["train"].' if isinstance(path, dict) else ""
        raise InputError(f"Expected a path, a Hub id or a Dataset; got {type(path).__name__}.{advice}")
    corpus = Corpus(find_inputs(path, options), options)
    files = corpus.files
    fetch_private_images(corpus.found, options)
    if options.streaming:
        heads = (table for each in files[:4] if not each.file.remote for table, _ in islice(each.read(FileReport()), 1))
        found = any(map(has_pictures, heads)) or any(
            each.file.remote and each.roots.default != NOWHERE for each in files
        )
        features = features_of(pa.schema([*SCHEMA, *files[0].others]), has_pictures=found)
        return stream_of(_streamed, files, described(DatasetInfo(features=features), corpus.provenance()))
    stamps = [corpus.stamps[each.file.location] for each in files]
    converted = list(map(_recall, files, stamps))
    stale = [number for number, each in enumerate(converted) if each is None]
    for number, done in zip(stale, corpus.read([files[at] for at in stale], _convert, "Reading rollouts"), strict=True):
        names, checksums, sources = zip(*(result for *_, result in done.spans), strict=True)
        converted[number] = _Converted(
            stamps[number], done.facts, [*filter(None, names)], sum(checksums, Checksum()), [*set().union(*sources)]
        )
        write_json(_index(files[number]), converted[number])
    whole = list(filter(None, converted))
    provenance = corpus.provenance(
        [each.facts for each in whole],
        (each.checksum for each in whole),
        (name for each in whole for name in each.sources),
    )
    return open_stored((cache_folder() / name for each in whole for name in each.stored), provenance)


def _index(each: RolloutFile) -> Path:
    key = repr((__version__, each.roots.default.prefix, replace(each, options=replace(each.options, num_proc=None))))
    return cache_folder() / f"{xxhash.xxh3_128_hexdigest(key.encode(errors='replace'))}.converted.json"


def _recall(file: RolloutFile, stamp: tuple[int, ...]) -> _Converted | None:
    known = msgspec.json.decode(_index(file).read_bytes(), type=_Converted) if _index(file).is_file() else None
    return (
        known
        if known and known.stamp == stamp and all((cache_folder() / each).is_file() for each in known.stored)
        else None
    )


def _convert(file: RolloutFile, report: FileReport) -> tuple[str | None, Checksum, set[str]]:
    checksums, sources = [Checksum()], set()

    def tables() -> Iterator[pa.Table]:
        for table, checked in file.read(report):
            checksums.append(checksum_of(table, checked))
            sources.update(table["source"].unique().to_pylist())
            yield table

    stored = store(tables())
    return stored.name if stored else None, sum(checksums, Checksum()), sources


def _streamed(file: RolloutFile) -> Iterator[pa.Table]:
    report = FileReport()
    yield from (table for table, _ in file.read(report))
    if report.skipped:
        warnings.warn(skipped_warning(len(report.skipped), report.first_skipped), stacklevel=2)


def _from_dataset(dataset: Dataset, options: ReadOptions) -> Dataset:
    columns, keep = options.columns, options.keep_columns
    if replace(options, images=None, columns=None, keep_columns=False) != ReadOptions():
        raise InputError("Of the options of load_rollouts, a Dataset takes images, columns and keep_columns.")
    if not len(dataset):
        raise InputError("The dataset holds no rollouts.")
    check_mapped_columns(columns, dataset.column_names, "The dataset")
    check_has_question(dataset, columns)
    names = RolloutDecoder("The dataset", dataset.column_names, columns, "").names
    others = common_types(
        types_in(RecordBatch(dataset.data.table, ()), keep, names) if keep else [], keep, "The dataset"
    )

    def rollouts() -> Iterator[pa.Table]:
        for table, rows in tables_at(dataset):
            yield with_others(as_rollouts(table, rows, columns)[0], RecordBatch(table, rows), others)

    tables = rollouts()
    if options.images is not None:
        paths = {path for table in rollouts() for path in written_paths(image_parts(table)[1]).drop_null().to_pylist()}
        tables = map(
            Roots(RootSpec(image_location(options.images), distinguishing_depth(paths)), given=True).apply, tables
        )
    provenance = provenance_of(dataset)
    changed = provenance.changed or bool(columns) or options.images is not None
    return open_stored([store(tables)], msgspec.structs.replace(provenance, changed=changed), dataset.features)
