"""How a loaded row points at an image that it has not opened.

A reference is `hfbis://<root>/<path as the data file wrote it>`. Only `roots` turns one into bytes, so
whoever opens it, `datasets` included, stays inside the root. A local root is sealed, because rows travel in ways that
we do not see.
"""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from hf_bis.io.hub_files import HUB_PREFIX
from hf_bis.io.sealing import seal, unseal

PROTOCOL = "hfbis"
# Stands for the first slash of an absolute path, because `datasets` folds two slashes into one.
LEADING_SLASH = "%2F"
ABSOLUTE_PATH = r"^([/\\]|[A-Za-z]:[/\\])"


@dataclass(frozen=True)
class RootSpec:
    """Where a corpus's images are.

    Attributes:
        location: A folder, a zip file, or `hf://datasets/<repo>@<commit>`.
        depth: How many trailing parts of another machine's absolute path must match. 0 refuses such paths.
    """

    location: str
    depth: int = 0

    @property
    def is_local(self) -> bool:
        """Whether it is a folder or a zip file."""
        return bool(self.location) and not self.location.startswith(HUB_PREFIX)

    @property
    def prefix(self) -> str:
        """What stands before the written path in a reference."""
        sealed = self.is_local and seal(self.location)
        return f"{PROTOCOL}://{self.depth}{f'~{sealed}' if sealed else '+' + quote(self.location, safe='')}/"


# The root of rows whose pictures could be anywhere, so that a file of the same name may be another picture.
NOWHERE = RootSpec("")


def split_reference(path: str) -> tuple[RootSpec | None, str]:
    """The root and the written path of a reference. An ordinary path has no root."""
    if not path.startswith(f"{PROTOCOL}://"):
        return None, path
    root, _, written = path.removeprefix(f"{PROTOCOL}://").partition("/")
    match = re.fullmatch(r"(\d+)([+~])(.*)", root)
    location = match and (unquote if match[2] == "+" else unseal)(match[3])
    return RootSpec(location, int(match[1])) if match and location else NOWHERE, re.sub(
        f"^{LEADING_SLASH}", "/", written
    )


def path_parts(written: str) -> tuple[str, ...]:
    """The names along a path written on any system."""
    return tuple(part for part in written.replace("\\", "/").split("/") if part not in ("", "."))


def distinguishing_depth(paths: set[str]) -> int:
    """The fewest trailing parts that tell all of `paths` apart."""
    parts = {path_parts(path) for path in paths}
    depth = 1
    while len({each[-depth:] for each in parts}) < len(parts):
        depth += 1
    return depth
