"""A few rollouts from the top, the cut-off and the bottom of a selection."""

import base64
import io
from typing import Any

import numpy as np

from hf_bis.curation.subset import Subset
from hf_bis.errors import InputError
from hf_bis.images.pictures import image_name, load_image, read_image_bytes
from hf_bis.images.references import path_parts

_SHOWN = 3
_MAX_IMAGES = 4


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
        index: row
        | {"value": values[index], "kept": kept[index]}
        | {"pictures": [_picture(image) for image in row["images"][:_MAX_IMAGES]]}
        for index, row in zip(wanted, rows, strict=True)
    }
    return {heading: [by_index[index] for index in indices] for heading, indices in chosen.items()}


def _picture(image: dict[str, Any]) -> dict[str, str | None]:
    """The image's file name, and its thumbnail as a data URL if it can be read."""
    name = "".join(path_parts(image_name(image))[-1:])
    try:
        picture = load_image({"bytes": read_image_bytes(image, few=True)})
    except InputError:
        return {"name": name, "url": None}
    picture.thumbnail((480, 480))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return {"name": name, "url": f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"}
