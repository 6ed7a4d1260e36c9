"""Runs on the Hugging Face Hub, written `hf://owner/name` or `hf://owner/name@revision`.

Every command passes its paths through here, so the Hub's client and torch are imported only for such a name.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from itm.errors import ItmError, format_list
from itm.files.caches import get_assets_directory
from itm.files.locking import lock_directory
from itm.files.reading import read_json
from itm.files.writing import write_json
from itm.progress import log

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

PART = r"(?![\w.-]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"  # An owner or a name, in ASCII.
COMMIT = "[0-9a-f]{40}"
INDEX = "pack.json"
PACK_FILE = r"run\.json|seen\.json|vocabulary\.json|metrics\.jsonl|README\.md|[\w-]+/best\.safetensors"
TIMEOUT_SECONDS = 10  # For a request for a repository's metadata.
_SCHEME = "hf://?"  # A Path collapses the two slashes.
_PERMANENT_STATUS_CODES = (400, 402, 409, 413, 422)  # A retry gives the same result.
_LOGIN_HINT = "log in with `hf auth login`, or set HF_TOKEN"


class _HubUnreachableError(ItmError):
    """The Hub did not respond, or returned a server error."""


@dataclass(frozen=True)
class Repository:
    name: str  # owner/name
    revision: str | None = None

    @classmethod
    def parse(cls, text: str | Path) -> "Repository":
        match = re.fullmatch(rf"(?:{_SCHEME})?({PART}/{PART})(?:@(\w[\w./-]*?))?/?", str(text), re.ASCII | re.I)
        if not match:
            raise ItmError(f"{text} is not the name of a run on the Hub. Write hf://OWNER/NAME.")
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return f"hf://{self.name}" + (f"@{self.revision}" if self.revision else "")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the errors of the Hub client to `ItmError`."""
        from huggingface_hub import errors
        from huggingface_hub.utils import httpx  # the HTTP library that this version of the client uses

        from itm.extract.hub import describe_request_error, find_http_error

        try:
            yield
        except errors.LocalTokenNotFoundError as error:
            raise ItmError(f"Pushing to {self} needs an account: {_LOGIN_HINT}.") from error
        except errors.GatedRepoError as error:
            raise ItmError(f"{self} is gated. Accept its terms on its page, then {_LOGIN_HINT}.") from error
        except errors.RepositoryNotFoundError as error:
            raise ItmError(f"{self} is not on the Hub. Check the name. If it is private, {_LOGIN_HINT}.") from error
        except errors.RevisionNotFoundError as error:
            raise ItmError(
                f"{self.name} has no branch, tag or commit {self.revision}. Check what follows @."
            ) from error
        except (httpx.HTTPError, ConnectionError, errors.LocalEntryNotFoundError, RuntimeError, ValueError) as error:
            # The client raises the last two for a file that it could not transfer and for an answer that it rejects.
            reason, http_error = describe_request_error(error), find_http_error(error)
            status = http_error.response.status_code if http_error else None
            if status in (401, 403):
                raise ItmError(
                    f"The Hub denied access to {self} ({reason}). With a token that may do this, {_LOGIN_HINT}."
                ) from error
            if status in _PERMANENT_STATUS_CODES:
                raise ItmError(f"The Hub denied access to {self} ({reason}).") from error
            raise _HubUnreachableError(
                f"The Hub did not serve {self} ({reason}). Run the command again later."
            ) from error

    def fetch_info(self) -> "ModelInfo":
        from huggingface_hub import HfApi

        return HfApi().model_info(self.name, revision=self.revision, timeout=TIMEOUT_SECONDS)


def is_hub_name(name: str | Path) -> bool:
    return re.match(_SCHEME, str(name), re.I) is not None


def download(repository: Repository, check_download: Callable[[Path], None]) -> Path:
    """Return the local directory of `repository`. `check_download` runs before a new one becomes visible.

    Each commit gets a directory outside the Hub's cache, because a search adds encodings to it.
    """
    cache = get_assets_directory("runs")
    stem = repository.name.replace("/", "--")
    if re.fullmatch(COMMIT, repository.revision or "") and (cache / f"{stem}@{repository.revision}").is_dir():
        return cache / f"{stem}@{repository.revision}"
    latest_path = cache / "latest" / f"{stem}@{quote(repository.revision or 'main', safe='')}.json"
    cached_commit = read_json(latest_path) if latest_path.is_file() else None
    try:
        with repository.translate_errors():
            info = repository.fetch_info()
    except _HubUnreachableError:
        if not cached_commit or not (cache / f"{stem}@{cached_commit}").is_dir():
            raise
        log.warning(f"The Hub cannot be reached, so {repository} is used as it was last downloaded.")
        return cache / f"{stem}@{cached_commit}"
    if not re.fullmatch(COMMIT, info.sha or "") or "run.json" not in _list_file_names(info):
        raise ItmError(f"{repository} is not a run: it has no run.json. Name one that `itm push` uploaded.")
    directory = cache / f"{stem}@{info.sha}"
    if not directory.is_dir():
        _download_commit(repository, info, directory, check_download)
    if cached_commit != info.sha:
        write_json(latest_path, info.sha)
    return directory


