"""The rollout row in Arrow, and access to its list columns without copying."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from datasets import Features

Column: TypeAlias = pa.Array | pa.ChunkedArray

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),
        ("question", pa.string()),
        ("images", pa.list_(IMAGE)),
        ("steps", pa.list_(pa.string())),
        ("mc_scores", pa.list_(pa.float64())),
        ("mc_samples", pa.list_(pa.int32())),
        ("answer", pa.string()),
    ]
)


def features_of(schema: pa.Schema, *, decode_images: bool = False) -> "Features":
    """The `datasets` features of a table. Images stay undecoded by default, because `filter` would open them all."""
    from datasets import Features, Image, List

    from hf_bis.images.filesystem import embed_image_lists_on_push

    embed_image_lists_on_push()
    features = Features.from_arrow_schema(schema)
    if "images" in features and schema.field("images").type == pa.list_(IMAGE):
        features["images"] = List(Image(decode=decode_images))
    return features


def single(column: Column) -> pa.Array:
    """A column as one array, copied only if it is in several chunks."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def list_lengths(column: Column) -> np.ndarray:
    """The length of each list; 0 for a null."""
    column = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column
    if isinstance(column, pa.ListArray) and len(column) and not column.null_count:
        return np.diff(column.offsets.to_numpy())
    return np.asarray(pc.list_value_length(column).fill_null(0))


def list_offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts among the flattened values, and where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def make_lists(values: Column, lengths: np.ndarray) -> pa.ListArray:
    """Cut flat `values` into lists."""
    return pa.ListArray.from_arrays(pa.array(list_offsets(lengths).astype(np.int32)), single(values))


def image_parts(table: pa.Table) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """The flattened embedded bytes and paths of a table's images, and how many images each row has."""
    data, paths = single(table["images"]).flatten().flatten()
    return data, paths, list_lengths(table["images"])


def with_images(table: pa.Table, data: pa.Array, paths: pa.Array, counts: np.ndarray) -> pa.Table:
    """The table with its images replaced: the reverse of `image_parts`."""
    images = make_lists(pa.StructArray.from_arrays([data, paths], fields=list(IMAGE)), counts)
    return table.set_column(table.schema.get_field_index("images"), "images", images)
