"""A few rollouts from the top, the cut-off and the bottom of a selection."""

import base64
import io
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_bis.errors import InputError
from hf_bis.images.pictures import image_name, load_image
from hf_bis.images.references import RootSpec, path_parts, split_reference
from hf_bis.images.roots import ImageRoot

if TYPE_CHECKING:
    from hf_bis.selection.selection import Selection

_SHOWN = 3
_MAX_IMAGES = 4


def sample_rollouts(selection: "Selection") -> dict[str, list[dict[str, Any]]]:
    """Rollout rows under each heading, with `value`, `kept` and `pictures` added."""
    values, kept, profile = selection.values, selection.kept, selection.pool.profile
    usable = np.flatnonzero(profile.usable)
    order = usable[np.lexsort((~kept[usable], -values[usable]))]
    cut_off: list[int] = []
    for source in np.argsort(-np.bincount(profile.source[usable]), kind="stable")[:2]:
        ranked = order[profile.source[order] == source]
        cut_off += [*ranked[kept[ranked]][-1:], *ranked[~kept[ranked]][:1]]
    chosen = {"Top": list(order[:_SHOWN]), "At the cut-off": cut_off, "Bottom": list(order[-_SHOWN:])}
    wanted = np.unique(np.concatenate(list(chosen.values()))).astype(np.int64)
    rows = (row for table in selection.pool.tables(wanted) for row in table.to_pylist())
    root = cache(partial(ImageRoot, few=True))
    by_index = {
        index: row
        | {"value": values[index], "kept": kept[index]}
        | {"pictures": [_picture(image, root) for image in row["images"][:_MAX_IMAGES]]}
        for index, row in zip(wanted, rows, strict=True)
    }
    return {heading: [by_index[index] for index in indices] for heading, indices in chosen.items()}


def _picture(image: dict[str, Any], root: Callable[[RootSpec], ImageRoot]) -> dict[str, str | None]:
    """The image's file name, and its thumbnail as a data URL if it can be read."""
    name = "".join(path_parts(image_name(image))[-1:])
    try:
        spec, written = split_reference(image["path"] or "")
        picture = load_image({"bytes": root(spec).read(written)} if spec and not image["bytes"] else image)
    except InputError:
        return {"name": name, "url": None}
    picture.thumbnail((480, 480))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return {"name": name, "url": f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"}
