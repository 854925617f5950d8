"""The pictures that a run scored: their hashes, and where a later report finds them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash
from tqdm import tqdm

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.images.inputs import held_content, public_url
from hf_bis.images.pictures import check_image, image_name, read_image_bytes
from hf_bis.images.references import RootSpec, split_reference

PICTURES_FILE = "pictures.json"


class Seen(NamedTuple):
    """A picture's hash, and a reference to its file if it has one."""

    digest: str
    reference: str | None


def pictures_of(problems: Sequence[Problem]) -> list[list[Seen]]:
    """Read every picture. A missing or broken one is found here, before any model loads."""
    pictures = []
    for problem in tqdm(problems, "Checking the input", unit="problem", delay=2, leave=False):
        with problem.named_errors():
            pictures.append(list(map(_seen, problem.images)))
    return pictures


def _seen(image: Any) -> Seen:
    check_image(content := read_image_bytes(image), image_name(image))
    return Seen(_digest(content), _reference(image))


def input_digest(problems: Sequence[Problem], pictures: list[list[Seen]]) -> str:
    """A hash of all that is scored."""
    digest = xxhash.xxh3_128()
    for problem, own in zip(problems, pictures, strict=True):
        digest.update(json.dumps([problem.whole_question, problem.steps, [each.digest for each in own]]).encode())
    return digest.hexdigest()


def saved_pictures(folder: Path) -> list[list[Seen]]:
    """Those that a run recorded; none for one that is older than that record."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((folder / PICTURES_FILE).read_bytes(), type=list[list[Seen]])
    return []


def as_scored(image: Any, seen: Seen) -> dict[str, Any] | str:
    """The picture that was scored, or only its name if it is gone or changed. Its hash vouches for its place."""
    for place in filter(None, (seen.reference and {"path": seen.reference}, image)):
        with suppress(InputError):
            if _digest(content := read_image_bytes(place, in_place=True)) == seen.digest:
                return {"bytes": content, "path": image_name(image)}
    return RootSpec("").prefix + image_name(image)


def _digest(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _reference(image: Any) -> str | None:
    if public_url(image) or held_content(image) is not None:
        return None
    path = os.fspath(image["path"] if isinstance(image, dict) else image)
    file = Path(path).resolve()
    return path if split_reference(path)[0] else RootSpec(str(file.parent)).prefix + file.name
