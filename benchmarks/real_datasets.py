"""Benchmarks on real datasets, whose directories are in the environment variables `BBT` and `FILMS`."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.corpus.formats.dataset_writer import write_tables

from .timing import PHMR, profile_command


def time_bbt_study(directory: Path) -> Iterator[str]:
    dataset_directory = os.environ.get("BBT")
    if not dataset_directory:
        yield "skipped: set BBT to the dataset's directory"
        return
    seconds, peak_gigabytes = profile_command(PHMR, "study", dataset_directory, "--workspace", directory)
    result_paths = [
        *directory.glob("results/train/*/result.json"),
        *directory.glob("results/personality/*/result.json"),
    ]
    training_seconds = sum(json.loads(path.read_bytes())["trainings"][0]["seconds"] for path in result_paths)
    yield (
        f"four seeds: {seconds / 60:.1f} minutes, {peak_gigabytes:.1f} GB; "
        f"its {len(result_paths)} trainings sum to {training_seconds / 60:.1f} minutes"
    )


def measure_film_scaling(directory: Path) -> Iterator[str]:
    """Compare one epoch on every tenth film with one epoch on all films."""
    dataset_directory = os.environ.get("FILMS")
    if not dataset_directory:
        yield "skipped: set FILMS to the dataset's directory"
        return
    dataset = read_valid_dataset(Path(dataset_directory)).dataset
    groups = sorted({clip.group for clip in dataset.clips.values()})
    subset_groups = groups[::10]
    clips = {name: clip for name, clip in dataset.clips.items() if clip.group in subset_groups}
    shows = {clip.show for clip in clips.values()}
    questions = [question for question in dataset.questions if question.clip in clips]
    characters = [character for character in dataset.characters if character.show in shows]
    subset_directory = directory / "subset"
    subset_directory.mkdir()
    write_tables(replace(dataset, clips=clips, questions=questions, characters=characters), subset_directory)

    command = [PHMR, "run", "--set=train.epochs=1"]
    subset_seconds, _ = profile_command(*command, subset_directory, "--workspace", directory / "small")
    full_seconds, peak_gigabytes = profile_command(*command, dataset_directory, "--workspace", directory / "large")
    yield (
        f"`run` with one epoch, {len(subset_groups)} and {len(groups)} films: {subset_seconds:.0f} s and "
        f"{full_seconds:.0f} s, {full_seconds / subset_seconds:.1f}x, in {peak_gigabytes:.1f} GB"
    )
