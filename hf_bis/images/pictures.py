"""From an image in any form to the RGB picture that a model sees."""

import io
import math
import os
from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageOps, ImageStat

from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.inputs import ImageInput, as_data_uri, download, held_content, public_url
from hf_bis.images.references import NOWHERE, split_reference
from hf_bis.images.roots import find_image, is_loose
from hf_bis.images.stores import Store, size_and_crc

MAX_PIXELS = 80_000_000
# Qwen's processor refuses sides in a ratio above 200, and others shrink the short side to nothing.
_MAX_ASPECT = 50
_GRID_COLUMNS = 3
_ORIENTATION = 0x0112


def image_name(image: ImageInput) -> str:
    """The image as its data file names it, for messages."""
    path = image.get("path") if isinstance(image, Mapping) else image
    if not isinstance(path, str | os.PathLike) or os.fspath(path).startswith("data:"):
        return "(embedded)"
    return public_url(path) or split_reference(os.fspath(path))[1]


def image_key(image: ImageInput) -> str:
    """Text that is equal for the same image: its path as written, or a hash of it if it has no file."""
    if (held := held_content(image)) is None:
        return image_name(image)
    return xxhash.xxh3_128_hexdigest(held if isinstance(held, bytes) else held.tobytes())


def image_identity(image: ImageInput) -> Hashable:
    """Equal only for images that give the same picture, although not for all that do. No file is read."""
    if isinstance(held := held_content(image), Image.Image):
        # A palette, or a tag that turns the picture, is not among its bytes.
        return (picture := _to_rgb(held)).size, image_key(picture)
    return held or str(image["path"] if isinstance(image, Mapping) else image)


def read_image_bytes(image: ImageInput, *, in_place: bool = False) -> bytes:
    """The stored bytes of an image, undecoded. Pixels are encoded as PNG. `in_place` is `ImageRoot`'s."""
    if isinstance(held := held_content(image), Image.Image):
        buffer = io.BytesIO()
        _to_rgb(held).save(buffer, "PNG")
        return buffer.getvalue()
    if held is not None:
        return held
    if isinstance(image, str) and public_url(image):
        return download(image)
    store, name = locate(image, in_place=in_place)
    return store.read(name) if store else Path(name).read_bytes()


def locate(image: ImageInput, *, in_place: bool = False) -> tuple[Store | None, str]:
    """The store and the name of an image's file, which is not opened. An ordinary path has no store."""
    path = image.get("path") if isinstance(image, Mapping) else image
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"An image is a PIL image, a path, a URL, bytes or an array; got {type(path).__name__}.")
    root, written = split_reference(os.fspath(path))
    if url := public_url(written):
        raise MissingFileError(f"Image {url} is a URL, which is never fetched for a data file. Download it first.")
    if root:
        return find_image(root, written, in_place=in_place)
    if not Path(written).is_file():
        raise MissingFileError(f"Image {written} does not exist.")
    return None, written


def may_exist(path: str) -> bool:
    """False if the image is surely absent. No archive is listed, and the Hub is not asked."""
    root, _ = split_reference(path)
    if root and root != NOWHERE and not (root.is_local and is_loose(root)):
        return True
    try:
        return bool(locate(path))
    except InputError:
        return False


def fingerprint(image: ImageInput) -> tuple[int, int] | None:
    """Numbers that are equal for copies of a picture's file, however they are held. None if it cannot be found."""
    image = getattr(image, "filename", None) or image
    try:
        store, name = locate(image, in_place=True) if held_content(image) is None else (None, "")
        return store.fingerprint(name) if store else size_and_crc(read_image_bytes(image))
    except InputError:
        return None


def open_image(data: bytes, name: str, formats: tuple[str, ...] | None = None) -> Image.Image:
    """Read an image's header and check its size, leaving the pixels undecoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except Image.DecompressionBombError as error:
        raise InputError(f"Image {name} is past the limit of {MAX_PIXELS:,} pixels; scale it down.") from error
    except OSError as error:
        known = f"one of the formats {', '.join(formats)}" if formats else "a format that Pillow reads"
        raise InputError(f"Image {name} is not a picture in {known}.") from error
    if math.prod(padded_size(image)) > MAX_PIXELS:
        raise InputError(
            f"Image {name} is {image.width} x {image.height}, past the limit of {MAX_PIXELS:,} pixels, where a narrow "
            "picture counts as padded. Scale it down."
        )
    return image


def padded_size(image: Image.Image) -> tuple[int, int]:
    """The size at which a model gets it."""
    width, height = image.size
    return max(width, -(-height // _MAX_ASPECT)), max(height, -(-width // _MAX_ASPECT))


def check_image(data: bytes, name: str) -> None:
    """Raise unless the bytes are a whole image, decoding as little as the format allows."""
    image = open_image(data, name)
    try:
        if image.format == "PNG":
            image.verify()
        else:
            image.draft("L", (1, 1))
            image.load()
    except (OSError, SyntaxError) as error:
        raise InputError(f"Image {name} is broken: {error}.") from error


def load_image(image: ImageInput) -> Image.Image:
    """Decode an image as a person would see it: upright, in 8-bit RGB, on an opaque background.

    Args:
        image: A PIL image, a path, a URL, a data URI, bytes, an array, a tensor, or an entry of a rollout's `images`.
    """
    name, held = image_name(image), held_content(image)
    picture = held if isinstance(held, Image.Image) else open_image(held or read_image_bytes(image), name)
    try:
        picture = _to_rgb(picture)
    except (OSError, SyntaxError) as error:
        raise InputError(f"Image {name} is broken: {error}.") from error
    size = padded_size(picture)
    return picture if size == picture.size else ImageOps.pad(picture, size, color="white")


def portable_picture(content: bytes) -> tuple[bytes, str]:
    """A PNG or JPEG file that any program shows as `load_image` does, and which of the two it is."""
    image = open_image(content, "(embedded)")
    is_plain = (
        image.mode in ("RGB", "L")
        and not image.has_transparency_data
        and max(image.size) <= _MAX_ASPECT * min(image.size)
    )
    # Asking a PNG for its EXIF would decode it.
    if (
        is_plain
        and image.format in ("PNG", "JPEG")
        and ("exif" not in image.info or image.getexif().get(_ORIENTATION, 1) == 1)
    ):
        return content, image.format.lower()
    load_image(content).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue(), "png"


def data_uri(content: bytes) -> str:
    """An image's file as a server should get it."""
    return as_data_uri(*portable_picture(content))


def paste_into_grid(images: list[Image.Image]) -> Image.Image:
    """One picture that holds all of `images`, each centred in a cell of equal size."""
    columns = min(_GRID_COLUMNS, len(images))
    width, height = max(image.width for image in images), max(image.height for image in images)
    grid = Image.new("RGB", (columns * width, -(-len(images) // columns) * height), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        grid.paste(image, (column * width + (width - image.width) // 2, row * height + (height - image.height) // 2))
    return grid


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        values = np.asarray(image, dtype=np.float32)
        white = next((top for top in (1, 255, 4095) if values.max() <= top), 65535)
        image = Image.fromarray(np.round(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    darkest_ink = ImageStat.Stat(image.convert("L"), image.getchannel("A")).extrema[0][0]
    background = Image.new("RGBA", image.size, "black" if darkest_ink > 240 else "white")
    return Image.alpha_composite(background, image).convert("RGB")
