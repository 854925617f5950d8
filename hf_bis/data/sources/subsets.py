"""Where the pictures of a stored subset are.

Its recipe says so. But a file from someone else must not name the folder that is read, so the recipe is believed only
if it is signed with this user's key.
"""

from pathlib import Path

import msgspec
import xxhash

from hf_bis.data.provenance import RECIPE_SUFFIX, Recipe, Written, read_recipe
from hf_bis.data.sources.files import DataFile, local_file
from hf_bis.images.references import NOWHERE, RootSpec
from hf_bis.io.sealing import seal, user_folder

ImageRoots = dict[str, RootSpec]


def roots_by_source(pairs: set[tuple[str, RootSpec]], *, keeps_sources: bool) -> ImageRoots:
    """`Written.image_roots` for rows with these sources and roots."""
    roots: ImageRoots = {}
    by_source = keeps_sources and len({root for _, root in pairs}) > 1
    for source, root in pairs:
        name = source if by_source else ""
        # Paths are written without their root, so under two roots either could be the wrong picture.
        roots[name] = root if roots.get(name, root) == root else NOWHERE
    return dict(sorted(roots.items()))


def sign(digest: str, roots: ImageRoots) -> str | None:
    """This user's signature for a file's hash and its image roots. None where there is no key and none can be made."""
    return seal("subset", msgspec.json.encode([digest, roots]))


def recipe_of(file: DataFile) -> Recipe | None:
    """The recipe that lies beside a file."""
    path = Path(f"{file.location}{RECIPE_SUFFIX}")
    return read_recipe(path) if not (file.remote or file.member) and path.is_file() else None


def trusted_roots(file: DataFile, recipe: Recipe | None) -> ImageRoots:
    """Where a subset's pictures are, if that can be known."""
    written = (recipe and recipe.output) or Written()
    if written.signature:
        roots = written.image_roots
        return roots if roots and sign(file.digest(), roots) == written.signature else {}
    return _version_1_roots(file, recipe) if not (file.remote or file.member or written.files) else {}


def _version_1_roots(file: DataFile, recipe: Recipe | None) -> ImageRoots:
    """Version 1 kept them in a note in the user's cache. Without it, a corpus inside the subset's folder is safe."""
    stat = Path(file.location).stat()
    name = xxhash.xxh3_128_hexdigest(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}".encode())
    if (note := user_folder() / "image_roots" / f"{name}.json").is_file():
        roots = msgspec.json.decode(note.read_bytes(), type=ImageRoots)
        return roots_by_source({*roots.items()}, keeps_sources=True)
    if not recipe or len(recipe.inputs) != 1 or not recipe.inputs[0].files:
        return {}
    corpus, first = Path(recipe.inputs[0].path or "/").resolve(), recipe.inputs[0].files[0]
    root = Path(recipe.read.images or (corpus.parent if corpus.is_file() else corpus)).resolve()
    if not all(each.is_relative_to(Path(file.location).parent) for each in (root, corpus)):
        return {}
    namesakes = [corpus] if corpus.is_file() else (path for path in corpus.rglob("*") if path.name == first.name)
    return {"": RootSpec(str(root))} if any(local_file(path).digest() == first.xxh3_128 for path in namesakes) else {}
