"""The ways in which Python code hands over a picture that is not in a file: bytes, pixels and URLs."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from hf_bis.errors import InputError


class Pixels(Protocol):
    """An array or a tensor."""

    def __array__(self) -> np.ndarray: ...


# Text is a path, a data URI or a URL. A mapping is an entry of a dataset, whose `path` is never fetched.
ImageInput = Image.Image | str | os.PathLike[str] | bytes | Pixels | Mapping[str, Any]

MAX_DOWNLOAD_BYTES = 100 << 20

_DATA_URI = re.compile(r"data:(?:image/[\w.+-]+|application/octet-stream);base64,")
_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*)", re.IGNORECASE)


def image_list(images: ImageInput | Sequence[ImageInput] | None) -> list[Any]:
    """One image, several, or a batch of pixels, as a list."""
    if images is None:
        return []
    is_one = isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image | Mapping)
    return [images] if is_one or getattr(images, "ndim", 0) in (2, 3) else list(images)  # type: ignore[arg-type]


def held_content(image: Any) -> bytes | Image.Image | None:
    """The file or the pixels that an image holds. None if it only names a place."""
    if isinstance(image, Mapping):
        return image.get("bytes") or None
    if isinstance(image, str):
        return data_in(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    return image if isinstance(image, Image.Image) else _from_pixels(image) if hasattr(image, "shape") else None


def as_data_uri(content: bytes, kind: str) -> str:
    """A picture's file, of a kind such as `png`, as text."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def data_in(text: str) -> bytes | None:
    """The content of a data URI; None for other text."""
    try:
        return base64.b64decode(text[start.end() :]) if (start := _DATA_URI.match(text)) else None
    except ValueError as error:
        raise InputError(f"An image's data URI is broken: {error}.") from error


def public_url(image: Any) -> str | None:
    """A URL without its password and its query, which may hold a key. None for anything else."""
    match = _URL.match(image) if isinstance(image, str) else None
    return match[1] + match[2] if match else None


def refuse_bare_address(name: str) -> None:
    """Raise for a model's name that is a server's address without its scheme."""
    if re.match(r"(localhost|[\w.-]+:\d+)(/|$)|[\w-]+(\.[\w-]+)+/v1$", name) and not Path(name).is_dir():
        raise InputError(f"A server's URL starts with http:// or https://, as in http://{name}.")


def download(url: str) -> bytes:
    """The file at a URL that the user passed in Python."""
    from huggingface_hub.utils import httpx

    content = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            if not response.is_success:
                raise InputError(f"Image {public_url(url)} could not be fetched: status {response.status_code}.")
            for block in response.iter_bytes(1 << 20):
                content += block
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise InputError(f"Image {public_url(url)} is past the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"Image {public_url(url)} could not be fetched: {error}.") from None
    return bytes(content)


def _from_pixels(pixels: Any) -> Image.Image:
    if is_tensor := hasattr(pixels, "detach"):
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).detach().cpu()
    values = np.asarray(pixels)
    values = values[0] if values.ndim == 4 and len(values) == 1 else values
    # Where both ends could be the channels, torch has them first and NumPy last.
    if values.ndim == 3 and len(values) in (1, 3, 4) and (is_tensor or values.shape[2] not in (1, 3, 4)):
        values = values.transpose(1, 2, 0)
    if (
        not values.size
        or values.dtype.kind not in "buif"
        or values.ndim < 2
        or values.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise InputError(f"An image's pixels have a height, a width and 1, 3 or 4 channels; got shape {values.shape}.")
    if values.dtype != np.uint8:
        white = 65535 if values.dtype == np.uint16 else 1 if values.dtype.kind in "bf" and values.max() <= 1.01 else 255
        if not (values.min() >= -0.01 * white and values.max() <= 1.01 * white):
            raise InputError(
                f"An image's pixels lie between 0 and 1 or 255; got {values.min():.3g} to {values.max():.3g}. Pass the "
                "picture as it was before it was normalised."
            )
        values = np.round(values.astype(np.float32).clip(0, white) * (255 / white)).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
