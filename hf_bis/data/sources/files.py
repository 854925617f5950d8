"""One file of records, wherever it lies and however it is packed."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa
import xxhash

from hf_bis.data.formats.columns import IMAGE_EXTENSION
from hf_bis.errors import InputError
from hf_bis.images.references import RootSpec
from hf_bis.io.hub_files import HubFiles

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
}
PACKED = f"({'|'.join(map(re.escape, _DECOMPRESSORS))})?"
_DATA = re.compile(rf"\.((jsonl|ndjson|json){PACKED}|parquet|arrow|zip)$", re.IGNORECASE)
_UNREAD_DATA = re.compile(
    r"\.((jsonl?|ndjson|parquet|csv|tsv|tar)(\.\w+)?|tgz|7z|rar|xlsx?|pkl|feather)$", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|(state|dataset_infos?|dataset_dict)\.json$|images\.zip$|cache-\w+\.arrow$)|\.recipe\.json$"
)
_SHARD = r"-\d{5}-of-\d{5}[^.]*"


@dataclass(frozen=True)
class DataFile:
    """One file of records.

    Attributes:
        name: What messages call it.
        location: A local path or, when streaming, its path in `remote`.
        image_root: Where its images are unless the user says otherwise.
        member: Its name inside the zip file at `location`.
        remote: The repo from which it is streamed.
        source: The source of those of its rows that name none.
    """

    name: str
    location: str
    image_root: RootSpec
    member: str | None = None
    remote: HubFiles | None = None
    source: str = ""

    @property
    def path(self) -> PurePosixPath:
        """Its name, as a path."""
        return PurePosixPath(self.name.replace("\\", "/"))

    @property
    def unsharded(self) -> str:
        """Its last name without a shard number."""
        return re.sub(_SHARD, "", self.path.name)

    @property
    def stem(self) -> str:
        """That name without its extensions."""
        return re.sub(rf"(\.[A-Za-z]+)?{PACKED}$", "", self.unsharded, count=1, flags=re.IGNORECASE)

    @property
    def is_plain(self) -> bool:
        """Whether any part of it can be read without reading what comes before."""
        return not (self.remote or self.member or self.path.suffix.lower() in _DECOMPRESSORS)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed."""
        try:
            with ExitStack() as stack:
                stream: Any = self.remote.open(self.location) if self.remote else Path(self.location).open("rb")  # noqa: SIM115
                stack.enter_context(stream)
                if self.member:
                    stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
                if decompress := _DECOMPRESSORS.get(self.path.suffix.lower()):
                    stream = stack.enter_context(decompress(stream))
                yield stream
        except (EOFError, OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
            # Decompressors raise an OSError that, unlike the system's, has no number.
            if getattr(error, "errno", None) or isinstance(error, InputError):
                raise
            raise InputError(f"{self.name} is cut off or damaged: {error}") from error

    def digest(self) -> str:
        """The XXH3 128-bit hash of those bytes."""
        with self.open() as stream:
            return stream_digest(stream)

    def members(self) -> list["DataFile"]:
        """The files inside a zip file, which is the root of their images if it holds any."""
        with self.open() as stream:
            try:
                names = sorted(zipfile.ZipFile(stream).namelist())
            except zipfile.BadZipFile as error:
                raise InputError(f"{self.name} is not a whole zip file; download it again.") from error
        holds_images = any(re.search(f"{IMAGE_EXTENSION}$", name, re.IGNORECASE) for name in names)
        root = RootSpec(self.location) if holds_images and self.image_root.is_local else self.image_root
        listed = filter(may_hold_data, names)
        return [replace(self, name=f"{self.name}/{name}", member=name, image_root=root) for name in listed]


def local_file(path: Path, root: Path | None = None) -> DataFile:
    """A file on this machine, whose images are under `root` or else beside it."""
    return DataFile(str(path), str(path.resolve()), RootSpec(str((root or path.parent).resolve())))


def is_data_file(name: str) -> bool:
    """Whether a path inside a folder, zip file or repo holds records in a form that we read."""
    return bool(_DATA.search(name)) and not _NOT_DATA.search(name)


def may_hold_data(name: str) -> bool:
    """Whether it holds them in any form."""
    return bool(_DATA.search(name) or _UNREAD_DATA.search(name)) and not _NOT_DATA.search(name)


def is_zip(name: str) -> bool:
    """Whether it is an archive."""
    return name.lower().endswith(".zip")


def stream_digest(stream: IO[bytes]) -> str:
    """The XXH3 128-bit hash of the rest of a stream."""
    digest = xxhash.xxh3_128()
    while block := stream.read(1 << 18):
        digest.update(block)
    return digest.hexdigest()
