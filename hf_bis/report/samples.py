"""A few rollouts from the top, the cut-off and the bottom of a selection."""

from typing import Any

import numpy as np

from hf_bis.curation.subset import Subset
from hf_bis.report.page import thumbnails

_SHOWN = 3


def sample_rollouts(selection: Subset) -> dict[str, list[dict[str, Any]]]:
    """Rollout rows under each heading, with `value`, `kept` and `pictures` added."""
    values, kept, profile = selection.values, selection.kept, selection.profile
    usable = np.flatnonzero(profile.usable)
    order = usable[np.lexsort((~kept[usable], -values[usable]))]
    cut_off: list[int] = []
    for source in np.argsort(-np.bincount(profile.source[usable]), kind="stable")[:2]:
        ranked = order[profile.source[order] == source]
        cut_off += [*ranked[kept[ranked]][-1:], *ranked[~kept[ranked]][:1]]
    chosen = {"Top": list(order[:_SHOWN]), "At the cut-off": cut_off, "Bottom": list(order[-_SHOWN:])}
    wanted = np.unique(np.concatenate(list(chosen.values()))).astype(np.int64)
    rows = (row for table in selection.pool.tables(wanted) for row in table.to_pylist())
    by_index = {
        index: row | {"value": values[index], "kept": kept[index]} | {"pictures": thumbnails(row["images"])}
        for index, row in zip(wanted, rows, strict=True)
    }
    return {heading: [by_index[index] for index in indices] for heading, indices in chosen.items()}
