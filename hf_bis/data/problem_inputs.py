"""Problems from whatever a user passes: paths, a dataset, dicts or `Problem`s."""

import os
from dataclasses import replace
from typing import Any

from PIL import Image

from hf_bis.data.formats.rows import as_python
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.problems import Problem
from hf_bis.data.sources.finding import find_inputs, is_inputs
from hf_bis.data.step_scores import all_scores, all_uncertainties
from hf_bis.errors import InputError
from hf_bis.images.pictures import read_image_bytes


def read_problems(data: Any, reader: ProblemReader) -> tuple[list[Problem], list[str]]:
    """The checked problems, and the files that they were read from."""
    data = [data] if isinstance(data, Problem) else data
    if isinstance(data, dict):
        raise InputError(f"Expected a path, a Dataset or problems; got {type(data).__name__}. Pick one split.")
    if hasattr(data, "features") and hasattr(data, "data"):
        from hf_bis.data.dataset_rows import problems_in

        return problems_in(data, reader), []
    data = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not data:
        raise InputError("There are no problems.")
    if is_inputs(data):
        found = find_inputs(data, reader.options)
        return reader.from_files(found), [file.location for each in found for file in each.files]
    if not all(isinstance(each, Problem) for each in data):
        return reader.from_records((f"Row {number}", _as_stored(each)) for number, each in enumerate(data)), []
    return [_checked(each, number, reader) for number, each in enumerate(data)], []


def _checked(problem: Problem, number: int, reader: ProblemReader) -> Problem:
    lists = {name: as_python(getattr(problem, name)) for name in ("correct", "step_labels", "step_scores")}
    if isinstance(problem.step_scores, list | tuple) and (uncertainties := all_uncertainties(problem.step_scores)):
        lists["step_scores"] = all_scores(lists["step_scores"], uncertainties)
    problem = replace(problem, **lists, id=problem.id or f"{problem.source}-{number + 1}")
    try:
        return reader.checked(problem)
    except ValueError as error:
        raise InputError(f"{problem.name}: {error}") from None


def _as_stored(value: Any) -> Any:
    """A row of Python values as a file would hold it."""
    if isinstance(value, dict):
        return {name: _as_stored(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_stored, value))
    is_picture = isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3
    return (
        read_image_bytes(value)
        if is_picture
        else os.fspath(value)
        if isinstance(value, os.PathLike)
        else as_python(value)
    )
