"""Hugging Face's download cache: commit resolution and integrity. This module doesn't import transformers."""

import functools
import json
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import RevisionResolutionError
from huggingface_hub.file_download import REGEX_SHA256, repo_folder_name

from phmr.core.errors import InputError
from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_file

# The client passes its timeouts to poll(), which overflows at 2**31 milliseconds (24 days).
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def limit_hub_timeouts() -> None:
    """Cap the timeouts that the hub client read from the environment."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def pin_revision(name: str) -> str:
    """Resolve `repository` or `repository@revision` to `repository@commit`. A cached revision needs no request."""
    limit_hub_timeouts()
    repository, _, revision = name.partition("@")
    resolve = functools.partial(huggingface_hub.resolve_revision, repository, revision=revision or None)
    try:
        commit = resolve(local_files_only=True).resolved
    except RevisionResolutionError:
        commit = resolve().resolved
    return f"{repository}@{commit}"


@functools.cache
def refresh_revision(name: str) -> None:
    """Update the cached commit of the branch or tag that `name` gives after its `@`, once per process."""
    repository, _, revision = name.partition("@")
    if revision:
        # The cached commit stays valid. If there is none, `pin_revision` reports the failure.
        with suppress(Exception):
            huggingface_hub.resolve_revision(repository, revision=revision)


def list_repository_files(pinned_name: str) -> list[str]:
    """List the files of `repository@commit`. The list is cached, since a partial snapshot can't tell what is absent."""
    repository, _, commit = pinned_name.partition("@")
    snapshot = get_snapshot_directory(pinned_name)
    # transformers downloads no model card, so a snapshot that has one was downloaded with its configuration files.
    if (snapshot / "README.md").exists():
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    cache_file = huggingface_hub.cached_assets_path("phmr", repository) / f"{commit}.json"
    if not cache_file.exists():
        write_atomically(cache_file, json.dumps(huggingface_hub.list_repo_files(repository, revision=commit)).encode())
    return json.loads(cache_file.read_bytes())


def get_snapshot_directory(pinned_name: str) -> Path:
    """Return the cache directory of `repository@commit`, which may not exist."""
    repository, _, commit = pinned_name.partition("@")
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots", commit)


def verify_snapshot(pinned_name: str) -> None:
    """Compare each cached weights file of `repository@commit` with the SHA-256 that names its blob."""
    for path in get_snapshot_directory(pinned_name).glob("*"):
        if path.suffix in (".safetensors", ".bin") and path.is_symlink() and path.exists():
            expected_sha256 = path.readlink().name
            if REGEX_SHA256.fullmatch(expected_sha256) and not expected_sha256.startswith(hash_file(path)):
                fix = f"move {path.resolve()} elsewhere to download it again"
                raise InputError(f"modified since its download: its SHA-256 is not {expected_sha256}; {fix}", path)
