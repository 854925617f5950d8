"""From what the user names (a file, folder, glob, zip, saved dataset or Hub id) to a list of data files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

from hf_bis.data.provenance import RECIPE_SUFFIX, Input
from hf_bis.data.sources.files import DataFile, is_data_file, is_zip, local_file, may_hold_data
from hf_bis.data.sources.listing import OTHER_SPLIT, Listing, warn_of_left_out
from hf_bis.data.sources.options import ReadOptions
from hf_bis.data.sources.splits import Splits, choose_split, split_of
from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.references import RootSpec, distinguishing_depth, path_parts
from hf_bis.io.atomic import StrPath
from hf_bis.io.hub_files import HubFiles
from hf_bis.io.run_folder import holds_a_run, results_in

Inputs = StrPath | Sequence[StrPath]


@dataclass(frozen=True)
class Found:
    """One thing that the user named: what is known of it, its data files, and on the Hub its repo and recipe."""

    input: Input
    files: list[DataFile]
    repo: HubFiles | None = None
    recipe: Path | None = None


def is_inputs(value: Any) -> bool:
    """Whether a value names inputs, and does not hold rows."""
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, str | os.PathLike) for each in values)


def find_inputs(inputs: Inputs, options: ReadOptions) -> list[Found]:
    """Resolve each input, in the order given. A file that is named twice is read once."""
    names = [os.fspath(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not names:
        raise InputError("No input was given.")
    recorded = options.recipe.inputs if options.recipe and len(options.recipe.inputs) == len(names) else []
    names, whole = (names, []) if recorded else _one_split(names, options)
    found, seen = [], set()
    for name, then in zip_longest(names, recorded):
        each = _find(name, replace(options, split=None) if name in whole and options.split != "all" else options, then)
        keys = [(file.remote, file.location, file.member) for file in each.files]
        found.append(replace(each, files=[file for file, key in zip(each.files, keys, strict=True) if key not in seen]))
        seen.update(keys)
    sources = _sources([file for each in found for file in each.files])
    return [
        replace(each, files=[replace(file, source=file.source or sources[file]) for file in each.files])
        for each in found
    ]


def _one_split(names: list[str], options: ReadOptions) -> tuple[list[str], list[str]]:
    """The inputs to read, and those that are a whole split. A shell hands over a pattern's matches one by one."""
    paths = {name: Path(name).expanduser().absolute() for name in names} if len(names) > 1 else {}
    siblings = len({path.parent.parent for path in paths.values()}) == 1 < len({each.parent for each in paths.values()})
    kinds = {name: _split_held_by(path, with_folder=siblings) for name, path in paths.items()}
    splits: Splits = {}
    for name, kind in kinds.items():
        splits.setdefault(kind or "train", []).append(name)
    if len(splits) < 2:
        return names, []
    split, chosen = choose_split("The input", splits, options.split, options.purpose)
    left_out = [name for name, kind in kinds.items() if kind and name not in chosen]
    warn_of_left_out(left_out, OTHER_SPLIT.format(split))
    return [name for name in names if name not in left_out], [name for name in chosen if kinds[name]]


def _split_held_by(path: Path, *, with_folder: bool) -> str | None:
    """The split of all that is at a path. None for a folder, an archive or a repo that may hold several."""
    named = split_of(f"{path.parent.name}/{path.name}" if with_folder else path.name)
    if path.is_file() and not is_zip(path.name):
        return named or "train"
    if not (named and path.exists()):
        return None
    inside = _walk(path) if path.is_dir() else (file.member or "" for file in local_file(path).members())
    return None if any(map(split_of, inside)) else named


