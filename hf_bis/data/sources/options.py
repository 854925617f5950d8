"""How to read what the user names."""

from dataclasses import dataclass, field
from typing import Literal

from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.formats.registry import check_names
from hf_bis.data.provenance import Recipe
from hf_bis.data.sources.splits import Purpose
from hf_bis.errors import InputError, check_choice
from hf_bis.io.atomic import StrPath

OnInvalid = Literal["error", "skip"]


@dataclass(frozen=True)
class ReadOptions:
    """The options of `load_rollouts`.

    Attributes:
        purpose: Decides the default split.
        recipe: Read the files that this recipe lists, as the sources that they were then.
    """

    config_name: str | None = None
    split: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    streaming: bool = False
    images: StrPath | None = None
    columns: ColumnMap | None = None
    keep_columns: list[str] | bool = False
    on_invalid: OnInvalid = "error"
    num_proc: int | None = None
    purpose: Purpose = "curation"
    recipe: Recipe | None = None

    def __post_init__(self) -> None:
        check_choice("on_invalid", self.on_invalid, ("error", "skip"))
        check_names(self.columns)
        if not isinstance(keep := self.keep_columns or False, bool):
            keep = [keep] if isinstance(keep, str) else list(keep)
            if taken := [name for name in keep if (self.columns or {}).get(name, name) != name]:
                raise InputError(f"The column {taken[0]!r} cannot be kept: the rollout row has one of that name.")
        object.__setattr__(self, "keep_columns", keep)
        object.__setattr__(self, "split", self.split and str(self.split))
