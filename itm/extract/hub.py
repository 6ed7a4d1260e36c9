"""Resolve pretrained models from a local path, the Hugging Face cache or the Hub, in that order."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub
from huggingface_hub import constants

from itm.errors import ItmError
from itm.files.reading import compute_sha256, read_json
from itm.progress import log

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

NATIVE_DUAL_TYPES = ("siglip", "clip")  # the values of `model_type` that `itm.extract.dual.tower` implements
_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model"]
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]
# transformers loads the first of these that exists. An index lists the files of a sharded model.
_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
IMAGE_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_VOCABULARY_FILES = ["tokenizer.json", "merges.txt", "vocab.txt"]
MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # the limit of `select.poll`

# Users of caching proxies set a huge HF_HUB_ETAG_TIMEOUT, on which the Hub's HTTP client raises OverflowError.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)


@dataclass(frozen=True)
class Snapshot:
    """A local model directory or weights file."""

    path: Path
    revision: str | None = None  # The Hub commit.

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the weights only, so that a local copy is identified as the same model."""
        return compute_files_fingerprint(self.fingerprinted_files)

    @property
    def fingerprinted_files(self) -> list[Path]:
        """The weight files and all files that match their pattern, because existing stores recorded that hash."""
        loaded_paths = list_weight_files(self.path)
        pattern_matches = (sorted(self.path.glob(pattern)) for pattern in _WEIGHT_PATTERNS)
        return next((files for files in pattern_matches if set(loaded_paths) <= set(files)), loaded_paths)


def compute_files_fingerprint(files: Sequence[Path]) -> str:
    hashes = [name if len(name := get_blob_name(file) or "") == 64 else compute_sha256(file) for file in files]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def get_blob_name(file: Path) -> str | None:
    """Return the name of the Hub cache blob that `file` links to, or None.

    A blob is named by its hash, which is the SHA-256 for a large file.
    """
    # Follow one link only: the blob may itself link to a name that is a different hash.
    blob = file.readlink() if file.is_symlink() else file
    return blob.name if re.fullmatch(r"(\.\./){2,}blobs/[0-9a-f]{40,64}", blob.as_posix()) else None


def find_model_directory(directory: Path) -> Path:
    """Return `directory`, or its first module's subdirectory if sentence-transformers saved the model there."""
    modules = list(directory.glob("0_*/config.json"))
    return modules[0].parent if len(modules) == 1 and not (directory / "config.json").exists() else directory


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files that transformers loads from `directory`, which must contain config.json.

    A listed shard may not exist.
    """
    config = read_json(directory / "config.json")
    configured_name = config.get("transformers_weights") if isinstance(config, dict) else None
    for name in [str(configured_name)] if configured_name else _WEIGHT_FILES:
        if (file := directory / name).is_file():
            return _read_shard_paths(file) if file.suffix == ".json" else [file]
    return []


def _read_shard_paths(index_path: Path) -> list[Path]:
    try:
        return sorted({index_path.parent / shard for shard in read_json(index_path)["weight_map"].values()})
    except (KeyError, TypeError, AttributeError) as error:
        raise ItmError(f"{index_path} has no valid weight_map. Download the model again.") from error


def _is_complete(directory: Path) -> bool:
    """Return True if `directory` contains config.json and all weight files."""
    files = list_weight_files(directory) if (directory / "config.json").is_file() else []
    return bool(files) and all(file.is_file() for file in files)


def _has_preprocessing(directory: Path) -> bool:
    """Return True if `directory` has the preprocessing files for each of the model's modalities.

    Another program may have cached only the weights, or only one modality of a dual encoder.
    """
    has_image_processor, has_vocabulary, has_tokenizer = (
        any((directory / name).is_file() for name in names)
        for names in (IMAGE_PROCESSOR_FILES, _VOCABULARY_FILES, ["tokenizer_config.json"])
    )
    if "text_config" in read_json(directory / "config.json"):
        return has_image_processor and has_vocabulary and has_tokenizer
    return has_image_processor or has_vocabulary or has_tokenizer


def find_http_error(error: BaseException | None) -> "HfHubHTTPError | None":
    """Return the HTTP error among the causes of `error`, because the Hub client often wraps it."""
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def describe_request_error(error: Exception) -> str:
    """Return the cause of the request failure `error` on one line, using the server's message if there is one."""
    http_error = find_http_error(error)
    if http_error and http_error.server_message:
        return f"{http_error.response.status_code}: {' '.join(http_error.server_message.split())}"
    return str(http_error or error).strip().partition("\n")[0] or type(error).__name__