def _find(name: str, options: ReadOptions, then: Input | None) -> Found:
    path = Path(name).expanduser()
    if results := results_in(path):
        return _find(str(results), options, then)
    if path.is_dir():
        readme = path / "README.md"
        card = readme.read_text(encoding="utf-8-sig", errors="replace") if readme.is_file() else ""
        listing = Listing(name, list(_walk(path)), lambda each: local_file(path / each, path), card)
    elif path.is_file() and is_zip(name):
        members = {file.member or "": file for file in local_file(path).members()}
        listing = Listing(name, list(members), members.__getitem__)
    elif path.is_file():
        allowed = {"train", "all", split_of(path.name), path.name.partition(".")[0]}
        if options.config_name or allowed.isdisjoint((options.split or "all").split("+")):
            raise InputError(f"{name} is a single file, which has no configs or splits to choose from.")
        file = local_file(path)
        file = replace(file, source=then.files[0].source or file.stem) if then and then.files else file
        return Found(Input(path=str(path.resolve())), [file])
    elif path.exists():
        raise InputError(f"{name} is not an ordinary file. Rollouts are read twice, so save them to a file first.")
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        listing = _matched(name, Path(*takewhile(lambda part: not glob.has_magic(part), path.parts)), matches)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not is_data_file(name):
        return _find_on_hub(name, options, then)
    else:
        raise MissingFileError(f"{name} is not a file, a folder, a pattern that matches data files, or a Hub id.")
    files, facts = listing.choose(options, then)
    return Found(Input(path=str(path.resolve()), **facts), files)


def _find_on_hub(repo_id: str, options: ReadOptions, then: Input | None) -> Found:
    repo = HubFiles.at_revision(repo_id, options.revision or (then or Input()).revision, options.token)
    names, root = repo.names(), RootSpec(repo.location)

    def file_of(name: str) -> DataFile:
        place = (name, root, None, repo) if options.streaming else (str(repo.download(name)), root)
        return DataFile(f"{repo_id}/{name}", *place)

    card = repo.download("README.md").read_text(encoding="utf-8-sig") if "README.md" in names else ""
    files, facts = Listing(repo_id, names, file_of, card).choose(options, then)
    recipe = f"{facts.get('config_name')}/{facts.get('split')}{RECIPE_SUFFIX}"
    found = Input(repo_id=repo_id, revision=repo.commit, **facts)
    return Found(found, files, repo, repo.download(recipe) if recipe in names else None)


def _walk(folder: Path) -> Iterator[str]:
    """The files under a folder that may matter, through links too, and each folder once."""
    seen = set()
    # Beside VisualPRM400K's annotations lie 200,000 images that need no listing.
    annotated = (folder / "annotations").is_dir() or (folder / "annotations.zip").is_file()
    for up, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(up).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        skipped = ("images", "VisualPRM400K-v1.1-Raw") if annotated else ()
        shown = (name for name in folders if not name.startswith(".") and name not in skipped)
        folders[:] = sorted(name for name in shown if not holds_a_run(Path(up, name)))
        wanted = (name for name in files if name.endswith(".json") or may_hold_data(name))
        yield from (Path(up, name).relative_to(folder).as_posix() for name in wanted)


def _matched(pattern: str, base: Path, matches: list[Path]) -> Listing:
    files: dict[str, DataFile] = {}
    for match in matches:
        recipe = Path(f"{match}{RECIPE_SUFFIX}")
        inside = [match / name for name in _walk(match)] if match.is_dir() else [match, *[recipe] * recipe.exists()]
        for path in inside:
            files.setdefault(path.relative_to(base).as_posix(), local_file(path, match if match.is_dir() else None))
    return Listing(pattern, list(files), files.__getitem__)


def _sources(files: list[DataFile]) -> dict[DataFile, str]:
    """Each file's stem, with as much of its path as tells it from others. Shards of one file share theirs."""
    by_stem: dict[str, dict[DataFile, str]] = {}
    for file in files:
        folder = file.path.parent if file.image_root.location.startswith("hf:") else Path(file.name).absolute().parent
        by_stem.setdefault(file.stem, {})[file] = os.path.normpath(f"{folder}/{file.unsharded}")
    sources: dict[DataFile, str] = {}
    for stem, paths in by_stem.items():
        depth, distinct = distinguishing_depth({*paths.values()}), len({*paths.values()})
        one_each = distinct == len({Path(path).parent for path in paths.values()})
        if one_each:
            paths = {file: f"{Path(path).parent}/{stem}" for file, path in paths.items()}
            depth = distinguishing_depth({*paths.values()})
        sources |= {file: "/".join(path_parts(path)[-depth:]) for file, path in paths.items()}
    return sources
