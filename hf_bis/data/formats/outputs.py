"""The formats that are written: our own rows, the authors' mmprm records, and stepwise records."""

from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.rollout_layouts import MMPRM_MARKER, MMPRM_PROCESS, MMPRM_QUESTION
from hf_bis.data.schema import SCHEMA
from hf_bis.data.sources.records import table_records
from hf_bis.data.validation import check_labels, label_cut
from hf_bis.errors import InputError, check_choice
from hf_bis.io.arrow import list_lengths, make_lists, single

Format = Literal["hf-bis", "mmprm", "stepwise"]
Labels = Literal["hard", "soft"]


@dataclass(frozen=True)
class Output:
    """A file to write and its format. Its suffix chooses between Parquet and JSON Lines."""

    path: Path
    format: Format = "hf-bis"
    labels: Labels = "hard"
    label_threshold: float = 0.0
    embed_images: bool = False

    def __post_init__(self) -> None:
        check_choice("format", self.format, ("hf-bis", "mmprm", "stepwise"))
        check_labels(self.labels, self.label_threshold)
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


def _labels(table: pa.Table, output: Output) -> pa.ListArray:
    scores = pc.list_flatten(table["mc_scores"])
    labels = scores if output.labels == "soft" else pc.greater(scores, label_cut(output.label_threshold))
    return make_lists(labels, list_lengths(table["mc_scores"]))


def stepwise_rows(table: pa.Table, output: Output) -> pa.Table:
    """The rows as TRL reads them, with any further columns."""
    columns = {"prompt": table["question"], "completions": table["steps"], "labels": _labels(table, output)}
    rest = ["images", "source", *(name for name in table.column_names if name not in (*SCHEMA.names, *columns))]
    return pa.table(columns | {name: table[name] for name in rest})


class _Turn(msgspec.Struct, gc=False):
    speaker: str = msgspec.field(name="from")
    value: Any = None


def mmprm_records(table: pa.Table, output: Output) -> tuple[list[dict[str, Any]], int]:
    """The rows as the authors' trainer reads them, with any further columns, and how many texts held the marker."""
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
    if others := table_records(table.drop_columns(SCHEMA.names)) if table.num_columns > len(SCHEMA) else None:
        records = [other | record for other, record in zip(others, records, strict=True)]
    return records, defused


def _mmprm_texts(question: pa.Array, steps: pa.Array, counts: np.ndarray) -> list[str]:
    process = pc.binary_join(make_lists(pc.utf8_trim_whitespace(steps), counts), f"{MMPRM_MARKER}\n\n")
    pieces = (MMPRM_QUESTION, pc.utf8_trim_whitespace(question), MMPRM_PROCESS, process, MMPRM_MARKER)
    return pc.binary_join_element_wise(*pieces, "").to_pylist()
