"""From what the user names (a file, folder, glob, zip, saved dataset or Hub id) to a list of data files."""

import glob
import gzip
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from hf_bis.data.sources.splits import RECIPE_SUFFIX, choose_files, is_data_file, without_subsets
from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.roots import HUB_PREFIX, HUB_TOKENS
from hf_bis.io.atomic import StrPath

Inputs = StrPath | Sequence[StrPath]


@dataclass(frozen=True)
class DataFile:
    """One file of records.

    Attributes:
        name: What messages call it.
        location: A local path, or a Hub URL when streaming.
        image_root: Where its images are unless the user says otherwise.
        member: Its name inside the zip file at `location`.
        token: The Hub token that opens `location`.
    """

    name: str
    location: str
    image_root: str
    member: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @property
    def stem(self) -> str:
        """The file's name without its folder, its extensions and a shard number."""
        name = PurePosixPath((self.member or self.name).replace("\\", "/")).name
        return re.sub(r"(-\d{5}-of-\d{5}[^.]*)?(\.[A-Za-z]+)?(\.gz)?$", "", name, count=1, flags=re.IGNORECASE)

    @property
    def is_remote(self) -> bool:
        """Whether reading it takes the network."""
        return self.location.startswith(HUB_PREFIX)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed."""
        with ExitStack() as stack:
            stream: Any = stack.enter_context(self._open_stored())
            if self.member:
                stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
            if (self.member or self.name).lower().endswith(".gz"):
                stream = stack.enter_context(gzip.open(stream))
            yield stream

    def _open_stored(self) -> Any:
        if self.is_remote:
            from huggingface_hub import HfFileSystem

            return HfFileSystem(token=self.token).open(self.location, "rb")
        return Path(self.location).open("rb")


@dataclass(frozen=True)
class Input:
    """One thing that the user named.

    Attributes:
        files: Its data files.
        origin: Its `path`, or its `repo_id` and `revision`, and the `license` that its card states.
    """

    files: list[DataFile]
    origin: dict[str, Any]


@dataclass(frozen=True)
class Which:
    """Which part of a Hub repo or dataset folder to read, and how."""

    config_name: str | None = None
    split: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    streaming: bool = False


def find_inputs(inputs: Inputs, which: Which) -> list[Input]:
    """Resolve each input, in the order given. A file that is named twice is read once."""
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    found = []
    seen: set[tuple[str, str | None]] = set()
    for each in [_find(os.fspath(name), which) for name in names]:
        found.append(replace(each, files=[file for file in each.files if (file.location, file.member) not in seen]))
        seen.update((file.location, file.member) for file in each.files)
    if not found:
        raise InputError("No input was given.")
    return found


def _find(name: str, which: Which) -> Input:
    path = Path(name).expanduser()
    if path.is_dir():
        return _find_in_folder(path, which)
    if path.is_file():
        if which.config_name or (which.split not in (None, "train") and which.split not in path.name):
            raise InputError(f"{name} is a single file, which has no configs or splits to choose from.")
        return Input(_expand(_local_file(path, path.parent)), {"path": str(path.absolute())})
    if path.exists():
        raise InputError(f"{name} is not an ordinary file. Rollouts are read twice, so save them to a file first.")
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        kept = [match for match in matches if Path(match).is_dir() or is_data_file(Path(match).name)]
        kept = without_subsets(kept, [match + RECIPE_SUFFIX for match in kept if Path(match + RECIPE_SUFFIX).exists()])
        if files := [file for match in kept for file in _find(match, which).files]:
            return Input(list(dict.fromkeys(files)), {"path": str(path.absolute())})
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not is_data_file(name):
        return _find_on_hub(name, which)
    raise MissingFileError(f"{name} is not a file, a folder, a pattern that matches data files, or a Hub id.")


def _find_in_folder(folder: Path, which: Which) -> Input:
    def names(under: str) -> list[str]:
        walk = os.walk(folder / under)
        return [
            Path(up, file).relative_to(folder).as_posix() for up, _, files in walk for file in files if _wanted(file)
        ]

    # Beside VisualPRM400K's annotations lie 200,000 images that need no listing.
    listed = names("annotations") or [*filter(_wanted, os.listdir(folder))]  # noqa: PTH208
    if not any(name.startswith("annotations/") or name == "annotations.zip" for name in listed):
        listed = names("")
    readme = folder / "README.md"
    card = readme.read_text(encoding="utf-8-sig", errors="replace") if readme.is_file() else ""
    chosen, origin = choose_files(str(folder), listed, card, which.config_name, which.split)
    files = [file for name in chosen for file in _expand(_local_file(folder / name, folder), required=False)]
    if not files:
        raise InputError(f"{folder} holds no JSON, JSON Lines, Parquet or Arrow files.")
    return Input(files, {"path": str(folder.absolute()), **origin})


def _find_on_hub(repo_id: str, which: Which) -> Input:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    api = HfApi(token=which.token)
    try:
        revision = api.dataset_info(repo_id, revision=which.revision).sha
    except RepositoryNotFoundError as error:
        raise MissingFileError(
            f"{repo_id} is neither a local path nor a Hub dataset that you can see. For a private one, run "
            "`hf auth login`."
        ) from error

    def download(name: str) -> str:
        return str(api.hf_hub_download(repo_id, name, repo_type="dataset", revision=revision))

    listed = api.list_repo_files(repo_id, repo_type="dataset", revision=revision)
    card = Path(download("README.md")).read_text(encoding="utf-8-sig") if "README.md" in listed else ""
    chosen, origin = choose_files(repo_id, listed, card, which.config_name, which.split)
    root = f"{HUB_PREFIX}{repo_id}@{revision}"
    HUB_TOKENS[root] = which.token
    files = []
    for name in chosen:
        location = f"{root}/{name}" if which.streaming else download(name)
        files += _expand(DataFile(f"{repo_id}/{name}", location, root, token=which.token), required=False)
    if not files:
        raise InputError(f"{repo_id} holds no JSON, JSON Lines, Parquet or Arrow files.")
    if (recipe := f"{origin.get('config_name')}/{origin.get('split')}{RECIPE_SUFFIX}") in listed:
        origin["recipe_file"] = download(recipe)
    return Input(files, {"repo_id": repo_id, "revision": revision, **origin})


def _wanted(name: str) -> bool:
    return is_data_file(name) or name.endswith((RECIPE_SUFFIX, "dataset_dict.json"))


def _local_file(path: Path, root: Path) -> DataFile:
    return DataFile(str(path), str(path.resolve()), str(root.resolve()))


def _expand(file: DataFile, *, required: bool = True) -> list[DataFile]:
    """The data files inside a zip file, or else the file itself."""
    if not file.name.lower().endswith(".zip"):
        return [file]
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile as error:
        raise InputError(f"{file.name} is not a whole zip file; download it again.") from error
    members = sorted(name for name in names if is_data_file(name) and not name.lower().endswith(".zip"))
    if required and not members:
        raise InputError(f"{file.name} holds no JSON, JSON Lines, Parquet or Arrow files.")
    holds_images = any(re.search(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$", name, re.IGNORECASE) for name in names)
    root = file.location if holds_images and not file.image_root.startswith(HUB_PREFIX) else file.image_root
    return [replace(file, name=f"{file.name}/{member}", member=member, image_root=root) for member in members]
