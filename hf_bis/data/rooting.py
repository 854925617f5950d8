"""Converts a table's image paths between references and the form in which files write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.image_references import PROTOCOL, REFERENCE_PREFIX, RootSpec, split_reference
from hf_bis.data.schema import image_parts, single, with_images


def without_roots(table: pa.Table) -> pa.Table:
    """The table with image references cut back to the written paths. A data file must not choose its own root."""
    data, paths, counts = image_parts(table)
    if not pc.starts_with(paths, f"{PROTOCOL}://").true_count:
        return table
    return with_images(table, data, pc.replace_substring_regex(paths, REFERENCE_PREFIX, "", max_replacements=1), counts)


def with_roots(table: pa.Table, default: RootSpec, by_source: dict[str, RootSpec]) -> pa.Table:
    """The table with written paths turned into references. Embedded images keep only their file name."""
    data, paths, counts = image_parts(table)
    sources = single(table["source"]).dictionary_encode()
    prefixes = pa.array([by_source.get(source, default).prefix for source in sources.dictionary.to_pylist()])
    references = pc.binary_join_element_wise(prefixes.take(np.repeat(sources.indices, counts)), paths, "")
    if data.null_count < len(data):
        references = pc.if_else(data.is_null(), references, pc.replace_substring_regex(paths, r"^.*[/\\]", ""))
    return with_images(table, data, references, counts)


def roots_in(table: pa.Table) -> set[tuple[str, RootSpec]]:
    """Each source in the table, with each root that its references point into."""
    _, paths, counts = image_parts(table)
    sources = single(table["source"]).take(np.repeat(np.arange(len(table)), counts))
    pairs = zip(sources.to_pylist(), paths.fill_null("").to_pylist(), strict=True)
    prefixes = {(source, path[: path.find("/", len(PROTOCOL) + 3) + 1]) for source, path in pairs}
    return {(source, root) for source, prefix in prefixes if (root := split_reference(prefix)[0])}
