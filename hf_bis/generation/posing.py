"""A problem as a policy gets it, and the seeds of its samples."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

import msgspec
import xxhash
from tqdm import tqdm

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.images.inputs import ImageInput, public_url
from hf_bis.images.pictures import check_image, image_name, open_image, read_image_bytes
from hf_bis.io.atomic import write_bytes

# llama-server takes 32 bits, and some servers a signed number.
_SEEDS = 2**31 - 2**20


@dataclass(slots=True, eq=False)
class Posed:
    """A problem with all that decides its samples.

    Attributes:
        key: A hash of the question, the pictures' content and the choices.
        pictures: Where each picture goes in a run's folder. It is named for its content.
        choices: The options that the question's text does not list.
    """

    problem: Problem
    key: int
    pictures: list[str]
    choices: Sequence[str]

    def picture_bytes(self) -> list[bytes]:
        """Raises if a file changed after the run began."""
        with self.problem.named_errors():
            contents = list(map(read_image_bytes, self.problem.images))
            if list(map(xxhash.xxh3_128_hexdigest, contents)) != [PurePath(each).stem for each in self.pictures]:
                raise InputError("its picture changed during the run. Run it again.")
        return contents

    def copy_pictures(self, folder: Path) -> None:
        """Put its pictures in a run's folder, so that the folder works anywhere."""
        if not all((folder / name).is_file() for name in self.pictures):
            for name, content in zip(self.pictures, self.picture_bytes(), strict=True):
                write_bytes(folder / name, content)


def pose(problems: Sequence[Problem], pictures_folder: str) -> Iterator[Posed]:
    """Read every picture, so that a missing or broken one is found before anything is spent."""
    checked: dict[str, str] = {}
    for problem in tqdm(problems, "Checking the problems", unit="problem", delay=2, leave=False):
        with problem.named_errors():
            if not all(map(_is_cheap_to_read, problem.images)):
                problem = replace(problem, images=list(map(read_image_bytes, problem.images)))
            pictures = [f"{pictures_folder}/{_stored_name(each, checked)}" for each in problem.images]
        choices = problem.unlisted_options
        key = xxhash.xxh3_64_intdigest(msgspec.json.encode([problem.question, pictures, choices]))
        yield Posed(problem, key, pictures, choices)


def key_after(key: int, step: str) -> int:
    """The key of a problem or of a solution's beginning, with one more step."""
    return xxhash.xxh3_64_intdigest(step.encode(), key)


def seed_of(run_seed: int, key: int, number: int) -> int:
    """The seed of a sample from the beginning with that key. Nothing else decides it."""
    return xxhash.xxh3_64_intdigest(str(run_seed).encode(), key) % _SEEDS + number


def _is_cheap_to_read(image: ImageInput) -> bool:
    """A URL is fetched once and pixels are encoded once, not for each request."""
    return isinstance(image, str | os.PathLike | bytes | Mapping) and not public_url(image)


def _stored_name(image: ImageInput, checked: dict[str, str]) -> str:
    content = read_image_bytes(image)
    if (digest := xxhash.xxh3_128_hexdigest(content)) not in checked:
        check_image(content, name := image_name(image))
        checked[digest] = f"{digest}.{str(open_image(content, name).format).lower()}"
    return checked[digest]
