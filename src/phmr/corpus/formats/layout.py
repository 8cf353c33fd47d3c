"""The layout of a dataset directory: which files are read, and which ignored files seem misnamed."""

import codecs
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from phmr.core.errors import Problem
from phmr.core.text import normalize_text
from phmr.corpus.formats import tables
from phmr.corpus.formats.cues import FORMATS
from phmr.corpus.formats.misspellings import find_misspellings
from phmr.corpus.problems import create_finding

VIDEO_SUFFIXES = frozenset(
    """
    .3g2 .3gp .asf .avi .divx .dv .f4v .flv .m2t .m2ts .m2v .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogm .ogv
    .qt .rm .rmvb .ts .vob .webm .wmv .wtv .y4m
    """.split()
)
# Files that are often stored next to videos: images, documents, archives, metadata and partial downloads.
_NON_VIDEO_SUFFIXES = frozenset(
    """
    .avif .bmp .heic .ico .jpeg .jpg .png .psd .tbn .thm .tif .tiff .webp .doc .docx .numbers .ods .odt .pdf .pptx .xls
    .xlsm .xlsx .7z .gz .rar .tar .zip .db .h5 .lnk .npy .npz .torrent .ass .csv .idx .ini .json .jsonl .md .nfo .srt
    .ssa .stl .sub .sup .toml .tsv .txt .vtt .crdownload .part .partial .tmp
    """.split()
)
_SETTINGS_SUFFIXES = frozenset({".toml", ".tml", ".yaml", ".yml", ".ini", ".cfg"})
_TABLES = ("questions", "characters", "behaviors", "dialogue", "clips")
_TABLE_ALIASES = {"behaviours": "behaviors", "dialog": "dialogue"}
_SUBDIRECTORIES = ("videos", "frames", "subtitles")
# A file is text if this many leading bytes contain no NUL.
_HEAD_BYTES = 4096
_IGNORED_PREFIXES = (".", "~$")
# Python decodes a file name's bytes that aren't UTF-8 as surrogates.
_INVALID_NAME_CHARACTER = re.compile(r"[\\\ud800-\udfff]")


def list_entries(directory: Path) -> list[Path]:
    """List `directory` in sorted order, without hidden files and Office lock files. A missing one has no entries."""
    names = os.listdir(directory) if directory.is_dir() else []
    return [directory / name for name in sorted(names) if not name.startswith(_IGNORED_PREFIXES)]