def _build_download_error(name: str, error: Exception) -> ItmError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    login_hint = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return ItmError(
            f"{name} is a gated model. Accept its terms at https://huggingface.co/{name}, then {login_hint}."
        )
    if isinstance(error, RepositoryNotFoundError):
        return ItmError(
            f"{name} is neither a local path nor on the Hub. Check the name. If it is private, {login_hint}."
        )
    return ItmError(
        f"{name} is not a local path, is not in the model cache, and could not be downloaded "
        f"({describe_request_error(error)}). "
        "Check the name, or pass the path of a local copy. For an offline machine, run `itm download` on one that is "
        "online; `itm download RUN` fetches the exact commits that a run or a store needs."
    )


def compute_url_key(url: str) -> str:
    """Return the cache file name for `url`, which may also be the output of `locate`."""
    hash_match = re.fullmatch(r"[^?]*#([0-9a-f]{32})", url)
    return hash_match[1] if hash_match else hashlib.sha256(url.encode()).hexdigest()[:32]


def to_portable_reference(name_or_path: str) -> str:
    """Return a reference to `name_or_path` that is independent of the working directory.

    A URL's query may contain a token, so it is replaced with a hash.
    """
    if "://" in name_or_path and "?" in name_or_path:
        return f"{name_or_path.partition('?')[0]}#{compute_url_key(name_or_path)}"
    return str(Path(name_or_path).resolve()) if Path(name_or_path).exists() else name_or_path


def fetch_model(name_or_path: str, revision: str | None = None) -> Snapshot:
    """Resolve the transformers model `name_or_path`, trying the cache first so that offline use never blocks."""
    # A revision always refers to the Hub, even if a local directory has the same name.
    if revision is None and Path(name_or_path).exists():
        if not _is_complete(directory := find_model_directory(Path(name_or_path))):
            raise ItmError(
                f"{name_or_path} is not a transformers model: it must contain config.json and all the weights, "
                "as model.safetensors, as pytorch_model.bin, or as shards with their index."
            )
        return Snapshot(directory)
    cached_snapshot = None
    try:
        if (root := _find_cached_snapshot(name_or_path, revision)) and _is_complete(
            directory := find_model_directory(root)
        ):
            cached_snapshot = Snapshot(directory, revision := root.name)
            if _has_preprocessing(directory):
                return cached_snapshot
        log.info(f"Downloading {name_or_path}")
        # The weights are downloaded last, so a snapshot that has all of them is complete.
        download = partial(huggingface_hub.snapshot_download, name_or_path, revision=revision)
        root = Path(download(allow_patterns=_CONFIG_PATTERNS))
        directory = find_model_directory(root)
        for pattern in _WEIGHT_PATTERNS:
            if not _is_complete(directory):
                download(allow_patterns=[(directory / pattern).relative_to(root).as_posix()])
        if _is_complete(directory):
            return Snapshot(directory, root.name)
        # Offline, the client returns a partial snapshot.
        if (directory / "config.json").is_file() and list_weight_files(directory):
            raise OSError("the cached snapshot is missing a weight shard")
    except Exception as error:  # The Hub client raises its own errors, its HTTP library's and OSError.
        if cached_snapshot:  # It may contain every file that the caller reads.
            return cached_snapshot
        raise _build_download_error(name_or_path, error) from error
    raise ItmError(f"{name_or_path} is not a transformers model: it has no config.json, or no PyTorch weights.")


def _find_cached_snapshot(repository: str, revision: str | None) -> Path | None:
    with suppress(FileNotFoundError):
        download = partial(huggingface_hub.snapshot_download, repository, revision=revision)
        return Path(download(allow_patterns="config.json", local_files_only=True))
    return None


def is_dual_encoder(snapshot: Snapshot) -> bool:
    config = read_json(snapshot.path / "config.json")
    if not isinstance(config, dict):
        return False
    if config.get("model_type") in NATIVE_DUAL_TYPES:
        return True
    if not {"text_config", "vision_config"} <= config.keys():
        return False
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    with suppress(KeyError):  # transformers does not support this model type.
        model = MODEL_MAPPING[CONFIG_MAPPING[config.get("model_type")]]
        return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    return False


def fetch_file(repo: str, filename: str, revision: str | None = None) -> Snapshot:
    """Resolve `filename` in the Hub repository `repo`, cache first, and verify its published SHA-256."""
    try:
        path = huggingface_hub.try_to_load_from_cache(repo, filename, revision=revision)
        if not isinstance(path, str):
            log.info(f"Downloading {repo}")
            path = huggingface_hub.hf_hub_download(repo, filename, revision=revision)
    except Exception as error:
        raise _build_download_error(repo, error) from error
    if (
        len(published_digest := get_blob_name(Path(path)) or "") == 64
        and compute_sha256(Path(path)) != published_digest
    ):
        raise ItmError(
            f"{path} does not have the SHA-256 that the Hub publishes for it. "
            f"Delete {Path(path).resolve()}, and run the command again."
        )
    return Snapshot(Path(path), Path(path).parent.name)
