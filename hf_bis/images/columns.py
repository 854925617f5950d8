"""A table's `images` column: its parts, and its paths as references or as files write them."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.images.inputs import data_in
from hf_bis.images.pictures import may_exist
from hf_bis.images.references import LEADING_SLASH, NOWHERE, PROTOCOL, RootSpec, split_reference
from hf_bis.io.arrow import list_lengths, make_lists, single, with_column

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

_PREFIX = f"^(?P<prefix>{PROTOCOL}://[^/]*/)"
# A picture that was written beside JSON Lines. It is named for its content, so a namesake is the same picture.
_UNPACKED = r"^[^/]*\.images/[0-9a-f]{32}(\.\w+)?$"
_SAMPLED_ROWS = 512


@dataclass(frozen=True)
class Roots:
    """Where the image paths of one file lead.

    Attributes:
        default: The root of its rows.
        by_source: The roots of the sources that have their own.
        own: The folder that holds the file. A reference in the file counts only if its root lies inside.
        given: Whether the user named `default`, which then overrules such references.
    """

    default: RootSpec
    by_source: dict[str, RootSpec] = field(default_factory=dict)
    own: RootSpec = NOWHERE
    given: bool = False

    def apply(self, table: pa.Table) -> pa.Table:
        """The table with references in place of paths. Embedded images keep only their file name."""
        data, paths, counts = image_parts(table)
        sources, written = single(table["source"]).dictionary_encode(), written_paths(paths)
        roots = [self.by_source.get(source, self.default) for source in sources.dictionary.to_pylist()]
        prefix_of = {root: root.prefix for root in set(roots)}
        prefixes = pa.array([prefix_of[root] for root in roots]).take(np.repeat(sources.indices, counts))
        if written is not paths and not self.given:
            named = _prefixes(paths).dictionary_encode()
            allowed = pa.array(map(self._allowed, named.dictionary.to_pylist()), pa.string())
            prefixes = pc.coalesce(allowed.take(named.indices), prefixes)
        if self.own.is_local and pc.match_substring(paths, ".images/").true_count:
            named = pc.if_else(pc.match_substring_regex(paths, _UNPACKED), paths, None).to_pylist()
            beside = [bool(path) and Path(self.own.location, path).is_file() for path in named]
            prefixes = pc.if_else(pa.array(beside), self.own.prefix, prefixes)
        references = pc.binary_join_element_wise(prefixes, _replace_start(written, "/", LEADING_SLASH), "")
        if data.null_count < len(data):
            references = pc.if_else(data.is_null(), references, pc.replace_substring_regex(paths, r"^.*[/\\]", ""))
        return with_images(table, data, references, counts)

    def _allowed(self, prefix: str) -> str:
        named, own = split_reference(prefix)[0] or NOWHERE, self.own
        local = named.is_local and own.is_local and Path(named.location).resolve().is_relative_to(own.location)
        return prefix if local or named == own else NOWHERE.prefix


def image_parts(table: pa.Table) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """The flattened embedded bytes and paths of a table's images, and how many images each row has."""
    data, paths = single(table["images"]).flatten().flatten()
    return data, paths, list_lengths(table["images"])


def with_images(table: pa.Table, data: pa.Array, paths: pa.Array, counts: np.ndarray) -> pa.Table:
    """The table with its images replaced: the reverse of `image_parts`."""
    return with_column(table, "images", make_lists(pa.StructArray.from_arrays([data, paths], fields=IMAGE), counts))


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
        written = pc.replace_substring_regex(paths, _PREFIX, "", max_replacements=1)
    return _replace_start(written, LEADING_SLASH, "/")


def has_pictures(table: pa.Table) -> bool:
    """False if the table names pictures, and a sample of its rows has none that could be opened."""
    column, rows = table["images"], random.Random(0).sample(range(len(table)), min(len(table), _SAMPLED_ROWS))
    images = [image for row in rows for image in column[row].as_py() or ()]
    return not images or any(image["bytes"] or may_exist(image["path"]) for image in images)


def roots_in(table: pa.Table) -> set[tuple[str, RootSpec]]:
    """Each source in the table, with each root that its images lie under. Ordinary paths start where we are."""
    data, paths, counts = image_parts(table)
    sources = single(table["source"]).take(np.repeat(np.arange(len(table)), counts))
    pairs = pa.table({"source": sources, "prefix": _prefixes(paths)}).filter(data.is_null())
    distinct = set(zip(*pairs.to_pydict().values(), strict=True))
    return {(source, split_reference(prefix or "")[0] or RootSpec(str(Path.cwd()))) for source, prefix in distinct}


def image_entries(value: Any) -> list[dict[str, Any]]:
    """A cell (nothing, a path, an embedded image, or a list of them) as a list of `bytes` and `path`."""
    entries = []
    for each in value if isinstance(value, list) else [value]:
        each = (isinstance(each, str) and data_in(each)) or each
        entry = each if isinstance(each, dict) else {"bytes" if isinstance(each, bytes) else "path": each}
        data, path = entry.get("bytes"), entry.get("path")
        if not isinstance(data, bytes | None) or not isinstance(path, str | None) or entry.keys() - {"bytes", "path"}:
            raise ValueError(f"an image is a path or embedded bytes; found {each!r:.40}.")
        if data or path:
            entries.append({"bytes": data, "path": path})
    return entries


def _prefixes(paths: pa.Array) -> pa.Array:
    return pc.extract_regex(paths, _PREFIX).flatten()[0]


def _replace_start(paths: pa.Array, old: str, new: str) -> pa.Array:
    return pc.replace_substring_regex(paths, f"^{old}", new) if pc.starts_with(paths, old).true_count else paths
