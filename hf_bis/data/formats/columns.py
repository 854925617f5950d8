"""The names that columns go by, and the user's own names for them."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from hf_bis.errors import InputError

ColumnMap = Mapping[str, str | None]
Names = dict[str, tuple[str, ...]]

# The first name that has a value in a row is the one used.
SHARED_NAMES: Names = {
    "id": ("id",),
    "source": ("source",),
    "question": ("question_orig", "question", "prompt", "problem"),
    "images": ("images", "image", "image_path", "image_paths", "combined_image_path"),
    "answer": ("answer", "correct_answer"),
}
_SINGULARS = {"image": "images"}
_MOST_NAMED = 20
_MAX_DEPTH = 4

IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tiff", "tif")
IMAGE_EXTENSION = rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})"
_IMAGE_PATH = re.compile(rf"[^\n]{{1,400}}{IMAGE_EXTENSION}", re.IGNORECASE)
_MAY_NAME_IMAGE = re.compile(rf'{IMAGE_EXTENSION}"|"[^"]*(?:image|img|picture)[^"]*"\s*:'.encode(), re.IGNORECASE)


def resolve_names(known: Names, columns: ColumnMap | None) -> Names:
    """`known` with the user's `columns` in place of the usual names. An empty name means: there is no such column."""
    if not columns:
        return known
    chosen = {_SINGULARS.get(name, name): column for name, column in columns.items()}
    names = {name: tuple(each for each in usual if each not in chosen.values()) for name, usual in known.items()}
    return names | {name: (column,) if column else () for name, column in chosen.items() if name in known}


def check_mapped_columns(columns: ColumnMap | None, present: Collection[str], where: str) -> None:
    """Raise if the user named a column that no file has, which would quietly read as empty."""
    if absent := [column for column in (columns or {}).values() if column and column not in present]:
        raise InputError(f"{where} has no column {absent[0]!r}. Its columns are: {some_of(present)}.")


def some_of(columns: Collection[str]) -> str:
    """Names for a message, which a file with very many must not flood."""
    shown = ", ".join(f"{name:.40}" for name in islice(columns, _MOST_NAMED))
    return shown if len(columns) <= _MOST_NAMED else f"{shown} and {len(columns) - _MOST_NAMED:,} more"


def may_name_image(line: bytes) -> bool:
    """A quick test that spares most text-only lines a second parse."""
    return _MAY_NAME_IMAGE.search(line) is not None


def check_text_only(record: Mapping[str, Any], known: Collection[str]) -> None:
    """Raise if a record without images has them in a column that is not among the `known` ones.

    Raises:
        InputError: With the cause, for the caller to add the place.
    """
    unknown = {column: value for column, value in record.items() if column not in known}
    if found := [name for column, value in unknown.items() for name in _with_images(column, value, _MAX_DEPTH)]:
        use = f"Pass --column images={found[0]} to use it" if found[0] in record else "Move them to a column images"
        raise InputError(
            f"the column {found[0]!r} seems to hold images. {use}, or pass --column images= to read the rows as text "
            'only (columns={"images": ...} in Python).'
        )


def _with_images(column: str, value: Any, depth: int) -> Iterator[str]:
    """The column, or its nested fields, where those hold an image or name one."""
    first = value[0] if isinstance(value, list) and value else value
    named = re.search(r"(^|[_.])(image|img|picture)s?(_?(path|file|name|url|\d+)s?)?(\.url)?$", column, re.IGNORECASE)
    if isinstance(first, dict):
        if first.get("bytes") or (named and first.get("path")):
            yield column
        for each in (value if isinstance(value, list) else [value]) if depth else ():
            for key, inner in each.items() if isinstance(each, dict) else ():
                yield from _with_images(f"{column}.{key}", inner, depth - 1)
    elif hasattr(first, "getpixel") or (isinstance(first, str) and first and (named or _IMAGE_PATH.fullmatch(first))):
        yield column
