"""What "the same question" means: the same words and the same pictures.

Words are compared without surrounding space, carriage returns and <image> tags. Pictures are compared by their content,
and by their path where one of two cannot be found.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.images.pictures import ImageInput, fingerprint, image_key

Question = tuple[str, Sequence[ImageInput]]


def plain_texts(texts: pa.Array) -> pa.Array:
    """Questions' words, in the form in which they are compared."""
    return pc.utf8_trim_whitespace(_replaced(texts, r"<image ?\d*>|\r", ""))


def plain_paths(paths: pa.Array) -> pa.Array:
    """Written image paths, in the form in which they are compared."""
    return _replaced(_replaced(paths, r"[/\\](\.?[/\\])+|\\", "/"), r"^\./", "")


def question_groups(questions: Sequence[Question]) -> np.ndarray:
    """For each question, a number that equal questions share. A picture is read only if the words leave it open."""
    alike: dict[str, list[int]] = {}
    for index, text in enumerate(plain_texts(pa.array([text for text, _ in questions], pa.string())).to_pylist()):
        alike.setdefault(text, []).append(index)
    groups = np.zeros(len(questions), np.int64)
    for first, *others in alike.values():
        groups[[first, *others]] = first
        if any(questions[index][1] != questions[first][1] for index in others):
            for index, group in _by_pictures({index: questions[index][1] for index in (first, *others)}).items():
                groups[index] = group
    return groups


def among(questions: Sequence[Question], others: Sequence[Question]) -> np.ndarray:
    """Which of `questions` are one of `others`."""
    groups = question_groups([*others, *questions])
    return np.isin(groups[len(others) :], groups[: len(others)])


def shared_keys(keys: np.ndarray, questions: Sequence[Question]) -> np.ndarray:
    """The questions' 64-bit `keys`, with the lowest for all of those that are the same question."""
    groups, lowest = question_groups(questions), np.full(len(keys), 2**64 - 1, np.uint64)
    np.minimum.at(lowest, groups, keys)
    return lowest[groups]


def _by_pictures(pictures: dict[int, Sequence[ImageInput]]) -> dict[int, int]:
    contents = {index: tuple(map(fingerprint, images)) for index, images in pictures.items()}
    keys = pa.array([image_key(image) for images in pictures.values() for image in images], pa.string())
    paths = iter(plain_paths(keys).to_pylist())
    names = {index: tuple(next(paths) for _ in images) for index, images in pictures.items()}
    first: dict[tuple[object, ...], int] = {}
    groups = {index: first.setdefault(content, index) for index, content in contents.items() if None not in content}
    by_name = {names[index]: group for index, group in groups.items()}
    return {index: groups.get(index, by_name.setdefault(names[index], index)) for index in pictures}


def _replaced(texts: pa.Array, pattern: str, replacement: str) -> pa.Array:
    # Looking is several times faster than replacing.
    found = pc.match_substring_regex(texts, pattern).true_count
    return pc.replace_substring_regex(texts, pattern, replacement) if found else texts
