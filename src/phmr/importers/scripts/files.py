"""Read scripts from text, Fountain, HTML and PDF files."""

import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from phmr.core import limits
from phmr.core.errors import InputError
from phmr.core.processes import exit_with_parent
from phmr.core.text import INVISIBLE, normalize_text, read_text, require_file
from phmr.importers.scripts.elements import Direction, Heading, Script
from phmr.importers.scripts.screenplay import read_screenplay
from phmr.importers.scripts.transcript import read_transcript

_FOUNTAIN_SUFFIXES = (".fountain", ".spmd")
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".txt", ".text", ".md", "", *_FOUNTAIN_SUFFIXES, *_HTML_SUFFIXES, ".pdf")
# A file is a script only if speeches hold at least this fraction of its characters.
_MIN_SPEECH_FRACTION = 0.03
# Below this total size, parsing takes less time than starting worker processes.
_MIN_PARALLEL_BYTES = 4 << 20


class NotAScriptError(InputError):
    """A file cannot be parsed as a script. An import reports it and continues."""


def read_scripts(paths: Sequence[Path]) -> Iterator[Script | NotAScriptError]:
    """Return the script or the parsing error of each of `paths`. Raise before parsing if any file is too large."""
    for path in paths:
        _require_size_limit(path)
    total_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    if total_bytes < _MIN_PARALLEL_BYTES or len(paths) == 1:
        return map(_try_read_script, paths)
    return _read_in_workers(paths)


def read_script(path: Path) -> Script:
    """Parse `path` in the layout that yields the most speeches by recurring speakers."""
    _require_size_limit(path)
    text = _extract_text(path)
    if max(map(len, text.split("\n"))) > limits.TEXT_CHARACTERS:
        raise NotAScriptError(f"has a line of more than {limits.TEXT_CHARACTERS:,} characters", path)
    if path.suffix.lower() in _FOUNTAIN_SUFFIXES:
        script = _read_fountain(text)
    else:
        script = read_screenplay(text)
        # Each speech of a transcript needs a colon, so with fewer colons that layout cannot win.
        if _count_recurring_speeches(script) <= text.count(":") + text.count("："):
            script = max(read_transcript(text), script, key=_count_recurring_speeches)
    speeches = script.speeches
    has_recurring_speakers = 2 * _count_recurring_speeches(script) >= max(len(speeches), 1)
    speech_length = sum(len(speech.text) for speech in speeches)
    if not has_recurring_speakers or speech_length < _MIN_SPEECH_FRACTION * len(normalize_text(text)):
        raise NotAScriptError("is not a script: expected `Name: line` or speeches under uppercase names", path)
    if any(len(speech.text) > limits.TEXT_CHARACTERS for speech in speeches):
        raise NotAScriptError(f"has a speech of more than {limits.TEXT_CHARACTERS:,} characters", path)
    return script


def _require_size_limit(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES and path.is_file():
        require_file(path, limits.PDF_BYTES if suffix == ".pdf" else limits.SCRIPT_BYTES)


def _read_in_workers(paths: Sequence[Path]) -> Iterator[Script | NotAScriptError]:
    from joblib.externals.loky import ProcessPoolExecutor, cpu_count

    pool = ProcessPoolExecutor(min(cpu_count(), len(paths)), initializer=exit_with_parent, initargs=(os.getpid(),))
    try:
        futures = [pool.submit(_try_read_script, path) for path in paths]
        for future in futures:
            yield future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _try_read_script(path: Path) -> Script | NotAScriptError:
    try:
        return read_script(path)
    except NotAScriptError as error:
        return error


def _count_recurring_speeches(script: Script) -> int:
    """Count the speeches whose speaker speaks more than once."""
    speech_counts = Counter(speech.speaker.casefold() for speech in script.speeches)
    return sum(count for count in speech_counts.values() if count > 1)


def _extract_text(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise NotAScriptError(f"unsupported extension {suffix}; save the script as text, Fountain, HTML or PDF", path)
    try:
        text = _extract_pdf_text(path) if suffix == ".pdf" else read_text(path, limits.SCRIPT_BYTES)
    except InputError as error:
        raise NotAScriptError(error.problems) from None
    if suffix in _HTML_SUFFIXES and text.strip():
        from inscriptis import get_text

        text = get_text(text.replace("\0", ""))
    text = INVISIBLE.sub("", text.replace("\0", ""))
    return text.encode(errors="replace").decode()  # Replaces lone surrogates.


def _extract_pdf_text(path: Path) -> str:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        pages = PdfReader(path).pages
        if len(pages) > limits.PDF_PAGES:
            raise InputError(f"has {len(pages):,} pages, above the limit of {limits.PDF_PAGES:,} pages", path)
        text = "\n\n".join(page.extract_text(extraction_mode="layout") for page in pages if "/Contents" in page)
    except InputError:
        raise
    except Exception as error:  # pypdf raises many exception types for a corrupt file.
        raise InputError(f"is not readable as a PDF ({normalize_text(str(error))[:100]})", path) from None
    if not text.strip():
        raise InputError("is a PDF with no text layer; run OCR on it first", path)
    return text


def _read_fountain(text: str) -> Script:
    from screenplain import types
    from screenplain.parsers.fountain import parse

    script = Script("Fountain")
    for paragraph in parse(io.StringIO(text.strip("\n"))):
        if isinstance(paragraph, types.Slug):
            script.elements.append(Heading(normalize_text(str(paragraph.line))))
        elif isinstance(paragraph, types.Action):
            script.elements.append(Direction(normalize_text(" ".join(map(str, paragraph.lines)))))
        dialogs = (paragraph.left, paragraph.right) if isinstance(paragraph, types.DualDialog) else (paragraph,)
        for dialog in dialogs:
            if not isinstance(dialog, types.Dialog):
                continue
            speaker = normalize_text(re.sub(r"\(.*|\^", "", str(dialog.character)))
            if speaker:
                script.add_turn(speaker, " ".join(str(line).removeprefix("~") for _, line in dialog.blocks))
    return script
