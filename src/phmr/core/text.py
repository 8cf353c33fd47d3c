"""Decoding of text files, Unicode normalization, and formatting of counts."""

import re
import unicodedata
from pathlib import Path

from phmr.core import limits
from phmr.core.control_characters import drop_control_characters
from phmr.core.errors import InputError

# A file with few accents matches several code pages within this confidence margin. Prefer the most common one.
_ENCODING_PRIOR = {"Windows-1252": 0.007}
# Zero-width spaces, soft hyphens and bidirectional marks. Joiners are excluded, since they affect rendering.
INVISIBLE = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def require_file(path: Path, limit: int) -> None:
    """Raise `InputError` if `path` is not a file, or is larger than `limit` bytes."""
    if not path.is_file():
        raise InputError("no such file", path)
    if path.stat().st_size > limit:
        raise InputError(f"larger than the limit of {limit >> 20} MiB", path)


def read_text(path: Path, limit: int = limits.TABLE_BYTES) -> str:
    """Read `path` in its detected encoding, without a BOM and with LF line endings. `limit` is in bytes."""
    import chardet

    require_file(path, limit)
    data = path.read_bytes()
    era = chardet.EncodingEra.MODERN_WEB
    try:
        guesses = chardet.detect_all(
            data, ignore_threshold=True, max_bytes=len(data) + 1, encoding_era=era, prefer_superset=True
        )
        best_guess = max(
            guesses, key=lambda guess: guess["confidence"] + _ENCODING_PRIOR.get(guess["encoding"] or "", 0)
        )
        text = data.decode(best_guess["encoding"] or "")
    except LookupError, UnicodeError:
        raise InputError("not text in any known encoding; save it as UTF-8", path) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def normalize_text(text: str) -> str:
    """Normalize `text` to NFC, collapse whitespace, and remove control and invisible characters."""
    if not text.isprintable():
        text = drop_control_characters(text)
    if not text.isascii():
        text = unicodedata.normalize("NFC", INVISIBLE.sub("", text))
    return " ".join(text.split())


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format `count` with its `noun`: "1 group", "1,200 groups". `plural` defaults to `noun` + "s"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def detokenize_text(text: str) -> str:
    """Remove the spaces that TVQA's tokenizer inserts before punctuation and clitics."""
    return re.sub(r" (?=[.,?!;:](?: |$)|'(?:s|m|re|ve|ll|d)\b|n't\b)", "", text)
