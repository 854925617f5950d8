"""Writes tables of rollout rows as our own rows, as the authors' mmprm records, or as stepwise records."""

import gzip
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hf_bis.data.formats.text_layouts import MMPRM_MARKER, MMPRM_PROCESS, MMPRM_QUESTION
from hf_bis.data.loading import regroup
from hf_bis.data.recipe import FORMAT_VERSION
from hf_bis.data.schema import image_parts, list_lengths, make_lists, single
from hf_bis.errors import InputError, check_choice
from hf_bis.io.atomic import whole_file
from hf_bis.io.processes import running

Format = Literal["hf-bis", "mmprm", "stepwise"]
Labels = Literal["hard", "soft"]
Part = Callable[[], Iterable[pa.Table]]

FORMATS = ("hf-bis", "mmprm", "stepwise")
ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class Output:
    """A file to write and its format. Its suffix chooses between Parquet and JSON Lines."""

    path: Path
    format: Format = "hf-bis"
    labels: Labels = "hard"
    label_threshold: float = 0.0

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        check_choice("labels", self.labels, ("hard", "soft"))
        if not 0 <= self.label_threshold < 1:
            raise InputError(f"label_threshold is {self.label_threshold}; it must be at least 0 and below 1.")
        endings = (".parquet", ".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz")
        if self.path.suffix and not self.path.name.lower().endswith(endings):
            raise InputError(f"The output {self.path} must end in .parquet, .jsonl or .jsonl.gz.")
        if self.format == "mmprm" and self.is_parquet:
            raise InputError("The mmprm format is JSON Lines; give an output that ends in .jsonl.")
        if self.format == "stepwise" and self.labels == "soft":
            raise InputError("The stepwise format holds hard labels only.")

    @property
    def is_parquet(self) -> bool:
        """Whether the file is Parquet."""
        return self.path.suffix.lower() == ".parquet" or (not self.path.suffix and self.format == "hf-bis")


def write_rollouts(parts: Sequence[Part], output: Output, num_proc: int, *, outdated: Path) -> set[str]:
    """Write the tables of each part, in order. Parts are converted side by side, each into a file of its own.

    Args:
        parts: The rows.
        output: Where and how to write them.
        num_proc: How many parts to convert at once.
        outdated: A file that describes the old output, removed just before the new one takes its place.

    Returns:
        The sources whose embedded images became files beside the output.
    """
    unpacked: set[str] = set()
    with whole_file(output.path) as target:
        pieces = [target.with_name(f"{target.name}.{number}") for number in range(len(parts))]
        tasks = [partial(_write_part, part, output, piece) for part, piece in zip(parts, pieces, strict=True)]
        defused = 0

        def finished(results: Iterator[tuple[int, set[str]]]) -> Iterator[Path]:
            nonlocal defused
            for (count, sources), piece in zip(results, pieces, strict=True):
                defused += count
                unpacked.update(sources)
                if piece.stat().st_size:
                    yield piece
                piece.unlink()

        with running(tasks, num_proc, "Writing") as results:
            (_join_as_parquet if output.is_parquet else _join_lines)(finished(results), target)
        outdated.unlink(missing_ok=True)
    if defused:
        warnings.warn(
            f"{defused:,} texts held {MMPRM_MARKER}, which the mmprm format cannot escape; it is written as < prm>.",
            stacklevel=2,
        )
    return unpacked


def write_parquet(path: Path, tables: Iterable[pa.Table], metadata: dict[Any, Any] | None = None) -> None:
    """Write tables as one Parquet file that states its format version."""
    import pyarrow.parquet as pq

    groups = regroup(tables, ROW_GROUP_BYTES)
    first = next(groups)
    schema = first.schema.with_metadata({**(metadata or {}), "hf_bis_format_version": str(FORMAT_VERSION)})
    with pq.ParquetWriter(path, schema, use_dictionary=["source"], write_statistics=False) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def _join_as_parquet(pieces: Iterator[Path], target: Path) -> None:
    write_parquet(target, (pa.table(batch) for piece in pieces for batch in pa.ipc.open_stream(str(piece))))


