"""Seals text with this user's key, so that nobody else can read it or make it."""

import base64
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from hf_bis.io.atomic import staging_folder


def user_folder() -> Path:
    """Our part of the user's Hugging Face home."""
    # huggingface_hub's rule, without the fifth of a second that importing it takes.
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(home).expanduser() / "hf_bis"


def seal(text: str, about: bytes = b"") -> str | None:
    """A word that is the same each time, and another for another `about`. None if there can be no key."""
    with suppress(OSError):
        return base64.urlsafe_b64encode(_cipher().encrypt(os.fsencode(text), [about])).decode().rstrip("=")
    return None


def unseal(word: str) -> str | None:
    """The text that this user sealed as that word, if any."""
    return _unsealed(word, os.environ.get("HF_HOME"))


@lru_cache(maxsize=256)
def _unsealed(word: str, _home: str | None) -> str | None:
    # Every picture of a corpus asks for the same word.
    with suppress(OSError, ValueError, InvalidTag):
        return os.fsdecode(_cipher().decrypt(base64.urlsafe_b64decode(f"{word}=="), [b""]))
    return None


def _cipher() -> AESSIV:
    key = user_folder() / "key"
    if not key.is_file():
        with staging_folder(key.parent) as scratch, suppress(FileExistsError):
            (scratch / "key").touch(0o600)
            (scratch / "key").write_bytes(AESSIV.generate_key(512))
            # Unlike a rename, this fails if another process has made one meanwhile.
            key.hardlink_to(scratch / "key")
    return AESSIV(key.read_bytes())