def _list_file_names(info: "ModelInfo") -> set[str]:
    return {sibling.rfilename for sibling in info.siblings or ()}


def _download_commit(
    repository: Repository, info: "ModelInfo", directory: Path, check_download: Callable[[Path], None]
) -> None:
    """Download the pack's files of the commit in `info`, check them, and move them to `directory` atomically."""
    from huggingface_hub import snapshot_download

    partial_directory = directory.with_name(f".{directory.name}")
    with lock_directory(directory.parent, wait=True):
        if directory.is_dir():  # Another process has downloaded it.
            return
        log.info(f"Downloading {repository}")
        files = [
            file for file in sorted(_list_file_names(info)) if file == INDEX or re.fullmatch(PACK_FILE, file, re.ASCII)
        ]
        with repository.translate_errors():
            snapshot_download(repository.name, revision=info.sha, local_dir=partial_directory, allow_patterns=files)
        shutil.rmtree(partial_directory / ".cache", ignore_errors=True)  # The client's metadata.
        try:
            check_download(partial_directory)
        except ItmError as error:
            shutil.rmtree(partial_directory)
            raise ItmError(str(error).replace(str(partial_directory), str(repository))) from error
        partial_directory.rename(directory)


@dataclass(frozen=True)
class Destination:
    """The target of an upload. An existing repository's visibility is never changed."""

    repository: Repository
    public: bool = False
    replace: bool = False

    def check(self) -> None:
        """Raise the errors that `upload` would, before any packing."""
        from huggingface_hub import HfApi

        repository, owner = self.repository, self.repository.name.partition("/")[0]
        if repository.revision:
            raise ItmError(f"A run is pushed to the main branch. Leave @{repository.revision} out.")
        with repository.translate_errors():
            account = HfApi().whoami()
            owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
            if owner.lower() not in map(str.lower, owners):
                raise ItmError(
                    f"You are logged in as {owners[0]}, and {owner} is neither you nor an organisation of yours. "
                    f"Push to one of: {format_list(owners)}."
                )
            self._find_existing()

    def upload(self, directory: Path, files: list[str]) -> str:
        """Upload `files` of `directory` in one commit, and return its hash."""
        from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

        from itm.extract.hub import describe_request_error

        api, name = HfApi(), self.repository.name
        with self.repository.translate_errors():
            if (info := self._find_existing()) is None:
                api.create_repo(name, private=not self.public)
                info = self._check_existing(self.repository.fetch_info())
            stale = [
                file for file in sorted(_list_file_names(info) - set(files)) if re.fullmatch(PACK_FILE, file, re.ASCII)
            ]
            operations: list[CommitOperation] = [CommitOperationAdd(file, directory / file) for file in files]
            operations += map(CommitOperationDelete, stale)
            try:
                return api.create_commit(name, operations, commit_message="Push a run", parent_commit=info.sha).oid
            except UnicodeDecodeError as error:  # the card is the only file that the client reads as text
                raise ItmError(f"{directory / 'README.md'} is not UTF-8 text. Save it as UTF-8.") from error
            except ValueError as error:
                if not str(error).startswith("Invalid metadata in README.md"):
                    raise
                raise ItmError(
                    f"The Hub rejected the model card ({describe_request_error(error)}). "
                    "Correct the lines between --- and --- at the top of the pack's README.md, and push the pack."
                ) from error

    def _find_existing(self) -> "ModelInfo | None":
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self._check_existing(self.repository.fetch_info())
        except RepositoryNotFoundError:
            return None

    def _check_existing(self, info: "ModelInfo") -> "ModelInfo":
        repository, existing_files = self.repository, sorted(_list_file_names(info) - {".gitattributes"})
        if info.id.lower() != repository.name.lower():
            raise ItmError(f"{repository} has moved to {info.id}. Give that name if you mean it, or choose another.")
        if not info.private and not self.public:
            raise ItmError(f"{repository} is public. Pass --public to publish the run, or choose another name.")
        if info.private and self.public:
            raise ItmError(
                f"{repository} is private, and publishing it would publish its history too. "
                "Change that in its settings on the Hub, or choose another name."
            )
        if existing_files and INDEX not in existing_files:
            raise ItmError(
                f"{repository} contains files that are not an itm run: {format_list(existing_files, 3)}. "
                "Choose another name."
            )
        if existing_files and not self.replace:
            raise ItmError(f"{repository} already contains a run. Pass --replace, or choose another name.")
        return info