def _join_lines(pieces: Iterator[Path], target: Path) -> None:
    with (gzip.open if target.suffix.lower() == ".gz" else open)(target, "wb") as joined:
        for piece in pieces:
            with piece.open("rb") as stream:
                shutil.copyfileobj(stream, joined, 1 << 20)


def _write_part(part: Part, output: Output, path: Path) -> tuple[int, set[str]]:
    defused, arrow, unpacked = 0, None, set()
    with path.open("wb") as stream:
        for table in part():
            if not output.is_parquet:
                data, _, counts = image_parts(table)
                if data.null_count < len(data):
                    rows = np.repeat(np.arange(len(table)), counts)[np.asarray(data.is_valid())]
                    unpacked.update(table["source"].take(rows).unique().to_pylist())
                table = table.set_column(table.column_names.index("images"), "images", _image_paths(table, output.path))
            if output.format == "mmprm":
                records, count = _mmprm_records(table, output)
                stream.write(msgspec.json.Encoder().encode_lines(records))
                defused += count
                continue
            table = _stepwise(table, output) if output.format == "stepwise" else table
            if output.is_parquet:
                arrow = arrow or pa.ipc.new_stream(stream, table.schema)
                arrow.write_table(table)
            else:
                stream.write(msgspec.json.Encoder().encode_lines(table.to_pylist()))
        if arrow:
            arrow.close()
    return defused, unpacked


def _image_paths(table: pa.Table, output: Path) -> pa.Array:
    """Each row's image paths. JSON cannot hold embedded images, so those become files beside the output."""
    data, paths, counts = image_parts(table)
    if data.null_count < len(data):
        names = paths.to_pylist()
        for index, content in enumerate(data.to_pylist()):
            if content is not None:
                suffix = Path(names[index] or "").suffix
                name = xxhash.xxh3_128_hexdigest(content) + (suffix if suffix[1:].isalnum() else "")
                names[index] = f"{output.name}.images/{name}"
                with whole_file(output.parent / names[index]) as file:
                    file.write_bytes(content)
        paths = pa.array(names, pa.string())
    return make_lists(paths, counts)


def _labels(table: pa.Table, output: Output) -> pa.ListArray:
    scores = pc.list_flatten(table["mc_scores"])
    labels = scores if output.labels == "soft" else pc.greater(scores, output.label_threshold)
    return make_lists(labels, list_lengths(table["mc_scores"]))


def _stepwise(table: pa.Table, output: Output) -> pa.Table:
    columns = {"prompt": table["question"], "completions": table["steps"], "labels": _labels(table, output)}
    return pa.table(columns | {"images": table["images"], "source": table["source"]})


class _Turn(msgspec.Struct, gc=False):
    speaker: str = msgspec.field(name="from")
    value: Any = None


def _mmprm_records(table: pa.Table, output: Output) -> tuple[list[dict[str, Any]], int]:
    counts = list_lengths(table["steps"])
    question, steps = single(table["question"]), single(table["steps"]).flatten()
    texts, defused = _mmprm_texts(question, steps, counts), 0
    if sum(map(str.count, texts, repeat(MMPRM_MARKER))) != len(steps):
        defused = sum(pc.match_substring(each, MMPRM_MARKER).true_count for each in (question, steps))
        question, steps = (pc.replace_substring(each, MMPRM_MARKER, "< prm>") for each in (question, steps))
        texts = _mmprm_texts(question, steps, counts)
    labels = _labels(table, output).cast(pa.list_(pa.float64())).to_pylist()
    records = []
    for images, text, scores in zip(single(table["images"]).to_pylist(), texts, labels, strict=True):
        turns = (_Turn("human", text), _Turn("gpt", scores))
        image = images[0] if len(images) == 1 else images
        records.append({"image": image, "conversations": turns} if images else {"conversations": turns})
    return records, defused


def _mmprm_texts(question: pa.Array, steps: pa.Array, counts: np.ndarray) -> list[str]:
    process = pc.binary_join(make_lists(pc.utf8_trim_whitespace(steps), counts), f"{MMPRM_MARKER}\n\n")
    pieces = (MMPRM_QUESTION, pc.utf8_trim_whitespace(question), MMPRM_PROCESS, process, MMPRM_MARKER)
    return pc.binary_join_element_wise(*pieces, "").to_pylist()