def list_videos(directory: Path) -> list[Path]:
    """List the videos in `directory`.

    A file with an unknown suffix counts as a video, so that decoding reports it by name if it is not one. It is skipped
    if it is text, or if it is named after a video, as `ep1.wav` and `ep1.en.ttml` are.
    """
    files = [
        path for path in list_entries(directory) if path.suffix.lower() not in _NON_VIDEO_SUFFIXES and not path.is_dir()
    ]
    clips = {normalize_text(path.stem) for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
    return [
        path
        for path in files
        if path.suffix.lower() in VIDEO_SUFFIXES or not (match_clip_name(path, clips) in clips or _is_text_file(path))
    ]


def _is_text_file(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def index_by_clip(paths: list[Path], problems: list[Problem]) -> dict[str, Path]:
    """Map clip names to `paths`, by a video's stem or a frame directory's name. Append duplicates to `problems`."""
    paths_by_clip: dict[str, Path] = {}
    for path in paths:
        clip = normalize_text(path.name if path.is_dir() else path.stem)
        if paths_by_clip.setdefault(clip, path) != path:
            problems.append(Problem(str(path), None, f"the clip {clip!r} already has {paths_by_clip[clip]}; keep one"))
    return paths_by_clip


def find_clip_name_problems(paths_by_clip: Mapping[str, Path]) -> list[Problem]:
    """Return an error for each file in `paths_by_clip` whose clip name is invalid in a dataset."""
    problems = []
    for clip, path in paths_by_clip.items():
        if not clip or clip.startswith(_IGNORED_PREFIXES) or _INVALID_NAME_CHARACTER.search(clip + path.name):
            rule = "must be non-empty UTF-8 with no backslash, and not start with '.' or '~$'"
            problems.append(Problem(str(path), None, f"the clip name {clip!r} {rule}; rename the file"))
    return problems


def find_media(directory: Path, problems: list[Problem]) -> dict[str, Path]:
    """Map clip names to the videos and frame directories of the dataset `directory`."""
    frame_directories = [path for path in list_entries(directory / "frames") if path.is_dir()]
    return index_by_clip(list_videos(directory / "videos") + frame_directories, problems)


def match_clip_name(path: Path, clips: Collection[str]) -> str:
    """Return the one of `clips` that `path` is named after, or else its stem.

    `ep1.en.srt` belongs to `ep1`, unless a clip is named `ep1.en`.
    """
    stem = normalize_text(path.stem)
    name = stem
    while name not in clips and "." in name:
        name = name.rpartition(".")[0]
    return name if name in clips else stem


def get_table_name(path: Path) -> str | None:
    """Return the name of the dataset table that `path` holds, or None."""
    name = _TABLE_ALIASES.get(path.stem.lower(), path.stem.lower())
    return name if name in _TABLES and path.suffix.lower() in tables.SUFFIXES else None


def is_settings_file(path: Path) -> bool:
    """Return whether `path` is named `dataset.toml`, in any case."""
    return path.name.lower() == "dataset.toml"


def list_subtitle_files(directory: Path) -> list[Path]:
    """List the subtitle files of the dataset `directory`."""
    return [path for path in list_entries(directory / "subtitles") if path.suffix.lower() in FORMATS]


def find_misnamed_files(directory: Path) -> Iterator[Problem]:
    """Yield a finding for each ignored entry of the dataset `directory` that seems misnamed or misplaced."""
    present_names = {name for name in _SUBDIRECTORIES if (directory / name).is_dir()}
    ignored_paths = []
    for path in list_entries(directory):
        if table_name := get_table_name(path):
            present_names.add(table_name)
        elif is_settings_file(path):
            present_names.add("dataset")
        elif not (path.name in _SUBDIRECTORIES and path.is_dir()):
            ignored_paths.append(path)

    # An entry is removed at its first match, so that each kind of misplaced file is reported once.
    suffixes_by_subdirectory = {"videos": VIDEO_SUFFIXES, "subtitles": FORMATS}
    for path in ignored_paths:
        suffix = path.suffix.lower()
        subdirectory = next((name for name, suffixes in suffixes_by_subdirectory.items() if suffix in suffixes), None)
        if subdirectory:
            del suffixes_by_subdirectory[subdirectory]
            if subdirectory not in present_names:
                message = f"is not read here; move it and similar files to {subdirectory}/"
                yield create_finding("misnamed", path, message)
            continue
        expected_names = _SUBDIRECTORIES if path.is_dir() else (*_TABLES, "dataset")
        missing_names = [name for name in expected_names if name not in present_names]
        for _, expected_name in find_misspellings([_strip_suffixes(path)], missing_names):
            if fix := _suggest_fix(path, expected_name):
                yield create_finding("misnamed", path, f"is not read; {fix}")

    subtitled_clips = {_strip_suffixes(path) for path in list_subtitle_files(directory)}
    unsupported_paths = [
        path for path in list_entries(directory / "subtitles") if _strip_suffixes(path) not in subtitled_clips
    ]
    if unsupported_paths:
        message = f"{len(unsupported_paths)} files in subtitles/ are not read; save them there as .srt, .vtt or .ass"
        yield create_finding("misnamed", unsupported_paths[0], message)


def _strip_suffixes(path: Path) -> str:
    return path.name.partition(".")[0]


def _suggest_fix(path: Path, expected_name: str) -> str | None:
    """Return how to make `path` be read as `expected_name`, or None if its file type rules that out."""
    if path.is_dir():
        return f"if it holds the {expected_name}, rename it to {expected_name}"
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if expected_name == "dataset":
        is_settings = not _SETTINGS_SUFFIXES.isdisjoint(suffixes) or path.stem == expected_name
        return "if it holds the settings, save it as dataset.toml" if is_settings else None
    if path.suffix.lower() in (".md", ".pdf", ".py", ".docx", ".html"):
        return None
    table_suffix = next((suffix for suffix in suffixes if suffix in (*tables.SUFFIXES, ".json")), ".csv")
    if table_suffix == ".json":
        table_suffix = ".jsonl"
    return f"if it holds the {expected_name}, save it as {expected_name}{table_suffix}"
