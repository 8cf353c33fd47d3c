"""Commands on very large inputs. The networks are tiny, so the measured time is the overhead around them."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

import phmr

from .synthetic_data import (
    CHARACTER_NAMES,
    TINY_BACKBONE_OPTIONS,
    create_clip_names,
    create_distinct_copies,
    create_text_generator,
    create_video,
    loop_video,
    write_tvqa_files,
)
from .timing import PHMR, profile_command, time_command

_TINY_TRAINING_OPTIONS = [
    f"--set={setting}" for setting in ("model.width=8", "model.heads=1", "train.epochs=1", "train.batch_size=256")
]
_CLIP_COUNT = 20_000
_QUESTION_COUNT = 200_000
_SCRIPT_BYTES = 5_000_000


def _profile_phmr(directory: Path, title: str, *arguments: object) -> str:
    seconds, peak_gigabytes = profile_command(PHMR, *arguments, cwd=directory)
    return f"{title}: {seconds:.1f} s, {peak_gigabytes:.1f} GB"


def time_large_videos(directory: Path) -> Iterator[str]:
    segment_4k = create_video(directory / "a.mp4", 1, "3840x2160", "libx265")
    segment_180p = create_video(directory / "b.mp4", 6, "320x180", bitrate="200k")
    videos = {
        "30 s of 4K HEVC": loop_video(segment_4k, 30, directory / "4k.mp4"),
        "3 hours of 180p": loop_video(segment_180p, 1800, directory / "film.mp4"),
    }
    for title, video in videos.items():
        decode_seconds = time_command("ffmpeg", "-nostdin", "-i", video, "-f", "null", "-")
        result = _profile_phmr(directory, f"extract, {title}", "extract", video, *TINY_BACKBONE_OPTIONS)
        yield f"{result}; decoding alone {decode_seconds:.1f} s"


def time_many_clips(directory: Path) -> Iterator[str]:
    video = create_video(directory / "a.mp4", 0.2, "64x48")
    create_distinct_copies(video, create_clip_names(_CLIP_COUNT), directory / "videos")
    tvqa_arguments = write_tvqa_files(directory, _CLIP_COUNT)
    commands = {
        "import tvqa": ["import", "tvqa", *tvqa_arguments, "--videos=videos", "--out=dataset"],
        "check": ["check", "dataset"],
        "extract": ["extract", "dataset", *TINY_BACKBONE_OPTIONS],
        "extract, fully cached": ["extract", "dataset", *TINY_BACKBONE_OPTIONS],
        "run --dry-run": ["run", "dataset", "--dry-run", *TINY_BACKBONE_OPTIONS],
        "features list": ["features", "list"],
        "features verify": ["features", "verify"],
        "features gc": ["features", "gc", "--yes"],
        "features export": ["features", "export", "--format=hdf5", "--out=out.h5"],
        "features import": ["features", "import", "out.h5", "--workspace=other"],
    }
    for title, arguments in commands.items():
        yield _profile_phmr(directory, f"{title}, {_CLIP_COUNT:,} clips", *arguments)


def time_long_script(directory: Path) -> Iterator[str]:
    rng = random.Random(0)
    generate_text = create_text_generator(rng)
    speeches = []
    byte_count = 0
    while byte_count < _SCRIPT_BYTES:
        action = f" ({rng.choice(['opens', 'takes', 'drops'])} the {generate_text(4)})"
        if rng.random() >= 0.2:
            action = ""
        speeches.append(f"{rng.choice(CHARACTER_NAMES)}:{action} {generate_text(40).capitalize()}.\n")
        byte_count += len(speeches[-1])
    (directory / "scripts").mkdir()
    (directory / "scripts/s01e01.txt").write_text("".join(speeches))
    for question_kind in ("lines", "behaviors"):
        arguments = ["import", "show", "--scripts=scripts", f"--ask={question_kind}", f"--out={question_kind}"]
        yield _profile_phmr(directory, f"import show --ask {question_kind}, a script of 5 MB", *arguments)


def time_many_questions(directory: Path) -> Iterator[str]:
    commands = {
        "import tvqa": ["import", "tvqa", *write_tvqa_files(directory, _QUESTION_COUNT // 10, 10), "--out=dataset"],
        "check": ["check", "dataset"],
        "run": ["run", "dataset", *_TINY_TRAINING_OPTIONS],
        "run, fully cached": ["run", "dataset", *_TINY_TRAINING_OPTIONS],
        "predict": ["predict", "dataset", "--out=answers.jsonl"],
        "personality": ["personality", "dataset"],
    }
    for title, arguments in commands.items():
        yield _profile_phmr(directory, f"{title}, {_QUESTION_COUNT:,} questions", *arguments)
    model = phmr.load_model(workspace=directory / ".phmr")
    yield _profile_phmr(directory, "models compare", "models", "compare", model.name, model.name, "dataset")

    generate_text = create_text_generator(random.Random(1))
    start_time = time.perf_counter()
    for _ in range(1000):
        options = [generate_text(7) for _ in range(4)]
        dialogue = [f"Bo: {generate_text(12)}" for _ in range(5)]
        model.ask(options, person="Ann", before=dialogue)
    yield f"model.ask, 1,000 times: {time.perf_counter() - start_time:.1f} s"
