"""Converts a table's image paths between references and the form in which files write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.schema import image_parts, single, with_images
from hf_bis.images.references import LEADING_SLASH, PROTOCOL, RootSpec, split_reference


def without_roots(table: pa.Table) -> pa.Table:
    """The table with image references cut back to the written paths. A data file must not choose its own root."""
    data, paths, counts = image_parts(table)
    written = written_paths(paths)
    return table if written is paths else with_images(table, data, written, counts)


def written_paths(paths: pa.Array) -> pa.Array:
    """Each reference's written path. Other paths stay as they are."""
    is_reference = pc.starts_with(paths, f"{PROTOCOL}://")
    if not is_reference.true_count:
        return paths
    prefix = "/".join(paths[is_reference.index(True).as_py()].as_py().split("/", 3)[:3]) + "/"
    # A batch nearly always has a single root, and slicing is several times faster than a pattern.
    if pc.starts_with(paths, prefix).true_count == len(paths):
        written = pc.binary_slice(paths.cast(pa.binary()), len(prefix.encode()), 2**31).view(pa.string())
    else:
        written = pc.replace_substring_regex(paths, f"^{PROTOCOL}://[^/]*/", "", max_replacements=1)
    return _replace_start(written, LEADING_SLASH, "/")


def with_roots(table: pa.Table, default: RootSpec, by_source: dict[str, RootSpec]) -> pa.Table:
    """The table with written paths turned into references. Embedded images keep only their file name."""
    data, paths, counts = image_parts(table)
    sources = single(table["source"]).dictionary_encode()
    prefixes = pa.array([by_source.get(source, default).prefix for source in sources.dictionary.to_pylist()])
    references = pc.binary_join_element_wise(
        prefixes.take(np.repeat(sources.indices, counts)), _replace_start(paths, "/", LEADING_SLASH), ""
    )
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


def _replace_start(paths: pa.Array, old: str, new: str) -> pa.Array:
    return pc.replace_substring_regex(paths, f"^{old}", new) if pc.starts_with(paths, old).true_count else paths
