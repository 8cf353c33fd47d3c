"""`check` finds footage that is in two splits, whatever its text."""

from unittest.mock import Mock

import numpy as np
import pytest

from phmr.corpus.settings import SplitSettings
from phmr.evaluation import near_duplicates
from phmr.stages.check import check

from fixtures import run_ffmpeg, write_rows

BACKGROUND = np.random.default_rng(0).integers(40, 160, (6, 8)).repeat(8, 0).repeat(8, 1)


def write_video(path, seed, seconds=8):
    """Write a video of a rectangle on a random walk over `BACKGROUND`, and return `path`."""
    steps = np.random.default_rng(seed).normal(0, 2.5, (10 * seconds, 2))
    frames = np.tile(BACKGROUND, (len(steps), 1, 1)).astype(np.uint8)
    for frame, (top, left) in zip(frames, np.abs((np.cumsum(steps, 0) + 16) % 64 - 32).astype(int)):
        frame[top : top + 14, left : left + 10] = 240
    raw = path.parent.parent / "raw.gray"
    raw.write_bytes(frames.tobytes())
    run_ffmpeg("-f", "rawvideo", "-pix_fmt", "gray", "-s", "64x48", "-r", 10, "-i", raw, "-pix_fmt", "yuv420p", path)
    raw.unlink()
    return path


def find_video_problems(directory, splits):
    (directory / "clips.csv").write_text(
        "clip,split\n" + "".join(f"{clip},{split}\n" for clip, split in splits.items())
    )
    questions = [
        {"id": clip, "clip": clip, "start": 1, "end": 2, "options": [clip, "b"], "answer": 0} for clip in splits
    ]
    write_rows(directory / "questions.jsonl", questions)
    return [problem for problem in check(directory, SplitSettings()).problems if problem.file == "videos"]


@pytest.fixture
def videos(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos"


def test_a_trimmed_and_re_encoded_copy_is_reported(videos):
    short = write_video(videos / "short.mp4", 1)
    long = write_video(videos / "long.mp4", 2, seconds=40)
    run_ffmpeg("-ss", 1, "-i", short, "-vf", "scale=96:72", "-r", 25, "-c:v", "mpeg4", "-q:v", 8, videos / "copy.avi")
    run_ffmpeg("-ss", 3.3, "-i", long, videos / "later.ts")
    (videos.parent / "frames/stills").mkdir(parents=True)
    run_ffmpeg("-i", write_video(videos / "third.mp4", 3), "-vf", "fps=3", videos.parent / "frames/stills/%d.jpg")
    splits = dict.fromkeys(("short", "long"), "test") | dict.fromkeys(("copy", "later", "stills"), "train")
    (problem,) = find_video_problems(videos.parent, splits | {"third": "dev"})
    assert (problem.kind, problem.severity) == ("clip-in-two-splits", "finding")
    assert problem.cause.endswith(
        "copy (train) = short (test), later (train) = long (test), stills (train) = third (dev)"
    )


def test_a_shared_background_black_frames_and_within_split_copies_are_not_reported(videos):
    splits = {f"take{seed}": ("train", "dev", "test")[seed % 3] for seed in range(4)}
    for seed, clip in enumerate(splits):
        write_video(videos / f"{clip}.mp4", seed)
    run_ffmpeg("-ss", 1, "-i", videos / "take0.mp4", videos / "again.mp4")
    for name, seconds in (("dark", 6), ("darker", 7)):
        run_ffmpeg("-f", "lavfi", "-i", f"color=size=64x48:duration={seconds}", videos / f"{name}.mp4")
    assert not find_video_problems(videos.parent, splits | {"again": "train", "dark": "train", "darker": "test"})


def test_a_re_encoded_static_clip_is_reported(videos):
    for name, source in (("bars", "smptebars"), ("other", "rgbtestsrc")):
        run_ffmpeg(
            "-f", "lavfi", "-i", f"{source}=size=128x96:duration=6", "-pix_fmt", "yuv420p", videos / f"{name}.mp4"
        )
    run_ffmpeg("-ss", 1, "-i", videos / "bars.mp4", "-c:v", "mpeg4", "-q:v", 6, videos / "copy.avi")
    (problem,) = find_video_problems(videos.parent, {"bars": "train", "other": "dev", "copy": "test"})
    assert problem.cause.endswith(": bars (train) = copy (test)")


def test_only_hash_collisions_are_compared(monkeypatch):
    generator = np.random.default_rng(0)
    clips = list((1000 + generator.normal(0, 20, (2000, 48, 64)).cumsum(1)).astype(np.uint16))
    is_duplicate = Mock(wraps=near_duplicates._is_duplicate)
    monkeypatch.setattr(near_duplicates, "_is_duplicate", is_duplicate)
    splits = ["train", "test"] * 1000 + ["dev"]
    assert near_duplicates.find_near_duplicates([*clips, clips[7][6:]], splits) == [(7, 2000)]
    assert is_duplicate.call_count < 50
