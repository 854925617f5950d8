"""One atomic commit to a Hub repo, with safe visibility and retries."""

import time
import warnings
from collections.abc import Callable
from json import JSONDecodeError
from pathlib import Path
from typing import Literal, TypeVar

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import httpx, parse_ratelimit_headers, validate_repo_id

from hf_bis.errors import InputError

Result = TypeVar("Result")

_ATTEMPTS = 8
# Someone else committed first, or the Hub is busy. The client retries neither for a commit.
_TRY_AGAIN = (408, 409, 412, 429, 500, 502, 503, 504)


class Repo:
    """A repo that may not exist yet. Making this object checks all that can be checked, and changes nothing.

    Args:
        repo_id: Its name.
        kind: `model` or `dataset`.
        private: None makes a new repo private and leaves an existing one as it is.
        token: A token with write access; by default the logged-in user's.
        revision: The branch to commit to.
    """

    def __init__(
        self,
        repo_id: str,
        kind: Literal["model", "dataset"],
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
    ) -> None:
        try:
            validate_repo_id(repo_id)
        except HFValidationError as error:
            raise InputError(str(error)) from error
        token = get_token() if token in (None, True) else token
        if not token:
            raise InputError("Pushing to the Hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
        self._api, self._kind, self._private, self._revision = HfApi(token=token), kind, private, revision
        self.id = repo_id if "/" in repo_id else f"{_retried(self._api.whoami)['name']}/{repo_id}"
        _retried(self._check_visibility)
        _retried(self._check_write_access)

    def commit(
        self,
        files: dict[str, Path | bytes],
        update_card: Callable[[str, list[str]], str],
        is_replaced: Callable[[str], bool],
        message: str,
    ) -> CommitInfo:
        """Create the repo if needed, then add and remove files and update the card, all or nothing.

        Args:
            files: The content of each path in the repo.
            update_card: Makes the new README from the current one and the repo's current files.
            is_replaced: Whether a file that is in the repo and not in `files` must go.
            message: The commit message.
        """
        api, kind = self._api, self._kind
        _retried(lambda: api.create_repo(self.id, repo_type=kind, private=self._private is not False, exist_ok=True))
        # It may have been created since the first look.
        if _retried(self._check_visibility) and self._private is False:
            warnings.warn(f"{self.id} exists and stays private; make it public in its settings.", stacklevel=3)
        if branch := self._revision:
            _retried(lambda: api.create_branch(self.id, repo_type=kind, branch=branch, exist_ok=True))
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]

        def commit_on_head() -> CommitInfo:
            head = api.repo_info(self.id, repo_type=kind, revision=branch).sha
            present = api.list_repo_files(self.id, repo_type=kind, revision=head)
            card = ""
            if "README.md" in present:
                readme = api.hf_hub_download(self.id, "README.md", repo_type=kind, revision=head)
                card = Path(str(readme)).read_text(encoding="utf-8-sig")
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in present if name not in files and is_replaced(name)),
                *additions,
                CommitOperationAdd("README.md", update_card(card, present).encode()),
            ]
            return api.create_commit(
                self.id, operations, commit_message=message, repo_type=kind, revision=branch, parent_commit=head
            )

        return _retried(commit_on_head)

    def _check_write_access(self) -> None:
        refusal = InputError(f"This token cannot write to {self.id}. Use one with write access, or another repo.")
        if self._api.repo_exists(self.id, repo_type=self._kind):
            try:
                self._api.auth_check(self.id, repo_type=self._kind, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code in _TRY_AGAIN:
                    raise
                raise refusal from error
            return
        user = self._api.whoami()
        owners = [user["name"], *(each["name"] for each in user.get("orgs", []))]
        token = user.get("auth", {}).get("accessToken", {})
        # A fine-grained token may hide its user's organisations.
        foreign = token.get("role") == "write" and self.id.partition("/")[0].lower() not in map(str.lower, owners)
        if foreign or token.get("role") == "read":
            raise refusal

    def _check_visibility(self) -> bool:
        """Whether the repo exists and is private. Raises if it is public against the user's wish."""
        try:
            private = bool(self._api.repo_info(self.id, repo_type=self._kind).private)
        except RepositoryNotFoundError:
            return False
        if self._private and not private:
            raise InputError(
                f"{self.id} exists and is public, so nothing was uploaded. Make it private in its settings, or push "
                "to another repo."
            )
        return private


def _retried(call: Callable[[], Result]) -> Result:
    """Call again while the Hub is busy or cannot be reached, and wait as long as it asks."""
    for attempt in range(1, _ATTEMPTS + 1):
        wait = 0.125 * 2**attempt
        try:
            return call()
        except HfHubHTTPError as error:
            if error.response.status_code not in _TRY_AGAIN or attempt == _ATTEMPTS:
                raise
            limit, after = (
                parse_ratelimit_headers(error.response.headers),
                error.response.headers.get("Retry-After", ""),
            )
            asked = limit.reset_in_seconds if limit and not limit.remaining else int(after) if after.isdecimal() else 0
            if asked:
                warnings.warn(f"The Hub asks to wait {asked} s.", stacklevel=2)
                wait = asked + 1
        # The client reads a gateway's HTML error page as JSON before it looks at the status.
        except (httpx.TransportError, LocalEntryNotFoundError, JSONDecodeError) as error:
            if attempt == _ATTEMPTS:
                raise ConnectionError(f"The Hub did not answer properly in {_ATTEMPTS} tries: {error}") from error
        time.sleep(wait)
    raise AssertionError("The last attempt returns or raises.")
