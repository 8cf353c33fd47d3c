"""Dataset statistics: the paper's tables 1 and 2, and the distinctive words of its figure 6."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from phmr.corpus.anonymization import find_proper_names
from phmr.corpus.casts import CastIndex
from phmr.corpus.hiding import SceneFinder
from phmr.corpus.records import SPLITS, Dataset, Question
from phmr.corpus.traits import fit_trait_scheme, get_gold_types
from phmr.report import published
from phmr.report.table import Cell, Table

_COLUMNS = ["Measure", "Train", "Dev", "Test", "All", "Paper (other data)"]
_WORDS_PER_LETTER = 8
_MIN_WORD_FREQUENCY = 5
# The concentration of the Dirichlet prior, in words.
_PRIOR_WORD_COUNT = 1000


def _compute_mean(values: Iterable[float]) -> float | None:
    value_list = list(values)
    return float(np.mean(value_list)) if value_list else None


def _split_words(text: str) -> list[str]:
    return re.findall(r"(?<!['’])\b\w+(?:['’]\w+)?", text)


def _sum_counters(counters: Iterable[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for counter in counters:
        total.update(counter)
    return total


def build_statistics_table(dataset: Dataset, window_counts: dict[str, int]) -> Table:
    """Build table 1: the mean size of a question's options and context, by split. `window_counts` is keyed by clip."""
    types = dataset.types()
    casts = CastIndex.from_dataset(dataset)
    all_questions = [question for split in SPLITS for question in dataset.labelled(split)]
    find_scene = SceneFinder(dataset.settings)
    scenes_by_id = {question.id: find_scene(question, dataset.clips[question.clip]) for question in all_questions}

    def count_labeled_characters(question: Question) -> int:
        names = {question.person, *(line.speaker for line in scenes_by_id[question.id].dialogue)}
        return len({casts.find_character(question.clip, name) for name in names} & types.keys())

    def compute_column(questions: Sequence[Question]) -> list[Cell]:
        scenes = [scenes_by_id[question.id] for question in questions]
        return [
            len(questions),
            _compute_mean(window_counts.get(question.clip, 0) for question in questions) if window_counts else None,
            _compute_mean(len(scene.behaviors) for scene in scenes),
            _compute_mean(len(scene.dialogue) for scene in scenes),
            _compute_mean(map(count_labeled_characters, questions)),
            _compute_mean(len(_split_words(option)) for question in questions for option in question.options),
            _compute_mean(len(_split_words(line.text)) for scene in scenes for line in scene.behaviors),
            _compute_mean(len(_split_words(line.text)) for scene in scenes for line in scene.dialogue),
        ]

    columns = [compute_column(dataset.labelled(split)) for split in SPLITS]
    columns.append(compute_column(all_questions))
    rows = list(zip(published.STATISTICS, *columns, published.STATISTICS.values()))
    note = "Means. Behaviors and utterances are counted in the visible context, and video windows in the entire clip."
    return Table("table-1", "Table 1: dataset statistics", _COLUMNS, rows, note)


def build_trait_balance_table(dataset: Dataset) -> Table:
    """Build table 2: the class balance of each trait dimension, by split."""
    types = get_gold_types(dataset)
    scheme = fit_trait_scheme(dataset)
    casts = CastIndex.from_dataset(dataset)
    examples = []
    for clip in dataset.clips.values():
        for speaker in casts.get_speaker_keys(clip) & types.keys():
            examples.append((clip.split, scheme.encode(types[speaker])))
    subsets = []
    for split in SPLITS:
        subsets.append([traits for example_split, traits in examples if example_split == split])
    subsets.append([traits for _, traits in examples])

    rows: list[list[Cell]] = [["Examples", *map(len, subsets), None]]
    for index, axis in enumerate(scheme.axes):
        percentages = [_compute_mean(100 * traits[index] for traits in subset) for subset in subsets]
        rows.append([f"{axis[0]}, not {axis[1]} (%)", *percentages, published.FIRST_LETTER_PERCENTAGES.get(axis)])
    note = "An example is a (clip, speaker) pair."
    return Table("table-2", f"Table 2: {scheme.label} class balance", _COLUMNS, rows, note)


def _count_training_words(dataset: Dataset, speakers: Iterable[str]) -> dict[str, Counter[str]]:
    """Count the lowercased words of each of `speakers` in the train split, without character names."""
    casts = CastIndex.from_dataset(dataset)
    word_counts = {speaker: Counter[str]() for speaker in speakers}
    name_replacements = {character.key: " " for character in dataset.characters}
    for clip in dataset.clips.values():
        if clip.split != "train":
            continue
        for line in clip.dialogue:
            speaker = casts.find_character(clip.name, line.speaker) or ""
            if speaker in word_counts:
                text = casts.get_name_matcher(clip.name).replace(line.text, name_replacements)
                word_counts[speaker].update(_split_words(text.lower()))
    return word_counts


def find_distinctive_words(dataset: Dataset) -> Table:
    """Find figure 6's words, by the z-score of the log-odds ratio with all dialogue as a Dirichlet prior.

    Proper names are excluded.
    """
    types = get_gold_types(dataset)
    proper_names = set(find_proper_names(dataset))
    speaker_counts = _count_training_words(dataset, types)
    total_counts = _sum_counters(speaker_counts.values())
    words = sorted(
        word for word, count in total_counts.items() if count >= _MIN_WORD_FREQUENCY and word not in proper_names
    )
    prior = np.array([total_counts[word] for word in words]) * _PRIOR_WORD_COUNT / max(total_counts.total(), 1)
    axes = fit_trait_scheme(dataset).axes if len(words) > 1 else ()
    rows = []
    for axis_index, axis in enumerate(axes):
        class_counts = []
        for letter in axis:
            speakers = [speaker for speaker in speaker_counts if types[speaker][axis_index] == letter]
            class_counts.append(_sum_counters(speaker_counts[speaker] for speaker in speakers))
        if not all(class_counts):
            continue
        counts = np.array([[counter[word] for word in words] for counter in class_counts]) + prior
        log_odds = np.log(counts / (counts.sum(1, keepdims=True) - counts))
        z_scores = (log_odds[0] - log_odds[1]) / np.sqrt((1 / counts).sum(0))
        ranking = np.argsort(-z_scores, kind="stable").tolist()
        for index in dict.fromkeys(ranking[:_WORDS_PER_LETTER] + ranking[-_WORDS_PER_LETTER:]):
            rows.append([axis, axis[int(z_scores[index] < 0)], words[index], float(z_scores[index])])
    note = "From the dialogue of the train split. With few characters, the words reflect individuals and not traits."
    title = "Figure 6: the most distinctive words of each dimension"
    return Table("figure-6", title, ["Axis", "Letter", "Word", "z"], rows, note)
