"""Decides where the image paths of each file of a corpus lead."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.columns import IMAGE_SUFFIXES
from hf_bis.data.provenance import FORMAT_VERSION
from hf_bis.data.schema import BIS_COLUMNS
from hf_bis.data.sources.files import DataFile
from hf_bis.data.sources.finding import Found
from hf_bis.data.sources.options import ReadOptions
from hf_bis.data.sources.records import read_records
from hf_bis.data.sources.rollout_file import FileReport, RolloutFile
from hf_bis.data.sources.subsets import recipe_of, trusted_roots
from hf_bis.errors import MissingFileError
from hf_bis.images.columns import Roots, image_parts, written_paths
from hf_bis.images.references import ABSOLUTE_PATH, NOWHERE, RootSpec, distinguishing_depth
from hf_bis.io.atomic import StrPath, check_version

LIGHT_ENDING = "-light.parquet"
VERSION_KEY = "hf_bis_format_version"

_STEPWISE = ["prompt", "completions", "labels", "images", "source"]


def image_location(images: StrPath) -> str:
    """The folder or zip file that the user gave as the image root."""
    path = Path(images).expanduser()
    if not path.exists():
        raise MissingFileError(f"--images names {images}, which does not exist.")
    return str(path.resolve())


def default_roots(file: DataFile) -> Roots:
    """A corpus's pictures lie with it. A subset's lie with its corpus, and never with whatever is beside it."""
    own = RootSpec(str(Path(file.location).parent)) if file.image_root.is_local and not file.member else file.image_root
    recipe = recipe_of(file)
    if not (recipe or _is_subset(file)):
        return Roots(file.image_root, own=file.image_root)
    known = dict(trusted_roots(file, recipe))
    return Roots(known.pop("", NOWHERE), known, own)


def given_roots(files: list[RolloutFile], location: str) -> list[Roots]:
    """The roots of files whose images the user placed. Paths from another machine are matched by their endings."""
    recipes = [recipe_of(each.file) for each in files]
    known = [root for each in files for root in (each.roots.default, *each.roots.by_source.values())]
    known += [root for each in recipes if each and each.output for root in each.output.image_roots.values()]
    # A subset may hold just one of two paths that only its whole corpus shows to be alike.
    paths = {path for each in files for path in _absolute_paths(each)}
    root = RootSpec(location, max([distinguishing_depth(paths) if paths else 0, *(root.depth for root in known)]))
    return [Roots(root, own=each.roots.own, given=True) for each in files]


def fetch_private_images(found: list[Found], options: ReadOptions) -> None:
    """Rows hold no token, so pictures that only a given token can reach must be in the cache before they are needed."""
    patterns = ["images.zip", *(f"*.{case(end)}" for end in IMAGE_SUFFIXES for case in (str, str.upper))]
    for each in found:
        if each.repo and not options.images and each.repo.needs_its_token():
            each.repo.download_all(patterns)


def _is_subset(file: DataFile) -> bool:
    if file.remote or not (head := next(read_records(file), None)):
        return file.name.endswith(LIGHT_ENDING)
    if isinstance(head.records, pa.Table):
        if version := (head.records.schema.metadata or {}).get(VERSION_KEY.encode()):
            check_version(file.name, int(version), FORMAT_VERSION)
        return bool(version)
    present = head.columns(1)
    return {"images", "mc_samples", *BIS_COLUMNS} <= {*present} or present[:5] == _STEPWISE


def _absolute_paths(file: RolloutFile) -> Iterator[str]:
    """The absolute image paths in a file, or none if its first rows have none."""
    lenient = replace(file, options=replace(file.options, on_invalid="skip"))
    for number, (table, _) in enumerate(lenient.read(FileReport(), brief=True)):
        paths = written_paths(image_parts(table)[1])
        found = paths.filter(pc.match_substring_regex(paths, ABSOLUTE_PATH)).to_pylist()
        if not found and not number:
            return
        yield from found
