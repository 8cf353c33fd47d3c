"""Checks that a model loads before its cached outputs are used.

Earlier releases replaced mismatched weights with random ones, and cached the outputs under the same key.
"""

from collections.abc import Callable
from contextlib import suppress

from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_values
from phmr.features.runtime import Runtime


def verify_model_once(runtime: Runtime, key: object, load: Callable[[], object]) -> None:
    """Call `load`, which raises for mismatched weights, unless it has succeeded for `key` in this workspace."""
    marker_path = runtime.root / "verified-models" / hash_values(key)
    if not marker_path.exists():
        load()
        with suppress(OSError):  # In a read-only workspace the check is repeated.
            write_atomically(marker_path, b"")
