"""Chooses the files to read among those of a folder, a zip file, a pattern or a repo. The others are named."""

import re
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hf_bis.data.provenance import RECIPE_SUFFIX, Input, InputFile
from hf_bis.data.sources.files import DataFile, is_data_file, is_zip, may_hold_data
from hf_bis.data.sources.options import ReadOptions
from hf_bis.data.sources.splits import (
    Splits,
    choose_config,
    choose_split,
    data_dir,
    declared_splits,
    implied_splits,
    split_of,
)
from hf_bis.errors import InputError, printable
from hf_bis.io.card_header import split_card

LICENCE_KEYS = ("license", "license_name", "license_link")
OTHER_SPLIT = 'the split is {}. To read all, pass --split all (split="all")'

_MOST_NAMED = 40


@dataclass(frozen=True)
class Listing:
    """Files by their relative paths.

    Attributes:
        where: What messages call them.
        names: The paths.
        file_of: Gives the file at a path, downloading it if need be.
        card: The README among them.
    """

    where: str
    names: list[str]
    file_of: Callable[[str], DataFile]
    card: str = ""

    def choose(self, options: ReadOptions, then: Input | None) -> tuple[list[DataFile], dict[str, Any]]:
        """The files to read, and the config, split and licence that they come under. `then` is a recipe's record."""
        if then is None:
            return self._choose(options, warn_of_left_out)
        options = replace(options, config_name=options.config_name or then.config_name)
        if not then.files:
            # Version 1 listed no files of a stream. It left a split out only beside a path that starts with "train".
            named = self.card or any(re.search(r"(^|/)train[-_./]", name) for name in self.names)
            files, facts = self._choose(replace(options, split=then.split or (None if named else "all")), _silently)
            return [replace(file, source=file.stem) for file in sorted(files, key=lambda file: file.name)], facts
        # The rules for splits and sources have changed since version 1, and the folder may have gained files.
        for split in (options.split or then.split, "all"):
            with suppress(InputError):
                files, facts = self._choose(replace(options, split=split), _silently)
                if recorded := _as_recorded(files, then.files):
                    return recorded, facts
        return self._choose(replace(options, split=options.split or then.split), warn_of_left_out)

    def _choose(
        self, options: ReadOptions, left_out: Callable[[Collection[str], str], None]
    ) -> tuple[list[DataFile], dict[str, Any]]:
        header, _ = split_card(self.card)
        config = choose_config(self.where, header, options.config_name)
        names = sorted(name for name in self.names if may_hold_data(name) and name.startswith(data_dir(config)))
        opened: dict[str, DataFile] = {}
        if splits := declared_splits(config, names):
            served = {
                name for each in header["configs"] for own in declared_splits(each, names).values() for name in own
            }
            left_out([name for name in names if name not in served], "README.md does not list them")
        elif "dataset_dict.json" in self.names:
            for name in names:
                splits.setdefault(name.partition("/")[0], []).append(name)
        else:
            for name in self._without_by_products(names, left_out):
                # An archive may hold several splits. Looking into one on the Hub downloads it.
                looks = split_of(name) is None or (
                    split_of(name) == "train" and options.purpose in ("curation", "training")
                )
                inside = self.file_of(name).members() if is_zip(name) and looks else None
                opened |= {f"{name}/{file.member}": file for file in inside or ()}
                splits |= {name: []} if inside is None else {}
            splits = implied_splits(sorted([*splits, *opened]))
        split, chosen = choose_split(self.where, self._readable(splits, left_out), options.split, options.purpose)
        others = [name for own in splits.values() for name in own if is_data_file(name) and name not in chosen]
        if not (options.split and config.get("data_files")):
            left_out(others, OTHER_SPLIT.format(split))
        files = [opened.get(name) or self.file_of(name) for name in chosen]
        files = [
            each for file in files for each in (file.members() if is_zip(file.name) and not file.member else [file])
        ]
        facts = {key: header[key] for key in LICENCE_KEYS if isinstance(header.get(key), str | list)}
        named = config or others or options.split or split != "train"
        facts |= {"config_name": config.get("config_name"), "split": split if named else None}
        return [file for file in files if not file.member or is_data_file(file.member)], facts

    def _readable(self, splits: Splits, left_out: Callable[[Collection[str], str], None]) -> Splits:
        unread = [name for own in splits.values() for name in own if not is_data_file(name)]
        readable = {
            split: kept for split, own in splits.items() if (kept := list(filter(is_data_file, own))) or not own
        }
        if not any(readable.values()):
            found = f" It holds {printable(unread[0])}." if unread else ""
            raise InputError(f"{self.where} holds no JSON, JSON Lines, Parquet or Arrow files.{found}")
        left_out(unread, "they are not JSON, JSON Lines, Parquet or Arrow")
        return readable

    def _without_by_products(self, names: list[str], left_out: Callable[[Collection[str], str], None]) -> list[str]:
        """Leave out what lies beside VisualPRM400K's annotations, and subsets that lie beside their corpus."""
        annotations = [name for name in names if name.startswith("annotations/") and is_data_file(name)]
        if annotations := annotations or [name for name in names if name == "annotations.zip"]:
            left_out(sorted({*names} - {*annotations}), "they lie outside the annotations. Name one to read it")
            names = annotations
        recipes = {name.removesuffix(RECIPE_SUFFIX) for name in self.names if name.endswith(RECIPE_SUFFIX)}
        if all(name in recipes for name in names if is_data_file(name)):
            return names
        left_out(sorted(recipes & {*names}), "they are subsets. Name one to read it")
        return [name for name in names if name not in recipes]


def _as_recorded(files: list[DataFile], recorded: list[InputFile]) -> list[DataFile] | None:
    """The files that a recipe lists, in its order and as its sources, if all are there."""
    by_name: dict[str, list[DataFile]] = {}
    for file in sorted(files, key=lambda file: file.name):
        by_name.setdefault(file.path.name, []).append(file)
    chosen = []
    for each in recorded:
        if not (namesakes := by_name.get(each.name)):
            return None
        same = (file for file in namesakes if len(namesakes) > 1 and each.xxh3_128 and file.digest() == each.xxh3_128)
        namesakes.remove(file := next(same, namesakes[0]))
        chosen.append(replace(file, source=each.source or file.stem))
    return chosen


def _silently(names: Collection[str], reason: str) -> None:
    """A recipe says which files are read."""


def warn_of_left_out(names: Collection[str], reason: str) -> None:
    """Name files that are not read."""
    if names:
        more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        warnings.warn(
            printable(f"Not read: {', '.join([*names][:_MOST_NAMED])}{more}, because {reason}."), stacklevel=2
        )
