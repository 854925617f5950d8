"""Writes tables of rollout rows as Parquet or JSON Lines."""

import gzip
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from hf_bis.data.formats.outputs import Output, mmprm_records, stepwise_rows
from hf_bis.data.formats.rollout_layouts import MMPRM_MARKER
from hf_bis.data.provenance import FORMAT_VERSION
from hf_bis.data.sources.image_roots import VERSION_KEY
from hf_bis.data.sources.records import table_records
from hf_bis.images.columns import image_parts, roots_in, with_images, written_paths
from hf_bis.images.embedding import embedded
from hf_bis.images.inputs import as_data_uri
from hf_bis.images.pictures import open_image
from hf_bis.images.references import RootSpec
from hf_bis.io.arrow import make_lists, regroup, with_column, write_stream
from hf_bis.io.atomic import whole_file, write_bytes
from hf_bis.io.processes import running

Part = Callable[[], Iterable[pa.Table]]

_ROW_GROUP_BYTES = 16 << 20


@dataclass
class _Notes:
    """Each source with each root of its images, and how many texts held the mmprm marker."""

    roots: set[tuple[str, RootSpec]] = field(default_factory=set)
    defused: int = 0


def write_rollouts(
    parts: Sequence[Part], output: Output, num_proc: int, features: dict[str, Any] | None
) -> set[tuple[str, RootSpec]]:
    """Write the tables of each part, in order. Parts are converted side by side, each into a file of its own.

    Returns:
        Each source with each root of the images that the file only names.
    """
    notes: list[_Notes] = []
    with whole_file(output.path) as target:
        pieces = [target.with_name(f"{target.name}.{number}") for number in range(len(parts))]
        tasks = [partial(_write_part, part, output, piece) for part, piece in zip(parts, pieces, strict=True)]

        def finished(results: Iterator[_Notes]) -> Iterator[Path]:
            for result, piece in zip(results, pieces, strict=True):
                notes.append(result)
                yield piece
                piece.unlink()

        with running(tasks, min(num_proc, len(tasks)), "Writing") as results:
            if output.is_parquet:
                batches = (batch for piece in finished(results) for batch in pa.ipc.open_stream(str(piece)))
                write_parquet(target, map(pa.table, batches), features)
            else:
                _join_lines(finished(results), target)
    if defused := sum(each.defused for each in notes):
        warnings.warn(
            f"{defused:,} texts held {MMPRM_MARKER}, which the mmprm format cannot escape; it is written as < prm>.",
            stacklevel=3,
        )
    return {pair for each in notes for pair in each.roots}


def write_parquet(path: Path, tables: Iterable[pa.Table], features: dict[str, Any] | None = None) -> None:
    """Write tables as one Parquet file that states its format version. With `features`, `datasets` decodes images."""
    import pyarrow.parquet as pq

    groups = regroup(tables, _ROW_GROUP_BYTES)
    first, metadata = next(groups), {}
    if features is not None:
        from hf_bis.data.datasets_api import features_of

        metadata = features_of(first.schema.remove_metadata(), features).arrow_schema.metadata
    schema = first.schema.with_metadata({**metadata, VERSION_KEY: str(FORMAT_VERSION)})
    with pq.ParquetWriter(path, schema, use_dictionary=["source"], write_statistics=False) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def _join_lines(pieces: Iterator[Path], target: Path) -> None:
    with (gzip.open if target.suffix.lower() == ".gz" else open)(target, "wb") as joined:
        for piece in pieces:
            with piece.open("rb") as stream:
                shutil.copyfileobj(stream, joined, 1 << 20)


def _write_part(part: Part, output: Output, path: Path) -> _Notes:
    notes = _Notes()

    def tables() -> Iterator[pa.Table]:
        for table in embedded(part()) if output.embed_images else part():
            notes.roots |= roots_in(table)
            data, paths, counts = image_parts(table)
            if output.is_parquet:
                table = with_images(table, data, written_paths(paths), counts)
            else:
                table = with_column(table, "images", make_lists(_as_text(data, written_paths(paths), output), counts))
            yield stepwise_rows(table, output) if output.format == "stepwise" else table

    if output.is_parquet:
        write_stream(path, tables())
        return notes
    with path.open("wb") as stream:
        for table in tables():
            records, defused = mmprm_records(table, output) if output.format == "mmprm" else (table_records(table), 0)
            stream.write(msgspec.json.Encoder().encode_lines(records))
            notes.defused += defused
    return notes


def _as_text(data: pa.Array, paths: pa.Array, output: Output) -> pa.Array:
    """JSON cannot hold bytes, so embedded images become data URIs, or files beside the output."""
    if data.null_count == len(data):
        return paths
    names = paths.to_pylist()
    for index, content in enumerate(data.to_pylist()):
        if content is not None and output.embed_images and output.format != "mmprm":
            names[index] = as_data_uri(content, str(open_image(content, "").format).lower())
        elif content is not None:
            suffix = Path(names[index] or "").suffix
            name = xxhash.xxh3_128_hexdigest(content) + (suffix if suffix[1:].isalnum() else "")
            names[index] = f"{output.path.name}.images/{name}"
            write_bytes(output.path.parent / names[index], content)
    return pa.array(names, pa.string())
