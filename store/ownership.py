"""Distinguishes phmr's files from the user's, since a workspace or store directory may contain both.

A file is phmr's only if its name has the form that phmr generates, and its content doesn't contradict that.
"""

import json
import re
from pathlib import Path

KEY_PATTERN = re.compile(r"[0-9a-f]{32}")
# Models and reports are named by a prefix of their key.
KEY_PREFIX_PATTERN = re.compile(r"[0-9a-f]{12,32}")
CHECKPOINT_NAME_PATTERN = re.compile(r"epoch-\d{5,}(?:-step-\d+)?")
_PACK_REGEX = r"[0-9a-f]{16}-[0-9a-f]{12}"
STORE_ENTRY_NAMES = {
    "packs": re.compile(_PACK_REGEX),
    "manifests": re.compile(rf"{_PACK_REGEX}\.json"),
    "index": re.compile(rf"{KEY_PATTERN.pattern}\.json"),
    "leases": re.compile(rf"{KEY_PATTERN.pattern}\.json"),
}
_CHECKPOINT_FILE_PATTERN = re.compile(
    rf"(.*/)?({CHECKPOINT_NAME_PATTERN.pattern}/(state\.safetensors|history\.json|manifest\.json)"
    rf"|\.draft-{CHECKPOINT_NAME_PATTERN.pattern}-{KEY_PATTERN.pattern}/.*)"
)


def is_foreign_json(data: bytes) -> bool:
    """Return whether `data` is valid JSON with neither key of a checksummed document, so not a corrupt one."""
    try:
        document = json.loads(data)
    except ValueError:
        return False
    return not (isinstance(document, dict) and document.keys() & {"sha256", "body"})


def has_only_checkpoint_files(directory: Path) -> bool:
    """Return whether every file under `directory` is one that training writes."""
    if not directory.is_dir() or directory.is_symlink():
        return False
    file_paths = (path.relative_to(directory.parent) for path in directory.rglob("*") if not path.is_dir())
    return all(_CHECKPOINT_FILE_PATTERN.fullmatch(path.as_posix()) for path in file_paths)
