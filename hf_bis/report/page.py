"""What all reports are: one HTML file with no script and no outside resource."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_bis.errors import InputError
from hf_bis.images.inputs import as_data_uri
from hf_bis.images.pictures import image_name, load_image, read_image_bytes
from hf_bis.images.references import path_parts
from hf_bis.io.atomic import StrPath, write_text

_MAX_IMAGES = 4


def write_page(template: str, path: StrPath, **values: Any) -> None:
    """Fill in a template. Every value is escaped."""
    templates = Environment(
        loader=PackageLoader("hf_bis.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["log_share"] = lambda count, most: float(np.log1p(count) / np.log1p(most))
    templates.globals["zip"] = zip
    write_text(path, templates.get_template(template).render(**values))


def thumbnails(images: Sequence[Any]) -> list[dict[str, str | None]]:
    """Of the first few images, each one's file name, and its thumbnail as a data URL if it can be read."""
    return [
        {"name": "".join(path_parts(image_name(each))[-1:]), "url": _thumbnail(each)} for each in images[:_MAX_IMAGES]
    ]


def _thumbnail(image: Any) -> str | None:
    try:
        picture = load_image(read_image_bytes(image, in_place=True))
    except InputError:
        return None
    picture.thumbnail((480, 480))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return as_data_uri(buffer.getvalue(), "jpeg")
