"""The files of one commit of a dataset repo. What is in the Hub's cache needs no network."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from hf_bis.errors import MissingFileError

HUB_PREFIX = "hf://datasets/"


@dataclass(frozen=True)
class HubFiles:
    """A dataset repo at a commit. Without a token, the logged-in user's is used."""

    repo_id: str
    commit: str
    token: str | bool | None = field(default=None, repr=False)

    @classmethod
    def at_revision(cls, repo_id: str, revision: str | None, token: str | bool | None) -> Self:
        """The commit that a branch or tag names now or, offline, when it was last asked."""
        with _hub(repo_id) as hub:
            resolved = hub.resolve_revision(repo_id, repo_type="dataset", revision=revision, token=token)
        return cls(repo_id, resolved.resolved, token)

    @classmethod
    def at_location(cls, location: str) -> Self:
        """The reverse of `location`."""
        repo_id, _, commit = location.removeprefix(HUB_PREFIX).partition("@")
        return cls(repo_id, commit)

    @property
    def location(self) -> str:
        """Its URL, which holds no token."""
        return f"{HUB_PREFIX}{self.repo_id}@{self.commit}"

    def names(self) -> list[str]:
        """All files. A snapshot, however small, leaves their list in the cache."""
        with _hub(self.repo_id) as hub:
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                return [each.path for each in hub.get_cached_repo_tree(self.repo_id, **self._which)]
            self.download_all(["README.md", ".gitattributes"])
            return [each.path for each in hub.get_cached_repo_tree(self.repo_id, **self._which)]

    def download(self, name: str) -> Path:
        """A file, in the cache."""
        with _hub(f"{self.repo_id}/{name}") as hub:
            return Path(hub.hf_hub_download(self.repo_id, name, token=self.token, **self._which))

    def download_all(self, patterns: list[str]) -> None:
        """Put the files that match in the cache."""
        with _hub(self.repo_id) as hub:
            hub.snapshot_download(self.repo_id, allow_patterns=patterns, token=self.token, **self._which)

    def open(self, name: str) -> IO[bytes]:
        """A file, read where it is."""
        with _hub(f"{self.repo_id}/{name}") as hub:
            if isinstance(cached := hub.try_to_load_from_cache(self.repo_id, name, **self._which), str):
                return Path(cached).open("rb")
            return hub.HfFileSystem(token=self.token).open(f"{self.location}/{name}", "rb")

    def needs_its_token(self) -> bool:
        """Whether the logged-in user could not read it."""
        import huggingface_hub as hub
        from huggingface_hub.utils import httpx

        if not isinstance(self.token, str) or hub.is_offline_mode():
            return False
        try:
            hub.auth_check(self.repo_id, repo_type="dataset")
        except hub.errors.RepositoryNotFoundError:
            return True
        except httpx.HTTPError:
            # Out of reach, it can only be read from the cache.
            pass
        return False

    @property
    def _which(self) -> dict[str, str]:
        return {"repo_type": "dataset", "revision": self.commit}


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    # Importing it takes a fifth of a second, which local files need not wait for.
    import huggingface_hub
    from huggingface_hub import errors

    try:
        yield huggingface_hub
    except errors.RepositoryNotFoundError as error:
        raise MissingFileError(
            f"{name} is neither a local path nor a Hub dataset that you can see. For a private one, run "
            "`hf auth login`."
        ) from error
    except (
        errors.RevisionResolutionError,
        errors.LocalEntryNotFoundError,
        errors.CachedRepoTreeNotFoundError,
        errors.OfflineModeIsEnabled,
    ) as error:
        raise MissingFileError(f"{name} is not a local path or in the cache, and the Hub cannot be reached.") from error
