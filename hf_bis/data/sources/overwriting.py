"""Keeps an output from replacing the corpus that it was made from."""

from collections.abc import Callable, Collection
from pathlib import Path

from hf_bis.data.provenance import Recipe
from hf_bis.data.sources.files import is_data_file, local_file
from hf_bis.data.sources.subsets import recipe_of
from hf_bis.errors import InputError
from hf_bis.io.atomic import StrPath, output_path


def refuse_overwriting(
    path: StrPath, inputs: Collection[str], is_earlier: Callable[[Recipe], bool] | None = None
) -> None:
    """Raise if `path` is one of `inputs` under any name.

    Where those may not be all, `is_earlier` is given. Then only a subset whose recipe it accepts may be replaced.
    """
    output = output_path(path)
    if not output.is_file() or not output.stat().st_size:
        return
    if any(Path(each).exists() and output.samefile(each) for each in inputs):
        raise InputError(f"The output {output} would overwrite an input; choose another name.")
    if (
        is_earlier
        and is_data_file(output.name)
        and not ((recipe := recipe_of(local_file(output))) and is_earlier(recipe))
    ):
        raise InputError(
            f"The output {output} exists and is not an earlier subset of these rows, so this may overwrite an input. "
            "Choose another name, or delete it."
        )
