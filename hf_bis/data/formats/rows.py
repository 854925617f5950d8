"""The rows and batches that `map` and `filter` pass to a function, in any layout and any format of `datasets`."""

from collections.abc import Mapping
from typing import Any, get_origin

import numpy as np

from hf_bis.data.formats.layout import Layout

_PLAIN = frozenset({str, float, int})


def as_python(value: Any) -> Any:
    """A value of a numpy- or torch-formatted dataset as Python's own types."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(value) if _PLAIN.issuperset(map(type, value)) else [as_python(each) for each in value]
    return {key: as_python(each) for key, each in value.items()} if isinstance(value, dict) else value


def is_batch(rows: Mapping[str, Any], layout: Layout, value: Any) -> bool:
    """Whether `rows` are several. `value` is that of their layout's last column, in Python's types."""
    if not isinstance(value, list) or get_origin([*layout.columns.values()][-1]) is not list:
        return isinstance(value, list)
    if not value or any(each is not None for each in value):
        return any(isinstance(each, list) for each in value)
    # Nothing but missing values: one row's, or those of several rows.
    return any(np.ndim(rows[name]) > 0 for name in ("question", "prompt", "source", "id") if name in rows)
