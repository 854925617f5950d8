"""Keeps an output from replacing the corpus that it was made from."""

from collections.abc import Collection
from pathlib import Path

from hf_bis.data.sources.splits import RECIPE_SUFFIX, is_data_file
from hf_bis.errors import InputError
from hf_bis.io.atomic import StrPath, output_path


def refuse_overwriting(path: StrPath, inputs: Collection[Path] | None) -> None:
    """Raise if `path` is one of `inputs` under any name or, with the inputs unknown, if it could be one."""
    output = output_path(path)
    if not output.is_file() or not output.stat().st_size:
        return
    if any(each.exists() and output.samefile(each) for each in inputs or ()):
        raise InputError(f"The output {output} would overwrite an input; choose another name.")
    if inputs is None and is_data_file(output.name) and not Path(f"{output}{RECIPE_SUFFIX}").exists():
        raise InputError(
            f"The output {output} exists and is not an earlier subset, so this may overwrite an input. Choose another "
            "name, or delete it."
        )
