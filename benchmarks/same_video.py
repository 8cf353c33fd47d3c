"""Regenerates a dataset's questions with distractors from the same clip: `python -m benchmarks.same_video IN OUT`.

Scene recognition then gives no signal, and a model needs the temporal order of the behaviors.
"""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import cyclopts

from phmr.core.filesystem import create_directory_atomically
from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.corpus.formats.dataset_writer import write_tables
from phmr.corpus.records import Line, Question

_OPTION_COUNT = 4


def _select_disjoint_lines(lines: list[Line]) -> list[Line]:
    """Select as many of `lines` as possible, such that no two overlap in time or have the same text."""
    selected: list[Line] = []
    for line in sorted(lines, key=lambda line: line.end):
        if not selected or (line.start >= selected[-1].end and all(line.text != other.text for other in selected)):
            selected.append(line)
    return selected


def main(dataset: Path, out: Path) -> None:
    """Write a dataset in which 4 length-matched behaviors are mutual distractors, masked in all 4 questions."""
    parsed_dataset = read_valid_dataset(dataset).dataset
    rng = random.Random(0)
    questions: list[Question] = []
    for clip in parsed_dataset.clips.values():
        question_ids_by_text = {}
        lines = sorted(_select_disjoint_lines(clip.behaviors), key=lambda line: len(line.text))
        usable_count = len(lines) // _OPTION_COUNT * _OPTION_COUNT
        for option_set in itertools.batched(lines[:usable_count], _OPTION_COUNT, strict=True):
            for line in option_set:
                options = tuple(option.text for option in rng.sample(option_set, _OPTION_COUNT))
                question_id = f"{clip.name}-{len(questions)}"
                answer = options.index(line.text)
                questions.append(Question(question_id, clip.name, line.start, line.end, options, answer))
            question_ids = tuple(question.id for question in questions[-_OPTION_COUNT:])
            question_ids_by_text |= {line.text: question_ids for line in option_set}
        clip.behaviors = [
            replace(line, question=None, hidden_from=question_ids_by_text.get(line.text, ())) for line in clip.behaviors
        ]
    settings = parsed_dataset.settings.replace(options_within="group")
    with create_directory_atomically(out) as directory:
        write_tables(replace(parsed_dataset, questions=questions, settings=settings), directory)
    print(f"{len(questions):,} questions")


if __name__ == "__main__":
    cyclopts.run(main)
