"""Downloads checkpoints that are not on Hugging Face's hub."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

import torch

from phmr.core.filesystem import replace_atomically


def load_from_url[Loaded](url: str, sha256_prefix: str, load: Callable[[Path], Loaded]) -> Loaded:
    """Call `load` on a copy of `url` whose SHA-256 starts with `sha256_prefix`, which is empty if none is published.

    A file in torch.hub's `checkpoints` directory may be the user's only copy, so it is read and never changed.
    Downloads go to a `phmr` directory beside it, and appear there only once they have been verified and loaded.
    """
    filename = Path(urlparse(url).path).name
    download_path = Path(torch.hub.get_dir(), "phmr", filename)
    for path in (download_path, Path(torch.hub.get_dir(), "checkpoints", filename)):
        with suppress(Exception):  # What a corrupt file raises depends on where it is corrupt.
            _verify_sha256(path, sha256_prefix)
            return load(path)
    with replace_atomically(download_path) as temporary_path:
        torch.hub.download_url_to_file(url, str(temporary_path))
        _verify_sha256(temporary_path, sha256_prefix)
        return load(temporary_path)


def _verify_sha256(path: Path, expected_prefix: str) -> None:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not digest.startswith(expected_prefix):
        raise ValueError(f"the file's SHA-256 is {digest}; expected {expected_prefix}")
