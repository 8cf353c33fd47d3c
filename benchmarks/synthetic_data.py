"""Synthetic videos, texts and features of realistic sizes."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

from .timing import PHMR, time_command

UNTRAINED_OPTIONS = ["--set=video.weights_2d=untrained", "--set=video.weights_3d=untrained"]
# Only the demo's 2D backbone, so that the measured time is the overhead around the networks.
TINY_BACKBONE_OPTIONS = ["--preset=demo", "--set=video.backbone_3d=none"]
WINDOW_COUNT = 31
FEATURE_WIDTHS = (2048, 2304)
CHARACTER_NAMES = ["Ann", "Bo", "Cy", "Di", "Ed", "Flo"]
_CHARACTER_TYPES = ["INTJ", "ESFP", "ISFJ", "ENTP", "INFP", "ESTJ"]


def run_ffmpeg(*arguments: object) -> None:
    time_command("ffmpeg", "-nostdin", "-y", *arguments)


def create_video(
    path: Path, duration: float, size: str = "1280x720", codec: str = "libx264", bitrate: str = "3M"
) -> Path:
    """Write `duration` seconds at 30 fps, with motion and noise so that decoding costs as much as for real video."""
    source = f"testsrc2=size={size}:rate=30,noise=alls=12:allf=t"
    run_ffmpeg("-f", "lavfi", "-i", source, "-t", duration, "-c:v", codec, "-preset", "veryfast", "-b:v", bitrate, path)
    return path


def loop_video(video: Path, repeat_count: int, output_path: Path) -> Path:
    run_ffmpeg("-stream_loop", repeat_count - 1, "-i", video, "-c", "copy", output_path)
    return output_path


def create_distinct_copies(video: Path, names: list[str], directory: Path) -> list[Path]:
    """Copy `video` once per name, each with a different trailing `free` box so that the store cannot deduplicate."""
    directory.mkdir(parents=True, exist_ok=True)
    data = video.read_bytes()
    paths = [directory / f"{name}.mp4" for name in names]
    for index, path in enumerate(paths):
        path.write_bytes(data + (12).to_bytes(4) + b"free" + index.to_bytes(4))
    return paths


def create_clip_names(count: int) -> list[str]:
    return [f"s{index // 400 + 1:02}e{index // 4 % 100:02}_seg01_clip_{index % 4:02}" for index in range(count)]


def create_text_generator(rng: random.Random) -> Callable[[float], str]:
    """Return a function that generates a text of a given mean word count, from Zipf-distributed random words."""
    words = ["".join(rng.choices("aeioubdgklmnprst", k=rng.randint(2, 8))) for _ in range(6000)]
    cumulative_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def generate_text(mean_word_count: float) -> str:
        word_count = 1 + round(rng.gammavariate(2, (mean_word_count - 1) / 2))
        return " ".join(rng.choices(words, cum_weights=cumulative_weights, k=word_count))

    return generate_text


def write_tvqa_files(directory: Path, clip_count: int, questions_per_clip: int = 1) -> list[object]:
    """Write TVQA files with the paper's mean line and word counts, and return their `import tvqa` arguments."""
    rng = random.Random(0)
    generate_text = create_text_generator(rng)

    def sample_span(duration: float) -> list[float]:
        start = round(rng.uniform(0, 1.5 * WINDOW_COUNT - duration), 2)
        return [start, round(start + duration, 2)]

    tables: dict[str, list[object]] = {"qa": [], "subtitles": [], "descriptions": []}
    for clip in create_clip_names(clip_count):
        for _ in range(questions_per_clip):
            question = {"qid": len(tables["qa"]), "vid_name": clip}
            question |= {f"a{index}": generate_text(7) for index in range(5)}
            question_text = f"What did {rng.choice(CHARACTER_NAMES)} do when {generate_text(2)}?"
            tables["qa"].append(question | {"q": question_text, "ts": sample_span(3), "answer_idx": 0})
        cast = rng.sample(CHARACTER_NAMES, 3)
        spans = [sample_span(2) for _ in range(rng.randint(4, 20))]
        cues = [
            {"start": start, "end": end, "text": f"{rng.choice(cast)} : {generate_text(12)}"} for start, end in spans
        ]
        tables["subtitles"].append({"vid_name": clip, "sub": cues})
        for _ in range(rng.randint(1, 6)):
            tables["descriptions"].append({"vid_name": clip, "ts": sample_span(3), "desc": generate_text(14)})

    directory.mkdir(parents=True, exist_ok=True)
    arguments: list[object] = []
    for name, rows in tables.items():
        path = directory / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        arguments.append(f"--{name}={path}")
    characters_path = directory / "characters.csv"
    character_rows = [f"{name},{mbti}\n" for name, mbti in zip(CHARACTER_NAMES, _CHARACTER_TYPES)]
    characters_path.write_text("name,mbti\n" + "".join(character_rows))
    return [*arguments, f"--characters={characters_path}"]


def iter_random_features(clip_count: int, window_count: int = WINDOW_COUNT) -> Iterator[tuple[str, np.ndarray]]:
    """Return each clip's name and float16 features, which are overlapping views of one random array."""
    shape = (clip_count + window_count, sum(FEATURE_WIDTHS))
    rows = np.random.default_rng(0).random(shape, np.float32).astype(np.float16)
    return ((name, rows[index : index + window_count]) for index, name in enumerate(create_clip_names(clip_count)))


def write_feature_file(path: Path, clip_count: int, window_count: int = WINDOW_COUNT) -> Path:
    with h5py.File(path, "w") as file:
        for name, rows in iter_random_features(clip_count, window_count):
            file[name] = rows
    return path


def create_feature_dataset(directory: Path, clip_count: int, window_count: int = WINDOW_COUNT) -> Path:
    """Import a dataset into `directory/dataset`, with its features in `directory/features.h5`."""
    feature_path = write_feature_file(directory / "features.h5", clip_count, window_count)
    dataset_directory = directory / "dataset"
    arguments = [*write_tvqa_files(directory, clip_count), "--features", feature_path, "--recipe=hero"]
    time_command(PHMR, "import", "tvqa", *arguments, "--out", dataset_directory)
    return dataset_directory
