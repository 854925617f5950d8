"""What "the same question" means: the same words and the same pictures.

Words are compared without surrounding space, carriage returns and <image> tags. Pictures are compared by their content,
and by their path where one of two cannot be found.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.images.pictures import fingerprint, image_name
from hf_bis.io.arrow import text_bytes

# Its text and its images.
Question = tuple[str, Sequence[Any]]


class _Held(NamedTuple):
    """Stands for a picture that was embedded, or in memory."""

    content: tuple[int, int] | None


def plain_texts(texts: pa.Array) -> pa.Array:
    """Questions' words, in the form in which they are compared."""
    return pc.utf8_trim_whitespace(_replaced(texts, (b"<", b"\r"), r"<image ?\d*>|\r", ""))


def plain_paths(paths: pa.Array) -> pa.Array:
    """Written image paths, in the form in which they are compared."""
    joined = _replaced(paths, (b"\\", b"./", b"//"), r"[/\\](\.?[/\\])+|\\", "/")
    return joined if joined is paths else pc.replace_substring_regex(joined, r"^\./", "")


def lightened(question: Question) -> Question:
    """The question without any picture's content, so that many fit in memory."""
    return question[0], tuple(map(_light, question[1]))


def has_unknown_picture(question: Question) -> bool:
    """Whether it names a picture that cannot be found."""
    return None in map(_content, lightened(question)[1])


def question_groups(questions: Sequence[Question]) -> np.ndarray:
    """For each question, a number that equal questions share. A picture is read only if the words leave it open."""
    texts = plain_texts(pa.array([text for text, _ in questions], pa.string())).to_pylist()
    first: dict[str, dict[Any, int]] = {}
    groups = [
        first.setdefault(text, {}).setdefault(lightened(question)[1], index)
        for index, (text, question) in enumerate(zip(texts, questions, strict=True))
    ]
    merged: dict[int, int] = {}
    for alike in first.values():
        merged |= _by_pictures({index: images for images, index in alike.items()}) if len(alike) > 1 else {}
    return np.array([merged.get(group, group) for group in groups], np.int64)


def among(questions: Sequence[Question], others: Sequence[Question]) -> np.ndarray:
    """Which of `questions` are one of `others`."""
    groups = question_groups([*others, *questions])
    return np.isin(groups[len(others) :], groups[: len(others)])


def shared_keys(keys: np.ndarray, questions: Sequence[Question]) -> np.ndarray:
    """The questions' 64-bit `keys`, with the lowest for all of those that are the same question."""
    groups, lowest = question_groups(questions), np.full(len(keys), 2**64 - 1, np.uint64)
    np.minimum.at(lowest, groups, keys)
    return lowest[groups]


def _light(image: Any) -> str | _Held:
    image = image["path"] if isinstance(image, Mapping) and not image.get("bytes") else image
    if isinstance(image, str | os.PathLike) and not os.fspath(image).startswith("data:"):
        return os.fspath(image)
    return image if isinstance(image, _Held) else _Held(fingerprint(image))


def _content(image: str | _Held) -> tuple[int, int] | None:
    return image.content if isinstance(image, _Held) else fingerprint(image)


def _by_pictures(pictures: dict[int, Sequence[Any]]) -> dict[int, int]:
    contents = {index: tuple(map(_content, images)) for index, images in pictures.items()}
    keys = pa.array(
        [
            str(image) if isinstance(image, _Held) else image_name(image)
            for images in pictures.values()
            for image in images
        ],
        pa.string(),
    )
    paths = iter(plain_paths(keys).to_pylist())
    names = {index: tuple(next(paths) for _ in images) for index, images in pictures.items()}
    first: dict[tuple[object, ...], int] = {}
    groups = {index: first.setdefault(content, index) for index, content in contents.items() if None not in content}
    by_name = {names[index]: group for index, group in groups.items()}
    return {index: groups.get(index, by_name.setdefault(names[index], index)) for index in pictures}


def _replaced(texts: pa.Array, signs: tuple[bytes, ...], pattern: str, replacement: str) -> pa.Array:
    # Looking through all texts at once for what every match holds is many times faster than the pattern.
    joined = text_bytes(texts)
    return pc.replace_substring_regex(texts, pattern, replacement) if any(sign in joined for sign in signs) else texts
